"""Evaluates pixel expressions with NumPy. This is also the meaning that the other renderers must match."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...graph.records import Array
from ...ir.expr import Expr, walk
from .lanes import lane_type

_UFUNCS: dict[str, Any] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.floor_divide,
    "mod": np.remainder,
    "fdiv": np.divide,
    "min": np.fmin,
    "max": np.fmax,
    "smaller": np.minimum,
    "larger": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "pow": np.power,
    "atan2": np.arctan2,
} | {
    name: getattr(np, name)
    for name in ("abs", "sqrt", "floor", "ceil", "rint", "exp", "log", "sin", "cos", "tanh")
}


def _operation(expr: Expr) -> Callable[..., Any] | None:
    """The function from the values of the operands to that of `expr`; None for a read."""
    if expr.op in ("const", "uniform"):
        value = np.array(expr.value, expr.dtype)
        return lambda: value
    if expr.op == "convert":
        return lambda a: a.astype(expr.dtype)
    if expr.op == "half_value":
        return lambda a: a.astype(np.uint16, copy=False).view(np.float16).astype(np.float32)
    if expr.op == "half_bits":
        return lambda a: a.astype(np.float16).view(np.uint16)
    if expr.op != "select" and expr.op not in _UFUNCS:
        return None
    lane = lane_type(expr)
    if expr.op == "select":
        if expr.is_float:
            return np.where
        # Arithmetic does not branch, so on noisy masks it is several times faster than np.where.
        return lambda test, a, b: (a.astype(lane) - b.astype(lane)) * test + b.astype(lane)
    ufunc = _UFUNCS[expr.op]
    if lane.kind in "iu" and expr.op in ("min", "max"):
        ufunc = np.minimum if expr.op == "min" else np.maximum
    return lambda *args: ufunc(*[arg.astype(lane, copy=False) for arg in args])


class Evaluator:
    """Computes `roots`, asking `read` for coordinates, arguments and pixels, and freeing as it goes."""

    def __init__(self, roots: Sequence[Expr]) -> None:
        exprs = list(walk(roots))
        last_reader = {arg: expr for expr in exprs for arg in expr.args}
        self._roots = roots
        self._steps = [
            (expr, _operation(expr), {arg for arg in expr.args if last_reader[arg] is expr} - set(roots))
            for expr in exprs
        ]

    def __call__(self, read: Callable[..., Any]) -> list[Array]:
        values: dict[Expr, Any] = {}
        with np.errstate(all="ignore"):
            for expr, operation, finished in self._steps:
                args = [values[arg] for arg in expr.args]
                values[expr] = operation(*args) if operation else read(expr, *args)
                for arg in finished:
                    del values[arg]
        return [values[root] for root in self._roots]
