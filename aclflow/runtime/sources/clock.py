"""The clock that dates live frames, and the pacing of sources that play at their own speed."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...graph.values import Capture
from ...io.video.timing import without_strays

_LEAST_STEP = 0.5  # seconds; a smaller correction of the system clock is no discontinuity
_DRIFT = 1e-3  # twice the rate at which NTP slews a clock
_LATE_SECONDS = 1.0  # a frame this late sets the pace anew, so that a stall is not followed by a rush
_LONGEST_PAUSE = 3600.0  # a frame that is further ahead shows that its clock was set
_PERIOD = 0.4  # so that a time is checked against the next only if it leaps by over a second


class Reading(NamedTuple):
    """One reading of the live clock: Unix time, the performance counter, and the number of steps so far."""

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


class Pacer:
    """Holds one camera's frames to their own times. It reads no clock."""

    def __init__(self) -> None:
        self._origin: float | None = None  # when time zero was due

    def wait(self, time: float, now: float, *, afresh: bool) -> float:
        """Returns the seconds until a frame is due. With `afresh`, it is due now and sets the pace."""
        if (
            self._origin is None
            or afresh
            or not -_LATE_SECONDS <= self._origin + time - now <= _LONGEST_PAUSE
        ):
            self._origin = now - time
        return max(0.0, self._origin + time - now)


def with_strays_flagged(captures: Iterable[Capture]) -> Iterator[tuple[Capture, bool]]:
    """Yields each frame, and whether its time is a stray, which must not set the pace."""
    last: float | None = None
    elapsed = 0.0

    def stamp_of(capture: Capture) -> float | None:
        nonlocal last, elapsed
        if capture.time is None:
            return None
        if last is not None and abs(capture.time - last) <= _LONGEST_PAUSE:  # a `Pacer` deals with the rest
            elapsed += capture.time - last
        last = capture.time
        return elapsed

    for capture, stamp in without_strays(captures, stamp_of, _PERIOD):
        yield capture, stamp is None and capture.time is not None
