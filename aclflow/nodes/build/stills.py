"""Converts pictures to the channels and the depth that a kind of image file can hold."""

from __future__ import annotations

from ...graph.errors import GraphError
from ...graph.formats import Coding
from ...graph.stream import Stream
from ...io.images.writing import ImageEncoding
from ...ir.tensor import Tensor
from ..algorithms.colour import is_colour_video, to_coding
from .construction import array_of, compute
from .operands import raw_image, types


def for_encoding(s: Stream, encoding: ImageEncoding) -> Stream:
    """Returns `s` as gray, RGB or RGBA in 8 or 16 bits. Colour video has 8 bits, as it does everywhere."""

    def define(picture: Tensor) -> Tensor:
        spec = picture.spec
        if spec.format is None:
            raise GraphError(f"{spec} has no pixel format; give one with format= where it enters the graph")
        has_alpha = encoding.has_alpha and spec.format in ("rgba", "bgra")
        is_deep = encoding.is_deep and spec.dtype == "uint16" and not is_colour_video(spec)
        format = "gray" if spec.family == "gray" and encoding.has_gray else "rgba" if has_alpha else "rgb"
        return to_coding(picture, Coding(format, 16 if is_deep else 8))

    return compute(define, raw_image(s, types("uint8", "uint16")), gives=array_of(), device=None)
