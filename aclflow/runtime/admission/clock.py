"""The clock that dates live frames."""

from __future__ import annotations

import threading
import time
from typing import NamedTuple

_LEAST_STEP = 0.5  # seconds; a smaller correction of the system clock is no discontinuity
_DRIFT = 1e-3  # twice the rate at which NTP slews a clock


class Reading(NamedTuple):
    """`time` is Unix time, `counter` is the performance counter, and `steps` counts the steps so far."""

    time: float
    counter: float
    steps: int

    def time_at(self, counter: float) -> float:
        """Converts a value of the performance counter to Unix time, as the system clock now stands."""
        return self.time + (counter - self.counter)


class LiveClock:
    """Follows the system clock, and counts the times that it steps. Any thread may read it.

    A step is a sudden change against the performance counter: the clock was set, or the machine slept.
    Between two steps, its time never goes back.
    """

    def __init__(self) -> None:
        self._lock, self._steps = threading.Lock(), 0
        self._read_at = time.perf_counter()
        self._offset = self._first_offset = time.time() - self._read_at

    def read(self) -> Reading:
        with self._lock:
            before, system, after = time.perf_counter(), time.time(), time.perf_counter()
            # The thread may have been interrupted between these, so they only bound the true offset.
            change = min(max(self._offset, system - after), system - before) - self._offset
            elapsed, self._read_at = max(0.0, after - self._read_at), after
            if abs(change) > _LEAST_STEP + _DRIFT * elapsed:
                self._steps += 1
                self._offset += change
            else:
                self._offset += max(change, -elapsed / 2)
            return Reading(after + self._offset, after, self._steps)

    def steady(self) -> float:
        """Returns what Unix time would be if the system clock had not been changed since this was made."""
        return time.perf_counter() + self._first_offset

    def counter_at(self, steady: float) -> float:
        """Converts a value of `steady` to one of the performance counter."""
        return steady - self._first_offset
