"""Times configured steps on a device, away from any stream."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ..compiler.hoisting import HostExpression
from ..graph.params import Param
from ..ir.settings import Argument, Table, current
from ..ir.tensor import Storage
from .backend import Backend, DeviceTensor, Function, HostView, Job, MappingAllocator

_MOST_REPEATS, _MOST_JOBS = 200, 32


def _example(argument: Argument) -> float:
    """Returns a value that `argument` can have, for a job that belongs to no frame."""
    source = argument.source
    if isinstance(source, HostExpression):
        return source.evaluate(
            {**dict.fromkeys(source.ports, 1), **{each: each.value for each in source.params}}
        )
    # Any other source that is no param says that state is fresh, or how many frames a batch holds.
    return argument.derive(source.value if isinstance(source, Param) else True)


class Stopwatch:
    """A context manager that times functions on buffers of zeros, with tables that hold their real values.

    `check` is called before each job, and may raise to stop the timing.
    """

    def __init__(self, backend: Backend, check: Callable[[], None] = lambda: None) -> None:
        self._check = check
        self._backend, self._context = backend, backend.setup_context(1)
        self._tensors: dict[Storage, DeviceTensor] = {}

    def __enter__(self) -> Stopwatch:
        return self

    def __exit__(self, *_: object) -> None:
        self._context.close()

    def seconds(
        self,
        functions: Sequence[Function],
        *,
        at_least: float = 0.01,
        rounds: int = 3,
        too_slow: float = math.inf,
    ) -> float:
        """Returns the shortest time of one run of `functions`, in rounds that each last `at_least` seconds."""
        job = self._job(functions)

        def timed(repeats: int) -> float:
            return self._run(replace(job, functions=[*job.functions] * repeats)) / repeats

        timed(1)  # some drivers compile at the first launch
        if (once := timed(1)) > too_slow:
            return once
        repeats = max(1, min(_MOST_REPEATS, round(at_least / once)))
        return min(timed(repeats) for _ in range(rounds))

    def keep_only(self, functions: Sequence[Function]) -> None:
        """Frees the buffers of all other functions."""
        self._tensors = {
            s: self._tensors[s] for each in functions for s in each.storages if s in self._tensors
        }

    def frame_seconds(
        self, functions: Sequence[Function], inputs: Sequence[Storage], outputs: Sequence[Storage]
    ) -> tuple[float, float]:
        """Returns the times of a frame's kernels and of the slower of its two transfers, which a stream overlaps."""
        computing = self._job(functions)
        transfers = []
        allocator = self._backend.allocator()
        if not (allocator.shares_memory or isinstance(allocator, MappingAllocator)):
            up, down = (
                [(self._view(s), self._tensors[s]) for s in each if s in self._tensors]
                for each in (inputs, outputs)
            )
            transfers = [Job(up, (), {}, {}, ()), Job((), (), {}, {}, down)]
        return self._back_to_back(computing), max(map(self._back_to_back, transfers), default=0.0)

    def _job(self, functions: Sequence[Function]) -> Job:
        for storage in {storage for function in functions for storage in function.storages}:
            if storage not in self._tensors:
                self._tensors[storage] = self._filled(storage)
        instances = [function.instantiate() for function in functions]
        arguments = {each: _example(each) for function in functions for each in function.arguments}
        return Job((), instances, self._tensors, arguments, ())

    def _back_to_back(self, job: Job) -> float:
        self._run(job)
        count = max(1, min(_MOST_JOBS, round(0.005 / self._run(job))))
        return min(self._run(job, count) for _ in range(3)) / count

    def _view(self, storage: Storage) -> HostView:
        block = self._backend.allocator().allocate_host(storage.spec.nbytes)
        block.memory[:] = 0
        return HostView(block.memory[: storage.spec.nbytes], block)

    def _filled(self, storage: Storage) -> DeviceTensor:
        view, tensor = self._view(storage), self._backend.create_tensor(storage.spec.nbytes)
        if isinstance(table := storage.origin, Table):
            values = np.ascontiguousarray(table.derive(*map(current, table.params)))
            view.memory[: values.nbytes] = values.reshape(-1).view(np.uint8)
        self._run(Job([(view, tensor)], (), {}, {}, ()))
        return tensor

    def _run(self, job: Job, count: int = 1) -> float:
        self._check()
        ended, began = threading.Event(), time.perf_counter()
        *_earlier, completion = (self._context.submit(0, job) for _ in range(count))
        completion.add_done_callback(lambda _: ended.set())
        ended.wait()
        completion.result()
        return time.perf_counter() - began
