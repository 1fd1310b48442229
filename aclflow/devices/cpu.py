"""The NumPy backend, which needs no driver."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from queue import SimpleQueue
from typing import Any

import numpy as np

from ..compiler.kernel import Step
from ..compiler.render.bands import HostCall, render_numpy
from ..graph.errors import DeviceError
from ..graph.limits import MAX_BYTES
from ..graph.records import Array
from ..ir.routine import Target
from ..system.cores import usable_cores
from .backend import (
    RANK_NUMPY,
    Allocator,
    Backend,
    Completion,
    Context,
    Function,
    HostBlock,
    HostView,
    Job,
    TracedJob,
    page_aligned,
)
from .completion import HostCompletion
from .tracing import commands_of, this_thread

_CLOSED = "the run ended before this job began"


class NumpyBackend(Backend):
    """The device `cpu`, which runs each job on a thread. Its tensors are arrays of bytes."""

    name = "cpu"
    description = f"NumPy {np.__version__}"
    rank = RANK_NUMPY
    target = Target("numpy", "strips", max_buffers=1 << 16, max_buffer_bytes=MAX_BYTES, max_arguments=1 << 16)

    def initialize(self) -> None:
        self.target = replace(self.target, cores=usable_cores())
        self._allocator = _Allocator()

    def setup_context(self, slots: int) -> Context:
        return _Context(_run, slots, self.target.cores)

    def setup_tracing(self, slots: int) -> Context:
        return _Context(_run_traced, slots, self.target.cores)

    def allocator(self) -> Allocator:
        return self._allocator

    def create_tensor(self, nbytes: int) -> Array:
        return page_aligned(nbytes)

    def create_subtensor(self, parent: Array, offset: int, nbytes: int) -> Array:
        return parent[offset : offset + nbytes]

    def configure(self, step: Step) -> Function:
        return _Function(render_numpy(step))


class _Allocator(Allocator):
    shares_memory = True

    def allocate_host(self, nbytes: int) -> HostBlock:
        return HostBlock(page_aligned(nbytes), self)

    def owns(self, view: HostView) -> bool:
        return True

    def share(self, view: HostView) -> Array:
        return view.memory


class _Function(Function):
    launches = 1

    def __init__(self, call: HostCall) -> None:
        self.storages, self.arguments, self.run = call.storages, call.arguments, call.run


class _Context(Context):
    """Threads that take jobs in order. Each job has its own completion, so an exception reaches no other."""

    def __init__(self, run: Callable[[Any], None], slots: int, cores: int) -> None:
        self._run, self._slots, self._cores = run, slots, cores
        self._waiting: SimpleQueue[tuple[Job, HostCompletion] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._closed = False

    def submit(self, slot: int, job: Job) -> Completion:
        return self.submit_batch(slot, (job,))[0]

    def submit_batch(self, slot: int, jobs: Sequence[Job]) -> Sequence[Completion]:
        if self._closed:
            raise DeviceError(_CLOSED)
        completions, most_threads = [], min(self._cores, self._slots * len(jobs))
        for job in jobs:
            if len(self._threads) < most_threads:
                thread = threading.Thread(target=self._serve, name="aclflow cpu", daemon=True)
                thread.start()
                self._threads.append(thread)
            completions.append(completion := HostCompletion())
            self._waiting.put((job, completion))
        return completions

    def _serve(self) -> None:
        while (item := self._waiting.get()) is not None:
            job, completion = item
            failure: BaseException | None = None
            try:
                if self._closed:
                    raise DeviceError(_CLOSED)
                self._run(job)
            except BaseException as error:
                failure = error
            del item, job  # An idle thread must not keep a frame's memory from the pool.
            completion.finish(failure)
            del completion, failure

    def close(self) -> None:
        self._closed = True
        for _ in self._threads:
            self._waiting.put(None)
        for thread in self._threads:
            thread.join()


def _run_traced(job: TracedJob) -> None:
    for command in commands_of(job, lambda function: [function]):
        if any(tensor is view.memory for view, tensor in (*command.job.uploads, *command.job.downloads)):
            continue
        _run(Job((), (), {}, {}, (), command.job.after))  # Waiting is no part of the span.
        began = time.perf_counter()
        _run(command.job)
        command.record(this_thread(), began, time.perf_counter())


def _run(job: Job) -> None:
    for view, tensor in job.uploads:
        if tensor is not view.memory:
            tensor[: len(view.memory)] = view.memory
    if isinstance(job.after, HostCompletion):
        job.after.wait()  # It was submitted earlier, so a thread already has it.
    for function in job.functions:
        function.run(job.tensors, job.arguments)
    for view, tensor in job.downloads:
        if tensor is not view.memory:
            view.memory[:] = tensor[: len(view.memory)]
