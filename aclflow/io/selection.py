"""Says which of a video's frames are wanted: those in a span of time, so many a second, or the key frames."""

from __future__ import annotations

import math
from collections.abc import Generator, Iterable
from dataclasses import dataclass
from enum import Enum

from ..graph.values import Capture

_ROUNDING = 1e-3  # Matroska and FLV round times to milliseconds
_EPSILON = 1e-7  # times nearer than this differ only by the rounding of floats


class Mark(Enum):
    CUT = "the frame's source is cut, so a video of it starts at time zero"


def no_span(shown: str) -> str:
    """Returns the message that refuses `start` and `end` for a camera."""
    return f"{shown!r} is live, so it has no start or end to seek; leave them out"


class TimeGrid:
    """Divides time into intervals of `seconds`, counted from `origin`, and passes the first time in each.

    The first time that it is given becomes the origin, unless that has been set. Each boundary is computed from
    the origin, so errors do not add up.
    """

    def __init__(self, seconds: float, origin: float | None = None) -> None:
        self.seconds, self.origin = seconds, origin
        self._slack = min(_ROUNDING, seconds / 4)
        self._last: float | None = None

    def interval_of(self, time: float) -> float:
        """Returns the number of the interval that holds `time`."""
        if self.origin is None:
            self.origin = time
        return (time - self.origin + self._slack) // self.seconds

    def passes(self, time: float) -> bool:
        """Takes the next time, and returns whether it is in another interval than the one before it."""
        last, self._last = self._last, self.interval_of(time)
        return last != self._last


@dataclass(frozen=True)
class Selection:
    """The arguments of `video` that choose frames. `start` is included and `end` is not."""

    start: float = -math.inf
    end: float = math.inf
    fps: float | None = None
    keyframes: bool = False

    @property
    def is_cut(self) -> bool:
        return self.start > -math.inf or self.end < math.inf

    @property
    def is_everything(self) -> bool:
        return not (self.is_cut or self.fps or self.keyframes)

    def grid(self, origin: float | None = None) -> TimeGrid | None:
        return None if self.fps is None else TimeGrid(1 / self.fps, origin)

    def holds(self, time: float) -> bool:
        return self.start - _EPSILON <= time < self.end - _EPSILON

    def is_past(self, time: float) -> bool:
        return time >= self.end - _EPSILON

    def of_pictures(self, captures: Iterable[Capture]) -> Generator[Capture, None, None]:
        """Yields the chosen pictures of an image file, each of which counts as a key frame."""
        grid, is_break = self.grid(), False
        for capture in captures:
            time, is_break = capture.time or 0.0, is_break or capture.discontinuity
            if self.is_past(time):
                return
            if self.holds(time) and (grid is None or grid.passes(time)):
                capture.discontinuity, capture.metadata, is_break = is_break, self.mark, False
                yield capture

    @property
    def mark(self) -> Mark | None:
        """The metadata of a frame whose packet is not kept."""
        return Mark.CUT if self.is_cut else None

    def expected(self, first: float, seconds: float, frames: int) -> int | None:
        """Estimates how many are chosen of `frames` that begin at `first` and last for `seconds`."""
        if self.keyframes or seconds <= 0:
            return None
        span = max(0.0, min(self.end, first + seconds) - max(self.start, first))
        count = round(frames * span / seconds)
        return count if self.fps is None else min(count, math.ceil(span * self.fps - _ROUNDING))
