"""Makes one source's timestamps fit for matching, in spite of strays and of a clock that resets."""

from __future__ import annotations

import itertools
import math
import statistics
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

LOOKAHEAD = 4  # the frames after a doubtful timestamp that show what it was
_RECENT = 10  # the frames that give the period
_LEAP_PERIODS = 4
_FIRST_LEAP_SECONDS = 0.25  # stands in for those periods until the period is known
_RESTART_SECONDS = 1.0  # a shorter wait for the frame after a jump is taken for jitter
_YEAR = 365 * 86400  # no recording pauses for so long, so its clock was set
_SAME_CLOCK_SECONDS = 5.0


class ClockSpan(NamedTuple):
    """The frames between two jumps of a source's clock.

    Adding `offset` to their times undoes the jumps so far, of which the last was `jump` seconds in size.
    If too few frames came before a jump to show the period, the offset `is_guess`.
    """

    offset: float = 0.0
    jump: float = 0.0
    is_guess: bool = False


@dataclass(eq=False, slots=True)
class Stamp:
    """One frame's time, and what its timeline knows of it. Later frames may change that until it is `settled`.

    `arrived` is on the performance counter. So is `counter`, which is the frame's time if the live clock
    dated it. A stamp `leaps` if it is far from the one before, and is a `stray` if the frames after it did
    not follow it.
    """

    time: float
    arrived: float
    live: bool
    counter: float | None
    span: ClockSpan
    leaps: bool = False
    stray: bool = False
    settled: bool = False
    period: float | None = None  # as it was known when the stamp was settled

    @property
    def clocked(self) -> bool:
        return self.counter is not None

    @property
    def may_be_stray(self) -> bool:
        return self.leaps and not self.settled


class Gap(NamedTuple):
    """The seconds by which one frame is later than another. Frames are not paired on a gap that `is_guess`."""

    seconds: float
    is_guess: bool = False


def gap_between(stamp: Stamp, leading: Stamp) -> Gap:
    """Returns how much later a follower's frame is than the leader's.

    Their own times say, unless one clock has jumped and the other has not. The jump is then left out.
    """
    if stamp.counter is not None and leading.counter is not None:
        return Gap(stamp.counter - leading.counter)
    own, ours, theirs = stamp.time - leading.time, stamp.span, leading.span
    apart = ours.offset - theirs.offset
    if abs(apart) <= min(ours.jump / 2, theirs.jump / 2, _SAME_CLOCK_SECONDS):
        return Gap(own)
    # A jump may also have put a wrong clock right.
    if (stamp.live and leading.live) or stamp.clocked or leading.clocked:
        arrival = stamp.arrived - leading.arrived
        agrees = abs(own - arrival) < abs(own + apart - arrival)
    else:
        agrees = abs(own + apart) > max(abs(own), _SAME_CLOCK_SECONDS)
    return Gap(own) if agrees else Gap(own + apart, ours.is_guess or theirs.is_guess)


class Timeline:
    """Takes the times of one source's frames in order, and gives a `Stamp` for each.

    `period` is the usual time between recent frames, or None before there have been two. The first stamps
    are settled once there are enough to give a period, and one that leaps after `LOOKAHEAD` more.
    """

    def __init__(self) -> None:
        self.period: float | None = None
        self._recent: deque[Stamp] = deque(maxlen=_RECENT)
        self._starting = True

    def add(
        self,
        time: float,
        arrived: float,
        *,
        live: bool = False,
        counter: float | None = None,
        period: float | None = None,
    ) -> Stamp:
        """Returns the next frame's stamp. A time that was counted from a known `period` is settled at once."""
        if period is not None:
            self.period = period
            return Stamp(time, arrived, live, counter, ClockSpan(), settled=True, period=period)
        recent = self._recent
        stamp = Stamp(time, arrived, live, counter, recent[-1].span if recent else ClockSpan())
        if recent and counter is not None and (last := recent[-1]).counter is not None:
            if abs(jump := (time - last.time) - (counter - last.counter)) > 1e-3:
                stamp.span = ClockSpan(last.span.offset - jump, abs(jump))
        elif recent and not self._returns(stamp):
            self._follow(stamp, recent[-1])
        recent.append(stamp)
        self.period = self._measure(stamp.clocked) or self.period
        self._starting &= len(recent) <= LOOKAHEAD
        if not self._starting:
            for age, each in enumerate(reversed(recent)):
                if not each.settled and (age >= LOOKAHEAD or each.stray or not each.leaps):
                    each.settled, each.period = True, self.period
        return stamp

    @property
    def is_in_doubt(self) -> bool:
        return not all(each.settled for each in self._recent)

    def settle(self) -> None:
        """Takes the stamps so far as they stand, since the source has ended or is too slow to wait for."""
        self._starting = False
        for each in self._recent:
            if not each.settled:
                each.settled, each.period = True, self.period

    def _leap(self) -> float:
        leap = _LEAP_PERIODS * (self.period or math.inf)
        # The first few frames may have a stray in their period.
        return min(leap, _FIRST_LEAP_SECONDS) if len(self._recent) <= 3 or self.period is None else leap

    def _returns(self, stamp: Stamp) -> bool:
        """Returns whether the stamp goes on from an earlier one, and if so marks those between as strays."""
        recent = list(self._recent)[-LOOKAHEAD - 1 :]
        if (step := abs(stamp.time - recent[-1].time)) <= self._leap():
            return False
        for place in reversed(range(len(recent) - 1)):
            if 0 <= stamp.time - (earlier := recent[place]).time < step:
                earlier.stray, stamp.span = False, earlier.span
                for each in recent[place + 1 :]:
                    each.stray = True
                return True
        return False

    def _follow(self, stamp: Stamp, last: Stamp) -> None:
        step, leap = stamp.time - last.time, self._leap()
        waited = stamp.arrived - last.arrived if stamp.live else 0.0
        stamp.leaps = not -leap <= step <= waited + leap
        if not stamp.leaps:
            return
        if step < 0 and len(self._recent) == 1:
            last.stray, stamp.leaps = True, False
        elif self.period is not None:
            leap = _LEAP_PERIODS * self.period
            if -leap <= step <= (waited + leap if stamp.live else _YEAR):
                return
            jump = step - (waited if waited > max(leap, _RESTART_SECONDS) else self.period)
            stamp.span = ClockSpan(last.span.offset - jump, abs(jump), len(self._recent) < 3)

    def _measure(self, clocked: bool) -> float | None:
        pairs = itertools.pairwise(each for each in self._recent if not each.stray)
        if clocked:
            steps = [b.time + b.span.offset - a.time - a.span.offset for a, b in pairs]
        else:
            steps = [
                b.time - a.time for a, b in pairs if a.span == b.span and not (b.live and b.may_be_stray)
            ]
        steps = sorted(step for step in steps if step > 0)
        if not steps:
            return None
        if clocked:  # frames often arrive in bursts, and the pauses between those are what matters
            return steps[3 * len(steps) // 4]
        # The median leaves out the gaps of lost frames, and the mean of the rest evens out their jitter.
        longest = 1.75 * statistics.median_low(steps)
        usual = [step for step in steps if step <= longest]
        return sum(usual) / len(usual)
