"""A fused kernel: what is computed, independently of how a device schedules it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from ..ir.borders import Border
from ..ir.expr import Expr, walk
from ..ir.routine import Launch, Routine, Target
from ..ir.tensor import Domain, Plane, Storage
from .dialect import Buffer, Dispatch

Scheduled: TypeAlias = tuple[Launch, dict[str, Buffer]]


@dataclass(eq=False)
class Level:
    """An intermediate plane that a stencil reads. Only part of it is kept: some rows on a CPU, or a tile on a GPU.

    `halo_y` and `halo_x` say how far from an output pixel it is needed. `margin` is the greatest horizontal
    offset of any single read.
    """

    plane: Plane
    border: Border
    halo_y: int = 0
    halo_x: int = 0
    margin: int = 0
    exprs: tuple[Expr, ...] = ()
    pixel: int = 1  # columns to a pixel, in a flattened kernel

    def cells(self, height: int, width: int) -> int:
        """Returns the number of values that must be kept for a tile of outputs of this size."""
        return self.plane.channels * (height + 2 * self.halo_y) * (width + 2 * self.halo_x)


class Staged(NamedTuple):
    """The payload of a `staged` expression: a read of a level."""

    level: Level
    channel: int
    dy: int
    dx: int


@dataclass(eq=False)
class Kernel:
    """Several planes fused into one step.

    It computes `levels` in order, and then stores `outputs`. Its expressions read memory with `load`, and levels
    with `staged`.
    """

    domain: Domain
    levels: list[Level] = field(default_factory=list)
    outputs: dict[Plane, tuple[Expr, ...]] = field(default_factory=dict)
    planes: list[Plane] = field(default_factory=list)
    tuned: Scheduled | None = None  # in place of the default schedule
    rendered: dict[Target, list[Dispatch]] = field(default_factory=dict, init=False, repr=False)

    @property
    def values(self) -> list[Expr]:
        return [expr for exprs in self.outputs.values() for expr in exprs]

    @property
    def exprs(self) -> list[Expr]:
        """Every expression in the kernel."""
        roots = [expr for level in self.levels for expr in (*level.exprs, *level.border.values)]
        return list(walk([*roots, *self.values]))

    @property
    def loaded(self) -> list[Plane]:
        return list(dict.fromkeys(expr.value.plane for expr in self.exprs if expr.op == "load"))


Step: TypeAlias = Kernel | Routine


def storage_of(plane: Plane) -> Storage:
    assert plane.storage is not None
    return plane.storage
