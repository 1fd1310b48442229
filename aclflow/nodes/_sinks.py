"""Where results go."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..graph.errors import GraphError, brief, one_of
from ..graph.formats import video_matrix
from ..graph.operations import Sink, Writer
from ..graph.spec import image_spec
from ..graph.stream import Node, Stream
from ..graph.tensor import Tensor
from ..io.jsonl import JsonlWriter
from . import _checks as check
from ._build import add_node, array_of, compute, node
from ._checks import PathLike
from ._colour import recoded
from ._operands import raw_image, types

__all__ = ["write_jsonl", "write_video"]

_CONTAINERS = {
    ".mp4": "mp4",
    ".m4v": "mp4",
    ".mov": "mov",
    ".mkv": "matroska",
    ".webm": "webm",
    ".ts": "mpegts",
}
_CONTAINERS |= {".avi": "avi"}
_LINE_FIELDS = ("index", "time", "source")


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
    all players show. `codec` and `options` go to FFmpeg.
    """
    file = check.file_path(path)
    container = _CONTAINERS.get(file.suffix.lower())
    if container is None:
        raise GraphError(f"cannot tell the kind of video from {str(file)!r}; end it in {one_of(_CONTAINERS)}")
    encoder = codec or ("libvpx-vp9" if container == "webm" else "libx264")
    settings = {key: str(value) for key, value in (options or {}).items()}

    def open_writer() -> Writer:
        from ..io.video_writer import VideoWriter

        return VideoWriter(file, container, encoder, settings)

    planes = compute(
        _for_encoder, raw_image(s, types("uint8", "uint16")), gives=array_of(np.uint8), device=None
    )
    return add_node(Sink(open_writer, file), [planes])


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
    return add_node(Sink(lambda: JsonlWriter(file, names, images=images), file), operands, follows=[])
