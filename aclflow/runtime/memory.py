"""A run's devices: the count of its memory on each, its idle plans, and what happens when memory runs short."""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import nullcontext, suppress
from typing import Any, Protocol, TypeVar
from weakref import WeakKeyDictionary

import trio
from cachetools import TTLCache

from ..devices.backend import Backend, DeviceTensor, Function, HostView, Job, MappingAllocator
from ..devices.pool import Pool, host_view, pinned_array
from ..graph.errors import DeviceError, wrap_error
from ..graph.records import Array, unpack_records
from ..ir.tensor import Storage
from ..observe.stats import DeviceStats
from ..observe.trace import Trace
from ..observe.traced_context import NamedInstance, TracedContext
from ..plans.placement import Placement
from ..system.switching import quick_switching
from ..system.waking import Notifier, result_of
from ..system.workers import Workers
from .admission import Window
from .records import ON_DEVICE, Value

_MOST_QUEUES = 4
_CACHE_LINE, _SHARED_BLOCK_BYTES = 64, 4 << 20
# Weights stay on a device for as long as their graph lives, so that its runs and calls of `apply` share them.
# On a device that shares memory, the view keeps the host's side of the tensor alive.
uploaded_weights: WeakKeyDictionary[Storage, dict[Backend, tuple[DeviceTensor, HostView | None]]] = (
    WeakKeyDictionary()
)
T = TypeVar("T")
IDLE_BYTES, IDLE_SECONDS = 256 << 20, 30.0


class OverLimit(Exception):
    """An allocation would exceed `memory_limit`. That is not a failure of the device."""


class Device:
    """A backend as one run uses it.

    All memory that the run keeps for the device is counted through `charge` and `refund`, which any thread may
    call. `pools` has the open pools, whose idle blocks beyond their reserves are counted too, and so are the
    bytes in `queued`, which has an entry for each sink. With `packs_tensors`, tensors that are made together are parts
    of one buffer, so that one launch can reach them all.
    """

    def __init__(
        self, backend: Backend, depth: int, limit: int | None, trace: Trace | None, *, packs_tensors: bool
    ) -> None:
        self.packs_tensors = packs_tensors and backend.merges_launches and backend.affinity == "offset"
        self.backend, self.allocator, self.limit = backend, backend.allocator(), limit
        self.maps_memory = isinstance(self.allocator, MappingAllocator)
        queues = min(depth, _MOST_QUEUES) if backend.is_gpu else depth
        self.context = TracedContext(trace, backend, queues) if trace else backend.setup_context(queues)
        self.queues = itertools.cycle(range(queues))
        self.launches = self.uploads = self.downloads = self.allocations = 0
        self.pools: set[Pool] = set()
        self.queued: dict[object, int] = {}
        self._weights: Counter[Storage] = Counter()  # how many bound plans use each
        self._held = self._peak = 0
        self._lock, self._is_closed = threading.Lock(), False

    def charge(self, nbytes: int) -> None:
        """Counts memory that is about to be allocated, or raises `OverLimit`."""
        with self._lock:
            if self.limit is not None and not self.has_room(nbytes):
                raise OverLimit(
                    f"the run needs at least {self._held + nbytes:,} bytes on {self.backend.name} for one frame "
                    f"and the state of its sources, over memory_limit={int(self.limit):,}; raise the limit, or "
                    "use smaller frames or fewer sources"
                )
            self._held += nbytes
            self._peak = max(self._peak, self._held)

    def has_room(self, nbytes: int) -> bool:
        return self.limit is None or self._held + nbytes <= self.limit

    def room_for_queue(self, sink: object) -> float:
        """Returns the bytes that the limit leaves for one sink's queue."""
        if self.limit is None:
            return math.inf
        return self.limit - self._held - sum(self.queued.values()) + self.queued.get(sink, 0)

    def refund(self, nbytes: int) -> None:
        with self._lock:
            self._held -= nbytes

    def charge_weights(self, weights: Iterable[Storage]) -> None:
        """Counts the weights of one more plan. Those that plans share are counted once."""
        self.charge(sum(each.spec.nbytes for each in weights if not self._weights[each]))
        self._weights.update(weights)

    def refund_weights(self, weights: Iterable[Storage]) -> None:
        self._weights -= Counter(weights)
        self.refund(sum(each.spec.nbytes for each in weights if not self._weights[each]))

    def create_tensors(self, nbytes: int, count: int) -> list[DeviceTensor]:
        """Returns `count` tensors of one size."""
        backend = self.backend
        alignment = backend.create_memory_manager(backend.affinity).alignment
        stride = -(-nbytes // alignment) * alignment
        per_buffer = max(1, backend.target.max_buffer_bytes // stride) if self.packs_tensors else 1
        tensors: list[DeviceTensor] = []
        while missing := min(per_buffer, count - len(tensors)):
            whole = backend.create_tensor(stride * (missing - 1) + nbytes)
            parts = (backend.create_subtensor(whole, stride * place, nbytes) for place in range(missing))
            tensors += parts if missing > 1 else [whole]
            self.allocations += 1
        return tensors

    def create_view(self, nbytes: int, content: Array | None = None) -> HostView:
        """Returns host memory that the device can transfer, filled with the bytes of `content` if that is given."""
        block = self.allocator.allocate_host(nbytes)
        view = HostView(block.memory[:nbytes], block)
        self.allocations += 1
        if content is not None:
            fill(view, content)
        return view

    def create_views(self, nbytes: int, count: int) -> list[HostView]:
        """Returns `count` views of one size. Small ones share a block if they can, since pinning each is slow."""
        stride = -(-nbytes // _CACHE_LINE) * _CACHE_LINE
        if self.allocator.shares_memory or stride * count > _SHARED_BLOCK_BYTES:
            return [self.create_view(nbytes) for _ in range(count)]
        memory, block, _ = self.create_view(stride * count)
        return [HostView(memory[stride * each :][:nbytes], block, stride * each) for each in range(count)]

    def instantiate(self, function: Function, name: str) -> Any:
        is_traced = isinstance(self.context, TracedContext)
        return NamedInstance.of(function, name) if is_traced else function.instantiate()

    async def transfer(
        self,
        uploads: Iterable[tuple[HostView, DeviceTensor]] = (),
        downloads: Iterable[tuple[HostView, DeviceTensor]] = (),
    ) -> None:
        """Copies between the host and the device, outside the stream of frames."""
        job = Job(list(uploads), (), {}, {}, list(downloads))
        if job.uploads or job.downloads:
            await result_of(self.context.submit(next(self.queues), job))

    def close(self) -> None:
        """Waits until the device has let go of the run's memory."""
        if not self._is_closed:
            self._is_closed = True
            self.context.close()

    def forget_weights(self) -> None:
        """Drops the weights of a device that has failed, so that a later run does not trust them."""
        for copies in list(uploaded_weights.values()):
            copies.pop(self.backend, None)

    def stats(self) -> DeviceStats:
        held = self._held + sum(pool.extra_bytes for pool in self.pools.copy())
        held += sum(self.queued.copy().values())
        counts = self.launches - self.context.saved_launches, self.uploads, self.downloads, self.allocations
        return DeviceStats(*counts, held, max(self._peak, held))


def fill(view: HostView, array: Array) -> None:
    """Copies the bytes of an array to the start of a view."""
    view.memory[: array.nbytes] = array.reshape(-1).view("uint8")


class IdlePlan(Protocol):
    """A stage's plan for one description of its inputs, which no source is using at present."""

    @property
    def nbytes(self) -> int: ...

    def evict(self) -> None: ...


class MemoryUser(Protocol):
    """A device stage, as far as memory is concerned."""

    @property
    def is_running(self) -> bool:
        """Whether it has a job on a device."""

    def launch_ready(self) -> None:
        """Starts the frames that were waiting for memory or for another stage."""

    def needs(self, device: Device) -> tuple[Mapping[Hashable, int], int]:
        """Returns the size of each thing that all frames share, and the bytes that each frame in flight adds."""

    async def unbind(self) -> None:
        """Frees all but its state. Values that frames have in its memory move to the host."""


class IdlePlans(TTLCache[IdlePlan, int]):
    """The cache of bound plans that are not in use, with their sizes. A plan that leaves it frees its memory."""

    def __init__(self) -> None:
        super().__init__(IDLE_BYTES, IDLE_SECONDS, getsizeof=int)

    def add(self, plan: IdlePlan) -> None:
        if (nbytes := plan.nbytes) > self.maxsize:
            plan.evict()
        else:
            self[plan] = nbytes

    def discard(self, plan: IdlePlan) -> None:
        """Takes a plan out of the cache, if it is there, and leaves its memory alone.

        `pop` would overlook a plan whose time is up, and `expire` would then evict it while it is in use.
        """
        with suppress(KeyError):
            del self[plan]

    def popitem(self) -> tuple[IdlePlan, int]:
        plan, nbytes = super().popitem()
        plan.evict()
        return plan, nbytes

    def expire(self, time: Any = None) -> list[tuple[IdlePlan, int]]:
        expired = list(super().expire(time))
        for plan, _ in expired:
            plan.evict()
        return expired

    def evict_all(self) -> None:
        self.expire(math.inf)


class Memory:
    """Opens the devices of a run, and shares their memory among its stages.

    A stage allocates while it holds `lock`, through `run`, which waits on a thread of its own. No stage launches
    while `is_reclaiming`.
    """

    def __init__(
        self,
        placement: Placement,
        window: Window,
        limit: int | None,
        trace: Trace | None,
        *,
        packs_tensors: bool,
    ) -> None:
        self.limit, self._packs_tensors = limit, packs_tensors
        self.devices: dict[Backend, Device] = {}
        self.users: list[MemoryUser] = []
        self.idle_plans = IdlePlans()
        self.lock, self.is_reclaiming = trio.Lock(), False
        self.job_ended, self._downloading = Notifier(), trio.Lock()
        self.allocator = Workers("allocator")
        self._placement, self._window, self._trace = placement, window, trace

    def open(self, backend: Backend) -> Device:
        """Returns the run's `Device` for a backend. The first call waits for the driver, so make it through `run`."""
        if backend not in self.devices:
            self.devices[backend] = Device(
                backend, self._window.most, self.limit, self._trace, packs_tensors=self._packs_tensors
            )
        return self.devices[backend]

    def open_or_hand_over(self, backend: Backend) -> Device:
        """Works like `open`, but goes on to the next device if this one refuses and may hand over."""
        try:
            return self.open(backend)
        except Exception as error:
            failure = wrap_error(backend.name, error, DeviceError)
            if not self._placement.may_hand_over(backend):
                raise failure from failure.__cause__
        return self.open_or_hand_over(self._placement.hand_over({backend: str(failure)}))

    async def run(self, function: Callable[..., T], *args: object, workers: Workers | None = None) -> T:
        """Calls a function that waits for a driver, on the allocator's thread unless `workers` is given."""

        def timed() -> T:
            began = time.perf_counter()
            try:
                with quick_switching() if self._window.has_live_sources else nullcontext():
                    return function(*args)
            finally:
                if self._trace is not None:
                    self._trace.add_host_work("prepare", began)

        result: T = await result_of((workers or self.allocator).submit(timed))
        return result

    async def download(self, values: Iterable[Value | None]) -> None:
        """Brings to the host those of the values that are only on a device."""
        for value in values:
            if value is not None and value.data is ON_DEVICE:
                async with self._downloading:  # Stages that run side by side may want the same value.
                    if value.data is ON_DEVICE:
                        await self._download(value)

    async def _download(self, value: Value) -> None:
        backend, tensor, spec = value.backend, value.tensor, value.spec
        assert backend is not None and spec is not None
        if value.lease is not None:
            value.data = await self.run(value.lease.download, spec)
            self.devices[backend].downloads += 1
            return
        device = await self.run(self.open, backend)
        layout = ((spec.nbytes // 4,), spec.element) if spec.records else (spec.shape, spec.dtype)
        array = await self.run(pinned_array, device.allocator, *layout)
        await device.transfer(downloads=[(view := host_view(array), tensor)])
        device.downloads += 1
        if spec.records:
            value.data, value.total = unpack_records(view.memory, spec.dtype)
        else:
            value.data = array if spec.shape else array.item()

    def fit_window(self) -> None:
        """Narrows or widens the window to the number of frames for which the plans in use have room."""
        if self.limit is None:
            return
        fitting = self._window.most
        for device in self.devices.copy().values():
            # Each further source reads a frame ahead, however narrow the window is.
            shared: dict[Hashable, int] = {self: (self._window.sources - 1) * self._window.frame_bytes}
            # A frame's input is held while it waits to enter, and again while it is in flight.
            per_frame = 2 * self._window.frame_bytes
            for user in self.users:
                sizes, nbytes = user.needs(device)
                shared.update(sizes)
                per_frame += nbytes
            fitting = min(fitting, (int(self.limit) - sum(shared.values())) // max(1, per_frame))
        self._window.fit_memory(fitting)

    async def reclaim(self) -> None:
        """Waits for the devices to be idle, and then frees all memory but the state of the sources."""
        self.is_reclaiming = True
        try:
            await self.job_ended.until(lambda: not any(user.is_running for user in self.users))
            for user in self.users:
                await user.unbind()
        finally:
            self.is_reclaiming = False

    def launch_ready(self) -> None:
        for user in self.users:
            user.launch_ready()
