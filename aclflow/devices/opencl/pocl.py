"""Keeps PoCL from running one kernel on two sizes of grid at once.

PoCL caches a kernel's machine code by the longest side of the grid, but releases it without looking at that, and
aborts the process when its reference counts then disagree.
"""

from __future__ import annotations

from typing import Any

import pyopencl as cl

_STATUS = cl.event_info.COMMAND_EXECUTION_STATUS


def is_pocl(device: Any) -> bool:
    return bool(device.platform.name == "Portable Computing Language")


class GridGuard:
    """Orders the launches of one program behind those of another grid size. Launches of one size still overlap.

    A launch may go ahead at once if its grid's longest side is `side` and its queue is in `queues`. Any other must
    first `enter`. The caller holds the device's lock for its whole batch, so the `last_event` of every other queue
    covers all that was launched there.
    """

    def __init__(self) -> None:
        self.side = 0
        self.queues: set[Any] = set()
        self._earlier: set[Any] = set()  # the queues that launched the size before

    def enter(self, queue: Any, side: int) -> list[Any]:
        """Admits `queue` to launch grids whose longest side is `side`, and returns the events to wait for."""
        if side != self.side:
            self.side, self.queues, self._earlier = side, set(), self.queues
        self.queues.add(queue)
        events = []
        for other in self._earlier:
            if other is not queue and (event := other.last_event) is not None and event.get_info(_STATUS) > 0:
                events.append(event)
        return events
