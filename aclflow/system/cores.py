"""How many cores this process may keep busy, and how much memory it may fill."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from .environment import temporary_variables

_share: int | None = None


def usable_cores() -> int:
    """Returns the smallest of the process's CPU affinity, its container's quota and its `limit_cores`."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, _quota(Path("/proc/self")) or allowed, _share or allowed)


def usable_memory() -> int:
    """Returns the smaller of the machine's memory and its container's limit, in bytes, or 0 if that is unknown."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 0
    return min(physical, _memory_limit(Path("/proc/self")) or physical)


def limit_cores(count: int) -> None:
    """States this process's share of the cores. Call it before any device opens, since drivers ask only once."""
    global _share
    _share = max(1, count)


@contextmanager
def limited_driver_threads(*variables: str) -> Iterator[None]:
    """Makes a driver that starts within the block use `usable_cores` threads, not one for each of the machine's.

    `variables` are the environment variables that the driver reads. If the user has set one, it stands.
    """
    cores = usable_cores()
    applies = cores != os.cpu_count() and not any(name in os.environ for name in variables)
    with temporary_variables(dict.fromkeys(variables if applies else (), str(cores))):
        yield


@cache
def _quota(process: Path) -> int | None:
    """Returns the tightest CPU quota of the process's control groups in cores, rounded up, or None."""
    quotas = []
    with suppress(OSError, ValueError):
        for group in _control_groups(process, "cpu"):
            with suppress(OSError, ValueError):
                quotas.append(_group_quota(group))
    return min((math.ceil(quota) for quota in quotas if quota > 0), default=None)


@cache
def _memory_limit(process: Path) -> int | None:
    """Returns the tightest memory limit of the process's control groups in bytes, or None."""
    limits = []
    with suppress(OSError, ValueError):
        for group in _control_groups(process, "memory"):
            for name in ("memory.max", "memory.limit_in_bytes"):
                with suppress(OSError, ValueError):
                    limits.append(int((group / name).read_text()))
    return min(limits, default=None)


def _control_groups(process: Path, controller: str) -> Iterator[Path]:
    """Yields the folders of the process's own groups and of their ancestors, whose quotas bind it too."""
    memberships = {}
    for line in (process / "cgroup").read_text(errors="replace").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            memberships["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in (process / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split(" ")
        if kind in memberships and (kind == "cgroup2" or controller in options.split(",")):
            root, mount_point = mount.split(" ")[3:5]
            # A container often has only its own part of the hierarchy mounted.
            group = memberships[kind]
            inner = group.relative_to(root) if group.is_relative_to(root) else Path()
            yield from (mount_point / each for each in (inner, *inner.parents))


def _group_quota(group: Path) -> float:
    """Returns one group's quota in cores, which is negative if it has none."""
    if (group / "cpu.max").exists():
        quota, period = (group / "cpu.max").read_text().split()
    else:
        quota, period = ((group / f"cpu.cfs_{name}_us").read_text() for name in ("quota", "period"))
    return -1 if quota == "max" else int(quota) / int(period)
