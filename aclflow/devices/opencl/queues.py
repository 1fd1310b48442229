"""Replays batches of jobs on OpenCL. Batches in different queues overlap their transfers and kernels.

This is the path of every frame, so it is written as a few flat loops: a Python call costs as much as a command.
"""

from __future__ import annotations

import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from ctypes import byref, c_int, c_size_t, c_void_p
from dataclasses import dataclass, field
from operator import attrgetter
from queue import SimpleQueue
from typing import Any, NoReturn

import pyopencl as cl

from ...graph.errors import DeviceError
from ..backend import Completion, Context, HostBlock, HostView, Job
from ..completion import call_back
from ..dispatching import scalar_bytes
from .errors import attempting, frame_failure
from .mapping import map_results, unmap_results
from .memory import DriverBlock, Memory, serials
from .merging import Replay, merge
from .precompiler import Precompiler
from .small_reads import LEAST_TRANSFERS, SmallReads
from .workarounds import DriverCalls

_HOLDING_GIL, _RELEASING_GIL = DriverCalls(releases_gil=False), DriverCalls(releases_gil=True)
_STATUS, _STATUS_SIZE = int(cl.event_info.COMMAND_EXECUTION_STATUS), c_size_t(4)
_INT = struct.Struct("i").pack
_HANDLE = attrgetter("int_ptr")
_FLAGS = cl.mem_flags
_LONG_REPLAY = 8  # launches; a shorter replay is queued before another thread would have woken
_SWITCH_SECONDS = 0.005  # A thread that is busy in Python keeps the GIL this long each time that it gets it.
_WAITING_THREADS = 2
_SHORTEST_SLEEP, _LONGEST_SLEEP = 0.0001, 0.001  # seconds
_TABLE_BYTES = 1 << 14


@dataclass
class Device:
    """What the contexts of one device share.

    `idle` has the queues that earlier runs have left, by their properties. PoCL has a `lock`, for `GridGuard`.
    A CPU has `cache_bytes`, for `merge`. `spins` is set if the driver keeps a core busy while it waits for an event.
    A device with memory of its own has `allocate_pinned`, for `SmallReads`. With `maps_memory`, results may be
    written in blocks of a `MappedAllocator`.
    """

    context: Any
    lock: threading.Lock | None = None
    cache_bytes: int | None = None
    precompiler: Precompiler | None = None
    spins: bool = False
    allocate_pinned: Callable[[int], HostBlock] | None = None
    maps_memory: bool = False
    idle: dict[int, list[Queue]] = field(default_factory=dict)


class Queue:
    """An in-order command queue. It keeps the jobs of its `running` batches, and so their memory, alive."""

    def __init__(self, device: Device, properties: int) -> None:
        self._device = device
        self.commands = cl.CommandQueue(device.context, properties=properties)
        self._handle = c_void_p(self.commands.int_ptr)
        self.running: deque[Batch] = deque()
        self.running_lock = threading.Lock()
        self.last_event: Any = None
        self._table_contents, self._table, self._table_serial = b"", None, 0
        # A queue with properties is traced, and shows each download.
        self.small_reads = (
            SmallReads(device.allocate_pinned) if device.allocate_pinned and not properties else None
        )

    def enqueue(self, batch: Batch, replays: list[Replay], columns: int) -> None:
        """Queues a batch and flushes it. Only its last launch and its last command get an event."""
        uploads, downloads, waits = [], [], []
        for job in batch.jobs:
            for transfer in job.uploads:
                if not transfer[1].coherent:
                    uploads.append(transfer)
            for transfer in job.downloads:
                if not transfer[1].coherent:
                    downloads.append(transfer)
            if isinstance(after := job.after, Batch) and after.queue is not self and after.jobs:
                waits += [] if after.events[-1] in waits else after.events[-1:]
        computes = bool(replays[0][0])
        if maps := self._device.maps_memory:
            unmap_results(self.commands, batch.jobs)
        if batch.table and batch.table != self._table_contents:
            self._set_table(batch.table)
        if uploads:
            self._transfer(uploads, "write", None if computes or downloads or waits else batch.events)
        if computes:
            self._launch(replays, columns, waits, batch)
        elif waits or not (uploads or downloads):
            batch.events.append(cl.enqueue_marker(self.commands, waits))
        if len(downloads) >= LEAST_TRANSFERS and self.small_reads and self.small_reads.user is None:
            downloads = self.small_reads.combine(batch, downloads)
        if downloads:
            self._transfer(downloads, "read", batch.events)
        if maps:
            batch.events += map_results(self.commands, batch.jobs)
        self.last_event = batch.events[-1]
        self.commands.flush()

    def _set_table(self, contents: bytes) -> None:
        """Gives the next launches this frame table. The batch keeps `contents` alive."""
        self._table_contents, context = b"", self._device.context
        if self._device.cache_bytes is not None:  # On a CPU, a new buffer costs less than a command.
            self._table = cl.Buffer(context, _FLAGS.READ_ONLY | _FLAGS.COPY_HOST_PTR, hostbuf=contents)
            self._table_serial = next(serials)
        else:
            if self._table is None or self._table.size < len(contents):
                self._table = cl.Buffer(context, _FLAGS.READ_ONLY, max(_TABLE_BYTES, 2 * len(contents)))
                self._table_serial = next(serials)
            assert self._table is not None
            write, buffer = _HOLDING_GIL.write, self._table.int_ptr
            if status := write(self._handle, buffer, 0, 0, len(contents), contents, 0, None, None):
                raise frame_failure(status)
        self._table_contents = contents

    def _transfer(
        self, transfers: list[tuple[HostView, Memory]], call: str, events: list[Any] | None
    ) -> None:
        """Queues copies with the driver's `call`, and appends the event of the last one to `events`, if given."""
        queue, event, left = self._handle, c_void_p(), len(transfers)
        quick, slow = getattr(_HOLDING_GIL, call), getattr(_RELEASING_GIL, call)
        for (memory, block, offset), tensor in transfers:
            if type(block) is DriverBlock:
                copy, address = quick, block.address + offset
            else:  # The driver may copy ordinary memory before it returns.
                copy, address = slow, memory.__array_interface__["data"][0]
            left -= 1
            wanted = None if left or events is None else byref(event)
            buffer = tensor.buffer.int_ptr
            if status := copy(queue, buffer, 0, tensor.offset, memory.nbytes, address, 0, None, wanted):
                raise frame_failure(status)
        if events is not None:
            events.append(cl.Event.from_int_ptr(event.value, False))

    def _launch(self, replays: list[Replay], columns: int, waits: list[Any], batch: Batch) -> None:
        """Queues the launches of `replays` behind the events `waits`, and adds the last one's event to the batch."""
        queue, event, left = self._handle, c_void_p(), 0
        varying = batch.jobs[0].varying if len(batch.jobs) == 1 else None
        for replay in replays:
            left += len(replay[0])
        # A network's launches would keep the sources' threads from reading, so that no batch would gather.
        is_long = len(replays[0][0]) >= _LONG_REPLAY and self._device.lock is None
        release_until = time.perf_counter() + _SWITCH_SECONDS if is_long else 0
        for kernels, tensors, arguments, frames in replays:
            table, table_key = (self._table, (self._table_serial, columns)) if frames > 1 else (None, ())
            for kernel in kernels:
                if not kernel.is_settled:
                    set_scalar, bound, offsets = kernel.set_scalar, kernel.serials, kernel.offsets
                    for index, storage in enumerate(kernel.storages):
                        tensor = tensors[storage]
                        if tensor.serial != bound[index]:
                            kernel.set_buffer(index, tensor.buffer)
                            bound[index] = tensor.serial
                        if tensor.offset != offsets[index]:
                            if kernel.offsets_at is None:
                                raise DeviceError(
                                    "a kernel in plain OpenCL C cannot be given part of a buffer"
                                )
                            set_scalar(kernel.offsets_at + index, _INT(tensor.offset))
                            offsets[index] = tensor.offset
                    if arguments is not kernel.values:
                        kernel.values = None
                        for index, scalar in kernel.changing:
                            set_scalar(index, scalar_bytes(scalar, arguments))
                        kernel.values = arguments
                    if table_key != kernel.table_key and kernel.table_at is not None:
                        kernel.set_buffer(kernel.table_at, table)
                        set_scalar(kernel.table_at + 1, _INT(columns))
                        kernel.table_key = table_key
                    kernel.grid[2] = kernel.depth * frames
                    if varying is not None:
                        kernel.is_settled = not kernel.changing and varying.isdisjoint(kernel.storages)
                if (guard := kernel.guard) is not None:
                    side = max(kernel.side, kernel.grid[2])
                    if side != guard.side or self not in guard.queues:
                        waits += guard.enter(self, side)
                wait_list = (c_void_p * len(waits))(*map(_HANDLE, waits)) if waits else None
                left -= 1
                releases = is_long and not left % _LONG_REPLAY and time.perf_counter() < release_until
                calls = _RELEASING_GIL if releases else _HOLDING_GIL
                wanted = None if left else byref(event)
                if status := calls.launch(
                    queue, kernel.handle, 3, None, kernel.grid, kernel.group, len(waits), wait_list, wanted
                ):
                    raise frame_failure(status)
                waits = []
        batch.events.append(cl.Event.from_int_ptr(event.value, False))

    def drain(self) -> None:
        """Waits until the device has let go of the memory of every batch in the queue."""
        try:
            self.commands.finish()
        finally:
            self.last_event = None
            with self.running_lock:
                if self.small_reads:
                    self.small_reads.copy_out()
                while self.running:
                    self.running.pop().jobs = ()


class Batch:
    """The completion of a batch. The last of its `events` ends it, and it holds its `jobs` only until then."""

    __slots__ = ("_context", "events", "jobs", "queue", "table")

    def __init__(self, context: Queues, queue: Queue, jobs: Sequence[Job], table: bytes = b"") -> None:
        self._context, self.queue, self.jobs, self.table = context, queue, tuple(jobs), table
        self.events: list[Any] = []

    def done(self) -> bool:
        # It releases the GIL, since a run with one frame in flight asks in a tight loop.
        status, event = c_int(), c_void_p(self.events[-1].int_ptr)
        failed = _RELEASING_GIL.event_info(event, _STATUS, _STATUS_SIZE, byref(status), None)
        return bool(failed) or status.value <= 0

    def add_done_callback(self, callback: Callable[[Any], object], /) -> None:
        self._context.notify(self, callback)

    def result(self) -> None:
        try:
            for event in self.events:  # A queue may carry on after a command has failed.
                if (status := event.get_info(_STATUS)) > 0:
                    event.wait()
                elif status:
                    raise frame_failure(status)
        except (cl.Error, DeviceError) as error:
            self._context.fail(self.queue, error)
        with self.queue.running_lock:
            if (small_reads := self.queue.small_reads) and small_reads.user is self:
                small_reads.copy_out()
            while self.jobs:  # The queue's earlier batches have ended too.
                self.queue.running.popleft().jobs = ()


class Queues(Context):
    """A run's command queues, and the threads that wait for its batches to end."""

    properties = 0

    def __init__(self, device: Device, slots: int) -> None:
        self._maps_memory = device.maps_memory
        self._lock, self._cache_bytes = device.lock or threading.Lock(), device.cache_bytes
        self._idle = device.idle.setdefault(self.properties, [])
        self._failed = self._closed = False
        self._wait = _sleep_until_ended if device.spins else cl.Event.wait
        self._queues = []
        for _ in range(slots):
            try:
                self._queues.append(self._idle.pop())
            except IndexError:
                with attempting("creating a queue"):
                    self._queues.append(Queue(device, self.properties))
        self._awaited: SimpleQueue[tuple[Batch, Callable[[Any], object]] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self.batches, self.last_submission, self._precompiler = 0, 0.0, device.precompiler
        if self._precompiler is not None:
            self._precompiler.add(self)

    def submit(self, slot: int, job: Job) -> Completion:
        return self.submit_batch(slot, (job,))[0]

    def submit_batch(self, slot: int, jobs: Sequence[Job]) -> Sequence[Completion]:
        if not jobs:
            return []
        queue = self._queues[slot]
        replays, table, columns = merge(jobs, self._cache_bytes)
        batch = Batch(self, queue, jobs, table)
        queue.running.append(batch)
        with self._lock:
            try:
                queue.enqueue(batch, replays, columns)
            except Exception as error:
                self.fail(queue, error)
        self.batches, self.last_submission = self.batches + 1, time.monotonic()
        self.saved_launches += (len(jobs) - len(replays)) * len(replays[0][0])
        return [batch] * len(jobs)

    def fail(self, queue: Queue, error: Exception) -> NoReturn:
        """Raises `error` once the commands already in `queue` have let go of their memory, which will be reused."""
        self._failed = True
        with suppress(cl.Error):
            queue.drain()
        with attempting("running a frame"):
            raise error

    def notify(self, batch: Batch, callback: Callable[[Any], object]) -> None:
        """Has a thread wait for `batch` and then call `callback`. pyopencl would start a thread for each."""
        if self._closed:
            callback(batch)
            return
        if len(self._threads) < _WAITING_THREADS:
            thread = threading.Thread(target=self._wait_for_batches, name="aclflow opencl", daemon=True)
            thread.start()
            self._threads.append(thread)
        self._awaited.put((batch, callback))

    def _wait_for_batches(self) -> None:
        for batch, callback in iter(self._awaited.get, None):
            try:  # noqa: SIM105 (`suppress` costs three calls)
                self._wait(batch.events[-1])
            except cl.Error:
                pass  # `result` reports it.
            call_back(callback, batch)
            del batch, callback

    def close(self) -> None:
        try:
            with attempting("ending a run"), ExitStack() as each_one:
                for queue in self._queues:
                    each_one.callback(queue.drain)
            if not (self._failed or self._closed):
                self._idle += self._queues
        finally:
            self._closed = True
            if self._precompiler is not None:
                self._precompiler.remove(self)
            for _ in self._threads:
                self._awaited.put(None)
            for thread in self._threads:
                thread.join()


def _sleep_until_ended(event: Any) -> None:
    """Waits for an event without taking a core from the decoders. Each sleep is an eighth of the wait so far."""
    began = time.perf_counter()
    while event.get_info(_STATUS) > 0:
        time.sleep(min(max((time.perf_counter() - began) / 8, _SHORTEST_SLEEP), _LONGEST_SLEEP))
