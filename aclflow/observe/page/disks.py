"""Measures the free space of the file systems that a run writes to."""

from __future__ import annotations

import math
import shutil
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from ...graph.operations import Write
from ...graph.stream import Node
from ...io.events.sightings import FollowEvents
from .observed import Disk

_FRESH_SECONDS, _HUNG_SECONDS = 2.0, 10.0
_PATIENCE_SECONDS = 0.2  # for the first measurements, and for the last


class _Gauge:
    """Measures one output's file system, on a thread that lasts only as long as that takes."""

    def __init__(self, path: Path, *, is_file: bool) -> None:
        self.thread: threading.Thread | None = None
        self._path, self._is_file, self._began = path, is_file, -math.inf
        self._found: tuple[int, Disk] | None = None

    def refresh(self, now: float) -> None:
        if now > self._began + _FRESH_SECONDS and not (self.thread and self.thread.is_alive()):
            self._began, self.thread = (
                now,
                threading.Thread(target=self._measure, name="aclflow disk", daemon=True),
            )
            self.thread.start()

    def reading(self, now: float) -> tuple[int, Disk] | None:
        """Returns the number of the device and its space. A disk that has hung has none, as the last may be wrong."""
        is_hung = self.thread and self.thread.is_alive() and now > self._began + _HUNG_SECONDS
        return None if is_hung else self._found

    def _measure(self) -> None:
        path, found = self._path, None
        folder = path.parent if self._is_file else path
        try:
            # A folder may be made only when it is first needed, and a file may be a pipe.
            nearest = next(each for each in (path, *path.parents) if each.exists())
            if nearest.is_dir() or nearest.is_file():
                usage = shutil.disk_usage(nearest)
                found = nearest.stat().st_dev, Disk(str(folder), usage.free, usage.total)
        except (OSError, StopIteration):
            pass
        self._found = found


class Disks:
    """The file systems that some nodes write to. A disk that hangs holds up neither the caller nor the others."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        outputs: dict[Path, bool] = {}
        for operation in (node.operation for node in nodes):
            if isinstance(operation, Write) and operation.file is not None:
                outputs[operation.file] = True
            elif isinstance(operation, Write | FollowEvents) and operation.folder is not None:
                outputs[operation.folder] = False
        self._gauges = [_Gauge(path, is_file=is_file) for path, is_file in outputs.items()]
        self._lock, self._has_begun, self._is_closed = threading.Lock(), False, False

    def latest(self) -> list[Disk]:
        """Returns the last measurements, and has them made again if they are old."""
        with self._lock:
            now = time.monotonic()
            for gauge in () if self._is_closed else self._gauges:
                gauge.refresh(now)
            if not self._has_begun:
                self._has_begun = True
                self._wait()
            found: dict[int, Disk] = {}
            for device, disk in filter(None, (gauge.reading(now) for gauge in self._gauges)):
                found.setdefault(device, disk)
        return list(found.values())

    def _wait(self) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for gauge in self._gauges:
            if gauge.thread is not None:
                gauge.thread.join(max(0.0, deadline - time.monotonic()))

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._wait()
