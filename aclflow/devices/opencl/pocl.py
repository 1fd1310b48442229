"""Keeps PoCL from running one kernel on two sizes of grid at once.

It caches a kernel's code by the grid's size, but releases it without looking at that, and aborts the
process when its counts then disagree.
"""

from __future__ import annotations

import threading
from typing import Any

import pyopencl as cl


class LaunchSerializer:
    """Stands in for `enqueue_nd_range_kernel` for one program. Launches of one size still overlap."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._grid: tuple[int, ...] | None = None
        self._latest: dict[object, Any] = {}  # on each queue, of the current size
        self._earlier: list[Any] = []  # the same, of the size before

    def __call__(
        self, queue: Any, kernel: Any, grid: tuple[int, ...], group: tuple[int, ...], _: None, wait_for: Any
    ) -> Any:
        with self._lock:
            if grid != self._grid:
                self._grid, self._earlier, self._latest = grid, list(self._latest.values()), {}
            if self._earlier:
                self._earlier = [event for event in self._earlier if event.command_execution_status > 0]
                wait_for = [*self._earlier, *(wait_for or ())]
            event = self._latest[queue] = cl.enqueue_nd_range_kernel(
                queue, kernel, grid, group, None, wait_for
            )
            return event
