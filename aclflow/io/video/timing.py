"""Corrects timestamps that are missing, repeat, stray or jump."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")

REORDERED_FRAMES = 17  # no codec shows a frame further than this from where it is stored
USUAL_PERIODS = 2.5  # a longer gap is a pause or a wrong time, and the next frame tells which
_LEAP_SECONDS = 5.0
_WRAP_SECONDS = (1 << 33) / 90_000  # of the stamps of MPEG-TS, about 26.5 hours


def longest_pause(format: str) -> int:
    """Returns the most seconds that a file may have between frames. MP4 cannot hold seven hours, nor AVI 100 s."""
    return 90 if format == "avi" else 3600


def reordering(period: float) -> float:
    """Returns the most seconds by which a packet is shown before one that is stored ahead of it."""
    return max(1.0, REORDERED_FRAMES * period)


def is_stray(before: float, stamp: float, after: float, slack: float = 0.0) -> bool:
    """Returns whether the stamps on both sides of `stamp` agree with each other, and not with it.

    They do if `after` follows `before`, and is nearer to it than to `stamp`. It may be up to `slack` earlier
    than `before`, for packets that are not in the order of showing.
    """
    return -slack <= after - before < abs(after - stamp) > slack


def without_strays(
    items: Iterable[T], stamp_of: Callable[[T], float | None], period: float, *, reordered: bool = False
) -> Iterator[tuple[T, float | None]]:
    """Yields each item with its stamp, or with None if that stamp is a stray.

    A stray is far from the stamp before it, and the next one goes on as if it had not been there. Only
    the next tells it from a pause or a reset, so an item that leaps is held until then. A first stamp that
    is far ahead of the next two is replaced. Packets are `reordered`, as they come in the order of decoding.
    """
    slack = reordering(period) if reordered else 0.0
    strays, usual = _StrayFilter[T](period, slack), max(slack, USUAL_PERIODS * period)
    try:
        for item in items:
            stamp, last = stamp_of(item), strays.last
            if stamp is None or last is None or strays.held or (step := abs(stamp - last)) > usual:
                yield from strays.add(item, stamp)
            else:  # This is what `add` would do for nearly every item, without the calls.
                strays.last, strays.step = stamp, step
                yield item, stamp
    except Exception:
        yield from strays.held  # what was read before a failure is still good
        raise
    yield from strays.held


class _StrayFilter(Generic[T]):
    """The state of `without_strays`. A stamp that is no stray may be up to `slack` before the last.

    `held` has the items whose stamps are in doubt, `last` is the latest good stamp, and `step` is the gap before it.
    """

    def __init__(self, period: float, slack: float) -> None:
        self.held: list[tuple[T, float]] = []
        self._period, self._slack = period, slack
        self.last: float | None = None
        self.step = period  # frames may be further apart than the file says, and are not all to be held

    def add(self, item: T, stamp: float | None) -> list[tuple[T, float | None]]:
        """Takes the next item, and returns the items whose stamps are now known."""
        known: list[tuple[T, float | None]] = []
        if stamp is None:
            known, self.held = [*self.held, (item, None)], []
            return known
        if self.last is None and len(self.held) == 1 and stamp < self.held[0][1] - self._leap():
            self.held.append((item, stamp))  # one of these two is wrong, and the third will show which
            return known
        if self.last is None and self.held:
            first, its = self.held.pop(0)
            if self.held and stamp < its - self._slack:
                second = self.held[0][1]
                its = second - self._period if second >= self._period else min(second, 0.0)
            known.append((first, its))
            self.last = its
        if self.held and self.last is not None:
            doubted, its = self.held.pop()
            if is_stray(self.last, its, stamp, self._slack):
                known.append((doubted, None))
            else:
                known.append((doubted, its))
                self.step, self.last = min(abs(its - self.last), abs(stamp - its)), its
        if abs(stamp - (self.last or 0.0)) > self._leap():
            self.held.append((item, stamp))
        else:
            known.append((item, stamp))
            self.step, self.last = self.step if self.last is None else abs(stamp - self.last), stamp
        return known

    def _leap(self) -> float:
        return max(self._slack, USUAL_PERIODS * max(self._period, self.step))


class FrameClock:
    """Gives frames their own times where those rise, and rising times always.

    After a stamp that goes back, it carries on one period after the last frame. It takes a stamp that leaps
    ahead for a pause, so stamps should come through `without_strays`.
    """

    def __init__(self) -> None:
        self._time: float | None = None
        self._stamp: float | None = None
        self._offset = 0.0

    def restart(self) -> None:
        """Forgets the last stamp, so that a new connection's stamps continue from the last frame's time."""
        self._stamp = None

    def time(self, stamp: float | None, period: float) -> float:
        """Returns the time of the next frame."""
        last = self._time
        if last is None:
            time = stamp or 0.0
        elif stamp is None:
            time = last + period
        else:
            if self._stamp is None or stamp < self._stamp - USUAL_PERIODS * period:
                self._offset = last + period - stamp
            # Half steps let later stamps catch up, so one repeat does not shift the rest.
            time = stamp + self._offset if stamp + self._offset > last else last + period / 2
        self._time, self._stamp = time, self._stamp if stamp is None else stamp
        return time


class PacketClock:
    """Gives packets, which come in the order of decoding, the times at which they are shown, from 0.

    A file's stamps should come through `without_strays`. A live source needs no such delay, since the times
    of arrival show that a stamp has jumped.
    """

    def __init__(self, period: float) -> None:
        self._period, self._reordering = period, reordering(period)
        self._latest: float | None = None
        self._offset: float | None = None
        self._arrived = 0.0
        self._before_jump: tuple[float, float] | None = None  # the offset and the latest time, for one packet

    @property
    def offset(self) -> float | None:
        """What is now added to a stamp to give its time, or None until a packet has had a stamp."""
        return self._offset

    def time(self, stamp: float | None, key: bool, arrived: float | None) -> float:
        """Returns the time of the next packet. `arrived` is on the monotonic clock, or None for a file."""
        waited = None if arrived is None else arrived - self._arrived
        self._arrived, latest = arrived or 0.0, self._latest
        time = 0.0 if latest is None else latest + (self._period if waited is None else waited)
        if stamp is not None:
            before, self._before_jump = self._before_jump, None
            if before and self._offset is not None and latest is not None:
                old, new = stamp + before[0], stamp + self._offset
                if old > before[1] - self._reordering and 2 * abs(old - time) < abs(new - time):
                    self._offset, latest = before  # the last stamp was a stray
            if self._offset is None and latest == 0 and 0 < stamp <= 1:  # RTSP's first packet lacks its 0
                self._offset = 0.0
            if latest is None or self._offset is None:
                self._offset = time - stamp
            elif self._jumps(step := stamp + self._offset - latest, key, waited):
                self._before_jump = self._offset, latest
                wraps = abs(step + _WRAP_SECONDS) < _LEAP_SECONDS
                self._offset = self._offset + _WRAP_SECONDS if wraps else time - stamp
            time = stamp + self._offset
        self._latest = max(time, latest or 0.0)
        return time

    def _jumps(self, step: float, key: bool, waited: float | None) -> bool:
        earliest = 0.0 if key else -self._reordering
        return step <= earliest or (waited is not None and step > waited + _LEAP_SECONDS)


class SoundClock:
    """Keeps the times of sound near those of its video, although either's stamps may jump before the other's."""

    def __init__(self) -> None:
        self._expected: float | None = None

    def time(self, own: float | None, seconds: float, video: float) -> float:
        """Returns the time of a packet that lasts for `seconds`, given its `own` time and the video's latest."""
        expected = self._expected
        follows = own is not None and (expected is None or abs(own - expected) < 1)
        if own is not None and (follows or abs(own - video) < _LEAP_SECONDS):
            time = own
        else:
            time = expected if expected is not None and abs(expected - video) < _LEAP_SECONDS else video
        self._expected = time + seconds
        return time
