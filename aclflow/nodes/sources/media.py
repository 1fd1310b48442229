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
    """Reads video from a file, an RTSP or HTTP address, a webcam, a pipe, or standard input (`"-"`).

    Cameras are live, and reconnect indefinitely. Files and pipes lose no frames, and keep their own timestamps. `live`
    and `reconnect` override those defaults. `uri` can also be one of these:

    - A webcam's number, such as `0`, or its name, as in `"webcam:FaceTime"`. Part of the name is enough if no other
      camera matches it. `aclflow devices` lists the numbers and names.
    - An HTTP address that serves a file, MJPEG or HLS. If it serves a single JPEG or PNG, that image is fetched five
      times per second.
    - An image file, which is read as by `images` and produces every image that it contains. An animation keeps its own
      timestamps, and the images of a multi-page file are spaced at 30 per second.

    These arguments select frames. `Frame.index` counts the selected frames, starting at 0.

    - `start` and `end` select the frames from `start` up to, but not including, `end`. They are in seconds on the
      file's own clock, which `Frame.time` also uses. The source seeks if it can. Cameras reject these arguments.
    - `fps` selects the first frame in each interval of `1 / fps` seconds, and `keyframes` selects only keyframes. Both
      also work on cameras, and decode as few frames as possible.

    These arguments control the connection and the decoder:

    - `timeout` is the number of seconds of silence after which the source counts as disconnected. For an address, the
      default is 10 seconds, or three HLS segments if that is longer. A pipe has no default timeout.
    - `transport` is "tcp" or "udp", for RTSP.
    - `hardware=True` uses a hardware decoder if there is one. Frames from an NVIDIA decoder then stay on the GPU for
      OpenCL.
    - `options` are passed to FFmpeg's demuxer and protocol. An option that neither of them has is rejected.
    - `record` is a second stream of the same scene, such as a camera's main stream when `uri` is its substream.
      [Clips and segments](recording.md#detect-on-a-substream) then copy that stream instead. It is not decoded, and it
      reconnects independently.

    Frames are 8-bit RGB, and HDR is tone-mapped. Use `convert` to get more bits or the alpha channel. Gray video of
    more than 8 bits, such as thermal or depth video, keeps its samples as uint16.

    See [Connect cameras](cameras.md) and [Read video files and images](files.md) for details.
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
    """Reads image files, which you specify as a list of paths, a folder or a glob pattern.

    It reads JPEG, PNG, TIFF, WebP, AVIF, GIF, BMP, JPEG 2000 and [other formats](files.md#supported-image-formats).
    HEIC needs the `heic` extra. Each image is turned upright, and is gray, RGB or RGBA with the element type that the
    file stores. A multi-page file or an animation produces one frame for each of its images.

    Each frame's `tag` is the path of its file. Timestamps advance at `fps` frames per second.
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

    An image with more than `max_pixels` pixels is rejected before memory is allocated for it. A multi-page file or an
    animation is also rejected, because each value must produce one image. Rejected or damaged data raises a
    `NodeError`, and with `submit` only that one call fails. `workers` and `on_error` are the same as for `map`.
    """
    limit = check.fixed("max_pixels", max_pixels, 1, (1 << 31) - 1)

    def decode_one(data: object) -> Array:
        from ...io.images.stills import decode_image

        return decode_image(data, limit)

    pictures: Stream = inspect.unwrap(map_node)(
        decode_one, check.stream(s), workers=workers, on_error=on_error
    )
    return replace(pictures, _known=array_of())
