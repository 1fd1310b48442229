"""Keeps PoCL away from the process's signals.

Its compiler replaces their handlers. Its threads also run a linker, whose death aborts the process. The linker
inherits their blocked signals, so that a Ctrl-C for the whole process group spares it.
"""

from __future__ import annotations

import ctypes
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_GUARDED = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGTERM", "SIGXCPU", "SIGXFSZ")
_ACTION_BYTES = 256  # room for any platform's struct sigaction


@contextmanager
def preserved_handlers() -> Iterator[None]:
    """Restores the signal handlers after the block, and blocks the ending signals in threads started within it."""
    if sys.platform == "win32":
        yield
        return
    sigaction = ctypes.CDLL(None).sigaction
    saved = {int(getattr(signal, name)): ctypes.create_string_buffer(_ACTION_BYTES) for name in _GUARDED}
    for number, action in saved.items():
        sigaction(number, None, action)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP, signal.SIGINT, signal.SIGTERM})
    try:
        yield
    finally:
        for number, action in saved.items():
            sigaction(number, action, None)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
