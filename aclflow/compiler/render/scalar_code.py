"""Renders expressions as statements in the dialect that OpenCL C and GLSL ES share."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ...graph.bounds import type_bounds
from ...graph.records import DType
from ...ir.expr import BOOL, COMPARISONS, FLOAT, INT, UINT, Expr, Z, uniform, walk, wrap
from ...ir.tensor import Plane
from ..dialect import Buffer, type_text
from ..kernel import storage_of

OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "mod": "%",
    "fdiv": "/",
    "shl": "<<",
    "shr": ">>",
}
OPERATORS |= {"and": "&", "or": "|", "xor": "^", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_NATIVE = {
    "fdiv": "native_divide",
    "exp": "native_exp",
    "larger": "native_larger",
    "smaller": "native_smaller",
}
_LOSING_NAN = {"call", "min", "max", "select"}
_LOGICAL = {"and": "&&", "or": "||", "xor": "!="}


def literal(value: float, dtype: DType) -> str:
    if dtype == BOOL:
        return "true" if value else "false"
    if dtype == UINT:
        return f"{value}u"
    if dtype == INT:
        return "(-2147483647 - 1)" if value == -(1 << 31) else f"({value})" if value < 0 else str(value)
    if not math.isfinite(value):
        return f"intBitsToFloat({np.float32(value).view(np.int32)})"
    return f"({np.format_float_scientific(np.float32(value), trim='0')}f)"


def _keeps_nan(expr: Expr) -> bool:
    """Returns whether IEEE arithmetic alone carries a NaN through `expr`."""
    return _LOSING_NAN.isdisjoint(each.op for each in walk([expr]))


class Signature:
    """The buffers and scalars that a kernel's source refers to. Each gets its name when it is first used."""

    def __init__(self, written: Iterable[Plane]) -> None:
        self.buffers: dict[str, Buffer] = {}
        self.scalars: dict[str, Expr] = {}
        self._names: dict[object, str] = {}
        self._written = {storage_of(plane) for plane in written}
        self._counter = itertools.count()

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._counter)}"

    def buffer(self, plane: Plane) -> str:
        storage = storage_of(plane)
        name = self._names.setdefault((storage, plane.element), f"b{len(self.buffers)}")
        self.buffers[name] = Buffer(storage, plane.element, storage in self._written)
        return name

    def scalar(self, expr: Expr) -> str:
        name = self._names.setdefault(expr, f"s{len(self.scalars)}")
        self.scalars[name] = expr
        return name


def row_start(plane: Plane, y: Expr) -> Expr:
    """Returns the index of the first element of row `y` in the plane's buffer."""
    _, height, width = plane.domain
    rows = y + Z * uniform(height) if plane.domain.depth > 1 else y
    return rows * uniform(width * plane.channels) + (uniform(plane.offset) if plane.offset else 0)


def element_index(plane: Plane, channel: int, y: Expr, x: Expr) -> Expr:
    return row_start(plane, y) + x * plane.channels + channel


class Statements:
    """Renders expressions as declarations of variables, one for each distinct expression.

    `emit` receives each declaration. `leaf` renders the reads of staged values, which only a schedule knows how to
    find. If `exact` is false, a shader compiler may contract and reorder the arithmetic on floats. With `native`,
    floats use OpenCL's quick approximations, and the functions in `kernels/nn_blocks.kernel` that are named like them.
    """

    def __init__(
        self,
        signature: Signature,
        emit: Callable[[Expr, str], None],
        leaf: Callable[[Expr, Sequence[str]], str] | None = None,
        *,
        exact: bool = True,
        native: bool = False,
    ) -> None:
        self._signature, self._emit, self._leaf, self._exact = signature, emit, leaf, exact
        self._native = native
        self._texts: dict[Expr, str] = {}

    def __call__(self, value: Expr | int) -> str:
        return self.all([wrap(value)])[0]

    def all(self, exprs: Sequence[Expr]) -> list[str]:
        for expr in walk(exprs):
            if expr not in self._texts:
                self._texts[expr] = self._declare(expr)
        return [self._texts[expr] for expr in exprs]

    def _declare(self, expr: Expr) -> str:
        if expr.op == "const":
            return literal(expr.value, expr.dtype)
        if expr.op in ("uniform", "argument"):
            return self._signature.scalar(expr)
        if expr.op in ("x", "y", "z"):
            return expr.op
        if expr.op == "variable":
            return str(expr.value)
        text = self._text(expr, [self._texts[arg] for arg in expr.args])
        name = self._signature.fresh("t")
        qualifier = "exact " if self._exact and expr.dtype == FLOAT else ""
        self._emit(expr, f"{qualifier}{type_text(expr.dtype)} {name} = {text};")
        return name

    def _text(self, expr: Expr, args: Sequence[str]) -> str:
        op = expr.op
        if op == "load":
            index = element_index(expr.value.plane, expr.value.channel, *expr.args)
            return f"load({self._signature.buffer(expr.value.plane)}, {self(index)})"
        if op == "staged":
            assert self._leaf is not None
            return self._leaf(expr, args)
        if self._native and op in _NATIVE and expr.is_float:
            return f"{_NATIVE[op]}({', '.join(args)})"
        if self._native and (op, expr.value) == ("call", "propagate_nan") and _keeps_nan(expr.args[1]):
            return args[1]
        if op == "call":  # kernels/nn_math.kernel has the function, once for each type of operand
            return f"{expr.value}_{type_text(expr.args[0].dtype)}({', '.join(args)})"
        if expr.dtype == BOOL and op in _LOGICAL:
            return f"{args[0]} {_LOGICAL[op]} {args[1]}"
        if op in ("add", "sub", "mul", "shl") and expr.dtype == INT and expr.bounds == type_bounds(INT):
            return (
                f"int(uint({args[0]}) {OPERATORS[op]} uint({args[1]}))"  # C leaves signed overflow undefined
            )
        if op in COMPARISONS and expr.args[0].is_float:
            test = f"comparable({args[0]}, {args[1]}) && {args[0]} {OPERATORS['eq' if op == 'ne' else op]} {args[1]}"
            return f"!({test})" if op == "ne" else test
        if op == "max" and expr.is_float:  # `clamp` relies on this to turn a NaN into its lower limit
            return f"!is_nan({args[0]}) && {args[0]} > {args[1]} ? {args[0]} : {args[1]}"
        if op in OPERATORS:
            return f"{args[0]} {OPERATORS[op]} {args[1]}"
        if op in ("min", "max"):
            return f"{args[0]} {'<' if op == 'min' else '>'} {args[1]} ? {args[0]} : {args[1]}"
        if op == "select":
            return f"{args[0]} ? {args[1]} : {args[2]}"
        if op == "convert":
            return f"{type_text(expr.dtype)}({args[0]})"
        if op == "abs":
            return (
                f"fabs({args[0]})"
                if expr.is_float
                else f"{args[0]} < 0 ? int(0u - uint({args[0]})) : {args[0]}"
            )
        return f"{op}({', '.join(args)})"
