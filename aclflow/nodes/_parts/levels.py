"""Comparisons of pixels with levels, which may have fractions and may lie beyond the pixels' type."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ...graph.arithmetic import as_float
from ...graph.expr import FLOAT, INT, Expr, Operand, wrap
from ...graph.params import Param
from ...graph.settings import derived, given, real, whole
from ...graph.tensor import Tensor


def compared(compare: Callable[[Any, Any], Operand], value: Expr, level: object, channel: int = 0) -> Expr:
    """`>`, `>=` or `<=` against a number, a number for each channel, a `Param` or a tensor of one number."""
    rounded = math.ceil if compare is operator.ge else math.floor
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
    if value.is_float or high >= 1 << 31:
        wide = as_float(value)
        if isinstance(level, Tensor):
            return wrap(compare(wide, real(level, wide.dtype)))
        return wrap(compare(wide, derived(level, own, FLOAT if isinstance(level, Param) else wide.dtype)))
    bounds = max(low - 1, -(1 << 31)), min(high + 1, (1 << 31) - 1)
    if isinstance(level, Tensor):
        floor = whole(level, bounds, "floor")
        return wrap(compare(value, floor + (real(level) > floor) if rounded is math.ceil else floor))
    return wrap(compare(value, derived(level, lambda v: rounded(np.clip(own(v), *bounds)), INT, bounds)))
