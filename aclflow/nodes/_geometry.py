"""Operations that move pixels."""

from __future__ import annotations

from ..graph.arithmetic import clamp
from ..graph.errors import GraphError
from ..graph.expr import Expr, X, Y, uniform
from ..graph.params import Param
from ..graph.settings import whole
from ..graph.spec import MAX_SIDE
from ..graph.stream import Stream
from ..graph.tensor import Tensor, per_channel
from . import _checks as check
from ._build import compute, like, node
from ._checks import Numbers
from ._edges import Edges
from ._operands import ANY, planes

__all__ = ["crop", "fill_border"]


@node
def crop(
    s: Stream, *, x: int | Param = 0, y: int | Param = 0, width: int, height: int, device: str | None = None
) -> Stream:
    """A rectangle of the image, read in place by whatever follows. One that a `Param` moves stops at the edges."""
    width, height = check.fixed("width", width), check.fixed("height", height)
    for name, start in (("x", x), ("y", y)):
        check.number(name, start) if isinstance(start, Param) else check.fixed(name, start, 0)

    def place(start: int | Param, length: int, size: int, spec: object) -> Expr:
        if length + (0 if isinstance(start, Param) else start) > size:
            raise GraphError(f"the {width}x{height} rectangle at x={x}, y={y} does not fit in {spec}")
        if isinstance(start, Param):
            return clamp(whole(start, (0, MAX_SIDE)), 0, uniform(size - length))
        return uniform(int(start))

    def define(source: Tensor) -> Tensor:
        spec = source.spec
        top, left = place(y, height, spec.height, spec), place(x, width, spec.width, spec)
        return per_channel(source, lambda channel: channel.at(Y + top, X + left), spec.resized(height, width))

    return compute(define, planes(s, ANY), gives=like(s), device=device)


@node
def fill_border(
    s: Stream, width: int, border: str = "reflect", value: Numbers = 0, *, device: str | None = None
) -> Stream:
    """The image, or each plane of an NCHW tensor, with `width` more pixels on every side."""
    width, edges = check.fixed("width", width, 0), Edges(border, value)

    def define(source: Tensor) -> Tensor:
        spec, beyond = source.spec, edges.of(source)
        y, x = Y - uniform(width), X - uniform(width)
        larger = spec.resized(spec.height + 2 * width, spec.width + 2 * width)
        return per_channel(source, lambda channel: channel.sample(y, x, beyond, (width, width)), larger)

    return compute(define, planes(s, ANY), gives=like(s), device=device)
