"""Nodes that compute an image's gradients, and their magnitude and direction."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ...graph.errors import GraphError
from ...graph.records import DType
from ...graph.stream import Known, Stream
from ...ir.arithmetic import as_float, maximum, minimum, sqrt
from ...ir.expr import INT, UINT, Expr, convert, function
from ...ir.tensor import Tensor, computed
from ..algorithms.gradient import GradientFilter, direction, gradients, sobel_filter
from ..build import checks as check
from ..build.borders import BorderOptions
from ..build.checks import Numbers
from ..build.construction import array_of, compute, compute_many, like, node
from ..build.operands import FLOATS, matching, planes, types, values

_GRADIENTS = (*types("int16", "int32"), *FLOATS)
_SCHARR = GradientFilter((3, 10, 3), (-1, 0, 1))
_TURNS = {"radians": math.tau, "degrees": 360.0, "byte": 256.0}


def _gradient_node(
    s: Stream, taps: GradientFilter, borders: BorderOptions, device: str | None
) -> tuple[Stream, Stream]:
    def define(source: Tensor) -> list[Tensor]:
        spec = source.spec.typed(taps.result_type(source.spec.dtype))
        return [computed(spec, each) for each in gradients(source, taps, borders.for_tensor(source))]

    operand = planes(s)
    known = array_of(None if s._known.dtype is None else taps.result_type(s._known.dtype))
    dx, dy = compute_many(define, operand, gives=[known, known], device=device)
    return dx, dy


@node
def sobel(
    s: Stream, size: int = 3, *, border: str = "reflect", value: Numbers = 0, device: str | None = None
) -> tuple[Stream, Stream]:
    """Computes the horizontal and vertical gradients with the Sobel filter, and returns `dx, dy`.

    `dx` is positive where the image gets brighter to the right, and `dy` where it gets brighter downwards. `size` is 3,
    5 or 7. The gradients are not scaled. They are int16 for 8-bit images, int32 for 16-bit images or a `size` of 7, and
    floats for float images.

    Accuracy: equals `cv2.Sobel` for integers; for floats, within 1e-5 of the largest result.
    """
    taps = sobel_filter(check.fixed("size", size, 3, 7, odd=True))
    return _gradient_node(s, taps, BorderOptions(border, value), device)


@node
def scharr(
    s: Stream, *, border: str = "reflect", value: Numbers = 0, device: str | None = None
) -> tuple[Stream, Stream]:
    """Computes the gradients `dx, dy` with the 3 by 3 Scharr filter, which measures direction better than Sobel's.

    The signs and types of the results are the same as for `sobel`.

    Accuracy: equals `cv2.Scharr` for integers; for floats, within 1e-5 of the largest result.
    """
    return _gradient_node(s, _SCHARR, BorderOptions(border, value), device)


@node
def derivative(
    s: Stream, *, border: str = "reflect", value: Numbers = 0, device: str | None = None
) -> tuple[Stream, Stream]:
    """Computes the gradients `dx, dy` without smoothing, as the next pixel minus the previous pixel.

    The types of the results are the same as for `sobel`.

    Accuracy: equals `cv2.Sobel` with `ksize=1`.
    """
    return _gradient_node(s, GradientFilter((1,), (-1, 0, 1)), BorderOptions(border, value), device)


def _pairs(dx: Tensor, dy: Tensor) -> Iterator[tuple[Expr, Expr]]:
    if dx.spec.dtype != dy.spec.dtype:
        raise GraphError(f"dx and dy must have the same type, and are {dx.spec} and {dy.spec}")
    return zip((channel.here for channel in dx.channels), matching(dx, dy), strict=True)


def _size(value: Expr) -> Expr:
    """Returns `|value|`, in a type that also holds the sum of two such values."""
    if value.is_float or max(map(abs, value.bounds)) < 1 << 30:
        return abs(value)
    return convert(abs(maximum(value, 1 - (1 << 31))), UINT)


def _length(dx: Expr, dy: Expr, dtype: DType) -> Expr:
    """Returns the Euclidean length. For int16 it is exactly the nearest integer, however a device rounds a root."""
    if dtype != np.int16:
        return sqrt(as_float(dx) ** 2 + as_float(dy) ** 2)
    square = minimum(abs(dx), 32767) ** 2 + minimum(abs(dy), 32767) ** 2
    guess = convert(function("floor", sqrt(square)), INT, (0, math.isqrt(square.bounds[1]) + 1))
    return guess + (guess * guess + guess < square)


@node
def magnitude(dx: Stream, dy: Stream, norm: str = "l2", *, device: str | None = None) -> Stream:
    """Computes the length of a gradient, rounded and saturated to the type of `dx`.

    `norm` is `"l2"` for the Euclidean length, or `"l1"` for `|dx| + |dy|`. `dx` and `dy` must both be int16, int32 or
    floats.

    Accuracy: the nearest integer for int16. Otherwise within 1 part in 100,000 of `cv2.magnitude` before rounding.
    """
    check.choice("norm", norm, ("l1", "l2"))

    def define(first: Tensor, second: Tensor) -> Tensor:
        pairs = _pairs(first, second)
        lengths = [_length(a, b, first.spec.dtype) if norm == "l2" else _size(a) + _size(b) for a, b in pairs]
        return computed(first.spec, lengths)

    return compute(define, values(dx, _GRADIENTS), values(dy, _GRADIENTS), gives=like(dx), device=device)


@node
def phase(
    dx: Stream, dy: Stream, *, unit: str = "radians", signed: bool = True, device: str | None = None
) -> Stream:
    """Computes the direction of a gradient.

    The angle is 0 where the gradient points right or is zero, and a quarter turn where it points down. It is always
    less than a full turn. With `signed=False`, opposite directions get the same angle, which is less than half a turn.

    With a `unit` of `"radians"` or `"degrees"`, the result is float32. With `"byte"`, it is uint8 in 256ths of a turn.
    `dx` and `dy` must both be int16, int32 or floats.

    Accuracy: within 1e-5 radians of the true angle before any rounding, and 1e-3 of `cv2.phase`.
    """
    turn = _TURNS[check.choice("unit", unit, _TURNS)]
    dtype = np.dtype(np.uint8 if unit == "byte" else np.float32)

    def define(first: Tensor, second: Tensor) -> Tensor:
        angles = [direction(a, b, turn, signed=signed) for a, b in _pairs(first, second)]
        if unit == "byte":
            angles = [
                convert(maximum(angle + 0.5, 0), INT, (0, 256)) & (255 if signed else 127) for angle in angles
            ]
        return computed(first.spec.typed(dtype), angles)

    operands = values(dx, _GRADIENTS), values(dy, _GRADIENTS)
    return compute(define, *operands, gives=Known(dx._known.kind, dtype), device=device)
