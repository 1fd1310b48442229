"""Decides when the frames of a paced source are due."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ...graph.values import Capture
from ...io.video.timing import without_strays

_LATE_SECONDS = 1.0  # a frame this late sets the pace anew, so that a stall is not followed by a rush
_LONGEST_PAUSE = 3600.0  # a frame that is further ahead shows that its clock was set
_PERIOD = 0.4  # so that a time is checked against the next only if it leaps by over a second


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
