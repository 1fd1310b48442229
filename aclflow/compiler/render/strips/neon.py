"""Forms of arithmetic that suit Arm's NEON, which widens and narrows as part of other instructions."""

from __future__ import annotations

import numpy as np

from ....graph.bounds import holds, type_bounds
from ....ir.expr import INT, UINT, Expr
from ..lanes import lane_type
from .vector_text import SIGNED, Vector, VectorText, shuffled

USHORT = np.dtype(np.uint16)
_SHORT = type_bounds(np.dtype(np.int16))


def multiplies_shorts(expr: Expr) -> bool:
    """Returns whether `expr` is a 32-bit product of shorts, which one instruction makes from 16-bit lanes."""
    is_wide = expr.op == "mul" and expr.dtype == INT and lane_type(expr).itemsize == 4
    return is_wide and all(holds(_SHORT, arg.bounds) for arg in expr.args)


def takes_high_halves(expr: Expr) -> bool:
    """Returns whether `expr` shifts ints so far to the right that their low halves do not matter."""
    return (
        expr.op == "shr" and expr.dtype == INT and expr.args[1].op == "const" and 16 < expr.args[1].value < 32
    )


def high_halves(text: VectorText, ints: str, shift: int) -> Vector:
    """Returns the high halves of `ints`, shifted right. Narrowing first leaves half as many registers to shift."""
    pairs = text.declare(text.body, "v_pairs", f"__builtin_astype({ints}, v_pairs)")
    return text.vector(SIGNED[2], f"{shuffled(pairs, pairs, range(1, 2 * text.lanes, 2))} >> (short){shift}")


def reciprocal(expr: Expr) -> tuple[int, int] | None:
    """Returns a 16-bit factor and a shift that give `expr` exactly, if it divides 16 bits by a constant.

    clang would do such a division one lane at a time.
    """
    if expr.op != "div" or expr.is_float or expr.args[1].op != "const":
        return None
    (least, most), divisor = expr.args[0].bounds, int(expr.args[1].value)
    for shift in range(16, 32) if 0 <= least <= most <= 0xFFFF and divisor > 1 else ():
        factor = -(-(1 << shift) // divisor)
        if factor <= 0xFFFF and (factor * divisor - (1 << shift)) * most < 1 << shift:
            return factor, shift
    return None


def quotient(text: VectorText, ushorts: str, factor: int, shift: int) -> Vector:
    """Divides by multiplying with what `reciprocal` has returned."""
    product = text.vector(UINT, f"{text.convert(Vector(ushorts, USHORT), UINT)} * {factor}u >> 16")
    return text.vector(USHORT, f"{text.convert(product, USHORT)} >> (ushort){shift - 16}")
