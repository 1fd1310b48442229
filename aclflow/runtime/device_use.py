"""One run's use of one device: its context, its counters and its budget of memory."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, Protocol, TypeVar
from weakref import WeakKeyDictionary, WeakSet

from ..devices.backend import Backend, Completion, DeviceTensor, Function, HostView, Job
from ..ir.tensor import Storage
from ..observe.stats import DeviceStats
from ..system.waking import result_of
from ..system.workers import Workers
from .reports.trace import Trace
from .reports.traced import TracedContext, named

T = TypeVar("T")
_CACHE_BYTES = 1 << 30  # with no memory_limit, idle plans are dropped beyond this
_CACHE_PLANS = 4096

# Weights stay on a device for as long as their graph lives, so that its runs and `apply` share them.
uploaded: WeakKeyDictionary[Storage, dict[Backend, tuple[DeviceTensor, HostView | None]]] = (
    WeakKeyDictionary()
)


class OverLimit(Exception):
    """An allocation would pass `memory_limit`. That is no failure of the device."""


class Tenant(Protocol):
    """Holds memory that can be taken back while no frame in flight uses it."""

    @property
    def idle(self) -> bool: ...

    @property
    def slots(self) -> int: ...

    @property
    def extra_bytes(self) -> int: ...

    def release(self) -> None: ...


class DeviceUse:
    def __init__(
        self, backend: Backend, slots: int, limit: int | None, builder: Workers, trace: Trace | None = None
    ) -> None:
        self.backend, self.allocator, self.limit = backend, backend.allocator(), limit
        self.context = TracedContext(trace, backend, slots) if trace else backend.setup_context(slots)
        self.launches = self.uploads = self.downloads = self.allocations = 0
        self.tenants: OrderedDict[Tenant, None] = OrderedDict()  # the least recently used first
        self.weights: WeakSet[Storage] = WeakSet()  # those that have been charged
        self._builder = builder
        self._held = self._peak = 0
        self._closed = False

    async def allocate(self, nbytes: int, count: int, make: Callable[[], T]) -> T:
        """Charge `count` new buffers of `nbytes` in all, and `make` them where waiting does no harm."""
        if self._held + nbytes > (self.limit or _CACHE_BYTES) or len(self.tenants) > _CACHE_PLANS:
            self._evict(nbytes)
        if self.limit is not None and self._held + nbytes > self.limit:
            raise OverLimit(
                f"one frame needs at least {self._held + nbytes:,} bytes on {self.backend.name}, over "
                f"memory_limit={int(self.limit):,}; raise the limit or use smaller frames"
            )
        self._held += nbytes
        try:
            made: T = await result_of(self._builder.submit(make))
        except BaseException:
            self._held -= nbytes
            raise
        self.allocations += count
        self._peak = max(self._peak, self._held)
        return made

    @property
    def spare(self) -> int:
        return int(self.limit or _CACHE_BYTES) - self._held

    def refund(self, nbytes: int) -> None:
        self._held -= nbytes

    def _evict(self, nbytes: int) -> None:
        for tenant in [tenant for tenant in self.tenants if tenant.idle]:
            if self._held + nbytes <= (self.limit or _CACHE_BYTES) and len(self.tenants) <= _CACHE_PLANS:
                return
            tenant.release()

    def instantiate(self, function: Function, name: str) -> Any:
        return named(function, name) if isinstance(self.context, TracedContext) else function.instantiate()

    def host_view(self, nbytes: int) -> HostView:
        block = self.allocator.allocate_host(nbytes)
        return HostView(block.memory[:nbytes], block)

    def transfer(self, slot: int, view: HostView, tensor: object, *, upload: bool) -> Completion:
        moves = [(view, tensor)]
        return self.context.submit(slot, Job(moves if upload else (), (), {}, {}, () if upload else moves))

    def close(self) -> None:
        """Wait until the device has let go of the run's memory."""
        if not self._closed:
            self._closed = True
            self.context.close()

    def vacate(self) -> None:
        for tenant in list(self.tenants):
            tenant.release()

    def release(self) -> None:
        self.vacate()
        self._held = 0

    def abandon(self) -> None:
        """It has failed, so a later run must not trust the weights that it holds."""
        for storage in list(self.weights):
            uploaded[storage].pop(self.backend, None)
        self.release()

    def stats(self) -> DeviceStats:
        held = self._held + sum(tenant.extra_bytes for tenant in list(self.tenants))
        counts = self.launches, self.uploads, self.downloads, self.allocations
        return DeviceStats(*counts, held, max(self._peak, held))
