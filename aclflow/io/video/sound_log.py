"""Keeps the recent sound of a connection apart from its video, for the sinks that encode its frames anew."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import deque
from typing import Generic, Protocol, TypeVar

MAX_BYTES = 32 << 20  # about twenty minutes of AAC
_SPARE_BYTES = 1 << 20  # for a sink that has yet to be given its first frame
_UNREAD_BYTES = 8 << 20


class _Sized(Protocol):
    size: int


P = TypeVar("P", bound=_Sized)


class SoundLog(Generic[P]):
    """The packets that some reader has yet to take, up to `MAX_BYTES` of them. It is thread-safe."""

    def __init__(self) -> None:
        self._packets: deque[P] = deque()
        self._count = self._bytes = 0
        self._taken: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def add(self, packet: P) -> None:
        with self._lock:
            self._packets.append(packet)
            self._count, self._bytes = self._count + 1, self._bytes + packet.size
            while self._bytes > (MAX_BYTES if self._taken else _UNREAD_BYTES):
                self._bytes -= self._packets.popleft().size

    def take(self, reader: object) -> list[P]:
        """Returns the packets that are new to `reader`, to which it keeps only a weak reference."""
        with self._lock:
            packets, unread = self._packets, self._count - self._taken.get(reader, 0)
            taken = list(itertools.islice(reversed(packets), unread))[::-1]
            self._taken[reader] = self._count
            needed = self._count - min(self._taken.values())
            while self._bytes > _SPARE_BYTES and len(packets) > needed:
                self._bytes -= packets.popleft().size
            return taken
