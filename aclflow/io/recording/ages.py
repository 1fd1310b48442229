"""The clock by which segments grow old. It cannot be set, so a wrong date expires nothing."""

from __future__ import annotations

import time
from pathlib import Path
from typing import NamedTuple


class Reading(NamedTuple):
    """The clock's `seconds`, with the machine's boot, its uptime and its Unix time at that moment."""

    seconds: float
    boot: str
    uptime: float
    wall: float


def boot_and_uptime() -> tuple[str, float]:
    """Returns an identifier of this boot and the seconds since it.

    Only Linux has an identifier. Elsewhere all boots share one, which is safe: the growth of the uptime is never more
    than the time that has passed, even across a restart.
    """
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return boot, float(Path("/proc/uptime").read_text().split()[0])
    except (OSError, ValueError, IndexError):
        return "unknown", time.monotonic()


class AgeClock:
    """Counts the seconds that are known to have passed, starting from a reading that an index has stored.

    Those are the seconds for which this process has run, and those since the stored reading if the machine has not
    been restarted. Time in which it was off cannot be told from a wrong date, so it is left out.
    """

    def __init__(self) -> None:
        self._last: tuple[float, float] | None = None  # the seconds, and the monotonic clock

    def read(self, stored: Reading) -> Reading:
        (boot, uptime), wall, now = boot_and_uptime(), time.time(), time.monotonic()
        seconds = stored.seconds
        if boot and boot == stored.boot:  # Containers may each have an uptime, so the date must agree.
            seconds += max(0.0, min(uptime - stored.uptime, wall - stored.wall))
        if self._last is not None:
            seconds = max(seconds, self._last[0] + now - self._last[1])
        # Adding to one reading keeps the rounding of the uptime from building up.
        if self._last is None or seconds > self._last[0] + now - self._last[1] + 1:
            self._last = seconds, now
        return Reading(seconds, boot, uptime, wall)
