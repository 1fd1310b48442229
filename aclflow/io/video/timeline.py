"""Decides when a written video shows each frame, so that a wrong time neither freezes nor squashes it."""

from __future__ import annotations

import statistics
import time
from collections import deque
from dataclasses import dataclass, replace

from ...graph.values import FrameInfo
from ..naming import WALL_CLOCK
from .timing import USUAL_PERIODS, is_stray

_DEFAULT_PERIOD = 1 / 30
_USUAL_FIRST_GAP = 1.0
_SHORT_PAUSE = 60.0  # a pause of up to this many seconds needs no evidence
_LONGEST_PAUSE = 30 * 86_400.0  # a longer one that has no evidence is a clock that was set
_LIVE_DELAY = 5.0  # a frame whose time is this near the system's comes from a live source
_JITTER = 1.0  # by how much the gap between two frames may change on their way through the graph


@dataclass(frozen=True)
class _Stamp:
    time: float
    index: int
    epoch: int
    discontinuity: bool
    arrived: float  # on the monotonic clock
    is_live: bool


class OutputTimeline:
    """Turns the times of one source's frames into seconds from the start of a file.

    Frames keep their own times, pauses included, with these exceptions. A time that disagrees with the
    frames on both sides of it is replaced. A clock that goes back, or steps forward at a discontinuity, is
    taken to have been set, and the file goes on without a jump. A pause lasts at most `longest_pause`.
    A file starts at its first frame's time, or at 0 if that time is negative or is a date.

    A surprising time is judged by the frame after it, so positions may come a frame or two late. Each frame
    gets one position, in order. Positions never fall by much, but the caller must make them rise strictly.
    """

    def __init__(self, longest_pause: float) -> None:
        self._longest_pause = longest_pause
        self._waiting: list[_Stamp] = []
        self._is_guessed = False  # the one waiting frame has been given a position, and is still to be judged
        self._last: _Stamp | None = None  # the latest frame, with its time corrected
        self._position = 0.0  # of that frame
        self._periods: deque[float] = deque(maxlen=9)  # the latest gaps, each divided by the rise in index

    def add(self, info: FrameInfo) -> list[float]:
        """Takes the next frame, and returns the positions of the frames that can now be placed."""
        is_live = abs(info.time - time.time()) < _LIVE_DELAY
        waiting, positions = self._waiting, []
        waiting.append(
            _Stamp(info.time, info.index, info.epoch, info.discontinuity, time.monotonic(), is_live)
        )
        if self._last is None:
            if len(waiting) == 1 or (len(waiting) == 2 and not self._is_usual(*waiting)):
                return []
            positions.append(self._place_first())
        while len(waiting) > 1 or (waiting and self._last and self._is_usual(self._last, waiting[0])):
            position = self._place_next()
            if not self._is_guessed:
                positions.append(position)
            self._is_guessed = False
        return positions

    def flush(self, *, final: bool = False) -> list[float]:
        """Returns the positions of all waiting frames, since no frame will follow soon, or ever if `final`."""
        positions = [self._place_first()] if self._waiting and self._last is None else []
        if self._waiting and self._last and not self._is_guessed:
            [frame] = self._waiting
            if (
                final
                and not self._periods
                and 0 < (gap := frame.time - self._last.time) < self._longest_pause
            ):
                self._periods.append(gap)  # of two frames, neither can show the other to be wrong
            if self._restarts(self._last, frame) or self._is_likely(self._last, frame):
                positions.append(self._place_next())
            else:
                self._is_guessed = True
                positions.append(self._position + self._period)
        return positions

    @property
    def _period(self) -> float:
        return statistics.median_low(self._periods) if self._periods else _DEFAULT_PERIOD

    def _expected_gap(self, last: _Stamp, frame: _Stamp) -> float:
        """Returns the gap that the frames' indices imply, so that skipped and dropped frames make no surprise."""
        return self._period * _steps(last, frame)

    def _is_usual(self, last: _Stamp, frame: _Stamp) -> bool:
        longest = USUAL_PERIODS * self._expected_gap(last, frame) if self._periods else _USUAL_FIRST_GAP
        return 0 < frame.time - last.time <= longest

    def _is_likely(self, last: _Stamp, frame: _Stamp) -> bool:
        """Returns whether the gap can be believed without seeing the next frame."""
        longest = max(_SHORT_PAUSE, frame.arrived - last.arrived + _JITTER)
        return 0 < frame.time - last.time <= longest or self._is_usual(last, frame)

    @staticmethod
    def _restarts(last: _Stamp, frame: _Stamp) -> bool:
        """Returns whether there is a discontinuity. The epoch shows one whose own frame a gate has skipped."""
        return frame.discontinuity or frame.epoch != last.epoch

    def _place_first(self) -> float:
        first, *later = self._waiting
        del self._waiting[0]
        if len(later) == 2 and (rise := later[1].time - later[0].time) > 0:
            second, third = later
            self._periods.append(rise / _steps(second, third))
            is_ahead = first.time >= third.time
            if is_ahead or (first.time < second.time and not self._is_likely(first, second)):
                first = replace(first, time=second.time - self._expected_gap(first, second))
                if not 0 <= first.time <= _SHORT_PAUSE:
                    self._last = first
                    return 0.0
            elif first.time < second.time:  # the second gap alone might end at a wrong time
                self._periods.append((second.time - first.time) / _steps(first, second))
        elif later and first.time - later[0].time > _SHORT_PAUSE:
            self._last = first
            return 0.0
        self._last = first
        self._position = first.time if 0 <= first.time < WALL_CLOCK and not first.is_live else 0.0
        return self._position

    def _place_next(self) -> float:
        last, frame = self._last, self._waiting.pop(0)
        assert last is not None
        following = self._waiting[0] if self._waiting else None
        gap, expected = frame.time - last.time, self._expected_gap(last, frame)
        if self._restarts(last, frame):
            # A camera that was away for a while has a real pause. A clock that was set has none.
            waited = frame.arrived - last.arrived
            if frame.is_live and not 0 < gap <= waited + _JITTER:
                gap = max(waited, self._period)
            elif not self._is_likely(last, frame):
                gap = expected
        elif following and self._is_stray(last, frame, following):
            halfway = (following.time - last.time) / 2
            gap = min(expected, halfway) if self._periods else halfway
            frame = replace(frame, time=last.time + gap)
        elif gap < 0 or (not self._is_likely(last, frame) and not self._is_pause(last, frame, following)):
            gap = expected
        elif gap:
            self._periods.append(gap / _steps(last, frame))
        self._last = frame
        self._position += min(gap, self._longest_pause)
        return self._position

    def _is_stray(self, last: _Stamp, frame: _Stamp, following: _Stamp) -> bool:
        """Returns whether a frame's time is a stray or a repeat, so that it must be replaced."""
        if following.time <= last.time or self._is_usual(last, frame):
            return False
        return frame.time == last.time or is_stray(last.time, frame.time, following.time)

    def _is_pause(self, last: _Stamp, frame: _Stamp, following: _Stamp | None) -> bool:
        """Returns whether the next frame confirms a long gap."""
        if following is None:
            return False
        gap, next_gap = frame.time - last.time, following.time - frame.time
        if not self._periods:  # nothing has confirmed the first frame's time either
            return gap / _steps(last, frame) <= USUAL_PERIODS * next_gap / _steps(frame, following)
        return gap <= _LONGEST_PAUSE and next_gap > -_JITTER


def _steps(last: _Stamp, frame: _Stamp) -> int:
    return max(1, frame.index - last.index)
