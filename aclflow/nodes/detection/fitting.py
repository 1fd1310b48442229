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

FITS = ("pad", "corner", "stretch", "crop")
FILTERS = ("bilinear", "bicubic")
GEOMETRY = plain_spec((8,), np.float32)


@dataclass(frozen=True)
class LetterboxFit:
    """The size of a network's input, and how an image is fitted to it, which is one of `FITS`.

    A centre crop then keeps the fractions `kept` of the fitted image's width and height. `antialias` is one of
    `FILTERS`, or None for OpenCV's bilinear resizing.
    """

    width: int
    height: int
    fit: str
    antialias: str | None = None
    kept: tuple[float, float] = (1, 1)

    @classmethod
    def checked(cls, width: int, height: int, fit: str, antialias: bool | str | None = None) -> LetterboxFit:
        return cls(
            check.fixed("width", width),
            check.fixed("height", height),
            check.choice("fit", fit, FITS),
            filter_named(antialias),
        )

    @property
    def size(self) -> tuple[int, int] | None:
        """The width and height of the input, or None if they depend on the image."""
        return self.width, self.height

    def for_source(self, source: Spec) -> LetterboxFit:
        """Returns the fit that applies to an image, which has a size."""
        return self

    def spans(self, source: Spec) -> list[tuple[int, int]]:
        """Returns the start and the length of the resized image within the input, first across and then down."""
        sides, shown = (self.width, self.height), (source.width * float(source.aspect), source.height)
        rooms = [int(side / share + 1e-6) for side, share in zip(sides, self.kept, strict=True)]
        scale = (max if self.fit == "crop" else min)(
            room / size for room, size in zip(rooms, shown, strict=True)
        )
        # Before a centre crop, the libraries that use Pillow's filters round the longer side down.
        truncates = self.fit == "crop" and self.antialias is not None
        sizes = [max(1, int(size * scale + 1e-6) if truncates else round(size * scale)) for size in shown]
        sizes = rooms if self.fit == "stretch" else sizes
        return [
            (0 if self.fit == "corner" else int((side - size) / 2), size)
            for side, size in zip(sides, sizes, strict=True)
        ]

    def geometry(self, source: Spec) -> Array:
        """Returns the eight numbers that `letterbox` gives as its `geometry`."""
        fitting = self.for_source(source)
        (left, across), (top, down) = fitting.spans(source)
        scales = across / source.width, down / source.height
        return np.array(
            [*scales, left, top, source.width, source.height, fitting.width, fitting.height], np.float32
        )

    def table(self, source: Tensor) -> Tensor:
        return table(self.geometry, source.spec)


@dataclass(frozen=True)
class ProportionalFit(LetterboxFit):
    """A fit in which the input has the image's proportions, as DETR's does.

    Its shorter side is `height`, unless the longer one would then exceed `width`. Both are rounded down to a
    multiple of `step`.
    """

    step: int = 1

    @property
    def size(self) -> None:
        return None

    def for_source(self, source: Spec) -> LetterboxFit:
        shown = source.width * float(source.aspect), source.height
        shorter = min(self.height, self.width * min(shown) / max(shown))
        sides = [round(shorter) if side == min(shown) else int(shorter * side / min(shown)) for side in shown]
        width, height = (max(self.step, side - side % self.step) for side in sides)
        return LetterboxFit(width, height, "stretch", self.antialias)


def filter_named(antialias: bool | str | None) -> str | None:
    """Returns the one of `FILTERS` that a user's `antialias=` asks for, or None."""
    if antialias is None or isinstance(antialias, bool):
        return FILTERS[0] if antialias else None
    return check.choice("antialias", antialias, FILTERS)


def geometry_stream(s: Stream, fitting: LetterboxFit, device: str | None, name: str = "letterbox") -> Stream:
    """Returns the stream of the geometry of `s`. It is computed where `s` was made, so no pixels are transferred."""

    def step(_: FrameInfo, picture: Datum, fitting: Datum) -> Datum:
        if not ((picture.spec and picture.spec.shape) or isinstance(picture.data, np.ndarray)):
            raise GraphError(f"it takes an image, not {brief(picture.data)}")
        spec = picture.spec or describe(picture.data.shape, picture.data.dtype)
        numbers = fitting.data.geometry(spec)
        return Datum(numbers, GEOMETRY if numbers.ndim == 1 else plain_spec(numbers.shape, np.float32))

    if isinstance(s._port.node.operation, Compute | Network):
        return compute(
            lambda t, f: f.table(t), s, fitting, gives=array_of(np.float32), device=device, name=name
        )
    on_host = Control(lambda: step, reads=lambda *_: ())
    return output(add_node(on_host, [s, fitting], name=name), array_of(np.float32))


def refuse_tiles(geometry: Stream | None) -> None:
    if geometry is not None and geometry._port.node.name == "tiles":
        raise GraphError("only n.detections joins the results of n.tiles; use n.letterbox for this node")


def geometry_operand(geometry: Stream, *, takes_tiles: bool = False) -> StreamOperand:
    """Returns the operand through which a node reads a geometry stream.

    If the stream comes straight from `letterbox`, the operand is the image instead. Its size is known when the
    node is compiled, so the geometry becomes a constant and needs no upload for each frame.
    """
    match geometry._port.node.operands:
        case (Stream() as picture, LetterboxFit() as fitting):
            if not takes_tiles:
                refuse_tiles(geometry)
            return StreamOperand(gated_by(picture, geometry), fitting.table)
    return StreamOperand(geometry, lambda tensor: tensor)
