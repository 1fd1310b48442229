"""Carries large arrays from one process to another in shared memory.

A segment is an anonymous file, whose descriptor is passed over a socket. It has no name and takes no room in
/dev/shm, and the kernel frees it once neither process maps it, however they end. Segments are used again and again,
since new memory costs several times as much as the copy into it. Only Linux has such files, so elsewhere arrays go
through the socket.
"""

from __future__ import annotations

import ctypes
import itertools
import mmap
import os
import sys
from collections import deque
from functools import cache
from pickle import PickleBuffer
from typing import Any, NamedTuple

import numpy as np

from ..graph.records import Array

LEAST_BYTES = 1 << 16  # A smaller array goes through the socket.
_MOST_NEW_SEGMENTS = 16  # in one message; each holds a descriptor until that has been sent
_IDLE_BYTES = 128 << 20
_MOST_LEASES = 128  # for one sender; beyond them, arrays are copied out so that mappings do not pile up


class Transfer(NamedTuple):
    """The segments of one message, by number. `new` and `used` also give sizes, and `dropped` are not used again."""

    new: list[tuple[int, int]]
    used: list[tuple[int, int]]
    dropped: list[int]


@cache
def _libc() -> Any:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long
    libc.mmap.restype, libc.munmap.argtypes = ctypes.c_ssize_t, (ctypes.c_size_t, ctypes.c_size_t)
    return libc


class _Segment:
    """A mapping of shared memory. Python's own `mmap` would keep a descriptor open for each."""

    address = size = 0
    _unmap: Any

    def __init__(self, descriptor: int, size: int) -> None:
        if sys.platform != "linux":
            raise NotImplementedError("only Linux makes segments")
        address = _libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), "cannot map shared memory")
        self._unmap, self.size, self.address = _libc().munmap, size, ctypes.c_size_t(address).value

    def __del__(self) -> None:
        if self.address:
            self._unmap(self.address, self.size)


class _View:
    """The first bytes of a segment, as the base of an array. It keeps the segment mapped."""

    def __init__(self, segment: _Segment, nbytes: int) -> None:
        self._segment = segment
        self.__array_interface__ = {"shape": (nbytes,), "typestr": "|u1", "data": (segment.address, False)}


class _Lease(_View):
    """A view that gives its segment back to the sender when the last array on it is freed."""

    forks = 0  # how often this process has forked

    @classmethod
    def count_fork(cls) -> None:
        cls.forks += 1

    def __init__(self, segment: _Segment, nbytes: int, number: int, reader: SegmentReader) -> None:
        super().__init__(segment, nbytes)
        self._number, self._reader, self._earlier_forks = number, reader, self.forks
        reader.leased.add(number)

    def __del__(self) -> None:
        self._reader.leased.discard(self._number)
        # A child that was forked meanwhile may still have the array, which must never change.
        self._reader.released.append((self._number, self.forks == self._earlier_forks))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_Lease.count_fork)


class SegmentWriter:
    """The sender's pool of segments. One thread uses it, but any may add to `released`.

    Each of `released` is a segment's number, and whether it may be used again.
    """

    def __init__(self) -> None:
        self.released: deque[tuple[int, bool]] = deque()
        self._numbers, self._segments = itertools.count(), dict[int, _Segment]()
        self._idle: dict[int, None] = {}
        self._transfer, self._descriptors = Transfer([], [], []), list[int]()

    def put(self, buffer: PickleBuffer) -> bool:
        """Copies a buffer into a segment for the next message. As pickle expects, it returns True if it has not."""
        data = buffer.raw()
        if data.nbytes < LEAST_BYTES or (number := self._lease(data.nbytes)) is None:
            return True
        np.copyto(np.asarray(_View(self._segments[number], data.nbytes)), np.frombuffer(data, np.uint8))
        self._transfer.used.append((number, data.nbytes))
        return False

    def _collect_released(self) -> None:
        while self.released:
            number, is_reusable = self.released.popleft()
            self._idle[number] = None
            if not is_reusable:
                self._drop(number)

    def _drop(self, number: int) -> int:
        del self._idle[number]
        self._transfer.dropped.append(number)
        return self._segments.pop(number).size

    def _lease(self, nbytes: int) -> int | None:
        self._collect_released()
        for number in reversed(self._idle):
            if nbytes <= self._segments[number].size <= 2 * nbytes:
                del self._idle[number]
                return number
        if sys.platform != "linux":
            return None
        if len(self._descriptors) >= _MOST_NEW_SEGMENTS:
            return None
        try:
            descriptor = os.memfd_create("aclflow")
        except (AttributeError, OSError):  # This system has none, so the array goes through the socket.
            return None
        try:
            os.ftruncate(descriptor, nbytes)
            self._segments[number := next(self._numbers)] = _Segment(descriptor, nbytes)
        except OSError:
            os.close(descriptor)
            return None
        self._descriptors.append(descriptor)
        self._transfer.new.append((number, nbytes))
        return number

    def flush(self) -> tuple[Transfer, list[int]]:
        """Returns what the next message carries, and the descriptors of its new segments for the caller to close."""
        self._collect_released()
        idle_bytes = sum(self._segments[number].size for number in self._idle)
        while idle_bytes > _IDLE_BYTES:
            idle_bytes -= self._drop(next(iter(self._idle)))
        message = self._transfer, self._descriptors
        self._transfer, self._descriptors = Transfer([], [], []), []
        return message


class SegmentReader:
    """The receiver's mappings of a sender's segments. `released` gathers what the sender must be told."""

    def __init__(self) -> None:
        self.leased: set[int] = set()
        self.released: deque[tuple[int, bool]] = deque()
        self._segments: dict[int, _Segment] = {}

    def add(self, number: int, descriptor: int, size: int) -> None:
        """Maps a new segment. The descriptor may then be closed."""
        self._segments[number] = _Segment(descriptor, size)

    def arrays(self, transfer: Transfer) -> list[Array]:
        """Returns a message's bytes in shared memory. They are writable, and the sender leaves them alone."""
        for number in transfer.dropped:
            del self._segments[number]
        arrays = []
        for number, nbytes in transfer.used:
            array = np.asarray(_Lease(self._segments[number], nbytes, number, self))
            arrays.append(array if len(self.leased) <= _MOST_LEASES else array.copy())
        return arrays

    def close(self) -> None:
        """Unmaps all segments but those whose arrays are still in use."""
        self._segments.clear()
