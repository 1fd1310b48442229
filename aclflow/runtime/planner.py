"""Remembers plans, which hold compiled code and no memory, for all the runs of a graph."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import TypeVar, cast

from ..devices.tuning.tuner import Tuner
from ..system.forking import fork_safe

T = TypeVar("T")
UNUSED_SECONDS = 30.0  # after which a plan makes way for a new one
_FEWEST_PLANS, _MOST_PLANS = 64, 2048


class Planner:
    def __init__(self) -> None:
        self._plans: OrderedDict[tuple[object, ...], tuple[object, float]] = OrderedDict()
        self._lock = fork_safe(threading.Lock())

    def remembered(self, key: tuple[object, ...], make: Callable[[], T], tuner: Tuner) -> T:
        with tuner.holding(self._lock):
            key += (tuner.key,)
            if (known := self._plans.pop(key, None)) is None:
                self._drop_unused()
            plan = make() if known is None else cast(T, known[0])
            self._plans[key] = plan, time.perf_counter()
            return plan

    def _drop_unused(self) -> None:
        plans, stale = self._plans, time.perf_counter() - UNUSED_SECONDS
        while len(plans) >= _FEWEST_PLANS:
            _, used_at = next(iter(plans.values()))
            if used_at >= stale and len(plans) < _MOST_PLANS:
                return
            plans.popitem(last=False)
