"""Chooses the frame of a follower that goes with each frame of the leader, and how long to wait for it."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from .timeline import Stamp, Timeline, gap_between

T = TypeVar("T")

LATE_SECONDS = 1.0  # how late a follower that has its own times may be
_JITTER_SECONDS = 0.5  # how much later than its last frame suggests
_LONGEST_WAIT = 0.5  # for a nearer frame, under an explicit tolerance
_LONGEST_DEFAULT_WAIT = 5.0
_SILENT_SECONDS = 10.0  # after which an intermittent follower is no longer waited for
LOOKAHEAD_SECONDS = 2.0  # for the frames that settle a stamp
_ROUNDING = 1e-9


class Timed(NamedTuple, Generic[T]):
    """A frame, with its stamp and the timeline that gave it."""

    frame: T
    stamp: Stamp
    timeline: Timeline

    @property
    def period(self) -> float | None:
        return self.stamp.period or self.timeline.period


class _Search(NamedTuple, Generic[T]):
    """The result of a search: the nearest frame, its distance, and the first frame that is not before the leader's."""

    nearest: Timed[T] | None
    distance: float
    beyond: Timed[T] | None
    is_exact: bool  # the nearest has the leader's very time, so later frames cannot change the choice


class Pairing(Generic[T]):
    """Holds the frames of one follower. It has no thread and reads no clock.

    For each leading frame in turn, call `deadline` until that time has come, and then `match`. `discard` is
    called with each frame that is no longer needed. A `tolerance` of None follows the frame period.
    An `intermittent` follower may fall silent without ending, although it is not live.
    """

    def __init__(
        self, tolerance: float | None, discard: Callable[[T], None], *, intermittent: bool = False
    ) -> None:
        self._tolerance, self._discard, self._intermittent = tolerance, discard, intermittent
        self._frames: deque[Timed[T]] = deque()
        self._newest: Timed[T] | None = None
        self._first_asked: float | None = None
        self._behind = False  # the last leading frame waited in vain

    def add(self, frame: Timed[T]) -> None:
        self._frames.append(frame)
        self._newest = frame

    def keep(self, count: int) -> None:
        """Discards all but the newest `count` frames."""
        while len(self._frames) > count:
            self._discard(self._frames.popleft().frame)

    def has_reached(self, leading: Timed[T]) -> bool:
        return self._search(leading).beyond is not None

    def deadline(self, leading: Timed[T], since: float, *, live: bool) -> float:
        """Returns the time until which to wait for more frames. `leading` has waited from `since`.

        Unless either side is `live`, the wait has no limit, so that files match the same way on every run.
        """
        if self._first_asked is None:
            self._first_asked = since
        if leading.stamp.stray:  # of two first frames that disagree, only the third shows which is wrong
            return -math.inf if leading.stamp.settled else since + LATE_SECONDS
        search = self._search(leading)
        return self._live_deadline(leading, search, since) if live else self._lossless_deadline(search)

    def match(self, leading: Timed[T]) -> T | None:
        if leading.stamp.stray:
            return None
        search = self._search(leading)
        self._behind = search.beyond is None
        beyond = None if search.is_exact or leading.stamp.live else search.beyond
        if beyond and not (beyond.stamp.live or beyond.stamp.settled):
            beyond.timeline.settle()  # it was waited for in vain, and once is enough
        if (nearest := search.nearest) is None:
            return None
        if gap_between(nearest.stamp, leading.stamp).is_guess:
            return None
        return nearest.frame if search.distance <= self._reach(leading, nearest) + _ROUNDING else None

    def _reach(self, leading: Timed[T], frame: Timed[T] | None) -> float:
        """Returns the tolerance.

        By default it allows for jitter, but stops short of the neighbours of a frame that was lost. A slower
        leader widens it, since its frame stands for half of its own period on either side.
        """
        if self._tolerance is not None:
            return self._tolerance
        return max(0.9 * ((frame and frame.period) or 0), 0.6 * (leading.period or 0), 0.001)

    def _search(self, leading: Timed[T]) -> _Search[T]:
        """Finds the nearest frame, the earlier of two as near, and discards the others that are past."""
        nearest, distance, beyond, passed = None, math.inf, None, 0
        for each in self._frames:
            if not each.stamp.stray:
                gap = round(gap_between(each.stamp, leading.stamp).seconds, 9)
                if abs(gap) < distance or (gap < 0 and -gap == distance):
                    nearest, distance = each, abs(gap)
                if gap >= 0:
                    beyond = each
                    break
            passed += 1
        is_sure = leading.stamp.clocked or (leading.stamp.settled and not leading.stamp.stray)
        if is_sure and not (nearest and nearest.stamp.may_be_stray):
            kept = []
            for each in [self._frames.popleft() for _ in range(passed)]:
                if each is nearest or (each.stamp.stray and not each.stamp.settled):
                    kept.append(each)
                else:
                    self._discard(each.frame)
            self._frames.extendleft(reversed(kept))
        is_exact = nearest is not None and abs(nearest.stamp.time - leading.stamp.time) < _ROUNDING
        return _Search(nearest, distance, beyond, is_exact)

    def _lossless_deadline(self, search: _Search[T]) -> float:
        if (newest := self._newest) is None:
            return math.inf
        if search.beyond is None:
            silence = max(_SILENT_SECONDS, 3 * (newest.period or 0)) if self._intermittent else math.inf
            return newest.stamp.arrived + silence
        if search.is_exact or search.beyond.stamp.settled:
            return -math.inf
        return newest.stamp.arrived + LOOKAHEAD_SECONDS

    def _live_deadline(self, leading: Timed[T], search: _Search[T], since: float) -> float:
        assert self._first_asked is not None
        newest, by_default = self._newest, self._tolerance is None
        reach = self._reach(leading, newest)
        wait = min(search.distance, reach, _LONGEST_DEFAULT_WAIT if by_default else _LONGEST_WAIT)
        if newest is None:
            slow_start = by_default and leading.period is None
            return self._first_asked + (_LONGEST_DEFAULT_WAIT if slow_start else wait + LATE_SECONDS)
        stamp, period = newest.stamp, newest.timeline.period
        if by_default and period is None and search.distance > reach:
            # Its second frame will show the period, and with it the tolerance.
            slowest = max(LOOKAHEAD_SECONDS, 2 * (leading.period or math.inf))
            return stamp.arrived + min(slowest, _LONGEST_DEFAULT_WAIT)
        if search.beyond is not None:
            if not search.beyond.stamp.may_be_stray or search.distance <= reach:
                return -math.inf
            return since + wait + LATE_SECONDS
        if (by_default or stamp.clocked) and search.distance + min(search.distance, reach) < (
            period or 0
        ) / 2:
            return -math.inf  # its next frame is not due for so long that it would be no better
        if stamp.counter == stamp.arrived:  # a frame that is dated by its arrival is never late
            return since + wait
        due = stamp.arrived - gap_between(stamp, leading.stamp).seconds  # if it keeps its present delay
        if self._behind and due > since + LATE_SECONDS:
            return -math.inf
        stalled = stamp.arrived + 1.5 * (period or leading.period or 0) + LATE_SECONDS
        return min(since + wait + LATE_SECONDS, due + wait + _JITTER_SECONDS, stalled)
