"""Copies large arrays on several threads, since one core cannot fill a desktop's or a server's memory bus."""

from __future__ import annotations

import os

import numpy as np

from ...graph.records import Array
from ...system.workers import Workers

_BYTES_PER_THREAD = 3 << 20  # a smaller share is copied before another thread has woken
_THREADS = min(4, (os.cpu_count() or 1) // 2)


class Copier:
    def __init__(self) -> None:
        self._helpers = Workers("copier", _THREADS - 1)
        self.close = self._helpers.close

    def copy(self, target: Array, source: Array) -> None:
        if (count := min(_THREADS, target.nbytes // _BYTES_PER_THREAD, len(target))) < 2:
            np.copyto(target, source)
            return
        own, *others = zip(np.array_split(target, count), np.array_split(source, count), strict=True)
        pending = [self._helpers.submit(np.copyto, *part) for part in others]
        np.copyto(*own)
        for each in pending:
            each.result()
