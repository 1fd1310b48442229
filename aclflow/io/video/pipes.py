"""Reads a pipe in a way that times out, and that gives up when the run ends."""

from __future__ import annotations

import math
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from io import FileIO
from typing import ClassVar

from ...system.polling import EVENT_READ, Poller
from ...system.workers import Workers
from ..locations import STANDARD_INPUT

_POLL_SECONDS = 0.05
_HEAD_BYTES, _CHUNK_BYTES = 4096, 1 << 16


class _PolledReader:
    """Reads a pipe once it has bytes. `read` returns None if none have come in a moment."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._poller = descriptor, Poller(EVENT_READ, descriptor)

    def read(self, count: int) -> bytes | None:
        return os.read(self._descriptor, count) if self._poller.wait(_POLL_SECONDS) else None

    def close(self) -> None:
        os.close(self._descriptor)


class _ThreadedReader:
    """Does the same by waiting on a thread, since Windows cannot poll a pipe and macOS misses a named one's end.

    A read that is waiting cannot be cancelled, and would take the bytes of the pipe's next reader. So a reader that
    is closed while it waits is kept, and `open` returns it for the same pipe.
    """

    _waiting: ClassVar[dict[object, _ThreadedReader]] = {}
    _lock = threading.RLock()

    def __init__(self, target: str, identity: object) -> None:
        self._target, self._identity, self._thread = target, identity, Workers("pipe")
        self._file: FileIO | None = None
        self._reading: Future[bytes] | None = None
        self._unread, self._has_read = b"", False

    @classmethod
    def open(cls, target: str) -> _ThreadedReader:
        status = os.stat(0 if target == STANDARD_INPUT else target)  # noqa: PTH116
        identity = status.st_dev, status.st_ino
        with cls._lock:
            return cls._waiting.pop(identity, None) or cls(target, identity)

    def _read(self, count: int) -> bytes:
        if self._file is None:  # Opening a named pipe waits for its writer.
            self._file = FileIO(os.dup(0) if self._target == STANDARD_INPUT else self._target)
        return self._file.read(count)

    def read(self, count: int) -> bytes | None:
        if not self._unread:
            reading = self._reading = self._reading or self._thread.submit(self._read, count)
            if not wait([reading], _POLL_SECONDS).done:
                return None
            self._reading, self._has_read = None, True
            self._unread = reading.result()
        data, self._unread = self._unread[:count], self._unread[count:]
        return data

    def close(self) -> None:
        with self._lock:
            if (reading := self._reading) and self._waiting.setdefault(self._identity, self) is self:
                reading.add_done_callback(self._drop_unless_needed)
            else:
                self._end()

    def _drop_unless_needed(self, reading: Future[bytes]) -> None:
        """Ends a kept reader unless it has bytes for the next. A named pipe's next reader wants a whole stream."""
        is_wanted = self._target == STANDARD_INPUT or not self._has_read
        with self._lock:
            is_kept = self._waiting.get(self._identity) is self and self._reading is reading
            if is_kept and not (is_wanted and reading.exception() is None and reading.result()):
                self._waiting.pop(self._identity)._end()

    def _end(self) -> None:
        self._thread.post(self._close_file)  # On Windows, closing waits for a read that is under way.
        self._thread.shut_down()

    def _close_file(self) -> None:
        if self._file is not None:
            self._file.close()


def _reader_of(target: str) -> _PolledReader | _ThreadedReader:
    if sys.platform == "linux":
        is_named = target != STANDARD_INPUT
        return _PolledReader(os.open(target, os.O_RDONLY | os.O_NONBLOCK) if is_named else os.dup(0))
    return _ThreadedReader.open(target)


class Pipe:
    """A pipe as a file object for PyAV. FFmpeg's own way to read one ignores timeouts.

    Silence reads as the end, with `timed_out` set, since PyAV prints exceptions that cross FFmpeg twice.
    """

    def __init__(self, target: str, timeout: float | None, should_give_up: Callable[[], bool]) -> None:
        self.timed_out, self.size, self._head = False, 0, b""
        self._unread = b""
        self._timeout, self._should_give_up = timeout or math.inf, should_give_up
        self._reader = _reader_of(target)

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
            if (data := self._reader.read(count)) is not None:
                self.size += len(data)
                self._head += data[: _HEAD_BYTES - len(self._head)]
                return data
            self.timed_out = time.monotonic() > deadline
        return b""

    def peek(self, offset: int, count: int) -> bytes:
        """Returns bytes that have been read already. Only the first few kilobytes are remembered."""
        return self._head[offset : offset + count]

    def release(self) -> None:
        self._reader.close()
