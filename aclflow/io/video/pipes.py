"""Reads a pipe in a way that times out, and that gives up when the run ends."""

from __future__ import annotations

import math
import os
import select
import time
from collections.abc import Callable

from ..locations import STANDARD_INPUT

_POLL_MILLISECONDS = 50
_HEAD_BYTES, _CHUNK_BYTES = 4096, 1 << 16


class Pipe:
    """A pipe as a file object for PyAV. FFmpeg's own way to read one ignores timeouts.

    Silence reads as the end, with `timed_out` set, since PyAV prints exceptions that cross FFmpeg twice.
    """

    def __init__(self, target: str, timeout: float | None, should_give_up: Callable[[], bool]) -> None:
        self.timed_out, self.size, self._head = False, 0, b""
        self._unread = b""
        self._timeout, self._should_give_up = timeout or math.inf, should_give_up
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
        while not (self.timed_out or self._should_give_up()):
            if self._poll.poll(_POLL_MILLISECONDS):
                data = os.read(self._descriptor, count)
                self.size += len(data)
                self._head += data[: _HEAD_BYTES - len(self._head)]
                return data
            self.timed_out = time.monotonic() > deadline
        return b""

    def peek(self, offset: int, count: int) -> bytes:
        """Returns bytes that have been read already. Only the first few kilobytes are remembered."""
        return self._head[offset : offset + count]

    def release(self) -> None:
        os.close(self._descriptor)
