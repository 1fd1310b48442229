"""Replays jobs on OpenCL: a queue for each slot, so that frames overlap their transfers and kernels."""

from __future__ import annotations

import struct
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, NoReturn

import pyopencl as cl

from ...compiler.dialect import Dispatch
from ...ir.settings import Argument
from ...system.workers import Workers
from ..backend import Completion, Context, Job
from ..dispatching import Dispatches, scalar_bytes
from .calls import QuietLaunch, attempting, failure, status_text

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
        with attempting("creating a kernel"):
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

    __slots__ = ("_queues", "_slot", "computed", "events")

    def __init__(self, events: list[Any], computed: Any, queues: Queues, slot: int) -> None:
        self.events, self.computed, self._queues, self._slot = events, computed, queues, slot

    def done(self) -> bool:
        try:
            return not self.events or self.events[-1].get_info(_STATUS) <= 0
        except cl.Error:
            return True

    def add_done_callback(self, callback: Callable[[Any], object], /) -> None:
        self._queues.waiter.submit(self._wait).add_done_callback(callback)

    def _wait(self) -> None:
        for event in self.events[-1:]:
            event.wait()

    def result(self) -> None:
        """Every event is asked, since a queue may carry on after a command has failed."""
        try:
            for event in self.events:
                if (status := event.get_info(_STATUS)) > 0:
                    event.wait()
                elif status:
                    raise failure("running a frame", status_text(status))
        except Exception as error:
            self.computed = None  # a job that waited for it would fail too
            self._queues.fail(self._slot, error)


class Queues(Context):
    """`idle` has the queues that earlier runs have left."""

    properties = 0

    def __init__(self, context: Any, idle: list[Any], slots: int) -> None:
        self._idle, self._failed = idle, False
        self._queues = []
        for _ in range(slots):
            try:
                self._queues.append(idle.pop())
            except IndexError:
                with attempting("creating a queue"):
                    self._queues.append(cl.CommandQueue(context, properties=self.properties))
        self.waiter = Workers("opencl", 2)

    def submit(self, slot: int, job: Job) -> Completion:
        events: list[Any] = []
        try:
            return _Flight(events, self._enqueue(self._queues[slot], job, events), self, slot)
        except Exception as error:
            self.fail(slot, error)

    def fail(self, slot: int, error: Exception) -> NoReturn:
        """What is already queued must let go of the job's memory before that is reused."""
        self._failed = True
        with suppress(cl.Error):
            self._queues[slot].finish()
        with attempting("running a frame"):
            raise error

    @staticmethod
    def _enqueue(queue: Any, job: Job, events: list[Any]) -> Any:
        """Gives the event of the last launch."""
        computed = None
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
        return computed

    def close(self) -> None:
        try:
            with attempting("ending a run"), ExitStack() as each_one:
                for queue in self._queues:
                    each_one.callback(queue.finish)
            if not self._failed:
                self._idle += self._queues
        finally:
            self.waiter.close()
