"""Requantization in integer arithmetic, with the results of gemmlowp's output stages, bit for bit.

A *fixed-point multiplier* is an int32 that stands for itself over 2**31. No step needs more than 32 bits.
"""

from __future__ import annotations

import numpy as np

from ..graph.records import Array
from ..ir.arithmetic import clamp, maximum
from ..ir.expr import INT, UINT, Expr, convert, where
from .pointwise import elementwise

MAX_SHIFT = 31
_INT32 = np.iinfo(np.int32)


def multiplier_and_shift(scale: Array) -> tuple[Array, Array]:
    """Returns the fixed-point multipliers and the shifts to the right that come nearest to positive `scale`s."""
    fraction, exponent = np.frexp(scale.astype(np.float64))
    multiplier = np.floor(fraction * 2.0**31 + 0.5)
    carries = multiplier == 2.0**31
    multiplier, shift = np.where(carries, 2.0**30, multiplier), -(exponent + carries)
    return np.where(shift > MAX_SHIFT, 0, multiplier).astype(INT), np.minimum(shift, MAX_SHIFT).astype(INT)


def _high_product(x: Expr, multiplier: Expr) -> Expr:
    """Returns `x * multiplier / 2**31` with halves rounded up, from the products of their 16-bit halves."""
    (x_high, x_low), (high, low) = ((each >> 16, each & 0xFFFF) for each in (x, multiplier))
    first, second = x_high * low, x_low * high
    lowest = convert(convert(x_low, UINT) * convert(low, UINT) >> 16, INT)
    carry = ((first & 0x7FFF) + (second & 0x7FFF) + lowest + (1 << 14)) >> 15
    return x_high * high * 2 + (first >> 15) + (second >> 15) + carry


def _rounding_shift(x: Expr, shift: Expr) -> Expr:
    """Returns `x / 2**shift`, with halves rounded away from zero."""
    mask = ~(-1 << shift)
    return (x >> shift) + where((x & mask) > (mask >> 1) + where(x < 0, 1, 0), 1, 0)


def _saturating_shift(x: Expr, shift: Expr) -> Expr:
    """Returns `x * 2**shift`, or the nearest int32."""
    shifted = x << shift
    return where((shifted >> shift) ^ x, (x >> 31) ^ _INT32.max, shifted)


@elementwise(name="fixed-point multiply")
def fixed_point_multiply(x: Expr, multiplier: Expr, shift: Expr) -> Expr:
    """Returns `x` times a fixed-point multiplier, over `2**shift`. A negative shift is made first, to keep all bits."""
    return _rounding_shift(
        _high_product(_saturating_shift(x, maximum(-shift, 0)), multiplier), maximum(shift, 0)
    )


@elementwise
def rounding_scale(x: Expr, multiplier: Expr, shift: Expr) -> Expr:
    return _rounding_shift(x * multiplier, shift)


@elementwise
def flooring_scale(x: Expr, multiplier: Expr, shift: Expr) -> Expr:
    return x * multiplier >> shift


@elementwise(name="saturate")
def offset_within(x: Expr, offset: Expr, low: Expr, high: Expr) -> Expr:
    """Returns `x + offset` held between two limits, without overflow if all but `x` have at most 16 bits."""
    return clamp(x, low - offset, high - offset) + offset
