"""Replays jobs on OpenCL: a queue for each slot, so that frames overlap their transfers and kernels."""

from __future__ import annotations

import struct
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pyopencl as cl

from ...compiler.dialect import Dispatch
from ...graph.settings import Argument
from ..backend import Completion, Context, Job
from ..dispatching import Dispatches, scalar_bytes
from ..workers import Workers
from .calls import QuietLaunch

_STATUS = cl.event_info.COMMAND_EXECUTION_STATUS
_LONG_JOB = 8  # launches; a shorter job is queued before another thread would have woken
_PATIENCE = (
    0.005  # seconds; a thread that is busy in Python keeps the GIL this long each time that it gets it
)


class Memory(NamedTuple):
    """A buffer from `offset` on. Kernels add the offset: NVIDIA's driver crashes on overlapping sub-buffers.

    Host memory that is shared but not `coherent` is copied onto itself, which has OpenCL flush its caches.
    """

    buffer: Any
    offset: int = 0
    coherent: bool = False


class Program(NamedTuple):
    built: Any
    enqueue: Callable[..., Any]


class KernelFunction(Dispatches[Program]):
    @property
    def takes_offsets(self) -> bool:
        return all(dispatch.offsets for dispatch, _ in self.compiled)

    def instantiate(self) -> list[_Launch]:
        return [_Launch(dispatch, program) for dispatch, program in self.compiled]


class _Launch:
    """A kernel that remembers its arguments, so that a frame sets only those that changed."""

    def __init__(self, dispatch: Dispatch, program: Program) -> None:
        self._kernel, self._enqueue = cl.Kernel(program.built, dispatch.entry), program.enqueue
        self._group = dispatch.group
        self._grid = tuple(count * size for count, size in zip(dispatch.groups, dispatch.group, strict=True))
        plain = program.enqueue is cl.enqueue_nd_range_kernel
        self._quiet = QuietLaunch(self._kernel, self._grid, self._group) if plain else None
        self._storages = list(enumerate(dispatch.storages))
        self._tensors: list[Memory | None] = [None] * len(dispatch.storages)
        self._arguments: Mapping[Argument, float] | None = None
        self._offsets_at = len(dispatch.storages) + len(dispatch.scalars) if dispatch.offsets else None
        self._changing = []
        for index, scalar in enumerate(dispatch.scalars, len(dispatch.storages)):
            if scalar.op == "argument":
                self._changing.append((index, scalar))
            else:
                self._kernel.set_arg(index, scalar_bytes(scalar, {}))

    def _bind(self, index: int, tensor: Memory) -> None:
        before, self._tensors[index] = self._tensors[index], tensor
        self._kernel.set_arg(index, tensor.buffer)
        if self._offsets_at is not None and (before is None or before.offset != tensor.offset):
            self._kernel.set_arg(self._offsets_at + index, struct.pack("i", tensor.offset))

    def enqueue(self, queue: Any, job: Job, wait_for: list[Any] | None, quiet: bool) -> Any:
        """Gives the launch's event, which a `quiet` one may lack."""
        for index, storage in self._storages:
            if (tensor := job.tensors[storage]) is not self._tensors[index]:
                self._bind(index, tensor)
        if job.arguments is not self._arguments:
            self._arguments = job.arguments
            for index, scalar in self._changing:
                self._kernel.set_arg(index, scalar_bytes(scalar, job.arguments))
        if quiet and self._quiet and not wait_for:
            return self._quiet(queue)
        return self._enqueue(queue, self._kernel, self._grid, self._group, None, wait_for)


class _Flight:
    """Keeps a job's events, since dropping that of a transfer waits for it."""

    __slots__ = ("_waiter", "computed", "events")

    def __init__(self, events: list[Any], computed: Any, waiter: Workers) -> None:
        self.events, self.computed, self._waiter = events, computed, waiter

    def done(self) -> bool:
        return not self.events or self.events[-1].get_info(_STATUS) <= 0

    def add_done_callback(self, callback: Callable[[Any], object], /) -> None:
        self._waiter.submit(self.events[-1].wait).add_done_callback(callback)

    def result(self) -> None:
        if self.events and self.events[-1].get_info(_STATUS) != 0:
            self.events[-1].wait()  # raises if a command failed


class Queues(Context):
    def __init__(self, context: Any, idle: list[Any], slots: int) -> None:
        self._idle = idle
        self._queues = []
        for _ in range(slots):
            try:
                self._queues.append(idle.pop())
            except IndexError:
                self._queues.append(cl.CommandQueue(context))
        self._waiter = Workers("opencl", 2)

    def submit(self, slot: int, job: Job) -> Completion:
        queue, events, computed = self._queues[slot], [], None
        for view, tensor in job.uploads:
            if not tensor.coherent:
                events.append(
                    cl.enqueue_copy(
                        queue, tensor.buffer, view.memory, dst_offset=tensor.offset, is_blocking=False
                    )
                )
        after = job.after
        wait_for = [after.computed] if isinstance(after, _Flight) and after.computed is not None else None
        launches = [launch for function in job.functions for launch in function]
        quiet_until = time.perf_counter() + _PATIENCE if len(launches) >= _LONG_JOB else 0
        for launch in launches:
            quiet = launch is not launches[-1] and time.perf_counter() < quiet_until
            computed = launch.enqueue(queue, job, wait_for, quiet)
            wait_for = None
        if computed is not None:
            events.append(computed)
        for view, tensor in job.downloads:
            if not tensor.coherent:
                events.append(
                    cl.enqueue_copy(
                        queue, view.memory, tensor.buffer, src_offset=tensor.offset, is_blocking=False
                    )
                )
        queue.flush()
        return _Flight(events, computed, self._waiter)

    def close(self) -> None:
        try:
            for queue in self._queues:
                queue.finish()
            self._idle += self._queues
        finally:
            self._waiter.close()
