"""Finds the rows of memory that a strip will need next, so that they can arrive while it computes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ....ir.arithmetic import clamp, maximum
from ....ir.expr import ALONG_X, ALONG_Y, Expr, Y, rewrite, uniform, walk
from ....ir.tensor import Plane


def rows_read(exprs: Sequence[Expr]) -> list[tuple[Plane, Expr]]:
    """Returns the rows that `exprs` read and that the strip is unlikely to have read before.

    Of a stencil's rows that is only the lowest, since the others were read for the output row above.
    """
    rows: dict[Plane, dict[Expr, None]] = defaultdict(dict)
    for expr in walk(exprs):
        if (
            expr.op == "load"
            and expr.varies & ALONG_X
            and expr.args[0].varies & (ALONG_X | ALONG_Y) == ALONG_Y
        ):
            rows[expr.value.plane][expr.args[0]] = None
    return [
        (plane, row) for plane, own in rows.items() for row in (own if _may_skip(own) else [maximum(*own)])
    ]


def _may_skip(rows: Iterable[Expr]) -> bool:
    """Returns whether these rows can advance by more than one for each row of the output."""
    return any(expr.op == "load" or (expr.op == "mul" and expr.varies & ALONG_Y) for expr in walk(rows))


def later(row: Expr, ahead: int, height: int) -> Expr:
    """Returns what `row` will be when the loop is `ahead` rows further down."""
    y = clamp(Y + ahead, 0, uniform(height - 1))
    return rewrite([row], lambda expr: y if expr is Y else expr)[0]
