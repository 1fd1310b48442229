"""Functions on pixel expressions, and the conversions between values and stored types."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce

import numpy as np

from ..graph.bounds import Bounds, holds, type_bounds
from ..graph.records import DType
from .expr import (
    BOOL,
    DOUBLE,
    FLOAT,
    INT,
    LONG,
    UINT,
    Expr,
    Operand,
    binary,
    convert,
    function,
    make,
    where,
    wrap,
)

HALF = np.dtype(np.float16)
_LOW_WORD = "low word"


def minimum(first: Operand, *rest: Operand) -> Expr:
    """Returns the smallest value. Devices treat NaN differently, so use `smallest` if a NaN may occur."""
    return reduce(lambda a, b: binary("min", a, b), rest, wrap(first))


def maximum(first: Operand, *rest: Operand) -> Expr:
    """Returns the largest value. Devices treat NaN differently, so use `largest` if a NaN may occur."""
    return reduce(lambda a, b: binary("max", a, b), rest, wrap(first))


def smallest(first: Operand, *rest: Operand) -> Expr:
    """Returns the smallest value, or NaN if any value is NaN. For integers it is the same as `minimum`."""
    return reduce(lambda a, b: binary("smaller", a, b), rest, wrap(first))


def largest(first: Operand, *rest: Operand) -> Expr:
    """Returns the largest value, or NaN if any value is NaN. For integers it is the same as `maximum`."""
    return reduce(lambda a, b: binary("larger", a, b), rest, wrap(first))


def clamp(value: Operand, low: Operand, high: Operand) -> Expr:
    """Returns `value` clamped between `low` and `high`. A NaN becomes `low`."""
    return binary("min", binary("max", value, low), high)


def is_nan(value: Expr) -> Expr:
    return binary("ne", value, value)


def equal(a: Operand, b: Operand) -> Expr:
    """Returns the comparison `a == b` as an expression. The operator `==` on expressions tests their identity."""
    return binary("eq", a, b)


def unequal(a: Operand, b: Operand) -> Expr:
    return binary("ne", a, b)


def total(terms: Iterable[Operand]) -> Expr:
    first, *rest = terms
    return reduce(lambda a, b: a + b, rest, wrap(first))


def weighted_sum(weights: Iterable[float], values: Iterable[Expr]) -> Expr:
    """Returns the sum of the products. Values whose weights are equal in size share one multiplication."""
    groups: dict[float, list[tuple[bool, Expr]]] = {}
    for weight, value in zip(weights, values, strict=True):
        if weight:
            groups.setdefault(abs(weight), []).append((weight < 0, value))
    result = wrap(0)
    for size, group in groups.items():
        added = total([0, *(value for negative, value in group if not negative)])
        taken = total([0, *(value for negative, value in group if negative)])
        result = result + (added - taken) * size
    return result


def sqrt(value: Operand) -> Expr:
    return function("sqrt", value)


def as_float(value: Operand) -> Expr:
    a = wrap(value)
    if a.op == "convert" and a.value == _LOW_WORD:
        return convert(a.args[0], FLOAT)
    return a if a.is_float else convert(a, DOUBLE if a.dtype == LONG else FLOAT)


def low_word(value: Expr, dtype: DType) -> Expr:
    """Returns the low 32 bits of a 64-bit integer, as a stand-in for it in 32-bit arithmetic.

    `as_float` of the stand-in gives the size of the whole number, which lets a caller detect an overflow.
    """
    return make("convert", (value,), dtype, None, _LOW_WORD)


def round_shift(value: Expr, bits: int) -> Expr:
    """Returns `value / 2**bits`, with halves rounded up."""
    return (value + (1 << bits >> 1)) >> bits


def working_type(stored: DType) -> DType:
    """Returns the type in which elements stored as `stored` are computed."""
    if stored.kind == "f":
        return DOUBLE if stored == DOUBLE else FLOAT
    return stored if stored in (UINT, LONG) else INT


def half_value(bits: Expr) -> Expr:
    """Returns the value of the float16 that has these bits."""
    return make("half_value", (bits,), FLOAT)


def half_bits(value: Operand) -> Expr:
    """Returns the bits of the float16 that is nearest to `value`."""
    a = convert(value, FLOAT)
    return a.args[0] if a.op == "half_value" else make("half_bits", (a,), INT, (0, 0xFFFF))


def saturate(value: Operand, dtype: DType, limits: Bounds | None = None) -> Expr:
    """Returns the nearest value that `dtype` holds, within `limits`. Halves round to even, and NaN gives the lowest."""
    a = wrap(value)
    if dtype.kind == "b":
        return convert(convert(a, BOOL), INT)
    if dtype.kind == "f":
        return half_value(half_bits(a)) if dtype == HALF else convert(a, dtype)
    low, high = limits or type_bounds(dtype)
    target = working_type(dtype)
    if a.is_float:
        # float32 cannot hold the largest 32-bit integer, so values beyond it are picked out apart.
        below = float(a.dtype.type(high))
        if below > high:
            below = float(np.nextafter(a.dtype.type(high), 0))
        rounded = function("rint", clamp(a, float(low), below))
        whole = convert(rounded, target, (low, high))
        return whole if below == high else where(a > below, convert(high, target), whole)
    if not holds((low, high), a.bounds):
        own = type_bounds(a.dtype)
        a = clamp(a, convert(max(low, own[0]), a.dtype), convert(min(high, own[1]), a.dtype))
    return convert(a, target)


def wrap_around(value: Expr, dtype: DType) -> Expr:
    """Returns the low bits of an integer, interpreted as `dtype`."""
    low, high = type_bounds(dtype)
    if dtype.itemsize >= 4 or holds((low, high), value.bounds):
        return convert(value, working_type(dtype))
    return convert(((value - low) & (high - low)) + low, INT)
