"""Has PoCL make a kernel's machine code in another process, so that running streams do not wait for it.

PoCL makes that code at the kernel's first launch, under a lock that every launch in the process takes, and needs up
to seconds for it. Once the code is in its cache on disk, the first launch only loads it.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

from ...compiler.dialect import Dispatch
from ...ir.routine import MAX_GROUPS
from ..dispatching import scalar_bytes
from . import pocl_cache
from .kernels import Program

# A context is streaming if it has had so many batches, the last one so recently. Only then does the helper pay.
_STREAM_BATCHES, _STREAM_SECONDS = 4, 3


class Precompiler:
    """The helper process of one PoCL device. It starts when it is needed, and ends when idle or with the last run.

    If the helper fails, the kernel is compiled at its first launch after all.
    """

    def __init__(self, platform_version: str) -> None:
        self._version, self._lock = platform_version, threading.Lock()
        self._contexts: WeakSet[Any] = WeakSet()
        self._contexts_lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None

    def add(self, context: Any) -> None:
        """Protects the launches of `context`, which counts its `batches` and notes its `last_submission`."""
        with self._contexts_lock:
            self._contexts.add(context)

    def remove(self, context: Any) -> None:
        with self._contexts_lock:
            self._contexts.discard(context)
        if not self._contexts and (process := self._process) is not None:
            process.kill()  # This also ends the wait of a thread that holds the lock.
            with self._lock:
                self._stop()

    def prepare(self, dispatch: Dispatch, program: Program) -> None:
        """Puts a launch's code in PoCL's cache, unless it is there already or no stream is running."""
        grid = [count * size for count, size in zip(dispatch.groups, dispatch.group, strict=True)]
        # PoCL has one version of a kernel for such grids, and one for the rest.
        is_wide = max(grid) >= MAX_GROUPS
        is_new = pocl_cache.note_kernel(
            (self._version, dispatch.source, dispatch.entry, dispatch.group, is_wide)
        )
        if not is_new or not self._is_streaming():
            return
        request = {
            "source": program.built.source,
            "options": program.options,
            "entry": dispatch.entry,
            "buffers": [storage.spec.nbytes for storage in dispatch.storages],
            "words": _words(dispatch),
            "grid": [
                side if side >= MAX_GROUPS else size for side, size in zip(grid, dispatch.group, strict=True)
            ],
            "group": dispatch.group,
        }
        with self._lock:
            if self._contexts and not (self._ask(json.dumps(request).encode()) and self._contexts):
                self._stop()

    def _is_streaming(self) -> bool:
        with self._contexts_lock:
            since = time.monotonic() - _STREAM_SECONDS
            return any(
                each.batches >= _STREAM_BATCHES and each.last_submission > since for each in self._contexts
            )

    def _ask(self, request: bytes) -> bool:
        try:
            if self._process is None or self._process.poll() is not None:
                self._stop()
                self._process = self._start()
            assert self._process.stdin is not None and self._process.stdout is not None
            self._process.stdin.write(request + b"\n")
            self._process.stdin.flush()
            return bool(self._contexts and self._process.stdout.readline())
        except OSError:
            return False

    def _start(self) -> subprocess.Popen[bytes]:
        variables = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "PYOPENCL_NO_CACHE": "1",
            "OPENBLAS_NUM_THREADS": "1",
        }
        return subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("pocl_process.py"), self._version],
            env={**os.environ, **variables, **pocl_cache.variables(), "POCL_MAX_PTHREAD_COUNT": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # so that a Ctrl-C does not reach it
        )

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with suppress(OSError), process:
                process.kill()


def _words(dispatch: Dispatch) -> list[str | None]:
    """Returns the arguments that follow the buffers, in hexadecimal. What varies with the frame is 1."""
    ones = {scalar.value: 1 for scalar in dispatch.scalars if scalar.op == "argument"}
    zero = bytes(4).hex()
    return [
        *(scalar_bytes(scalar, ones).hex() for scalar in dispatch.scalars),
        *[zero] * (len(dispatch.storages) * dispatch.offsets),
        *([None, zero, zero] if dispatch.frame_table else []),
    ]
