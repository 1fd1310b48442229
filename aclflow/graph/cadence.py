"""Learns how long a series of events usually pauses."""

from __future__ import annotations

_PAUSE_SECONDS = 0.5  # A shorter gap is part of a steady flow.
_BURST_SECONDS = 2.0  # A longer flow shows that the pauses before it were accidents.
_FIRST_PAUSE_SECONDS = 12.0  # is allowed after the first event, when there is nothing to go by
_KEPT_PAUSES = 3


class Cadence:
    """The timing of a source's frames or packets, of which the latest came at `last`, or none if that is None.

    One thread calls `mark`, and any thread may read it.
    """

    __slots__ = ("_flowing_since", "_pauses", "last")

    def __init__(self) -> None:
        self.last: float | None = None
        self._flowing_since = 0.0
        self._pauses: tuple[float, ...] = ()

    def mark(self, now: float) -> None:
        """Records an event."""
        if (last := self.last) is None:
            self._flowing_since = now
        elif now - last > _PAUSE_SECONDS:
            is_habit = last - self._flowing_since < _BURST_SECONDS
            self._pauses = (*self._pauses, now - last)[-_KEPT_PAUSES:] if is_habit else ()
            self._flowing_since = now
        self.last = now

    def patience(self) -> float:
        """Returns the seconds after the latest event by which the next is to be expected, with some room for jitter."""
        flow = (self.last or 0.0) - self._flowing_since
        if not flow and not self._pauses:
            return _FIRST_PAUSE_SECONDS
        usual = max(self._pauses, default=0.0) if flow < _BURST_SECONDS else 0.0
        return 1.25 * usual + _PAUSE_SECONDS
