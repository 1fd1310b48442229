"""What becomes of the runs that are still open when the process exits or forks."""

from __future__ import annotations

import atexit
from weakref import WeakSet

from ..system.forking import in_each_child, never_free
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
        never_free(engine)  # a writer's finalizer would write into the parent's file
    open_engines.clear()


atexit.register(_finish_files)  # once: Python's list of these never shrinks
in_each_child(_disown)
