"""The host's copy of each source's counters, which outlasts the devices and the sources themselves."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable

_KEPT = 1 << 16


class Counts:
    """The highest value that each counter has reached for each source name. Any thread may use it.

    Names can come and go without end, so only the counts that rose most recently are kept. A name that is not
    among them goes on from the highest count that was dropped, so that no count ever falls.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: OrderedDict[tuple[Hashable, str], int] = OrderedDict()
        self._dropped: dict[Hashable, int] = {}  # for each counter

    def of(self, source: str) -> dict[Hashable, int]:
        """Return the count of each counter for `source`. A counter that is missing is at 0."""
        with self._lock:
            return {each: self._counts.get((each, source), floor) for each, floor in self._dropped.items()}

    def advance(self, counter: Hashable, source: str, count: int) -> None:
        """Record `count`, unless a higher one is known."""
        with self._lock:
            if count > self._counts.get((counter, source), self._dropped.setdefault(counter, 0)):
                self._counts[counter, source] = count
                self._counts.move_to_end((counter, source))
            if len(self._counts) > _KEPT:
                (oldest, _), reached = self._counts.popitem(last=False)
                self._dropped[oldest] = max(self._dropped[oldest], reached)
