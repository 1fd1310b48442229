"""One run's use of one device: its context, its statistics and the count of its memory."""

from __future__ import annotations

import itertools
import math
import threading
from collections import Counter
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

from ..devices.backend import Backend, DeviceTensor, Function, HostView, Job
from ..devices.pool import Pool
from ..graph.records import Array
from ..ir.tensor import Storage
from ..observe.stats import DeviceStats
from ..observe.trace import Trace
from ..observe.traced_context import NamedInstance, TracedContext
from ..system.waking import result_of

_MOST_QUEUES = 4

# Weights stay on a device for as long as their graph lives, so that its runs and calls of `apply` share them.
# On a device that shares memory, the view keeps the host's side of the tensor alive.
uploaded_weights: WeakKeyDictionary[Storage, dict[Backend, tuple[DeviceTensor, HostView | None]]] = (
    WeakKeyDictionary()
)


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
        for storage in self._weights:
            uploaded_weights.get(storage, {}).pop(self.backend, None)

    def stats(self) -> DeviceStats:
        held = self._held + sum(pool.extra_bytes for pool in self.pools.copy())
        held += sum(self.queued.copy().values())
        counts = self.launches - self.context.saved_launches, self.uploads, self.downloads, self.allocations
        return DeviceStats(*counts, held, max(self._peak, held))


def fill(view: HostView, array: Array) -> None:
    """Copies the bytes of an array to the start of a view."""
    view.memory[: array.nbytes] = array.reshape(-1).view("uint8")
