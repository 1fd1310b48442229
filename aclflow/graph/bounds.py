"""Interval arithmetic. Knowing a value's range lets a kernel use the narrowest type that holds it."""

from __future__ import annotations

from functools import cache

import numpy as np

from .records import DType

Bounds = tuple[int, int]
_NARROWEST_FIRST = [np.dtype(name) for name in ("u1", "i1", "i2", "u2", "i4", "u4", "i8", "u8")]


@cache
def type_bounds(dtype: DType) -> Bounds:
    """Returns the range of an integer or boolean type. Floats have none, which is written (0, 0)."""
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (0, 1) if dtype.kind == "b" else (0, 0)


def holds(outer: Bounds, inner: Bounds) -> bool:
    """Returns whether the range `outer` contains the range `inner`."""
    return outer[0] <= inner[0] and inner[1] <= outer[1]


def hull(*intervals: Bounds) -> Bounds:
    """Returns the smallest range that contains all of `intervals`."""
    return min(low for low, _ in intervals), max(high for _, high in intervals)


def narrowest(bounds: Bounds) -> DType:
    """Returns the smallest integer type that can hold every value in `bounds`."""
    return next(dtype for dtype in _NARROWEST_FIRST if holds(type_bounds(dtype), bounds))


def _extremes(*values: int) -> Bounds:
    return min(values), max(values)


def integer_bounds(op: str, a: Bounds, b: Bounds) -> Bounds:
    """Returns the range of `a op b` in unlimited precision. `div` and `mod` require a >= 0 and b > 0."""
    match op:
        case "add":
            return a[0] + b[0], a[1] + b[1]
        case "sub":
            return a[0] - b[1], a[1] - b[0]
        case "mul":
            return _extremes(*(i * j for i in a for j in b))
        case "div":
            return a[0] // b[1], a[1] // b[0]
        case "mod":
            return 0, min(a[1], b[1] - 1)
        case "min":
            return min(a[0], b[0]), min(a[1], b[1])
        case "max":
            return max(a[0], b[0]), max(a[1], b[1])
        case "shl":
            return _extremes(*(i << j for i in a for j in b))
        case "shr":
            return _extremes(*(i >> j for i in a for j in b))
        case "and" if a[0] >= 0 or b[0] >= 0:
            return 0, min(high for low, high in (a, b) if low >= 0)
        case _:
            span = 1 << max(value.bit_length() for value in (*a, *b))
            return (0 if a[0] >= 0 and b[0] >= 0 else -span), span - 1
