"""Analyses how a plane reads other planes and what it costs to compute. Fusion decides by both."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..ir.borders import Border
from ..ir.expr import Expr, walk
from ..ir.tensor import Plane

FUNCTIONS = "exp", "log", "sin", "cos", "tanh", "pow", "atan2", "half_bits", "half_value"
_COSTS = {"const": 0, "uniform": 0, "argument": 0, "div": 4, "mod": 4, "fdiv": 4, "sqrt": 4, "load": 2}
_COSTS |= dict.fromkeys(FUNCTIONS, 16)


@dataclass
class Reads:
    """The ways in which one plane reads another.

    `point` is set if it reads at its own position. `stencils` has, for each border mode, the greatest offsets in
    rows and columns. `samples` has the coordinates of reads at computed positions.
    """

    point: bool = False
    stencils: dict[Border, tuple[int, int]] = field(default_factory=dict)
    samples: set[tuple[Expr, ...]] = field(default_factory=set)


def reads_of(plane: Plane) -> dict[Plane, Reads]:
    found: dict[Plane, Reads] = {}
    for expr in walk(plane.exprs):
        if expr.op not in ("tap", "load"):
            continue
        read = expr.value
        reads = found.setdefault(read.plane, Reads())
        if expr.op == "load":
            reads.samples.add(expr.args)
        elif read.dy or read.dx:
            rows, columns = reads.stencils.get(read.border, (0, 0))
            reads.stencils[read.border] = max(rows, abs(read.dy)), max(columns, abs(read.dx))
        else:
            reads.point = True
    return found


def cost_of_each(expr: Expr) -> int:
    return _COSTS.get(expr.op, 1)


def cost_of(plane: Plane) -> int:
    """Returns the approximate number of operations for one pixel of `plane`, without those of the planes it reads."""
    return sum(map(cost_of_each, walk(plane.exprs)))
