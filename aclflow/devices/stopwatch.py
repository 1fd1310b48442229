"""Times configured steps on a device, away from any stream."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..graph.settings import Table, current
from ..graph.tensor import Storage
from .backend import Backend, DeviceTensor, Function, HostView, Job

_MOST_REPEATS = 200


class Stopwatch:
    """Buffers hold zeros, and tables their values. Use it in a `with` block."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._context = backend, backend.setup_context(1)
        self._tensors: dict[Storage, DeviceTensor] = {}

    def __enter__(self) -> Stopwatch:
        return self

    def __exit__(self, *_: object) -> None:
        self._context.close()

    def seconds(self, functions: Sequence[Function], *, at_least: float = 0.01, rounds: int = 3) -> float:
        """The shortest time of one run of `functions`, in rounds that each last `at_least` seconds."""
        for storage in {storage for function in functions for storage in function.storages}:
            if storage not in self._tensors:
                self._tensors[storage] = self._filled(storage)
        instances = [function.instantiate() for function in functions]
        # An argument that is no param says that state is fresh, or how many frames a batch holds.
        arguments = {
            each: each.derive(current(each.source) if hasattr(each.source, "value") else True)
            for function in functions
            for each in function.arguments
        }

        def timed(repeats: int) -> float:
            return self._run(Job((), instances * repeats, self._tensors, arguments, ())) / repeats

        timed(1)  # some drivers compile at the first launch
        repeats = max(1, min(_MOST_REPEATS, round(at_least / timed(1))))
        return min(timed(repeats) for _ in range(rounds))

    def _filled(self, storage: Storage) -> DeviceTensor:
        size = storage.spec.nbytes
        block = self._backend.allocator().allocate_host(size)
        view, tensor = HostView(block.memory[:size], block), self._backend.create_tensor(size)
        view.memory[:] = 0
        if isinstance(table := storage.origin, Table):
            values = np.ascontiguousarray(table.derive(*map(current, table.params)))
            view.memory[: values.nbytes] = values.reshape(-1).view(np.uint8)
        self._run(Job([(view, tensor)], (), {}, {}, ()))
        return tensor

    def _run(self, job: Job) -> float:
        ended, began = threading.Event(), time.perf_counter()
        completion: Any = self._context.submit(0, job)
        completion.add_done_callback(lambda _: ended.set())
        ended.wait()
        completion.result()
        return time.perf_counter() - began
