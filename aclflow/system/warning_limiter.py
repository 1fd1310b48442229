"""Warnings that may repeat for months, and must not fill a disk."""

from __future__ import annotations

import logging
import threading
import time

from ..graph.errors import printable

_log = logging.getLogger("aclflow")
_BURST, _SECONDS_EACH = 100, 60.0


class WarningLimiter:
    """Logs a burst in full, and then one a minute. Any thread may use it."""

    def __init__(self) -> None:
        self._allowance, self._asked_at = float(_BURST), time.monotonic()
        self._unlogged = 0
        self._lock = threading.Lock()

    def warn(self, words: object) -> None:
        with self._lock:
            now = time.monotonic()
            self._allowance = min(_BURST, self._allowance + (now - self._asked_at) / _SECONDS_EACH)
            self._asked_at = now
            if self._allowance < 1:
                self._unlogged += 1
                return
            self._allowance -= 1
            unlogged, self._unlogged = self._unlogged, 0
        note = f" (warnings not logged since the last: {unlogged:,})" if unlogged else ""
        _log.warning("%s%s", printable(words), note)
