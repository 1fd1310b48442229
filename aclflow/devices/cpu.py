"""The NumPy backend, which needs no driver."""

from __future__ import annotations

import os
import time
from concurrent.futures import Future

import numpy as np

from ..compiler.kernel import Step
from ..compiler.render.bands import HostCall, render_numpy
from ..graph.limits import MAX_BYTES
from ..graph.records import Array
from ..ir.routine import Target
from ..system.workers import Workers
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
from .tracing import pieces, this_thread


class NumpyBackend(Backend):
    """A tensor is an array of bytes."""

    name = "cpu"
    description = f"NumPy {np.__version__}"
    rank = RANK_NUMPY
    target = Target(
        "numpy",
        "strips",
        os.cpu_count() or 1,
        max_buffers=1 << 16,
        max_buffer_bytes=MAX_BYTES,
        max_arguments=1 << 16,
    )

    def initialize(self) -> None:
        self._allocator = _Allocator()

    def setup_context(self, slots: int) -> Context:
        return _Context(min(slots, self.target.cores))

    def setup_tracing(self, slots: int) -> Context:
        return _TracedContext(min(slots, self.target.cores))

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
    def __init__(self, threads: int) -> None:
        self._workers = Workers("cpu", threads)

    def submit(self, slot: int, job: Job) -> Completion:
        return self._workers.submit(_run, job)

    def close(self) -> None:
        self._workers.close()


class _TracedContext(_Context):
    def submit(self, slot: int, job: Job) -> Completion:
        return self._workers.submit(_run_traced, job)


def _run_traced(job: TracedJob) -> None:
    for piece in pieces(job, lambda function: [function]):
        if any(tensor is view.memory for view, tensor in (*piece.job.uploads, *piece.job.downloads)):
            continue
        _run(Job((), (), {}, {}, (), piece.job.after))  # waiting is no part of the span
        began = time.perf_counter()
        _run(piece.job)
        piece.record(this_thread(), began, time.perf_counter())


def _run(job: Job) -> None:
    for view, tensor in job.uploads:
        if tensor is not view.memory:
            tensor[: len(view.memory)] = view.memory
    if isinstance(job.after, Future):
        job.after.exception()  # it was submitted earlier, so a thread already has it
    for function in job.functions:
        function.run(job.tensors, job.arguments)
    for view, tensor in job.downloads:
        if tensor is not view.memory:
            view.memory[:] = tensor[: len(view.memory)]
