"""Limits the rate of warnings that may repeat for months, so that they cannot fill a disk."""

from __future__ import annotations

import logging
import threading
import time

from ..graph.errors import printable

_log = logging.getLogger("aclflow")
_BURST, _SECONDS_PER_TOKEN = 100, 60.0


class WarningLimiter:
    """A token bucket for warnings. It logs the first 100, and then one a minute. It is thread-safe."""

    def __init__(self) -> None:
        self._tokens, self._refilled_at = float(_BURST), time.monotonic()
        self._unlogged = 0
        self._lock = threading.Lock()

    def warn(self, message: object) -> None:
        """Logs `message` if the rate allows it, with the number of warnings left out since the last one."""
        with self._lock:
            now = time.monotonic()
            self._tokens = min(_BURST, self._tokens + (now - self._refilled_at) / _SECONDS_PER_TOKEN)
            self._refilled_at = now
            if self._tokens < 1:
                self._unlogged += 1
                return
            self._tokens -= 1
            unlogged, self._unlogged = self._unlogged, 0
        note = f" (warnings not logged since the last: {unlogged:,})" if unlogged else ""
        _log.warning("%s%s", printable(message), note)
