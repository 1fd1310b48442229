"""Derivatives, and what is made from them."""

from __future__ import annotations

import math

import numpy as np

from ..graph.arithmetic import as_float, minimum, sqrt
from ..graph.errors import GraphError
from ..graph.expr import INT, Expr, convert, function
from ..graph.records import DType
from ..graph.stream import Stream
from ..graph.tensor import Tensor, computed
from . import _checks as check
from ._build import array_of, compute, compute_many, like, node
from ._checks import Numbers
from ._edges import Edges
from ._operands import FLOATS, planes, types, values
from ._pixels import matching
from ._separable import separable, weighted

__all__ = ["magnitude", "sobel"]


def _gradient_type(dtype: DType, size: int) -> DType:
    if dtype.kind == "f":
        return np.promote_types(dtype, np.float32)
    return np.dtype(np.int16 if dtype.itemsize == 1 and size <= 5 else np.int32)


@node
def sobel(
    s: Stream, size: int = 3, *, border: str = "reflect", value: Numbers = 0, device: str | None = None
) -> tuple[Stream, Stream]:
    """The gradients `dx, dy`: int16 for 8-bit images, int32 where that could overflow, and floats for floats."""
    size, edges = check.fixed("size", size, 3, 7, odd=True), Edges(border, value)
    smooth = weighted([math.comb(size - 1, k) for k in range(size)])
    slope = weighted(np.convolve([math.comb(size - 2, k) for k in range(size - 1)], [-1, 1]).tolist())

    def define(source: Tensor) -> list[Tensor]:
        spec, beyond = source.spec.typed(_gradient_type(source.spec.dtype, size)), edges.of(source)
        return [
            computed(spec, separable(source, *passes, beyond))
            for passes in ((smooth, slope), (slope, smooth))
        ]

    operand = planes(s)
    known = array_of(None if s._known.dtype is None else _gradient_type(s._known.dtype, size))
    dx, dy = compute_many(define, operand, gives=[known, known], device=device)
    return dx, dy


def _length(dx: Expr, dy: Expr) -> Expr:
    """For 16 bits, the nearest integer exactly, however a device's square root rounds."""
    if dx.is_float or max(abs(dx).bounds[1], abs(dy).bounds[1]) > 1 << 15:
        return sqrt(as_float(dx) ** 2 + as_float(dy) ** 2)
    square = minimum(abs(dx), 32767) ** 2 + minimum(abs(dy), 32767) ** 2
    guess = convert(function("floor", sqrt(square)), INT, (0, math.isqrt(square.bounds[1]) + 1))
    return guess + (guess * guess + guess < square)


@node
def magnitude(dx: Stream, dy: Stream, norm: str = "l2", *, device: str | None = None) -> Stream:
    """The length of a gradient, `l2` or `l1`, rounded and saturated to the type of `dx`."""
    check.choice("norm", norm, ("l1", "l2"))
    dtypes = (*types("int16", "int32"), *FLOATS)

    def define(first: Tensor, second: Tensor) -> Tensor:
        if first.spec.dtype != second.spec.dtype:
            raise GraphError(f"dx and dy must have the same type, and are {first.spec} and {second.spec}")
        pairs = zip((channel.here for channel in first.channels), matching(first, second), strict=True)
        return computed(first.spec, [_length(a, b) if norm == "l2" else abs(a) + abs(b) for a, b in pairs])

    return compute(define, values(dx, dtypes), values(dy, dtypes), gives=like(dx), device=device)
