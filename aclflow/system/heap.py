"""Hands freed memory back to the system.

glibc keeps the gaps that decoders and encoders leave behind, in an arena for each thread. As cameras come and go,
resident memory then creeps up although no more is in use.
"""

from __future__ import annotations

import ctypes
import sys
import time

_INTERVAL_SECONDS = 15  # a trim takes several milliseconds
_trimmed_at = time.monotonic()


def trim_heap() -> None:
    """Returns free heap memory to the system. It does nothing without glibc, or if it has run recently."""
    global _trimmed_at
    if sys.platform == "linux" and time.monotonic() - _trimmed_at > _INTERVAL_SECONDS:
        _trimmed_at = time.monotonic()
        if hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
            libc.malloc_trim(0)
