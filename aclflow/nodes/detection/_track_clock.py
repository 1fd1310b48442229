"""How much time passes between two frames of a tracker. It is the NumPy definition of `kernels/track_clock.kernel`.

Times are in microseconds.
"""

from __future__ import annotations

from typing import NamedTuple

from ...ir.clock import ARRIVAL_TIME, CLOCK_BITS, CLOCK_MASK, SUBMIT_TIME

LONGEST = 1 << CLOCK_BITS  # a longer interval counts as this long
MOST_FRAMES = 1 << 21
USUAL_PERIOD = 33_333  # until the source's own is known, and for `submit`
LONGEST_PERIOD = 10_000_000
# The motion model takes a faster or a slower source to have these periods, since its times may be in any unit.
FASTEST_MODEL, SLOWEST_MODEL = 4_000, 250_000
GRACE = 2_001_000  # a track lasts until the next frame if that comes within this time
STALL = 250_000  # a frame that arrives less late than this was delayed on its way, and not taken late
SUBMIT_PAUSE = 60_000_000  # a shorter wait between calls of `submit` says nothing about the scene


class Interval(NamedTuple):
    """The interval since the previous frame, in the source's `frames` and as the time for which objects `moved`.

    `period` is the source's, as now estimated.
    """

    frames: int
    moved: int
    is_brief: bool
    period: int


def _difference(now: int, then: int) -> int:
    return ((now - then + LONGEST // 2) & CLOCK_MASK) - LONGEST // 2


def interval(now: tuple[int, ...], then: tuple[int, ...], period: int, dating: int) -> Interval:
    """Compares two frames' indices and the halves of their times. `period` is 0 if it is not yet known."""
    frames, high = min(max(_difference(now[0], then[0]), 1), MOST_FRAMES), _difference(now[2], then[2])
    passed = min(max(min(max(high, -2), 2) * LONGEST + now[1] - then[1], 0), LONGEST)
    usual = period or USUAL_PERIOD
    expected = min(frames, LONGEST // usual) * usual
    if passed == 0 or (dating == SUBMIT_TIME and passed < SUBMIT_PAUSE):
        passed = expected
    is_delayed = dating == ARRIVAL_TIME and passed < expected + STALL
    sample = min(max(passed // frames, 1), LONGEST_PERIOD)
    if dating == SUBMIT_TIME:
        sample = usual
    elif period or dating == ARRIVAL_TIME:
        sample = (15 * usual + min(sample, 4 * usual) + 8) // 16
    # A source that pauses has missed frames without counting them.
    if passed > GRACE and passed // 2 > expected:
        frames = min(passed // usual, MOST_FRAMES)
    return Interval(frames, expected if is_delayed else passed, passed <= GRACE, sample)
