"""Computes the position and scale of an image within a network's input."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...graph.errors import GraphError, brief
from ...graph.operations import Control
from ...graph.records import Array
from ...graph.spec import Spec, describe, plain_spec
from ...graph.stream import Stream
from ...graph.values import Datum, FrameInfo
from ...ir.operations import Compute, Network
from ...ir.settings import table
from ...ir.tensor import Tensor
from ..build import checks as check
from ..build.construction import StreamOperand, add_node, array_of, compute, gated_by, output

FITS = ("pad", "stretch", "crop")
GEOMETRY = plain_spec((8,), np.float32)


@dataclass(frozen=True)
class LetterboxFit:
    """The size of a network's input, and how an image is fitted to it: "pad", "stretch" or "crop"."""

    width: int
    height: int
    fit: str

    @classmethod
    def checked(cls, width: int, height: int, fit: str) -> LetterboxFit:
        return cls(check.fixed("width", width), check.fixed("height", height), check.choice("fit", fit, FITS))

    def spans(self, source: Spec) -> list[tuple[int, int]]:
        """Returns the start and the length of the resized image within the input, first across and then down."""
        sides = (self.width, source.width * float(source.aspect)), (self.height, source.height)
        scale = (min if self.fit == "pad" else max)(room / size for room, size in sides)
        sizes = [room if self.fit == "stretch" else max(1, round(size * scale)) for room, size in sides]
        return [(int((room - size) / 2), size) for (room, _), size in zip(sides, sizes, strict=True)]

    def geometry(self, source: Spec) -> Array:
        """Returns the eight numbers that `letterbox` gives as its `geometry`."""
        (left, across), (top, down) = self.spans(source)
        scales = across / source.width, down / source.height
        return np.array(
            [*scales, left, top, source.width, source.height, self.width, self.height], np.float32
        )

    def table(self, source: Tensor) -> Tensor:
        return table(self.geometry, source.spec)


def geometry_stream(s: Stream, fitting: LetterboxFit, device: str | None) -> Stream:
    """Returns the stream of the geometry of `s`. It is computed where `s` was made, so no pixels are transferred."""

    def step(_: FrameInfo, picture: Datum, fitting: Datum) -> Datum:
        if not ((picture.spec and picture.spec.shape) or isinstance(picture.data, np.ndarray)):
            raise GraphError(f"it takes an image, not {brief(picture.data)}")
        spec = picture.spec or describe(picture.data.shape, picture.data.dtype)
        return Datum(fitting.data.geometry(spec), GEOMETRY)

    if isinstance(s._port.node.operation, Compute | Network):
        return compute(
            lambda t, f: f.table(t), s, fitting, gives=array_of(np.float32), device=device, name="letterbox"
        )
    on_host = Control(lambda: step, reads=lambda *_: ())
    return output(add_node(on_host, [s, fitting], name="letterbox"), array_of(np.float32))


def geometry_operand(geometry: Stream) -> StreamOperand:
    """Returns the operand through which a node reads a geometry stream.

    If the stream comes straight from `letterbox`, the operand is the image instead. Its size is known when the
    node is compiled, so the geometry becomes a constant and needs no upload for each frame.
    """
    match geometry._port.node.operands:
        case (Stream() as picture, LetterboxFit() as fitting):
            return StreamOperand(gated_by(picture, geometry), fitting.table)
    return StreamOperand(geometry, lambda tensor: tensor)
