"""Finds state that can be updated where it lies, which halves the memory that a frame touches."""

from __future__ import annotations

from collections.abc import Sequence

from ..graph.expr import Expr, X, Y, walk
from ..graph.routine import Routine, Target
from ..graph.tensor import Storage
from .kernel import Kernel, Step

_WIDEST_VECTOR = 32  # a row of another length ends in a vector that overlaps the one before


def _loads(exprs: Sequence[Expr], storage: Storage) -> list[Expr]:
    return [expr for expr in walk(exprs) if expr.op == "load" and expr.value.plane.storage is storage]


def _reads(step: Step, storage: Storage) -> bool:
    if isinstance(step, Routine):
        return any(view.storage is storage for view in step.inputs.values())
    return any(plane.storage is storage for plane in step.loaded)


def update_in_place(steps: Sequence[Step], before: Storage, after: Storage, target: Target) -> bool:
    """Point reads of `before` at `after`, if one kernel reads each pixel only to replace it."""
    readers = [step for step in steps if _reads(step, before)]
    if len(readers) != 1 or not isinstance(kernel := readers[0], Kernel) or after.origin is not None:
        return False
    loads = _loads(kernel.values, before)
    if (
        not all(plane in kernel.outputs for plane in after.fill)
        or any(_loads(level.exprs, before) for level in kernel.levels)
        or any(load.args != (Y, X) or load.value.plane.domain != kernel.domain for load in loads)
        or (target.schedule == "strips" and kernel.domain.width % _WIDEST_VECTOR)
    ):
        return False
    for load in loads:
        load.value.plane.storage = after
    return True
