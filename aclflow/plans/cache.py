"""The cache of compiled plans."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from operator import itemgetter
from typing import Any, TypeVar, cast
from weakref import WeakSet

from cachetools import LRUCache

from ..compiler.network.program import Net
from ..compiler.stages import Stage
from ..devices.tuning.tuner import Tuner
from ..ir.tensor import Storage
from ..system.forking import fork_safe
from .segments import Segment

T = TypeVar("T", Net, list[Segment])
CACHE_BYTES = 32 << 20  # Every full garbage collection must visit all the objects of these plans.
_LAYER_BYTES = 1 << 13  # about what the Python objects of one layer take


class PlanCache:
    """Keeps the compiled plans of one graph for all of its runs, and drops the least recently used first.

    A plan's size is an estimate of its Python objects, plus the constants that no earlier plan has.
    Plans are made one at a time, under `lock`, since the plans of a graph share the constants that they derive.
    `begun` has the stages that a `Lookahead` has lowered.
    """

    def __init__(self) -> None:
        self._plans: LRUCache[Hashable, tuple[Any, int]] = LRUCache(CACHE_BYTES, itemgetter(1))
        self._counted: WeakSet[Storage] = WeakSet()
        self.lock = fork_safe(threading.Lock())
        self.begun: set[Stage] = set()

    def get(self, key: Hashable, make: Callable[[], T], tuner: Tuner) -> T:
        """Returns the plan for `key`, and calls `make` if there is none."""
        with tuner.holding(self.lock):
            if (entry := self._plans.get((key, tuner.key))) is None:
                plan = make()
                # A large model's weights belong to the graph anyway, and must not push out its other plans.
                entry = self._plans[key, tuner.key] = plan, min(self._size(plan), CACHE_BYTES // 8)
            return cast(T, entry[0])

    def _size(self, plan: Net | list[Segment]) -> int:
        if isinstance(plan, Net):
            return _LAYER_BYTES * (1 + plan.layers)
        constants = {each for segment in plan for each in segment.code.constants if each not in self._counted}
        self._counted |= constants
        return sum(each.code.overhead_bytes for each in plan) + sum(each.spec.nbytes for each in constants)
