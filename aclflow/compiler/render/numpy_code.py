"""Evaluates expressions with NumPy. This is also the meaning that the other renderers must match."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ...graph.bounds import holds, type_bounds
from ...graph.records import Array, DType
from ...ir.expr import Expr, make, walk
from .lanes import MODULAR, lane_type

_LEAST_REUSED = 1 << 12  # NumPy allocates an array of fewer elements faster than we can check that one fits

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


def _select_integers(lane: DType, test: Array, a: Array, b: Array) -> Any:
    # Arithmetic does not branch, so on noisy masks it is several times faster than np.where.
    otherwise = b.astype(lane, copy=False)
    return (a.astype(lane, copy=False) - otherwise) * test + otherwise


def _integer_divide(a: Array, b: Array) -> Any:
    return a // b if a.dtype.kind == "u" else (a - np.fmod(a, b)) // b


def _integer_power(base: Array, exponent: Array) -> Array:
    # NumPy refuses negative exponents. They give 0 unless the base is 1 or -1, where only their parity matters.
    whole = np.power(base, np.maximum(exponent, exponent & 1))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, whole)


# The functions of the math library that are not NumPy's function of the same name.
_FLOAT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "propagate_nan": lambda _, result: result,
    "bits": lambda a: a.view(np.int32),
}
_INTEGER_FUNCTIONS: dict[str, Callable[..., Any]] = {"divide": _integer_divide, "power": _integer_power}


def _library_function(expr: Expr) -> Callable[..., Any]:
    special = _FLOAT_FUNCTIONS if expr.args[0].is_float else _INTEGER_FUNCTIONS
    return special.get(expr.value) or getattr(np, expr.value)


def _applied(function: Callable[..., Any], expr: Expr, lane: DType) -> Callable[..., Any]:
    """Returns `function`, preceded where necessary by converting the operands of `expr` to the type `lane`."""
    if all(arg.is_float and (arg.op in ("const", "variable") or _is_ufunc(arg)) for arg in expr.args):
        return function
    return lambda *args, **out: function(*[arg.astype(lane, copy=False) for arg in args], **out)


def _operation(expr: Expr) -> Callable[..., Any] | None:
    """Returns the function that computes `expr` from the values of its operands, or None if it must be read."""
    if expr.op in ("const", "uniform"):
        value = np.array(expr.value, expr.dtype)
        return lambda: value
    if expr.op == "convert":
        return lambda a: a.astype(expr.dtype)
    if expr.op == "half_value":
        return lambda a: a.astype(np.uint16, copy=False).view(np.float16).astype(np.float32)
    if expr.op == "half_bits":
        return lambda a: a.astype(np.float16).view(np.uint16)
    if expr.op == "call":
        lane = expr.args[0].dtype if expr.args[0].is_float else expr.dtype
        return _applied(_library_function(expr), expr, lane)
    if expr.op != "select" and expr.op not in _UFUNCS:
        return None
    lane = lane_type(expr)
    if expr.op == "select":
        return np.where if expr.is_float else partial(_select_integers, lane)
    ufunc = _UFUNCS[expr.op]
    if lane.kind in "iu" and expr.op in ("min", "max"):
        ufunc = np.minimum if expr.op == "min" else np.maximum
    return _applied(ufunc, expr, lane)


def _is_ufunc(expr: Expr) -> bool:
    """Returns whether NumPy computes `expr` into a new array, or into a given one, and keeps none of its operands."""
    return isinstance(_library_function(expr), np.ufunc) if expr.op == "call" else expr.op in _UFUNCS


def _fits(result: Array, operands: Sequence[Array]) -> bool:
    """Returns whether the result of an operation on `operands` has the shape of the array `result`."""
    return all(each.shape in (result.shape, ()) for each in operands)


def narrowed(root: Expr, dtype: DType) -> Expr:
    """Returns an expression that equals `root` once both are stored as `dtype`, and that NumPy computes faster.

    Integers are computed in at least 32 bits. If only the low 8 or 16 bits of the result are kept, the last operation
    can often be done in that width. Only an `Evaluator` can run the returned expression.
    """
    if dtype.kind not in "iu" or root.dtype.kind not in "iu" or dtype.itemsize >= root.dtype.itemsize:
        return root
    operands_fit = all(not arg.is_float and holds(type_bounds(dtype), arg.bounds) for arg in root.args)
    if root.args and (operands_fit or root.op in MODULAR):
        return make(root.op, root.args, dtype, value=root.value)
    return root


class Evaluator:
    """Computes the expressions `roots` on arrays.

    Calling it takes a function `read(expr, *operands)`, which supplies coordinates, arguments, variables and pixels.
    The arrays that `read` returns are never changed. Intermediate arrays are overwritten or freed after their last use.
    """

    def __init__(self, roots: Sequence[Expr]) -> None:
        exprs = list(walk(roots))
        last_reader = {arg: expr for expr in exprs for arg in expr.args}
        in_place = {expr for expr in exprs if expr.is_float and _is_ufunc(expr)}
        # Other operations may return an operand itself, whose array must then stay as it is.
        reusable = in_place - {arg for expr in exprs if not _is_ufunc(expr) for arg in expr.args}
        self._roots = roots
        self._steps = []
        for expr in exprs:
            finished = {arg for arg in expr.args if last_reader[arg] is expr} - set(roots)
            spare = [arg for arg in expr.args if arg in finished and arg in reusable and expr in in_place]
            self._steps.append((expr, _operation(expr), finished, spare))

    def __call__(self, read: Callable[..., Any]) -> list[Array]:
        values: dict[Expr, Any] = {}
        with np.errstate(all="ignore"):
            for expr, operation, finished, spare in self._steps:
                args = [values[arg] for arg in expr.args]
                if operation is None:
                    values[expr] = read(expr, *args)
                elif spare and values[spare[0]].size >= _LEAST_REUSED and _fits(values[spare[0]], args):
                    values[expr] = operation(*args, out=values[spare[0]])
                else:
                    values[expr] = operation(*args)
                for arg in finished:
                    del values[arg]
        return [values[root] for root in self._roots]
