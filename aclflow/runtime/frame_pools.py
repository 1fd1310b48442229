"""The device memory into which hardware decoders write frames, and which the run's device has imported."""

from __future__ import annotations

import logging
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

import numpy as np
import trio

from ..devices.backend import DeviceTensor
from ..graph.foreign import ExportedMemory, Exporter
from ..graph.records import Array
from ..graph.spec import Spec
from .host_pools import HostPools
from .memory import Device, Memory, OverLimit
from .records import ON_DEVICE, Value

_log = logging.getLogger("aclflow")
_LEAST_FRAMES, _MOST_BYTES = 8, 256 << 20  # of one chunk
IDLE_SECONDS, _RETRY_SECONDS, _POLL_SECONDS = 5.0, 5.0, 0.001


@dataclass(eq=False, slots=True)
class _Block:
    """The memory of one frame, as its exporter and its importer know it. `values` are the last to have had it."""

    address: int
    tensor: DeviceTensor
    values: list[weakref.ref[Value]] = field(default_factory=list)


@dataclass(eq=False)
class _Chunk:
    """One allocation, which is cut into blocks. One launch can reach all the frames of a chunk."""

    exporter: Exporter
    device: Device
    memory: ExportedMemory
    blocks: list[_Block]
    free: list[_Block] = field(default_factory=list)
    used_at: float = 0.0

    @property
    def is_idle(self) -> bool:
        return len(self.free) == len(self.blocks)


class _Lease:
    """A block that a value holds, and that is free again when the value dies. It is a `ForeignLease`."""

    __slots__ = ("_block", "_chunk", "exporter")

    def __init__(self, chunk: _Chunk, block: _Block) -> None:
        self._chunk, self._block, self.exporter = chunk, block, chunk.exporter

    def download(self, spec: Spec) -> Array:
        self.exporter.read(self._block.address, array := np.empty(spec.shape, spec.dtype))
        return array

    def share(self, value: Value) -> None:
        self._block.values.append(weakref.ref(value))

    def __del__(self) -> None:
        self._chunk.free.append(self._block)


class FramePools:
    """A pool of imported memory for each size of frame. Any thread may write frames to it.

    A pool doubles when it is empty, so the readers' credit and the window bound it. A chunk that has been idle for
    a while is freed. All of them count as the run's memory. A frame goes to the host instead if the device cannot
    import, or if there is no room on it or under `memory_limit`. It is also a `MemoryUser`, which moves its frames
    to the host when a plan needs their room.
    """

    is_running = False

    def __init__(self, memory: Memory, host: HostPools) -> None:
        self.is_used = False
        self._memory, self._host = memory, host
        self._pools: dict[tuple[Device, Exporter, int], list[_Chunk]] = {}  # with the largest chunk first
        self._retry_at: dict[tuple[Device, Exporter], float] = {}
        self._lock, self._is_closed = threading.Lock(), False
        memory.users.append(self)

    def write(self, spec: Spec, exporter: Exporter, write: Callable[[int], None]) -> Value | None:
        """Returns a value on the device that `write` has been given the address of, or None if there is no room."""
        host, now = self._host, time.monotonic()
        key = host.device, exporter, spec.nbytes
        if not host.may_grow and host.device.limit is not None:
            return None
        found = self._take(key)
        if found is None and now >= self._retry_at.get(key[:2], 0.0):
            with self._lock:  # Readers that find the pool empty together need only one more chunk.
                found = self._take(key) or self._grow(key)
        if found is None:
            return None
        chunk, block = found
        value = Value(ON_DEVICE, spec, None, False, chunk.device.backend, block.tensor)
        value.lease, chunk.used_at = _Lease(chunk, block), now
        write(block.address)
        block.values = [weakref.ref(value)]  # Only now may it be moved to the host.
        return value

    def _take(self, key: tuple[Device, Exporter, int]) -> tuple[_Chunk, _Block] | None:
        for chunk in self._pools.get(key, ()):
            if chunk.free:
                try:
                    return chunk, chunk.free.pop()
                except IndexError:  # Another thread took the last one.
                    pass
        return None

    def _grow(self, key: tuple[Device, Exporter, int]) -> tuple[_Chunk, _Block] | None:
        (device, exporter, nbytes), chunks = key, self._pools.get(key, [])
        if self._is_closed or time.monotonic() < self._retry_at.get(key[:2], 0.0):
            return None
        try:
            chunk = self._allocate(device, exporter, nbytes, sum(len(each.blocks) for each in chunks))
        except OverLimit:
            return None
        except Exception as error:
            if key[:2] not in self._retry_at:
                _log.warning("decoded frames go through the host for now, since %s", str(error))
            self._retry_at[key[:2]] = time.monotonic() + _RETRY_SECONDS
            return None
        if chunk is None:
            _log.info("decoded frames go through the host, since %s cannot import them", device.backend.name)
            self._retry_at[key[:2]] = float("inf")
            return None
        chunk.free, chunk.used_at = chunk.blocks[:0:-1], time.monotonic()
        self.is_used = self._host.has_device_arrays = True
        self._pools[key] = sorted([*chunks, chunk], key=lambda each: -len(each.blocks))
        return chunk, chunk.blocks[0]

    def _allocate(self, device: Device, exporter: Exporter, nbytes: int, held: int) -> _Chunk | None:
        """Returns a chunk for a pool that has `held` frames, or None if the device cannot import the memory."""
        backend, unit = device.backend, exporter.granularity
        alignment = backend.create_memory_manager(backend.affinity).alignment
        stride, largest = -(-nbytes // alignment) * alignment, backend.target.max_buffer_bytes
        count = max(1, min(max(_LEAST_FRAMES, held), min(_MOST_BYTES, largest - unit) // stride))
        if device.limit is not None:  # Plans must not find the room taken by frames that never came.
            count = max(1, min(count, held))
        size = -(-(count if device.packs_tensors else 1) * stride // unit) * unit
        device.charge(size)
        try:
            memory = exporter.allocate(size)
            whole = backend.import_memory(memory.foreign)
        except BaseException:
            device.refund(size)
            raise
        if whole is None:
            device.refund(size)
            return None
        device.allocations += 1
        offsets = range(0, size - nbytes + 1, stride) if device.packs_tensors else [0]
        blocks = [_Block(memory.address + at, backend.create_subtensor(whole, at, nbytes)) for at in offsets]
        return _Chunk(exporter, device, memory, blocks)

    def expire(self) -> None:
        """Has the chunks freed that have been idle for a while. It does not wait for the driver."""
        before = time.monotonic() - IDLE_SECONDS
        pools = self._pools.copy().values()
        if any(chunk.used_at < before and chunk.is_idle for chunks in pools for chunk in chunks):
            self._memory.allocator.post(self._free_idle, before)

    def _free_idle(self, before: float) -> None:
        with self._lock:
            for key, chunks in list(self._pools.items()):
                self._pools[key] = [each for each in chunks if not self._retire(each, before)]
                if not self._pools[key]:
                    del self._pools[key]

    def _retire(self, chunk: _Chunk, before: float) -> bool:
        """Takes a chunk out of use if it has been idle since `before`, and returns whether it did."""
        if chunk.used_at >= before or not chunk.is_idle:
            return False
        free, chunk.free = chunk.free, []
        if len(free) < len(chunk.blocks):  # A reader has just taken a block, which it does without the lock.
            chunk.free += free
            return False
        free.clear()
        chunk.device.refund(chunk.memory.foreign.nbytes)
        return True

    def launch_ready(self) -> None:
        pass

    def needs(self, device: Device) -> tuple[Mapping[Hashable, int], int]:
        return {}, 0  # The window already allows for the frames that are read, wherever they are.

    async def unbind(self) -> None:
        """Moves every frame to the host and frees the pools. No job may be on the device, and none may start."""
        while self._pools:
            await self._spill()
            await self._memory.run(self._free_idle, float("inf"))
            if self._pools:  # A reader is copying a frame.
                await trio.sleep(_POLL_SECONDS)

    async def _spill(self) -> None:
        blocks = [
            block for chunks in self._pools.copy().values() for chunk in chunks for block in chunk.blocks
        ]
        for reference in [each for block in blocks for each in block.values]:
            if (value := reference()) and value.lease is not None:
                await self._memory.download([value])
                value.backend = value.tensor = value.lease = None

    def close(self) -> None:
        """Frees the idle chunks now, and each of the others with its last frame."""
        with self._lock:
            self._is_closed, pools, self._pools = True, self._pools, {}
        for chunk in (each for chunks in pools.values() for each in chunks):
            chunk.device.refund(chunk.memory.foreign.nbytes)
