"""Mends time stamps that are missing, repeat or jump."""

from __future__ import annotations

_REORDERED_FRAMES = 17  # no codec shows a frame further than this from where it is stored
_LEAP_SECONDS = 5.0
_WRAP_SECONDS = (1 << 33) / 90_000  # of the stamps of MPEG-TS, about 26.5 hours


def longest_pause(format: str) -> int:
    """The seconds that a file may have between two frames. MP4 cannot hold seven hours, nor AVI 100 s."""
    return 90 if format == "avi" else 3600


class FrameClock:
    """Gives frames their own times where those rise, and rising times always."""

    def __init__(self) -> None:
        self._time: float | None = None
        self._stamp: float | None = None
        self._offset = 0.0

    def restart(self) -> None:
        """The next stamp has nothing to do with the last."""
        self._stamp = None

    def time(self, stamp: float | None, period: float) -> float:
        last = self._time
        if last is None:
            time = stamp or 0.0
        elif stamp is None:
            time = last + period
        else:
            if self._stamp is None or stamp < self._stamp - 2.5 * period:
                self._offset = last + period - stamp
            # Half steps let later stamps catch up, so one repeat does not shift the rest.
            time = stamp + self._offset if stamp + self._offset > last else last + period / 2
        self._time, self._stamp = time, self._stamp if stamp is None else stamp
        return time


class PacketClock:
    """Gives packets, which come in the order of decoding, the times at which they are shown, from 0."""

    def __init__(self, period: float) -> None:
        self._period = period
        self._latest: float | None = None
        self._offset: float | None = None
        self._arrived = 0.0

    def time(self, stamp: float | None, key: bool, arrived: float | None) -> float:
        """`arrived` is None unless the source is live."""
        waited = None if arrived is None else arrived - self._arrived
        self._arrived, latest = arrived or 0.0, self._latest
        time = 0.0 if latest is None else latest + (self._period if waited is None else waited)
        if stamp is not None:
            if self._offset is None and latest == 0 and 0 < stamp <= 1:  # RTSP's first packet lacks its 0
                self._offset = 0.0
            if latest is None or self._offset is None:
                self._offset = time - stamp
            elif self._jumps(step := stamp + self._offset - latest, key, waited):
                wraps = abs(step + _WRAP_SECONDS) < _LEAP_SECONDS
                self._offset = self._offset + _WRAP_SECONDS if wraps else time - stamp
            time = stamp + self._offset
        self._latest = max(time, latest or 0.0)
        return time

    def _jumps(self, step: float, key: bool, waited: float | None) -> bool:
        earliest = 0.0 if key else -max(1.0, _REORDERED_FRAMES * self._period)
        return step <= earliest or (waited is not None and step > waited + _LEAP_SECONDS)
