"""Builds one kernel from a group of fused planes, by inlining their expressions."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..ir.borders import Border
from ..ir.expr import Expr, X, Y, make, rewrite
from ..ir.tensor import Domain, Plane, PlaneRead, load_with_border
from .kernel import Kernel, Level, Staged


@dataclass(eq=False)
class Group:
    """The planes that fusion has assigned to one kernel so far. A group with a larger `position` runs earlier.

    `inlined` planes are computed at the kernel's own positions, and `sampled` ones wherever they are read.
    `frontier` holds the planes that the group reads but has not absorbed.
    """

    domain: Domain
    position: int
    outputs: list[Plane] = field(default_factory=list)
    levels: dict[tuple[Plane, Border], Level] = field(default_factory=dict)
    point_levels: dict[Plane, Level] = field(default_factory=dict)
    inlined: set[Plane] = field(default_factory=set)
    sampled: set[Plane] = field(default_factory=set)
    frontier: set[Plane] = field(default_factory=set)
    scalars: set[Expr] = field(default_factory=set)
    cost: int = 0


def build_kernel(group: Group) -> Kernel:
    """Returns the kernel of a group, with each read of a fused plane replaced by that plane's expression."""
    here: dict[Plane, tuple[Expr, ...]] = {}
    anywhere: dict[Plane, tuple[Expr, ...]] = {}
    moved: dict[tuple[Plane, Expr, Expr], tuple[Expr, ...]] = {}

    def load(plane: Plane, channel: int, y: Expr, x: Expr) -> Expr:
        if plane not in anywhere:
            return plane.load(channel, y, x)
        if (plane, y, x) not in moved:
            moved[plane, y, x] = _move(anywhere[plane], y, x)
        return moved[plane, y, x][channel]

    def read_anywhere(expr: Expr) -> Expr:
        if expr.op in ("tap", "load"):
            return load(expr.value.plane, expr.value.channel, *(expr.args or (Y, X)))
        return expr

    def read_here(expr: Expr) -> Expr:
        if expr.op != "tap":
            return read_anywhere(expr)
        read: PlaneRead = expr.value
        plane, channel, dy, dx, border = read
        level = group.levels.get((plane, border)) if dy or dx else group.point_levels.get(plane)
        if level is not None:
            return make("staged", (), expr.dtype, expr.bounds, Staged(level, channel, dy, dx), expr.varies)
        if plane in here:
            return here[plane][channel]
        return load_with_border(plane, channel, Y + dy, X + dx, border, (abs(dy), abs(dx)))

    planes = sorted(group.inlined | group.sampled, key=lambda plane: plane.serial)
    for plane in planes:
        if plane in group.inlined:
            here[plane] = rewrite(plane.exprs, read_here)
        if plane in group.sampled:
            anywhere[plane] = rewrite(plane.exprs, read_anywhere)
    levels = sorted(group.levels.values(), key=lambda level: level.plane.serial)
    for level in levels:
        plane = level.plane
        level.exprs = here.get(plane) or tuple(plane.load(channel, Y, X) for channel in range(plane.channels))
    return Kernel(group.domain, levels, {plane: here[plane] for plane in reversed(group.outputs)}, planes)


def _move(exprs: tuple[Expr, ...], y: Expr, x: Expr) -> tuple[Expr, ...]:
    return rewrite(exprs, lambda expr: y if expr is Y else x if expr is X else expr)
