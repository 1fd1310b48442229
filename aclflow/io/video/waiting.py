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

from ...graph.errors import SourceError
from ..locations import STANDARD_INPUT

_POLL_MILLISECONDS = 50
_HEAD_BYTES, _CHUNK_BYTES = 4096, 1 << 16
_LEAP_SECONDS = 1e9


class _ReaderClock(threading.local):
    """PyAV cannot interrupt a read, but it ends one whose timeout has passed, and looks ten times a second.

    So this stands in for its clock, and leaps ahead on a thread whose source is stopping. Other threads see
    the true time. PyAV does not promise to read that clock, so its versions are pinned, and each use is checked.
    """

    is_stopping: Callable[[], bool] | None = None
    was_read = False
    ahead = 0.0

    def monotonic(self) -> float:
        self.was_read = True
        if self.is_stopping is not None and self.is_stopping():
            self.ahead += _LEAP_SECONDS
        return time.monotonic() + self.ahead

    def __getattr__(self, name: str) -> object:
        return getattr(time, name)


_clock = av.container.core.time = _ReaderClock()  # type: ignore[attr-defined]


@contextmanager
def interruptible(is_stopping: Callable[[], bool]) -> Iterator[None]:
    """Within it, this thread's network reads time out as soon as `is_stopping`."""
    _clock.is_stopping, _clock.was_read = is_stopping, False
    try:
        yield
    finally:
        _clock.is_stopping, _clock.ahead = None, 0.0


def check_interruptible() -> None:
    """To be called within `interruptible`, once something has been opened with a timeout."""
    if not _clock.was_read:
        raise SourceError(f"a read by PyAV {av.__version__} could not be stopped; install PyAV 18 or 19")


class Pipe:
    """A pipe as a file for PyAV. FFmpeg's own way to read one ignores timeouts.

    Silence reads as the end, with `timed_out` set, since PyAV prints exceptions that cross FFmpeg twice.
    """

    def __init__(self, target: str, timeout: float | None, is_stopping: Callable[[], bool]) -> None:
        self.timed_out, self.size, self._head = False, 0, b""
        self._unread = b""
        self._timeout, self._is_stopping = timeout or math.inf, is_stopping
        self._descriptor = (
            os.dup(0) if target == STANDARD_INPUT else os.open(target, os.O_RDONLY | os.O_NONBLOCK)
        )
        self._poll = select.poll()
        self._poll.register(self._descriptor, select.POLLIN)

    def head(self, count: int) -> bytes:
        """Returns the first `count` bytes, or all if the pipe ends sooner. They are still to be read afterwards."""
        chunks = [self._unread]
        while self.size < count and (data := self._receive(min(count - self.size, _CHUNK_BYTES))):
            chunks.append(data)
        self._unread = b"".join(chunks)
        return self._unread[:count]

    def read(self, count: int) -> bytes:
        data, self._unread = self._unread[:count], self._unread[count:]
        return data or self._receive(count)

    def _receive(self, count: int) -> bytes:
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
