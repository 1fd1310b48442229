"""How many cores this process may keep busy."""

from __future__ import annotations

import os


def usable_cores() -> int:
    """Returns the number of cores that the process's CPU affinity allows."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
