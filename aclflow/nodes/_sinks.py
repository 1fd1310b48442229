"""Where results go."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from numbers import Real
from pathlib import Path

import numpy as np

from ..graph.datum import Datum
from ..graph.errors import GraphError, brief, one_of
from ..graph.formats import video_matrix
from ..graph.joins import Merge, Sync
from ..graph.operations import Control, Sink, Source, Writer
from ..graph.params import Param
from ..graph.spec import image_spec
from ..graph.stream import Node, Port, Stream
from ..graph.tensor import Tensor
from ..io.jsonl import JsonlWriter
from ..io.naming import PathPattern
from ..io.output_file import OutputFile
from ._flow import when
from ._parts import checks as check
from ._parts.build import add_node, array_of, compute, node, output
from ._parts.checks import PathLike
from ._parts.colour import recoded
from ._parts.operands import raw_image, types

_CONTAINERS = {
    ".mp4": "mp4",
    ".m4v": "mp4",
    ".mov": "mov",
    ".mkv": "matroska",
    ".webm": "webm",
    ".ts": "mpegts",
    ".avi": "avi",
}
_LINE_FIELDS = ("index", "time", "source")


def _container(file: Path) -> str:
    if (container := _CONTAINERS.get(file.suffix.lower())) is None:
        raise GraphError(f"cannot tell the kind of video from {str(file)!r}; end it in {one_of(_CONTAINERS)}")
    return container


def _has_packets(port: Port) -> bool:
    """A merge may gain a video later, so one member is enough. Of a merged `sync`, only the leader keeps them."""
    source = port.node.operation
    if isinstance(source, Sync):
        return _has_packets(source.taps[port.output])
    if isinstance(source, Merge):
        members = [streams[port.output]._port for streams in source.members.values()]
        return port.output == 0 and (not members or any(map(_has_packets, members)))
    return port.node.name == "video" and isinstance(source, Source)


def _is_gated(s: Stream) -> bool:
    """Whether `when` may have picked one source out of several."""
    return any(gate.node is not s._origin for gate in s._gates)


def _for_encoder(picture: Tensor) -> Tensor:
    """4:2:0 plays everywhere, but only 4:4:4 keeps an odd size."""
    height, width = picture.spec.height, picture.spec.width
    spec = image_spec(height, width, "i444" if height % 2 or width % 2 else "i420")
    return recoded(picture, replace(spec, matrix=video_matrix(height)), average_chroma=True)


@node
def write_video(
    s: Stream, path: PathLike, *, codec: str | None = None, options: Mapping[str, object] | None = None
) -> Node:
    """A sink that encodes images at their own times, in 8 bits: as H.264, or as VP9 in `.webm`.

    The first frame sets the size, and others are scaled to it. An odd size is stored as 4:4:4, which not
    all players show. `codec` and `options` go to FFmpeg. Several sources need `{source}` in the path; with
    such a field, as in `write_clips`, no file is ever overwritten.
    """
    file = check.file_path(path)
    container, pattern = _container(file), PathPattern(file)
    source = check.stream(s)._origin.operation
    if isinstance(source, Merge) and len(source.members) > 1 and not pattern.fields and not _is_gated(s):
        raise GraphError(
            f"{len(source.members)} sources cannot share {str(file)!r}; put {{source}} in the path"
        )
    if not isinstance(codec, str | None):
        raise GraphError(f'codec={brief(codec)} is not valid; use the name of an encoder, such as "libx264"')
    encoder = codec or ("libvpx-vp9" if container == "webm" else "libx264")
    settings = check.ffmpeg_options(options)

    def open_writer(output: OutputFile | None = None) -> Writer:
        from ..io.video_writer import VideoWriter, VideoWriters

        if output:
            output.close()

        start = partial(VideoWriter, container=container, codec=encoder, options=settings)
        return VideoWriters(pattern, start) if pattern.fields else start(file)

    planes = compute(
        _for_encoder, raw_image(s, types("uint8", "uint16")), gives=array_of(np.uint8), device=None
    )
    return add_node(Sink(open_writer, None if pattern.fields else file), [planes])


@node
def write_clips(
    video: Stream, trigger: Stream | Param, path: PathLike, *, before: float = 5, after: float = 5
) -> Node:
    """A sink that saves the video from `before` seconds ahead of each event to `after` seconds past it.

    `video` is `n.video` or a `merge` of them, whose packets are copied, not encoded again. So a clip begins at
    a key frame, and holds dropped frames too. An event is a frame whose `trigger` is true, non-zero or
    non-empty, and not skipped. Events whose spans overlap share a clip. `path` may hold `{source}`, `{time}`
    and `{index}`; a name that is taken gets a number.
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

    def open_writer() -> Writer:
        from ..io.clips import ClipRule, ClipWriter

        return ClipWriter(ClipRule(pattern, container, float(before), float(after)), port.output)

    each_frame = output(add_node(Control(lambda: lambda _: Datum(True)), origin=video))
    event = when(trigger if isinstance(trigger, Param) else check.stream(trigger, "trigger"), each_frame)
    return add_node(Sink(open_writer), [each_frame, event], follows=[])


@node
def write_jsonl(path: PathLike, streams: Mapping[str, Stream], *, images: bool = True) -> Node:
    """A sink that writes a line of JSON for each frame: `index`, `time`, `source`, and each named value.

    A skipped value is null, and a frame with nothing else has no line. `images=False` leaves pictures out.
    """
    file = check.file_path(path)
    if not isinstance(streams, Mapping) or not streams:
        raise GraphError(f"it takes a path and a dict from names to streams, not {brief(streams)}")
    for name, each in streams.items():
        own_field = check.stream(each, repr(name))._port.node.name == name  # n.time(s) is the line's `time`
        if not isinstance(name, str) or (name in _LINE_FIELDS and not own_field):
            raise GraphError(f"{brief(name)} cannot name a value; use any text but {one_of(_LINE_FIELDS)}")
    names, operands = list(streams), [each._presented() for each in streams.values()]
    open_writer = partial(JsonlWriter, names=names, images=images)
    return add_node(Sink(open_writer, file, appends=True), operands, follows=[])
