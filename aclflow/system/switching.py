"""Has a thread that computes in Python give the interpreter's lock to the others more often."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from .forking import fork_safe

_QUICK_SECONDS = 0.0005
_lock = fork_safe(threading.Lock())
_earlier: list[float] = []  # the interval that each open block found


@contextmanager
def quick_switching() -> Iterator[None]:
    """Shortens the process's switch interval until the last of these blocks has ended.

    A frame gives up the interpreter's lock several times on its way. Beside a busy thread, each of those costs a
    whole interval, which by default is 5 ms, and that is enough to make cameras drop frames.
    """
    with _lock:
        _earlier.append(sys.getswitchinterval())
        if _earlier[-1] > _QUICK_SECONDS:
            sys.setswitchinterval(_QUICK_SECONDS)
    try:
        yield
    finally:
        with _lock:
            interval = _earlier.pop()
            if not _earlier and interval > _QUICK_SECONDS:
                sys.setswitchinterval(interval)
