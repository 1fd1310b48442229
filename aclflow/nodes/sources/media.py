"""Sources that decode: cameras, video files and images."""

from __future__ import annotations

import inspect
import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from numbers import Real
from pathlib import Path

from ...graph.errors import GraphError, SourceError, brief
from ...graph.operations import Read
from ...graph.protocols import GeneratorSource, ReadContext
from ...graph.records import Array
from ...graph.stream import Stream
from ...io import locations
from ...io.images.listing import list_images
from ...io.selection import Selection, no_span
from ..build import checks as check
from ..build.checks import PathLike
from ..build.construction import array_of, node
from ..control.functions import map as map_node
from .arrays import Captures, _as_rgb, _source


def _locate(uri: object) -> locations.Location:
    if (webcam := locations.webcam_in(uri)) is not None:
        return locations.locate_webcam(webcam)
    if isinstance(uri, str) and uri == locations.STANDARD_INPUT:
        return locations.locate_standard_input()
    if (address := locations.address_in(uri)) is not None:
        if not address.startswith("file://"):
            return locations.locate_address(address)
        uri = locations.path_in(address)
    return locations.locate_path(check.file_path(uri))


def _selection(start: object, end: object, fps: object, keyframes: bool) -> Selection:
    def seconds(name: str, value: object, default: float) -> float:
        if value is None:
            return default
        if not isinstance(value, Real) or isinstance(value, bool) or not float(value) >= 0:
            raise GraphError(f"{name}={brief(value)} is not valid; use a number of seconds, 0 or more")
        return float(value)

    first, last = seconds("start", start, -math.inf), seconds("end", end, math.inf)
    if max(first, 0) >= last:
        raise GraphError(f"start={max(first, 0):g} and end={last:g} leave no frames; the end must be later")
    rate = None if fps is None else check.positive("fps", fps)
    return Selection(first, last, rate, check.choice("keyframes", keyframes, (True, False)))


@node
def video(
    uri: PathLike | int,
    *,
    start: float | None = None,
    end: float | None = None,
    fps: float | None = None,
    keyframes: bool = False,
    record: PathLike | int | None = None,
    live: bool | None = None,
    reconnect: bool | None = None,
    timeout: float | None = None,
    transport: str = "tcp",
    hardware: bool = False,
    options: Mapping[str, object] | None = None,
    max_age: float | None = None,
    pace: bool = False,
) -> Stream:
    """The frames of a file, an RTSP or HTTP address, a webcam, a pipe, or standard input (`"-"`).

    A webcam is given by its number, such as `0`, or by its name, as in `"webcam:FaceTime"`. Part of the name is
    enough if no other camera has it, and `aclflow devices` lists both.

    Cameras are live, and `reconnect` for ever. Files and pipes lose nothing and keep their own times. An HTTP
    address may give a file, MJPEG, HLS, or a single JPEG or PNG, which is then fetched five times a second.
    A source that is silent for `timeout` seconds has disconnected. The default is 10 for an address, or three
    segments of HLS if that is longer, and a pipe has none. RTSP's `transport` is "tcp" or "udp". `hardware`
    decodes on a GPU where one can, and NVIDIA's frames then stay there for OpenCL. `options` go to FFmpeg's
    demuxer and protocol, and one that neither has is refused. `pace` holds a file to the speed of playback.
    [Cameras and files](cameras.md) has the details.

    `start` and `end` are seconds on the file's own clock, which `Frame.time` keeps. They give the frames from
    `start` up to but not including `end`, and seek where they can. A camera refuses them. `fps` gives the first
    frame in each interval of `1 / fps` seconds, and `keyframes` gives only key frames. Both work on cameras too,
    and decode as little as they can. `Frame.index` counts the frames that are given, from 0.

    `record` is a second stream of the same scene, such as a camera's main stream when `uri` is its substream. Clips
    and segments then copy that one, which is not decoded, and which [reconnects by itself](recording.md).

    Frames are 8-bit RGB, with HDR tone-mapped, and `convert` gives more bits or alpha. Gray video of more than
    8 bits, such as heat or depth, keeps its samples as uint16.

    An image file is read as `images` reads it, and gives every picture that it holds. An animation keeps its own
    times, and the pictures of a stack come 30 to a second.
    """
    location, recorded = _locate(uri), None if record is None else _locate(record)
    if recorded is not None and recorded.is_camera != location.is_camera:
        raise GraphError(
            f"record={recorded.shown!r} cannot be kept in step with {location.shown!r}; give two cameras or two files"
        )
    selection = _selection(start, end, fps, keyframes)
    if (
        selection.is_cut
        and location.kind != "http"
        and (location.is_camera or (live and location.kind == "pipe"))
    ):
        raise GraphError(no_span(location.shown))
    read_options = locations.ReadOptions(
        live,
        reconnect,
        None if timeout is None else check.positive("timeout", timeout),
        check.choice("transport", transport, ("tcp", "udp")),
        hardware,
        check.ffmpeg_options(options),
        selection,
    )
    if read_options.ffmpeg:
        from ...io.video.input_options import check_options

        check_options(read_options.ffmpeg)

    def read(context: ReadContext) -> Captures:
        from ...io.images.stills import is_image_file, read_as_video
        from ...io.video.reader import VideoReader

        if location.kind == "file" and is_image_file(Path(location.target)):
            pictures = read_as_video(Path(location.target), read_options, context)
            return pictures if selection.is_everything else selection.of_pictures(pictures)
        return VideoReader(location, read_options, context, recorded).read()

    streams = [location] if recorded is None else [location, recorded]
    files = [Path(each.target) for each in streams if each.kind == "file"]
    is_live = location.is_camera if live is None else live
    source = Read(
        GeneratorSource.factory(read),
        location.label,
        is_live,
        max_age,
        pace=pace,
        files=lambda: files,
        never_waits=all(each.kind == "file" for each in streams) and not reconnect,
        has_packets=True,
        confined_to=location.confined_to or (recorded.confined_to if recorded else None),
        shown=location.shown,
        uses_hardware=hardware,
    )
    return replace(_source(source, array_of()), _present=_as_rgb)


@node
def images(
    paths_or_glob: PathLike | Iterable[PathLike],
    *,
    fps: float = 30,
    live: bool = False,
    max_age: float | None = None,
    pace: bool = False,
) -> Stream:
    """The pictures in image files, which are given as a list, a folder or a pattern.

    It reads JPEG, PNG, TIFF, WebP, AVIF, GIF, BMP, JPEG 2000 and [more](cameras.md#still-images), and HEIC with the
    `heic` extra. Each picture is upright, and is gray, RGB or RGBA of the type that the file stores. A stack or
    an animation gives all of its pictures. A frame's `tag` is the path of its file, and its time follows `fps`.
    """
    single = isinstance(paths_or_glob, str | os.PathLike) or not isinstance(paths_or_glob, Iterable)
    given = [check.file_path(each) for each in ([paths_or_glob] if single else paths_or_glob)]  # type: ignore[union-attr]

    def read(context: ReadContext) -> Captures:
        from ...io.images.stills import read_images

        yield from read_images(list_images(given[0], warn=True) if single else given, context)

    def files() -> list[Path]:
        with suppress(SourceError):
            return list_images(given[0]) if single else given
        return []

    return _source(
        Read(GeneratorSource.factory(read), "images", live, max_age, fps, pace, files, never_waits=True),
        array_of(),
    )


@node
def decode(s: Stream, *, max_pixels: int = 1 << 26, workers: int = 1, on_error: str = "raise") -> Stream:
    """Decodes a stream whose values are the bytes of image files, in any format that `images` reads.

    A picture of more than `max_pixels` is refused before memory is taken for it. A stack or an animation is
    refused too, since each value must give one picture. Bytes that are refused or damaged raise a `NodeError`,
    which under `submit` fails that call alone. `workers` and `on_error` are as for `map`.
    """
    limit = check.fixed("max_pixels", max_pixels, 1, (1 << 31) - 1)

    def decode_one(data: object) -> Array:
        from ...io.images.stills import decode_image

        return decode_image(data, limit)

    pictures: Stream = inspect.unwrap(map_node)(
        decode_one, check.stream(s), workers=workers, on_error=on_error
    )
    return replace(pictures, _known=array_of())
