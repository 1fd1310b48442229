"""Comparisons of pixels with levels, which may have fractions and may lie beyond the pixels' type."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ...graph.bounds import type_bounds
from ...graph.params import Param
from ...ir.arithmetic import is_nan
from ...ir.expr import INT, Expr, Operand, where, wrap
from ...ir.settings import derived, given, one_value, real, whole
from ...ir.tensor import Tensor


def compared(compare: Callable[[Any, Any], Operand], value: Expr, level: object, channel: int = 0) -> Expr:
    """Returns `compare(value, level)`, where `compare` is the operator `>`, `>=` or `<=`.

    `level` is a number, a number for each channel, a `Param` or a tensor of one number.
    """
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
    if value.is_float:
        limit = real(level, value.dtype) if isinstance(level, Tensor) else derived(level, own, value.dtype)
        return wrap(compare(value, limit))
    least, most = type_bounds(value.dtype)
    bounds = max(low - 1, least), min(high + 1, most)
    if isinstance(level, Tensor):
        nearest = whole(level, bounds, rounded.__name__, value.dtype)
    else:
        nearest = derived(
            level, lambda v: rounded(min(max(own(v), bounds[0]), bounds[1])), value.dtype, bounds
        )
    passes = wrap(compare(value, nearest))
    # A level beyond the range of the pixels' type was clamped into it above, so that case needs its own test.
    if high == most if upward else low == least:
        if isinstance(level, Tensor):
            number = one_value(level)
            exact = number if number.dtype.itemsize > 4 else real(level)
            beyond = _above(number, most) if upward else exact < least
        else:
            beyond = derived(level, lambda v: int(own(v) > most if upward else own(v) < least), INT, (0, 1))
        passes = where(beyond, compare is operator.gt, passes)
    return passes & ~is_nan(one_value(level)) if isinstance(level, Tensor) else passes


def _above(number: Expr, most: int) -> Expr:
    """Returns `number > most`. A float type too coarse to hold `most` can hold `most + 1`, a power of two."""
    is_coarse = number.is_float and most.bit_length() > np.finfo(number.dtype).nmant
    return number >= float(most + 1) if is_coarse else number > most
