"""Makes a forked child safe. It has its parent's locks and handles, but not its threads."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakSet

T = TypeVar("T")
_locks: WeakSet[Any] = WeakSet()
_handles: WeakSet[Any] = WeakSet()
_has_driver = False


def fork_safe(lock: T) -> T:
    """Returns `lock`, and has it unlocked in a child even if a thread of the parent held it."""
    _locks.add(lock)
    return lock


def left_to_parent(holder: T) -> T:
    """Returns `holder`, and keeps a child from freeing it, which would call a driver whose threads have gone."""
    global _has_driver
    _has_driver = True
    _handles.add(holder)
    return holder


def never_free(holder: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(holder))


def in_each_child(function: Callable[[], None]) -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=function)


def _enter_child() -> None:
    for lock in _locks:
        lock._at_fork_reinit()
    for holder in _handles:
        never_free(holder)
    if _has_driver:
        _skip_exit_handlers()


def _skip_exit_handlers() -> None:
    """Skips C's exit handlers, since a driver's would wait for threads that the child lacks.

    C calls the latest handler first, after Python has cleaned up, so this adds one that exits at once.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # glibc's, which passes on the status
        libc.on_exit(libc._exit, None)


in_each_child(_enter_child)
