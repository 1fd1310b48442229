"""Decides which of a device's programs are compiled in child processes, and in how many.

NVIDIA's driver and PoCL compile one program at a time in a process, and hold up its launches meanwhile. So threads
gain nothing, and only other processes can compile in parallel or beside a running stream.
"""

from __future__ import annotations

import os
import subprocess
import sys
import threading
import time
from collections.abc import Container, Hashable, Iterable
from pathlib import Path
from typing import Any
from weakref import WeakSet

from ...compiler.dialect import Dispatch
from ...system.children import own_group
from ...system.cores import usable_cores, usable_memory
from .building import Builder
from .compiler_pool import CompilerPool, Process, Request

# A context is streaming if it has had so many batches, the last one so recently.
_STREAM_BATCHES, _STREAM_SECONDS = 4, 3
_PROGRAMS_PER_PROCESS = 3  # Starting a process takes about as long as compiling two programs.
_MOST_PROCESSES = 8
_BYTES_PER_PROCESS = 2 << 30  # several times what a process takes, on the host or on the device


class Precompiler:
    """Has child processes compile programs for one device, and hand back their binaries.

    The processes end when they are idle, or with the device's last context. They only save time, since whatever they
    do not compile is compiled in this process. `built` has the sources of the programs that this process holds.
    """

    # Whether building a program here does all that a child process would do.
    _can_build_here = True

    def __init__(self, device: Any, builder: Builder, built: Container[str]) -> None:
        self._device, self._builder, self._built = device, builder, built
        self._contexts: WeakSet[Any] = WeakSet()
        self._lock = threading.RLock()
        self._pool: CompilerPool | None = None

    def add(self, context: Any) -> None:
        """Protects the launches of `context`, which counts its `batches` and notes its `last_submission`."""
        with self._lock:
            self._contexts.add(context)
            self._pool = self._pool or CompilerPool(self._spawn)

    def remove(self, context: Any) -> None:
        with self._lock:
            self._contexts.discard(context)
            if self._contexts or (pool := self._pool) is None:
                return
            self._pool = None
        pool.close()

    def start(self, dispatches: Iterable[Dispatch]) -> None:
        """Queues those of the programs that are not cached, and starts as many processes as they are worth."""
        if (pool := self._pool) is None:
            return
        for key, dispatch in {self._key(each): each for each in dispatches}.items():
            if self._is_new(dispatch):
                pool.add(key, self._request(dispatch))
        if pool.backlog:
            pool.grow(self._processes_for(pool.backlog))

    def finish(self, dispatch: Dispatch) -> bytes:
        """Waits for a program if a child process is to compile it. Returns its binary, or no bytes."""
        if (pool := self._pool) is None:
            return b""
        self.start([dispatch])
        return pool.take(self._key(dispatch), withdraws=self._can_build_here and not self._is_streaming())

    def _processes_for(self, programs: int) -> int:
        memory = min(usable_memory(), self._device.global_mem_size)
        count = min(programs // _PROGRAMS_PER_PROCESS, _MOST_PROCESSES, memory // _BYTES_PER_PROCESS)
        if self._is_streaming():
            return int(max(1, min(count, usable_cores() // 2)))
        count = min(count, usable_cores())
        return int(count) if count > 1 else 0

    def _is_streaming(self) -> bool:
        with self._lock:
            since = time.monotonic() - _STREAM_SECONDS
            return any(
                each.batches >= _STREAM_BATCHES and each.last_submission > since for each in self._contexts
            )

    def _spawn(self) -> Process:
        device = self._device
        place = [each for each in device.platform.get_devices() if each.name == device.name].index(device)
        program = Path(__file__).with_name("compiler_process.py")
        variables = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "PYOPENCL_NO_CACHE": "1",
            "OPENBLAS_NUM_THREADS": "1",
        }
        return subprocess.Popen(
            [sys.executable, "-P", program, device.platform.version, device.name, str(place)],
            env={**os.environ, **variables, **self._variables()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            **own_group(),
        )

    def _key(self, dispatch: Dispatch) -> Hashable:
        """Returns a value that is equal for dispatches that have the same machine code."""
        return dispatch.source

    def _is_new(self, dispatch: Dispatch) -> bool:
        return dispatch.source not in self._built and not self._builder.has_binary(dispatch.source)

    def _request(self, dispatch: Dispatch) -> Request:
        return {"attempts": self._builder.attempts(dispatch.source)}

    def _variables(self) -> dict[str, str]:
        """Returns the environment variables that the driver needs in a child process."""
        return {}
