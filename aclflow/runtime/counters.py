"""The host's copy of each source's counters, such as its next track id."""

from __future__ import annotations

import threading
from collections.abc import Hashable

from cachetools import LRUCache

_KEPT = 1 << 16


class Counters:
    """The highest value that each counter has reached for each source name. Any thread may use it.

    The values outlast the devices and the sources themselves. Names can come and go without end, so only the
    most recently used are kept. Any other name goes on from the highest value that was dropped, so no value falls.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._values: LRUCache[tuple[Hashable, str], int] = LRUCache(_KEPT + 1)
        self._dropped: dict[Hashable, int] = {}  # the highest, for each counter

    def of(self, source: str) -> dict[Hashable, int]:
        """Returns the value of each counter for `source`. A counter that is missing is at 0."""
        with self._lock:
            return {each: self._values.get((each, source), floor) for each, floor in self._dropped.items()}

    def advance(self, counter: Hashable, source: str, value: int) -> None:
        """Records `value`, unless a higher one is known."""
        with self._lock:
            if value > self._values.get((counter, source), self._dropped.setdefault(counter, 0)):
                self._values[counter, source] = value
            if len(self._values) > _KEPT:
                (oldest, _), reached = self._values.popitem()
                self._dropped[oldest] = max(self._dropped[oldest], reached)
