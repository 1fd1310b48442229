"""Saturates or wraps the results that their type cannot hold."""

from __future__ import annotations

from collections.abc import Callable

from ...graph.bounds import type_bounds
from ...graph.params import Param
from ...graph.records import DType
from ...graph.spec import Spec
from ...ir.arithmetic import as_float, saturate, working_type, wrap_around
from ...ir.expr import DOUBLE, FLOAT, LONG, Expr, const, where

OVERFLOWS = "saturate", "wrap"


def is_fixed_at(setting: object, value: float) -> bool:
    """Returns whether `setting` is a plain value, not a `Param`, and equals `value`."""
    return not isinstance(setting, Param) and bool(setting == value)


def precision(*dtypes: DType) -> DType:
    """Returns the float type in which to scale values of these types: float64 only if one of them has 64 bits."""
    return DOUBLE if any(dtype.itemsize > 4 for dtype in dtypes) else FLOAT


def checked_arithmetic(
    combine: Callable[[Expr, Expr], Expr], p: Expr, q: Expr, overflow: str = "saturate"
) -> Expr:
    """Returns `combine(p, q)`, saturated if it overflows the integer type in which it is computed.

    With `overflow="wrap"` it is left to wrap round.
    """
    result = combine(p, q)
    low, high = type_bounds(result.dtype)
    if result.is_float or overflow == "wrap" or result.bounds != (low, high):
        return result
    # A result that has wrapped is wrong by a multiple of its type's range, so even a float estimate detects it.
    rough = combine(as_float(p), as_float(q))
    extreme = where(rough < 0, const(low, result.dtype), const(high, result.dtype))
    return where(abs(rough - as_float(result)) > (high - low) / 2, extreme, result)


def fit_to_type(value: Expr, spec: Spec, overflow: str = "saturate") -> Expr:
    """Saturates or wraps `value` to the type and bit depth of `spec`.

    A float is rounded to an integer of the working width before it is wrapped.
    """
    if spec.dtype.kind not in "iu":
        return value
    if overflow == "saturate":
        return saturate(value, spec.dtype, spec.limits)
    if value.is_float:
        value = saturate(value, LONG if value.dtype == DOUBLE else working_type(spec.dtype))
    return value & spec.limits[1] if spec.bits else wrap_around(value, spec.dtype)
