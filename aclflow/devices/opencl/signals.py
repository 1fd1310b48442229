"""PoCL's compiler takes over the process's signal handlers; this gives them back.

The threads that it starts run a linker, whose death aborts the process. They pass on their blocked signals, so
that a Ctrl-C for the whole process group spares it.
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
def handlers_kept() -> Iterator[None]:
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
