"""Finds sums of two products that a processor does in one step, on words that hold two shorts each."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ....graph.bounds import Bounds, holds, type_bounds
from ....ir.expr import ALONG_X, ALONG_Y, INT, Expr, make, rewrite
from ..lanes import lane_type
from .vector_text import Vector, VectorText, joined, shuffled

PAIR_OPS = ("pair", "clamp_pair", "dot")
_SHORT = type_bounds(np.dtype(np.int16))


def _is_pixel(expr: Expr) -> bool:
    return expr.varies & (ALONG_X | ALONG_Y) == ALONG_X | ALONG_Y


def _factors(term: Expr) -> tuple[Expr, Expr] | None:
    """Splits a product of shorts into a pixel and its weight, or returns None.

    A weight is the same along a row or a column, so putting two in one word costs almost nothing.
    """
    if term.op != "mul" or not all(holds(_SHORT, arg.bounds) for arg in term.args):
        return None
    weight, pixel = sorted(term.args, key=_is_pixel)
    return (pixel, weight) if _is_pixel(pixel) and not _is_pixel(weight) else None


def unclamped(expr: Expr) -> tuple[Expr, Bounds] | None:
    """Returns the value and the limits if `expr` clamps a short between two constants, and otherwise None."""
    if expr.op != "min" or (floored := expr.args[0]).op != "max":
        return None
    value, low, high = *floored.args, expr.args[1]
    fits = low.op == high.op == "const" and all(holds(_SHORT, each.bounds) for each in (value, low, high))
    return (value, (low.value, high.value)) if fits else None


def _cheap_pair(a: Expr, b: Expr) -> Expr | None:
    """Returns `a` and `b` in one word if one shuffle can read both or one clamp serves both, and otherwise None."""
    if a.op == b.op == "load":
        return (
            make("pair", (a, b), INT) if a.value.plane is b.value.plane and a.args[0] is b.args[0] else None
        )
    first, second = unclamped(a), unclamped(b)
    if first and second and first[1] == second[1]:
        return make("clamp_pair", (make("pair", (first[0], second[0]), INT),), INT, value=first[1])
    return None


def with_dots(exprs: Sequence[Expr]) -> tuple[Expr, ...]:
    """Rewrites sums of two weighted pixels as `dot`s, where the pixels are cheap to pair."""

    def dot(expr: Expr) -> Expr:
        if expr.op != "add" or expr.dtype != INT or lane_type(expr).itemsize < 4:
            return expr
        first, second = map(_factors, expr.args)
        if not (first and second) or (pixels := _cheap_pair(first[0], second[0])) is None:
            return expr
        return make("dot", (pixels, (first[1] & 0xFFFF) | (second[1] << 16)), INT, expr.bounds)

    return rewrite(exprs, dot)


def high_factors(expr: Expr) -> tuple[Expr, ...]:
    """Returns the two factors if `expr` is the high half of a product of shorts, and otherwise nothing."""
    product = expr.args[0] if expr.op == "shr" and expr.args[1].bounds == (16, 16) else expr
    fits = product is not expr and all(holds((0, _SHORT[1]), arg.bounds) for arg in product.args)
    return product.args if fits and product.op == "mul" else ()


def _each_register(text: VectorText, function: str, args: Sequence[str], results: int) -> Vector:
    parts = zip(*(text.registers(Vector(arg, INT)) for arg in args), strict=True)
    return text.reinterpreted(joined([f"{function}({a}, {b})" for a, b in parts], results), INT)


def high_half(text: VectorText, factors: Sequence[str]) -> Vector:
    """Returns the high half of a product whose factors are held as words. For shorts, clang needs no help."""
    return _each_register(text, "high_half", factors, 16)


def pair_operation(text: VectorText, expr: Expr, args: Sequence[str]) -> Vector:
    """Renders one of `PAIR_OPS`, given its operands as vectors of words."""
    if expr.op == "dot":
        return _each_register(text, "dot_pairs", args, 8)

    def shorts(value: str) -> str:
        return text.declare(text.body, "v_pairs", value)

    result = shorts(f"__builtin_astype({args[0]}, v_pairs)")
    if expr.op == "pair":
        count = 2 * text.lanes
        upper = f"__builtin_astype({args[1]} << 16, v_pairs)"
        result = shorts(shuffled(result, upper, (i + i % 2 * count for i in range(count))))
    else:
        for test, limit in zip("><", expr.value, strict=True):
            result = shorts(f"{result} {test} (v_pairs){limit} ? {result} : (v_pairs){limit}")
    return text.reinterpreted(result, INT)
