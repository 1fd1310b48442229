"""Keeps large blocks out of the heap, and hands freed memory back to the system.

glibc keeps the gaps that decoders and encoders leave behind, in an arena for each thread. As cameras come and go,
resident memory then creeps up although no more is in use.
"""

from __future__ import annotations

import ctypes
import mmap
import sys
import time
from contextlib import suppress

_INTERVAL_SECONDS = 15  # a trim takes several milliseconds
_HUGE_PAGE_BYTES = 4 << 20  # From this size on, NumPy too asks for huge pages.
_trimmed_at = time.monotonic()


def mapped(nbytes: int) -> mmap.mmap:
    """Returns private memory that goes back to the system when it is dropped, or raises `MemoryError`.

    A large NumPy array may lie in an arena. Its request for huge pages then outlives it, and the kernel fills in every
    gap that is later trimmed there.
    """
    # Windows has no forks to keep it from, and would reserve the memory twice for copying on write.
    access = mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY
    try:
        memory = mmap.mmap(-1, nbytes, access=access)
    except OSError as error:
        raise MemoryError(f"cannot allocate {nbytes:,} bytes") from error
    if sys.platform == "linux" and nbytes >= _HUGE_PAGE_BYTES:
        with suppress(OSError):  # The kernel may have been built without them.
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def trim_heap() -> None:
    """Returns free heap memory to the system. It does nothing without glibc, or if it has run recently."""
    global _trimmed_at
    if sys.platform == "linux" and time.monotonic() - _trimmed_at > _INTERVAL_SECONDS:
        _trimmed_at = time.monotonic()
        if hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
            libc.malloc_trim(0)
