"""Decides, for each plane, between storing it and computing it inside the kernels that read it.

Planes are visited readers first, so every use of a plane is known when its turn comes, and each
new step runs before all that exist.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..graph.spec import Spec
from ..ir.borders import Border
from ..ir.expr import Expr, walk
from ..ir.routine import Routine, Target, buffer_words
from ..ir.tensor import Plane, Storage
from .inline import Group, build_kernel
from .kernel import Level, Step
from .reads import Reads, cost_of, reads_of

_STORE_COST = 12  # operations that cost as much as writing a pixel and reading it back
_CHEAP_SCALAR = 64  # a lone number is recomputed by its readers up to this cost, which saves a launch
_MAX_KERNEL_COST = 2000  # beyond this, compile time grows faster than fusion pays
_MAX_HALO = {"strips": 24, "tiles": 8}  # rows that neighbouring strips or tiles compute twice
_MAX_BASES = 4
_SIZES_PER_KERNEL, _SIZES_PER_PLANE = 16, 4  # the most scalars that a schedule adds
SMALLEST_TILE = 8, 32


class _Place(NamedTuple):
    """One place in a kernel where a plane is evaluated, and for how many pixels.

    That is in the loop of `level`, or in that of the outputs if `level` is None. If `sampled`, the plane is
    evaluated at computed positions instead of the kernel's own.
    """

    group: Group
    level: Level | None
    pixels: float
    sampled: bool = False


@dataclass
class _Demand:
    """All the ways in which one kernel reads one plane.

    `points` are the loops that read it at their own position, and `levels` hold it for stencils. `sampled` counts
    the pixels that are read at computed positions, and `positions` are those that have been counted.
    """

    points: dict[Level | None, None] = field(default_factory=dict)
    levels: dict[Border, Level] = field(default_factory=dict)
    sampled: float = 0
    positions: set[tuple[Level | None, tuple[Expr, ...]]] = field(default_factory=set)

    def widen(self, plane: Plane, border: Border, reader: Level | None, rows: int, columns: int) -> None:
        level = self.levels.setdefault(border, Level(plane, border))
        level.halo_y = max(level.halo_y, rows + (reader.halo_y if reader else 0))
        level.halo_x = max(level.halo_x, columns + (reader.halo_x if reader else 0))
        level.margin = max(level.margin, columns)


def fuse(items: Iterable[Plane | Routine], required: Collection[Plane], target: Target) -> list[Step]:
    """Returns the steps that compute `items`, in order. `required` planes are stored whatever it costs."""
    fusion = _Fusion(sorted(items, key=lambda item: item.serial), required, target)
    return [step if isinstance(step, Routine) else build_kernel(step) for step in reversed(fusion.steps)]


class _Fusion:
    """One pass over a program's planes and routines. It leaves the `steps` in reverse order of execution."""

    def __init__(self, items: list[Plane | Routine], required: Collection[Plane], target: Target) -> None:
        self.steps: list[Group | Routine] = []
        self._target = target
        planes = [item for item in items if isinstance(item, Plane)]
        self._reads = {plane: reads_of(plane) for plane in planes}
        self._cost = {plane: cost_of(plane) for plane in planes}
        self._scalars = {
            plane: {expr for expr in walk(plane.exprs) if expr.op in ("uniform", "argument")}
            for plane in planes
        }
        self._full_cost: dict[Plane, int] = {}
        self._bases: dict[Plane, list[Plane]] = {}  # some of the stored planes that each is computed from
        self._built_on: dict[Plane, list[Group]] = defaultdict(list)
        for plane in planes:
            bases = ([s] if s in required or not s.exprs else self._bases[s] for s in self._reads[plane])
            self._bases[plane] = list(dict.fromkeys(itertools.chain(*bases)))[:_MAX_BASES]
            behind = (self._full_cost[source] for source in self._reads[plane] if source not in required)
            self._full_cost[plane] = min(self._cost[plane] + sum(behind), _MAX_KERNEL_COST)
        self._demands: dict[Plane, dict[Group, _Demand]] = defaultdict(dict)
        self._deadline: dict[Plane, int] = defaultdict(lambda: -1)  # the step that first needs it stored
        for item in reversed(items):
            if isinstance(item, Routine):
                self._add_routine(item)
            elif not item.exprs:
                self._read_from_memory(item)
            elif item in required or not self._worth_inlining(item):
                self._store(item)
            else:
                self._inline(item)

    def _add_routine(self, routine: Routine) -> None:
        for view in (*routine.inputs.values(), *routine.outputs.values()):
            self._need_by(view.storage, len(self.steps))
        self.steps.append(routine)

    def _need_by(self, storage: Storage, position: int) -> None:
        for plane in storage.fill:
            self._deadline[plane] = max(self._deadline[plane], position)

    def _read_from_memory(self, plane: Plane) -> None:
        assert plane.storage is not None
        for group, demand in self._demands[plane].items():
            if not plane.exprs:
                self._need_by(plane.storage, group.position)
            if self._target.schedule == "strips":
                # A padded copy of each row spares the vector loop all thought of edges and interleaving.
                for level in demand.levels.values():
                    if level.margin or plane.channels > 1:
                        group.levels[plane, level.border] = level

    def _worth_inlining(self, plane: Plane) -> bool:
        pixels = math.prod(plane.domain)
        evaluations = 0.0
        has_stencils = any(reads.stencils for reads in self._reads[plane].values())
        for group, demand in self._demands[plane].items():
            if (demand.sampled and has_stencils) or not self._fits(plane, group, demand.levels.values()):
                return False
            copies = demand.sampled / math.prod(group.domain)  # of its code, in the kernel's text
            if copies * self._full_cost[plane] > _MAX_KERNEL_COST / 2:
                return False
            evaluations += len(demand.levels or demand.points) + demand.sampled / pixels
        if pixels == 1:
            return self._full_cost[plane] <= _CHEAP_SCALAR
        return (evaluations - 1) * self._full_cost[plane] <= _STORE_COST * plane.channels

    def _fits(self, plane: Plane, group: Group, levels: Collection[Level] = ()) -> bool:
        frontier = (group.frontier - {plane}) | set(self._reads[plane])
        buffers = {each.storage or each for each in (*frontier, *group.outputs)}
        if len(buffers) >= self._target.max_buffers or group.cost + self._cost[plane] > _MAX_KERNEL_COST:
            return False
        sizes = _SIZES_PER_KERNEL + _SIZES_PER_PLANE * (len(buffers) + len(group.levels) + len(levels))
        words = len(group.scalars | self._scalars[plane]) + sizes + buffer_words(self._target) * len(buffers)
        if words > self._target.max_arguments:
            return False
        if any(level.halo_y > _MAX_HALO[self._target.schedule] for level in levels):
            return False
        cells = sum(level.cells(*SMALLEST_TILE) for level in (*group.levels.values(), *levels))
        return self._target.schedule == "strips" or 4 * cells <= self._target.shared_bytes

    def _inline(self, plane: Plane) -> None:
        pixels = math.prod(plane.domain)
        for group, demand in self._demands[plane].items():
            self._absorb(plane, group)
            if demand.sampled:
                group.sampled.add(plane)
                self._evaluate(plane, _Place(group, None, demand.sampled, sampled=True))
            if demand.levels:
                border = next(iter(demand.levels))
                for reader in demand.points:
                    demand.widen(plane, border, reader, 0, 0)
                group.point_levels[plane] = demand.levels[border]
                group.levels.update({(plane, level.border): level for level in demand.levels.values()})
            for level in demand.levels.values() or demand.points:
                group.inlined.add(plane)
                self._evaluate(plane, _Place(group, level, pixels))

    def _store(self, plane: Plane) -> None:
        if plane.storage is None:
            plane.storage = Storage(Spec((*plane.domain, plane.channels), plane.dtype))
        group = self._group_to_join(plane)
        if group is None:
            group = Group(plane.domain, len(self.steps))
            self.steps.append(group)
        self._absorb(plane, group)
        for base in self._bases[plane]:
            self._built_on[base].append(group)
        group.outputs.append(plane)
        group.inlined.add(plane)
        self._read_from_memory(plane)
        self._evaluate(plane, _Place(group, None, math.prod(plane.domain)))

    def _group_to_join(self, plane: Plane) -> Group | None:
        """Returns a kernel that can store `plane` beside its other outputs and shares work with it, if any does."""
        demands = self._demands[plane]
        deadline = max((group.position for group in demands), default=-1)
        siblings = (group for source in self._reads[plane] for group in self._demands[source])
        cousins = (group for base in self._bases[plane] for group in self._built_on[base][-1:])
        for group in (*demands, *siblings, *cousins):
            demand = demands.get(group, _Demand())
            if (
                group.domain == plane.domain
                and group.position >= deadline
                and group.position > self._deadline[plane]
                and not (demand.levels or demand.sampled or any(demand.points))
                and self._fits(plane, group)
            ):
                return group
        return None

    def _absorb(self, plane: Plane, group: Group) -> None:
        group.frontier.discard(plane)
        group.frontier.update(self._reads[plane])
        group.scalars |= self._scalars[plane]
        group.cost += self._cost[plane]

    def _evaluate(self, plane: Plane, place: _Place) -> None:
        for source, reads in self._reads[plane].items():
            self._ask(self._demands[source].setdefault(place.group, _Demand()), source, reads, place)

    @staticmethod
    def _ask(demand: _Demand, source: Plane, reads: Reads, place: _Place) -> None:
        if place.sampled:
            demand.sampled += place.pixels * (len(reads.samples) + reads.point)
        else:
            # Readers in one loop that sample the same position share one evaluation.
            new = {(place.level, position) for position in reads.samples} - demand.positions
            demand.positions |= new
            demand.sampled += place.pixels * len(new)
        if reads.point and not place.sampled:
            demand.points[place.level] = None
        for border, (rows, columns) in reads.stencils.items():
            demand.widen(source, border, place.level, rows, columns)
