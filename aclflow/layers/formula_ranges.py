"""The range of each element-wise formula's result, given the ranges of its operands."""

from __future__ import annotations

import math
from collections.abc import Callable

from ..ir.intervals import ANYTHING, Interval

_FLOAT_INTEGERS = 1 << 24  # float32 holds every whole number up to this


def _absolute(a: Interval) -> Interval:
    return Interval(max(a.low, -a.high, 0), a.size)


def _maximum(a: Interval, b: Interval) -> Interval:
    return Interval(max(a.low, b.low), max(a.high, b.high))


def _minimum(a: Interval, b: Interval) -> Interval:
    return Interval(min(a.low, b.low), min(a.high, b.high))


def _quotient(a: Interval, b: Interval) -> Interval:
    if b.low > 0 or b.high < 0:
        return Interval.around(*(top / bottom for top in a for bottom in b))
    # A whole divisor is at least 1 in size, or else gives 0.
    return Interval(-a.size, a.size) if isinstance(b.size, int) else ANYTHING


def _remainder(a: Interval, b: Interval) -> Interval:
    return Interval(0 if min(a.low, b.low) >= 0 else -b.size, b.size)


def _power(base: Interval, exponent: Interval) -> Interval:
    is_whole = isinstance(base.size, int)
    if not is_whole or exponent.size > 64 or (exponent.low < 0 and not isinstance(exponent.size, int)):
        return ANYTHING
    most = max(base.size, 1) ** math.ceil(max(exponent.high, 0))
    is_exact = most < (1 << 63 if isinstance(exponent.size, int) else _FLOAT_INTEGERS)
    return Interval(0 if base.low >= 0 else -most, most) if is_exact else ANYTHING


def _bitwise(*operands: Interval) -> Interval:
    span = 1 << max(int(each.size).bit_length() for each in operands)
    return Interval(0 if min(each.low for each in operands) >= 0 else -span, span - 1)


def _masked(a: Interval, b: Interval) -> Interval:
    highs = [each.high for each in (a, b) if each.low >= 0]
    return Interval(0, min(highs)) if highs else _bitwise(a, b)


def _rounded(a: Interval) -> Interval:
    return a if isinstance(a.size, int) else a.plus(Interval(-1, 1))


RANGES: dict[str, Callable[..., Interval]] = {
    "add": Interval.plus,
    "subtract": lambda a, b: a.plus(b.negated()),
    "multiply": Interval.times,
    "divide": _quotient,
    "fmod": _remainder,
    "modulo": _remainder,
    "power": _power,
    "maximum": _maximum,
    "minimum": _minimum,
    "clip": lambda a, low, high: _minimum(_maximum(a, low), high),
    "relu": lambda a: _maximum(a, Interval(0, 0)),
    "leaky relu": lambda a, slope: a.union(a.times(slope)),
    "cast": lambda a: a,
    "select": lambda a, b, _: a.union(b),
    "negative": Interval.negated,
    "abs": _absolute,
    "square": lambda a: _absolute(a).times(_absolute(a)),
    "sqrt": lambda a: Interval(0, math.sqrt(max(a.high, 0)) + 1),
    "log": lambda a: Interval(0, math.log(a.high) + 1) if a.low >= 1 else ANYTHING,
    "and": _masked,
    "or": _bitwise,
    "xor": _bitwise,
    "not": lambda a: _bitwise(a, a.negated(), Interval(-1, 0)),
    **dict.fromkeys(("floor", "ceil", "round"), _rounded),
    **dict.fromkeys(("sigmoid", "hard sigmoid"), lambda *_: Interval(0, 1)),
    **dict.fromkeys(("sign", "tanh", "sin", "cos", "erf"), lambda _: Interval(-1, 1)),
}
