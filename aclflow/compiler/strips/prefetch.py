"""Finds the rows of memory that a strip will need next, so that they can arrive while it computes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ...ir.arithmetic import clamp, maximum
from ...ir.expr import ALONG_X, ALONG_Y, Expr, Y, rewrite, uniform, walk
from ...ir.tensor import Plane


def rows_read(exprs: Sequence[Expr]) -> list[tuple[Plane, Expr]]:
    """Those that a strip is unlikely to have met before: of a stencil's rows, only the lowest."""
    rows: dict[Plane, dict[Expr, None]] = defaultdict(dict)
    for expr in walk(exprs):
        if (
            expr.op == "load"
            and expr.varies & ALONG_X
            and expr.args[0].varies & (ALONG_X | ALONG_Y) == ALONG_Y
        ):
            rows[expr.value.plane][expr.args[0]] = None
    return [
        (plane, row)
        for plane, own in rows.items()
        for row in (own if any(expr.op == "load" for expr in walk(own)) else [maximum(*own)])
    ]


def later(row: Expr, ahead: int, height: int) -> Expr:
    """What `row` will be so many rows on."""
    y = clamp(Y + ahead, 0, uniform(height - 1))
    return rewrite([row], lambda expr: y if expr is Y else expr)[0]
