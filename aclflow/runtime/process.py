"""What becomes of the runs that are still open when the process exits or forks."""

from __future__ import annotations

import atexit
import ctypes
import os
from weakref import WeakSet

from .engine import Engine

open_engines: WeakSet[Engine] = WeakSet()


def _finish_files() -> None:
    engines = list(open_engines)
    for engine in engines:
        engine.abandon()
    for engine in engines:
        engine.close()


def _disown() -> None:
    for engine in list(open_engines):
        engine.disown()
        # It is never freed, since a writer's finalizer would write into the parent's file.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    open_engines.clear()


atexit.register(_finish_files)  # once: Python's list of these never shrinks
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)
