"""The sink that encodes video."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

import numpy as np

from ...graph.errors import GraphError, brief
from ...graph.formats import video_matrix
from ...graph.joins import Merge
from ...graph.operations import Write
from ...graph.protocols import Sink
from ...graph.spec import image_spec
from ...graph.stream import Node, Stream
from ...io.naming import PathPattern
from ...io.output_file import OutputFile
from ...ir.tensor import Tensor
from ..algorithms.colour import convert_image
from ..build import checks as check
from ..build.checks import PathLike
from ..build.construction import add_node, array_of, compute, node
from ..build.operands import raw_image, types
from ._containers import container_of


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
    container, pattern = container_of(file), PathPattern(file)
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
