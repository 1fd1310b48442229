"""Finds state that can be updated in place, which halves the memory that a frame touches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from ..ir.expr import Expr, X, Y, walk
from ..ir.routine import Routine, Target
from ..ir.tensor import Storage
from .kernel import Kernel, Step

_WIDEST_VECTOR = 32  # a row of another length ends in a vector that overlaps the one before


class Readers:
    """An index of the steps that read each buffer. It is built once, since a program may have thousands of states."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._loads: dict[Storage | None, dict[Kernel, list[Expr]]] = defaultdict(lambda: defaultdict(list))
        self._elsewhere: set[Storage | None] = set()  # read by a routine, or for a level
        for step in steps:
            if isinstance(step, Routine):
                self._elsewhere.update(view.storage for view in step.inputs.values())
                continue
            staged = [expr for level in step.levels for expr in (*level.exprs, *level.border.values)]
            self._elsewhere.update(load.value.plane.storage for load in _loads(staged))
            for load in _loads(step.values):
                self._loads[load.value.plane.storage][step].append(load)

    def update_in_place(self, before: Storage, after: Storage, target: Target) -> bool:
        """Redirects the reads of `before` to `after` if that is safe, and returns whether it did.

        It is safe if a single kernel reads `before`, and reads each pixel only to compute its replacement.
        """
        if len(self._loads[before]) != 1 or before in self._elsewhere or after.origin is not None:
            return False
        [(kernel, loads)] = self._loads[before].items()
        if (
            not all(plane in kernel.outputs for plane in after.fill)
            or any(load.args != (Y, X) or load.value.plane.domain != kernel.domain for load in loads)
            or (target.schedule == "strips" and kernel.domain.width % _WIDEST_VECTOR)
        ):
            return False
        for load in loads:
            load.value.plane.storage = after
        return True


def _loads(exprs: Sequence[Expr]) -> list[Expr]:
    return [expr for expr in walk(exprs) if expr.op == "load"]
