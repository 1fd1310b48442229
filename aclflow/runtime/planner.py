"""Remembers plans, which hold compiled code and no memory, for all the runs of a graph."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import TypeVar, cast

from ..devices.tuning.tuner import Tuner

T = TypeVar("T")
_KEPT_PLANS = 2048


class Planner:
    """A forked child plans afresh, since a thread that it lacks may hold this lock or a plan's own."""

    def __init__(self) -> None:
        self._plans: OrderedDict[tuple[object, ...], object] = OrderedDict()
        self._locks: dict[int, threading.Lock] = {}

    def remembered(self, key: tuple[object, ...], make: Callable[[], T], tuner: Tuner) -> T:
        process = os.getpid()
        with tuner.holding(self._locks.setdefault(process, threading.Lock())):
            key += (tuner.key, process)
            if key not in self._plans:
                self._plans[key] = make()
                if len(self._plans) > _KEPT_PLANS:
                    self._plans.popitem(last=False)
            self._plans.move_to_end(key)
            return cast(T, self._plans[key])
