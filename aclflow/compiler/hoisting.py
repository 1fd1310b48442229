"""Moves arithmetic on single 64-bit numbers out of kernels and onto the host.

Python's numbers have 64 bits, and devices compute in 32. Whatever a kernel derives from such numbers alone is the
same for every pixel, so the host computes it once a frame in full precision, and passes the result as an argument.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ..graph.params import Param
from ..graph.stream import Port
from ..ir.expr import BOOL, INT, Expr, const, convert, make, rewrite, walk
from ..ir.settings import Argument
from ..ir.tensor import Storage
from .kernel import Kernel
from .render.numpy_code import Evaluator

Numbers = Mapping[Port | Param, Any]


class HostExpression:
    """An expression that the host evaluates for each frame. It reads the numbers of `ports` and `params`."""

    def __init__(self, expr: Expr, inputs: Mapping[Storage, Port]) -> None:
        self._evaluator, self._inputs = Evaluator([expr]), inputs
        self.ports: set[Port] = set()
        self.params: set[Param] = set()
        for each in walk([expr]):
            if each.op == "load":
                self.ports.add(inputs[each.value.plane.storage])
            elif each.op == "argument" and isinstance(source := each.value.source, Param):
                self.params.add(source)
            elif each.op == "argument":
                self.ports |= source.ports
                self.params |= source.params

    def evaluate(self, numbers: Numbers) -> float:
        """Returns the expression's value, given the values of its ports and params."""

        def read(expr: Expr, *_: object) -> Any:
            if expr.op == "load":
                return np.array(numbers[self._inputs[expr.value.plane.storage]], expr.dtype)
            source = expr.value.source
            return np.array(
                expr.value.derive(numbers[source] if isinstance(source, Param) else numbers), expr.dtype
            )

        result: float = self._evaluator(read)[0].item()
        return result


def hoist_numbers(kernel: Kernel, inputs: Mapping[Storage, Port]) -> list[HostExpression]:
    """Replaces each 32-bit value that `kernel` derives from 64-bit numbers alone by an argument.

    `inputs` are the buffers that hold one 64-bit number for each frame. The kernel is changed in place, and the
    expressions that the host must now evaluate are returned.
    """
    if not any(map(_is_wide, kernel.exprs)):
        return []
    hoisted: dict[Expr, Expr] = {}
    expressions: list[HostExpression] = []

    def is_known(expr: Expr) -> bool:
        if expr.op == "argument":
            return isinstance(expr.value.source, Param | HostExpression)
        if expr.op == "load":
            return expr.value.plane.storage in inputs
        return bool(expr.args) or expr.op in ("const", "uniform")

    def change(expr: Expr) -> Expr:
        if expr.op == "load" and is_known(expr):
            # A single number lies at the origin, wherever it is read from.
            return make("load", (const(0, INT), const(0, INT)), expr.dtype, expr.bounds, expr.value)
        if _is_wide(expr) or not any(map(_is_wide, expr.args)) or not all(map(is_known, walk([expr]))):
            return expr
        if expr not in hoisted:
            expressions.append(source := HostExpression(expr, inputs))
            passed = INT if expr.dtype == BOOL else expr.dtype
            argument = make("argument", (), passed, expr.bounds, Argument(source, source.evaluate))
            hoisted[expr] = convert(argument, expr.dtype)
        return hoisted[expr]

    for level in kernel.levels:
        level.exprs = rewrite(level.exprs, change)
        level.border = replace(level.border, values=rewrite(level.border.values, change))
    kernel.outputs = {plane: rewrite(exprs, change) for plane, exprs in kernel.outputs.items()}
    return expressions


def _is_wide(expr: Expr) -> bool:
    return expr.dtype.itemsize > 4
