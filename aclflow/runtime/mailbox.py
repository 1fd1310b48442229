"""Where a source's frames wait for admission. This is the only place where frames are dropped."""

from __future__ import annotations

import threading
from collections import deque
from typing import NamedTuple

from ..graph.datum import Capture


class Arrival(NamedTuple):
    capture: Capture
    number: int
    time: float  # of the frame, as `Frame.time`
    arrived: float  # on the performance counter


class Mailbox:
    """A live source overwrites the frame that is waiting. Any other is held back by its reader."""

    def __init__(self, *, live: bool, max_age: float | None) -> None:
        self.waiting: deque[Arrival] = deque()
        self.dropped = 0
        self._live, self._max_age = live, max_age
        self._lock = threading.Lock()

    def put(self, arrival: Arrival) -> None:
        with self._lock:
            if self._live and self.waiting:
                self.waiting.pop()
                self.dropped += 1
            self.waiting.append(arrival)

    def take(self, now: float) -> Arrival | None:
        with self._lock:
            while self.waiting:
                arrival = self.waiting.popleft()
                if self._max_age is None or now - arrival.arrived <= self._max_age:
                    return arrival
                self.dropped += 1
        return None
