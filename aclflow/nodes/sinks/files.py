"""Sinks that write video, clips and JSON lines to files."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Literal, get_args

import numpy as np

from ...graph.errors import GraphError, brief, one_of
from ...graph.formats import video_matrix
from ...graph.joins import Merge, Sync
from ...graph.operations import Control, IfExists, Read, Write
from ...graph.params import Param
from ...graph.protocols import Sink
from ...graph.spec import image_spec
from ...graph.stream import Node, Port, Stream
from ...graph.values import Datum
from ...io.events.jsonl import FRAME_FIELDS, JsonlWriter
from ...io.naming import PathPattern
from ...io.output_file import OutputFile
from ...ir.tensor import Tensor
from ..algorithms.colour import convert_image
from ..build import checks as check
from ..build.checks import PathLike
from ..build.construction import add_node, array_of, compute, node, output
from ..build.operands import raw_image, types
from ..control.gating import when

_CONTAINERS = {
    ".mp4": "mp4",
    ".m4v": "mp4",
    ".mov": "mov",
    ".mkv": "matroska",
    ".webm": "webm",
    ".ts": "mpegts",
    ".avi": "avi",
}


def _container(file: Path) -> str:
    if (container := _CONTAINERS.get(file.suffix.lower())) is None:
        raise GraphError(f"cannot tell the kind of video from {str(file)!r}; end it in {one_of(_CONTAINERS)}")
    return container


def _has_packets(port: Port) -> bool:
    """Returns whether the source behind `port` keeps compressed packets that a clip can copy.

    A merge may gain a video during the run, so it passes if it is empty or if any member has packets. Where the
    members come from `sync`, only the first stream keeps them.
    """
    source = port.node.operation
    if isinstance(source, Sync):
        return _has_packets(source.taps[port.output])
    if isinstance(source, Merge):
        members = [streams[port.output]._port for streams in source.members.values()]
        return port.output == 0 and (not members or any(map(_has_packets, members)))
    return isinstance(source, Read) and source.has_packets


def _is_gated(s: Stream) -> bool:
    """Returns whether `s` has passed through a gate such as `when`, which may select one source out of several."""
    return any(gate.node is not s._origin for gate in s._gates)


def _for_encoder(picture: Tensor) -> Tensor:
    """Converts a picture to 4:2:0, which plays everywhere, or to 4:4:4 if a side is odd, which 4:2:0 cannot hold."""
    height, width = picture.spec.height, picture.spec.width
    spec = image_spec(height, width, "i444" if height % 2 or width % 2 else "i420")
    return convert_image(
        picture, replace(spec, matrix=video_matrix(height), aspect=picture.spec.aspect), average_chroma=True
    )


@node
def write_video(
    s: Stream,
    path: PathLike,
    *,
    codec: str | None = None,
    options: Mapping[str, object] | None = None,
    if_exists: Literal["keep", "replace", "error"] = "keep",
) -> Node:
    """Makes a sink that encodes images at their own times, in 8 bits: as H.264, or as VP9 in `.webm`.

    The first frame sets the size and the pixel's aspect ratio, and other frames are scaled to that size.
    An odd size is stored as 4:4:4, which not all players show. Pauses are kept, but a stray time or a clock
    that is set leaves no jump in the file. `codec` names one of FFmpeg's encoders, and `options` go to it.
    An option that it does not have or a value that it refuses is an error as the run starts.

    `if_exists` is as for `write_jsonl`, except that a video cannot be appended to. Several sources need
    `{source}` in the path. With such a field, as in `write_clips`, a name that is taken gets a number
    whatever `if_exists` says. [Output files](outputs.md) has the details.
    """
    file = check.file_path(path)
    container, pattern = _container(file), PathPattern(file)
    check.choice("if_exists", if_exists, ("keep", "replace", "error"))
    source = check.stream(s)._origin.operation
    if isinstance(source, Merge) and len(source.members) > 1 and not pattern.fields and not _is_gated(s):
        raise GraphError(
            f"{len(source.members)} sources cannot share {str(file)!r}; put {{source}} in the path"
        )
    if not isinstance(codec, str | None):
        raise GraphError(f'codec={brief(codec)} is not valid; use the name of an encoder, such as "libx264"')
    encoder = codec or ("libvpx-vp9" if container == "webm" else "libx264")
    settings = check.ffmpeg_options(options)

    def open_writer(output: OutputFile | None = None) -> Sink:
        from ...io.video.encoding import Encoding
        from ...io.video.writer import VideoWriter, VideoWriters

        encoding = Encoding(container, encoder, settings)
        return VideoWriters(pattern, encoding) if output is None else VideoWriter(output, encoding)

    planes = compute(
        _for_encoder, raw_image(s, types("uint8", "uint16")), gives=array_of(np.uint8), device=None
    )
    if pattern.fields:
        return add_node(Write(open_writer, per_source=True), [planes])
    return add_node(Write(open_writer, file, if_exists=if_exists), [planes])


@node
def write_clips(
    video: Stream, trigger: Stream | Param, path: PathLike, *, before: float = 5, after: float = 5
) -> Node:
    """Makes a sink that saves the video from `before` seconds ahead of each event to `after` seconds past it.

    `video` is `n.video` or a `merge` of them, whose packets are copied, not encoded again. So a clip begins at
    a key frame, and holds dropped frames too. An event is a frame whose `trigger` is true, non-zero or
    non-empty, and not skipped. Events whose spans overlap share a clip. `path` may hold `{source}`, `{time}`
    and `{index}`; a name that is taken gets a number. A source whose codec does not fit the path's kind of file
    gets one that fits, usually `.mkv`, with a warning.
    """
    port = check.stream(video, "video")._port
    if not _has_packets(port):
        raise GraphError(
            f"{port.node} has no packets to copy; give n.video or a merge of them, or use write_video"
        )
    for name, seconds in (("before", before), ("after", after)):
        if not isinstance(seconds, Real) or not 0 <= seconds < math.inf:
            raise GraphError(f"{name}={brief(seconds)} is not valid; use a number of seconds, 0 or more")
    file = check.file_path(path)
    container, pattern = _container(file), PathPattern(file)

    def open_writer() -> Sink:
        from ...io.video.clips import ClipSettings, ClipWriter

        return ClipWriter(ClipSettings(pattern, container, float(before), float(after)), port.output)

    each_frame = output(add_node(Control(lambda: lambda _: Datum(True)), origin=video))
    event = when(trigger if isinstance(trigger, Param) else check.stream(trigger, "trigger"), each_frame)
    return add_node(Write(open_writer, reads_packets=True, per_source=True), [each_frame, event], follows=[])


@node
def write_jsonl(
    path: PathLike, streams: Mapping[str, Stream], *, images: bool = True, if_exists: IfExists = "keep"
) -> Node:
    """Makes a sink that writes a line of JSON for each frame.

    A line holds `index`, `time`, `source`, `discontinuity` if that is set, and each named value. No value
    may take one of those four names. A skipped value is null, and a frame whose values are all skipped has
    no line. `images=False` leaves pictures out.

    `if_exists` says what happens to a file that has content. `"keep"` renames it to the first free one of
    `name.1.jsonl`, `name.2.jsonl` and so on, `"replace"` erases it, `"append"` adds to it, and `"error"`
    refuses to run. A file that another run is writing is always refused.
    [Output files](outputs.md) has the details.
    """
    file = check.file_path(path)
    if not isinstance(streams, Mapping) or not streams:
        raise GraphError(f"it takes a path and a dict from names to streams, not {brief(streams)}")
    check.choice("if_exists", if_exists, get_args(IfExists))
    for name, each in streams.items():
        check.stream(each, repr(name))
    check_result_names(streams)
    open_writer = partial(JsonlWriter, names=list(streams), images=images)
    operands = [each._presented() for each in streams.values()]
    sink = Write(open_writer, file, if_exists=if_exists, appends=True, ignores_pictures=not images)
    return add_node(sink, operands, follows=[])


def check_result_names(streams: Mapping[str, Stream]) -> None:
    """Refuses a value that would take the place of one of the frame's own fields in a line of results."""
    for name, each in streams.items():
        if not isinstance(name, str):
            raise GraphError(f"{brief(name)} cannot name a value; use text")
        operation = each._port.node.operation
        is_that_field = isinstance(operation, Control) and operation.frame_field == name
        if name in FRAME_FIELDS and not is_that_field:
            raise GraphError(
                f"{name!r} cannot name a value, since each line has the frame's own {name}; "
                f"give the result another name, such as {'my_' + name!r}"
            )
