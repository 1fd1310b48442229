"""Interval arithmetic on expressions: the range of a result, given the ranges of the variables.

`Expr.bounds` follows from the types alone, and only for integers. These ranges follow from a network's actual values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from .expr import Expr, walk
from .intervals import ANYTHING, Interval

_FLOAT_INTEGERS = 1 << 24  # float32 holds every whole number up to this
_LARGEST_EXPONENT = 700  # `math.exp` overflows a little above this


def _is_whole(a: Interval) -> bool:
    """Returns whether the values are known to be whole numbers, which is when the ends are Python integers."""
    return isinstance(a.size, int)


def _absolute(a: Interval) -> Interval:
    return Interval(max(a.low, -a.high, 0), a.size)


def _maximum(a: Interval, b: Interval) -> Interval:
    return Interval(max(a.low, b.low), max(a.high, b.high))


def _minimum(a: Interval, b: Interval) -> Interval:
    return Interval(min(a.low, b.low), min(a.high, b.high))


def _quotient(a: Interval, b: Interval) -> Interval:
    if b.low > 0 or b.high < 0:
        return Interval.around(*(top / bottom for top in a for bottom in b))
    return ANYTHING


def _integer_quotient(a: Interval, b: Interval) -> Interval:
    # A whole divisor is at least 1 in size, or else gives 0.
    return _quotient(a, b) if b.low > 0 or b.high < 0 else Interval(-a.size, a.size)


def _remainder(a: Interval, b: Interval) -> Interval:
    return Interval(0 if min(a.low, b.low) >= 0 else -b.size, b.size)


def _power(base: Interval, exponent: Interval) -> Interval:
    if not _is_whole(base) or exponent.size > 64 or (exponent.low < 0 and not _is_whole(exponent)):
        return ANYTHING
    most = max(base.size, 1) ** math.ceil(max(exponent.high, 0))
    is_exact = most < (1 << 63 if _is_whole(exponent) else _FLOAT_INTEGERS)
    return Interval(0 if base.low >= 0 else -most, most) if is_exact else ANYTHING


def _bitwise(a: Interval, b: Interval) -> Interval:
    span = 1 << int(max(a.size, b.size)).bit_length()
    return Interval(0 if min(a.low, b.low) >= 0 else -span, span - 1)


def _masked(a: Interval, b: Interval) -> Interval:
    highs = [each.high for each in (a, b) if each.low >= 0]
    return Interval(0, min(highs)) if highs else _bitwise(a, b)


# The keys are operations of `Expr` and functions of the math library. Any other may give any value of its type.
_RULES: dict[str, Callable[..., Interval]] = {
    "add": Interval.plus,
    "sub": lambda a, b: a.plus(b.negated()),
    "mul": Interval.times,
    "fdiv": _quotient,
    "divide": _quotient,
    "fmod": _remainder,
    "remainder": _remainder,
    "power": _power,
    "max": _maximum,
    "larger": _maximum,
    "min": _minimum,
    "smaller": _minimum,
    "clip": lambda a, low, high: _minimum(_maximum(a, low), high),
    "select": lambda _, a, b: a.union(b),
    "convert": lambda a: a,
    "propagate_nan": lambda _, result: result,
    "abs": _absolute,
    "sqrt": lambda a: Interval(0, math.sqrt(max(a.high, 0)) + 1),
    "exp": lambda a: Interval(0, math.exp(a.high) + 1 if a.high < _LARGEST_EXPONENT else math.inf),
    "log": lambda a: Interval(0, math.log(a.high) + 1) if a.low >= 1 else ANYTHING,
    "and": _masked,
    "or": _bitwise,
    "xor": _bitwise,
    **dict.fromkeys(("floor", "ceil", "rint"), lambda a: a.plus(Interval(-1, 1))),
    **dict.fromkeys(("sign", "tanh", "sin", "cos"), lambda _: Interval(-1, 1)),
}


def _step(expr: Expr, operands: Sequence[Interval]) -> Interval:
    """Returns the range of one operation, given the ranges of its operands."""
    name = expr.operation
    if name == "const":
        return Interval.around(expr.value)
    if name == "convert" and expr.is_float and _is_whole(operands[0]) and operands[0].size <= _FLOAT_INTEGERS:
        return operands[0]
    if name == "mul" and expr.args[0] is expr.args[1]:
        operands = [_absolute(each) for each in operands]
    # These may turn a NaN, which ranges leave out, into the second operand.
    if name in ("min", "max") and expr.is_float:
        return _RULES[name](*operands).union(operands[1]).as_type(expr.dtype)
    rule = _integer_quotient if name == "divide" and not expr.is_float else _RULES.get(name)
    return (ANYTHING if rule is None else rule(*operands)).as_type(expr.dtype)


def range_of(root: Expr, variables: Sequence[Interval]) -> Interval:
    """Returns the range of `root`, whose variables are named by their positions in `variables`."""
    found: dict[Expr, Interval] = {}
    for expr in walk([root]):
        is_variable = expr.op == "variable"
        found[expr] = variables[expr.value] if is_variable else _step(expr, [found[arg] for arg in expr.args])
    return found[root]
