"""Nodes for element-wise arithmetic and bitwise logic."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial

from ...graph.bounds import type_bounds
from ...graph.stream import Stream
from ...ir.arithmetic import as_float, maximum, minimum
from ...ir.expr import Expr, const, make
from ...ir.settings import real
from ...ir.tensor import Tensor, per_channel
from ..build import checks as check
from ..build.checks import Number, Numbers
from ..build.construction import compute, like, node
from ..build.operands import ANY, values
from ..build.overflow import checked_arithmetic, is_fixed_at
from ._binary import BinaryOperation

_INTEGERS = tuple(dtype for dtype in ANY if dtype.kind != "f")


@node
def add(a: Stream, b: Stream | Numbers, *, overflow: str = "saturate", device: str | None = None) -> Stream:
    """Computes `a + b`, saturated to the type and bit depth of the result.

    With `overflow="wrap"`, a result that does not fit keeps its low bits instead. `b` may be any of these:

    - A stream with the same shape as `a`, or a stream with one number per frame.
    - A number, a number for each channel, or an array.

    The sum of two images has the wider of their types. Otherwise the result has the image's type, and a constant `b` is
    rounded first if the image has an integer type.

    Two single numbers are also combined in the wider of their types. Python numbers, such as the results of `map` and
    `time`, are int64 or float64, so you can subtract Unix times exactly. A single integer, such as a count, produces a
    float when you combine it with a fraction.

    Accuracy: exact, and equals `cv2.add` for 8 and 16-bit integers and float32.
    """
    return BinaryOperation(partial(checked_arithmetic, operator.add, overflow=overflow), overflow).of(
        a, b, device
    )


@node
def subtract(
    a: Stream, b: Stream | Numbers, *, overflow: str = "saturate", device: str | None = None
) -> Stream:
    """Computes `a - b`. The operands, the result type and `overflow` are the same as for `add`.

    Accuracy: exact, and equals `cv2.subtract` for 8 and 16-bit integers and float32.
    """
    return BinaryOperation(partial(checked_arithmetic, operator.sub, overflow=overflow), overflow).of(
        a, b, device
    )


def _distance(p: Expr, q: Expr) -> Expr:
    if p.is_float or q.is_float:
        return abs(p - q)
    larger, smaller = maximum(p, q), minimum(p, q)
    # The range is stated because the compiler cannot prove that this is never negative, and would use wider lanes.
    return make("sub", (larger, smaller), larger.dtype, (0, larger.bounds[1] - smaller.bounds[0]))


def _saturated_distance(p: Expr, q: Expr) -> Expr:
    distance = _distance(p, q)
    if distance.is_float or distance.bounds != type_bounds(distance.dtype):
        return distance
    return maximum(checked_arithmetic(operator.sub, p, q), checked_arithmetic(operator.sub, q, p))


@node
def absdiff(a: Stream, b: Stream | Numbers, *, device: str | None = None) -> Stream:
    """Computes the absolute difference `|a - b|`, saturated. The operands and result type are the same as for `add`.

    Accuracy: exact, and equals `cv2.absdiff` for 8 and 16-bit integers and float32.
    """
    return BinaryOperation(_saturated_distance).of(a, b, device)


@node
def multiply(
    a: Stream,
    b: Stream | Numbers,
    *,
    scale: Number = 1,
    overflow: str = "saturate",
    device: str | None = None,
) -> Stream:
    """Computes `a * b * scale`, with halves rounded to even.

    The operands, the result type and `overflow` are the same as for `add`, except that a constant `b` is not rounded. A
    single-channel image multiplies every channel of the other operand, so `multiply(picture, mask, scale=1 / 255)`
    fades an image by a mask.

    Accuracy: exact for whole numbers with no `scale`; otherwise computed in float32, and within 1 of `cv2.multiply` for
    8 and 16-bit integers.
    """
    check.number("scale", scale)

    def product(p: Expr, q: Expr) -> Expr:
        if is_fixed_at(scale, 1):
            return checked_arithmetic(operator.mul, p, q, overflow)
        unscaled = as_float(p) * as_float(q)
        return unscaled * real(scale, unscaled.dtype)

    return BinaryOperation(product, overflow, fractions=True, masks=True).of(a, b, device)


@node
def add_weighted(
    a: Stream,
    b: Stream | Numbers,
    *,
    alpha: Number = 0.5,
    beta: Number | None = None,
    offset: Number = 0,
    device: str | None = None,
) -> Stream:
    """Computes `a * alpha + b * beta + offset`, rounded and saturated.

    `beta` defaults to `1 - alpha`, which makes a cross-fade. The operands and the result type are the same as for
    `add`.

    Accuracy: within 1 of `cv2.addWeighted` for 8 and 16-bit integers, and within rounding error for float32.
    """
    for name, value in (("alpha", alpha), ("beta", 0 if beta is None else beta), ("offset", offset)):
        check.number(name, value)

    def blend(p: Expr, q: Expr) -> Expr:
        wide = max(as_float(p).dtype, as_float(q).dtype)
        of_b = 1 - real(alpha, wide) if beta is None else real(beta, wide)
        return p * real(alpha, wide) + (as_float(q) * of_b + real(offset, wide))

    return BinaryOperation(blend, fractions=True).of(a, b, device)


def _bitwise(combine: Callable[[Expr, Expr], Expr], a: Stream, b: object, device: str | None) -> Stream:
    return BinaryOperation(combine, "wrap", _INTEGERS, masks=True).of(a, b, device)


@node
def bitwise_and(a: Stream, b: Stream | Numbers, *, device: str | None = None) -> Stream:
    """Computes `a & b` for integers and booleans. The operands and the result type are the same as for `add`.

    A single-channel image applies to every channel of the other operand, so you can use a uint8 mask to cut out part of
    a uint8 colour image.

    Accuracy: equals `cv2.bitwise_and`.
    """
    return _bitwise(operator.and_, a, b, device)


@node
def bitwise_or(a: Stream, b: Stream | Numbers, *, device: str | None = None) -> Stream:
    """Computes `a | b`. The operands are the same as for `bitwise_and`.

    Accuracy: equals `cv2.bitwise_or`.
    """
    return _bitwise(operator.or_, a, b, device)


@node
def bitwise_xor(a: Stream, b: Stream | Numbers, *, device: str | None = None) -> Stream:
    """Computes `a ^ b`. The operands are the same as for `bitwise_and`.

    Accuracy: equals `cv2.bitwise_xor`.
    """
    return _bitwise(operator.xor, a, b, device)


@node
def bitwise_not(s: Stream, *, device: str | None = None) -> Stream:
    """Inverts every bit of integers or booleans. For an image, the result is its negative within its bit depth.

    Accuracy: equals `cv2.bitwise_not` for images that use the full range of their type.
    """

    def define(source: Tensor) -> Tensor:
        low, high = source.spec.limits
        return per_channel(source, lambda c: const(low + high, c.here.dtype) - c.here)

    return compute(define, values(s, _INTEGERS), gives=like(s), device=device)
