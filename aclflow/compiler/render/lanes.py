"""Finds the narrowest type in which an operation gives the right result, so that a vector holds more lanes."""

from __future__ import annotations

import numpy as np

from ...graph.bounds import hull, narrowest
from ...graph.records import DType
from ...ir.expr import BOOL, COMPARISONS, Expr

_SHORT = np.dtype(np.int16)
# These give the right low bits from the low bits of their operands alone.
MODULAR = ("add", "sub", "mul", "shl", "and", "or", "xor", "select")


def lane_type(expr: Expr) -> DType:
    """Returns the type to which the operands of `expr` are converted.

    Except in a comparison, it is the result's too.
    """
    sample = expr.args[0] if expr.op in COMPARISONS else expr
    if sample.is_float or sample.dtype == BOOL or any(arg.is_float for arg in expr.args):
        return sample.dtype
    bounds = expr.bounds
    if expr.op not in MODULAR:
        bounds = hull(bounds, *(arg.bounds for arg in expr.args))
    dtype = narrowest(bounds)
    if dtype.itemsize == 1 and expr.op in ("mul", "shl", "shr", "div", "mod"):
        dtype = _SHORT  # processors lack these for bytes
    if expr.op in ("shl", "shr") and expr.args[1].bounds[1] >= 8 * dtype.itemsize:
        return expr.dtype
    return dtype if dtype.itemsize <= sample.dtype.itemsize else sample.dtype
