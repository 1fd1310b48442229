"""Reads that give up when the run ends."""

from __future__ import annotations

import math
import os
import select
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import av.container.core

from .locations import STANDARD_INPUT

_POLL_MILLISECONDS = 50
_HEAD_BYTES = 4096
_LEAP_SECONDS = 1e9


class _ReaderClock(threading.local):
    """PyAV cannot interrupt a read, but it ends one whose timeout has passed, and looks ten times a second.

    So this stands in for its clock, and leaps ahead on a thread whose source is stopping. Other threads see
    the true time.
    """

    is_stopping: Callable[[], bool] | None = None
    _ahead = 0.0

    def monotonic(self) -> float:
        if self.is_stopping is not None and self.is_stopping():
            self._ahead += _LEAP_SECONDS
        return time.monotonic() + self._ahead

    def __getattr__(self, name: str) -> object:
        return getattr(time, name)


_clock = av.container.core.time = _ReaderClock()  # type: ignore[attr-defined]


@contextmanager
def interruptible(is_stopping: Callable[[], bool]) -> Iterator[None]:
    """Within it, this thread's network reads time out as soon as `is_stopping`."""
    _clock.is_stopping = is_stopping
    try:
        yield
    finally:
        _clock.is_stopping = None


class Pipe:
    """A pipe as a file for PyAV. FFmpeg's own way to read one ignores timeouts.

    Silence reads as the end, with `timed_out` set, since PyAV prints exceptions that cross FFmpeg twice.
    """

    def __init__(self, target: str, timeout: float | None, is_stopping: Callable[[], bool]) -> None:
        self.timed_out, self.size, self._head = False, 0, b""
        self._timeout, self._is_stopping = timeout or math.inf, is_stopping
        self._descriptor = (
            os.dup(0) if target == STANDARD_INPUT else os.open(target, os.O_RDONLY | os.O_NONBLOCK)
        )
        self._poll = select.poll()
        self._poll.register(self._descriptor, select.POLLIN)

    def read(self, count: int) -> bytes:
        deadline = time.monotonic() + self._timeout
        while not (self.timed_out or self._is_stopping()):
            if self._poll.poll(_POLL_MILLISECONDS):
                data = os.read(self._descriptor, count)
                self.size += len(data)
                self._head += data[: _HEAD_BYTES - len(self._head)]
                return data
            self.timed_out = time.monotonic() > deadline
        return b""

    def peek(self, offset: int, count: int) -> bytes:
        """Only the first few kilobytes are remembered."""
        return self._head[offset : offset + count]

    def release(self) -> None:
        os.close(self._descriptor)
