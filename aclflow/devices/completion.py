"""The completion of work that one of aclflow's own threads carries out or waits for."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from typing import Any

_log = logging.getLogger("aclflow")


def call_back(callback: Callable[[Any], object], completion: object) -> None:
    """Calls `callback` and logs its failure, which must not end the device's thread."""
    try:
        callback(completion)
    except Exception:
        _log.exception("a callback for the end of a job failed")


class HostCompletion:
    """A `Completion` that a thread ends by calling `finish`. A `Future` would cost four times as many calls."""

    __slots__ = ("_callbacks", "_ended", "_error", "_lock", "_running")

    def __init__(self) -> None:
        self._lock, self._running = threading.Lock(), threading.Lock()
        self._running.acquire()
        self._ended = False
        self._error: BaseException | None = None
        self._callbacks: list[Callable[[Any], object]] = []

    def finish(self, error: BaseException | None = None) -> None:
        with self._lock:
            self._error, self._ended = error, True
        self._running.release()
        while self._callbacks:
            call_back(self._callbacks.pop(0), self)

    def done(self) -> bool:
        return self._ended

    def add_done_callback(self, callback: Callable[[Any], object], /) -> None:
        with self._lock:
            if not self._ended:
                self._callbacks.append(callback)
                return
        callback(self)

    def wait(self) -> None:
        """Waits for the end, and ignores a failure."""
        with self._running:
            pass

    def result(self) -> None:
        if not self._ended:
            self.wait()
        if self._error is not None:
            raise self._error
