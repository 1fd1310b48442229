"""Comparisons of pixels with levels, which may have fractions and may lie beyond the pixels' type."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ...graph.arithmetic import as_float
from ...graph.bounds import type_bounds
from ...graph.expr import FLOAT, INT, LONG, Expr, Operand, where, wrap
from ...graph.params import Param
from ...graph.settings import derived, given, one_value, real, whole
from ...graph.tensor import Tensor


def compared(compare: Callable[[Any, Any], Operand], value: Expr, level: object, channel: int = 0) -> Expr:
    """`>`, `>=` or `<=` against a number, a number for each channel, a `Param` or a tensor of one number."""
    upward = compare is operator.ge
    rounded = math.ceil if upward else math.floor
    low, high = value.bounds

    def own(setting: object) -> float:
        levels = np.asarray(setting)
        picked: float = levels.item(channel % levels.size)
        return picked

    if not value.is_float and not isinstance(level, Tensor | Param):
        fixed = own(level)
        if not low <= fixed <= high:
            return wrap(compare(low, fixed))
        return wrap(compare(value, given(rounded(fixed), wrap(rounded(fixed)).dtype)))
    if value.is_float or value.dtype == LONG:
        wide = as_float(value)
        if isinstance(level, Tensor):
            return wrap(compare(wide, real(level, wide.dtype)))
        return wrap(compare(wide, derived(level, own, FLOAT if isinstance(level, Param) else wide.dtype)))
    least, most = type_bounds(value.dtype)
    bounds = max(low - 1, least), min(high + 1, most)
    if isinstance(level, Tensor):
        nearest = whole(level, bounds, rounded.__name__, value.dtype)
    else:
        nearest = derived(level, lambda v: rounded(np.clip(float(own(v)), *bounds)), value.dtype, bounds)
    if high < most if upward else low > least:
        return wrap(compare(value, nearest))
    # No number of the pixels' type can stand for a level beyond that type.
    if isinstance(level, Tensor):
        beyond = _above(one_value(level), most) if upward else real(level) < least
    else:
        beyond = derived(level, lambda v: int(own(v) > most if upward else own(v) < least), INT, (0, 1))
    return where(beyond, compare is operator.gt, compare(value, nearest))


def _above(number: Expr, most: int) -> Expr:
    """float32 cannot hold `most`, but it can the next number."""
    return number >= most + 1 if number.dtype == FLOAT else number > most
