"""Takes arrays from users and decoders into host memory that the run's device reads without a further copy."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from cachetools import LRUCache

from ..devices.backend import DeviceArray
from ..devices.mapped_pool import InputPool, made_read_only
from ..devices.pool import SPARE_BYTES, Lease, Pool, host_view
from ..graph.errors import GraphError, brief
from ..graph.limits import TooLarge
from ..graph.records import Array, DType, from_foreign
from ..graph.spec import Spec, describe
from ..system.cores import usable_cores
from ..system.workers import Workers
from .admission import Window
from .memory import Device, OverLimit
from .records import ON_DEVICE, Value

SMALL_BYTES = 1 << 14  # Up to this size, copying an array costs less than leasing its memory.
_RESERVED_AT_ONCE = 8  # Pinning memory is slow, and the first frames should not wait for all of it.
_EAGER_BYTES = 64 << 20  # A reserve grows past this only on demand, since a slow decoder never fills it.
_RECENT_BYTES, _RECENT_SIZES = 32 << 20, 8  # what one client keeps pools for, counting one array of each size
_BYTES_PER_THREAD = 3 << 20  # A smaller share is copied before another thread has woken.
_MOST_COPY_THREADS = 4
_Size: TypeAlias = tuple[tuple[int, ...], DType]


def is_small(spec: Spec) -> bool:
    return spec.records or spec.nbytes <= SMALL_BYTES


@dataclass(eq=False)
class _SharedPool:
    """The pool for one size of array. `is_filled` says that its reserve needs no more blocks for now."""

    size: _Size
    pool: Pool
    clients: int = 0
    leases: int = 0
    is_filled: bool = False


class HostPools:
    """A pool for each size of array that a source or a user's function has given lately. Any thread may use it.

    A pool reserves the blocks for a steady stream as soon as its size repeats, and they count as the run's memory.
    Under `memory_limit`, pools use only what plans leave over, and arrays that do not fit get ordinary memory.
    """

    def __init__(self, device: Device, window: Window, *, reserves: bool) -> None:
        self.device = device
        self.may_grow = True
        self.has_device_arrays = False  # whether any value so far was on a device
        self._window, self._reserves = window, reserves
        self._pools: dict[_Size, _SharedPool] = {}
        self._lock = threading.RLock()
        self._copy_threads = min(_MOST_COPY_THREADS, usable_cores() // 2)
        self._copiers = Workers("copier", self._copy_threads - 1)

    def join(self, size: _Size) -> _SharedPool:
        with self._lock:
            if size not in self._pools:
                self._pools[size] = _SharedPool(size, self._open(size))
            self._pools[size].clients += 1
            return self._pools[size]

    def leave(self, shared: _SharedPool) -> None:
        with self._lock:
            shared.clients -= 1
            if not shared.clients:
                self._close(self._pools.pop(shared.size).pool)

    def _open(self, size: _Size) -> Pool:
        kind = InputPool if self.device.maps_memory else Pool
        pool = kind(self.device.allocator, *size, SPARE_BYTES if self.device.limit is None else 0)
        self.device.pools.add(pool)
        return pool

    def _close(self, pool: Pool) -> None:
        self.device.refund(pool.reserved * pool.nbytes)
        self.device.pools.discard(pool)
        pool.close()

    def clear(self, device: Device | None = None) -> None:
        """Frees the memory of every pool. Later arrays come from `device`, if that is given."""
        with self._lock:
            for shared in self._pools.values():
                self._close(shared.pool)
            self.device = device or self.device
            for shared in self._pools.values():
                shared.pool, shared.is_filled = self._open(shared.size), False

    def grow_and_lease(self, shared: _SharedPool) -> Array:
        """Returns an array from a pool that is empty or is still filling its reserve.

        Another thread of the same client may have closed the pool meanwhile. The array is then ordinary memory.
        """
        with self._lock:
            if not shared.clients:
                return np.empty(*shared.size)
            pool, window = shared.pool, self._window
            usual = window.lead + 3
            eager = min(usual, max(_RESERVED_AT_ONCE, _EAGER_BYTES // pool.nbytes))
            missing = eager - pool.reserved if shared.leases and self._reserves else 0
            shared.leases += 1
            count = min(missing, _RESERVED_AT_ONCE) if not shared.is_filled and missing > 0 else 0
            shared.is_filled = not self._reserves or (shared.leases > 1 and missing <= count)
            # Arrays beyond what the clients can have waiting are results that the caller keeps.
            is_reserved = pool.reserved < usual + (shared.clients - 1) * window.share
            if self.may_grow and (count or not pool.idle):
                # If the device has failed, the stage that uses it will say so.
                with suppress(Exception):
                    self._grow(pool, count or 1, reserve=is_reserved)
            try:
                return pool.lease()
            except IndexError:
                return np.empty(*shared.size)

    def _grow(self, pool: Pool, count: int, *, reserve: bool) -> None:
        device = self.device
        for _ in range(count if reserve or device.limit is None else 0):
            try:
                device.charge(pool.nbytes * reserve)
            except OverLimit:
                return
            try:
                pool.grow(reserve=reserve)
            except BaseException:
                device.refund(pool.nbytes * reserve)
                raise
            device.allocations += 1

    def copy(self, target: Array, source: Array) -> None:
        """Copies an array, on several threads if it is large, since one core cannot fill a memory bus."""
        if (count := min(self._copy_threads, target.nbytes // _BYTES_PER_THREAD, len(target))) < 2:
            target[...] = source
            return
        own, *others = zip(np.array_split(target, count), np.array_split(source, count), strict=True)
        pending = [self._copiers.submit(np.copyto, *part) for part in others]
        np.copyto(*own)
        for each in pending:
            each.result()

    def close(self) -> None:
        self.may_grow = False
        self._copiers.close()
        self.clear()


class _RecentPools(LRUCache[_Size, _SharedPool]):
    """The pools that one client has joined. It leaves the least recently used first."""

    def __init__(self, leave: Callable[[_SharedPool], None]) -> None:
        least = _RECENT_BYTES // _RECENT_SIZES
        super().__init__(_RECENT_BYTES, lambda shared: min(max(shared.pool.nbytes, least), _RECENT_BYTES))
        self._leave = leave

    def popitem(self) -> tuple[_Size, _SharedPool]:
        size, shared = super().popitem()
        self._leave(shared)
        return size, shared


class HostAllocator:
    """The client of `HostPools` that one reader or one stage has. Several threads may share it."""

    def __init__(self, pools: HostPools) -> None:
        self._pools, self._recent, self._lock = pools, _RecentPools(pools.leave), threading.Lock()
        self._latest: tuple[Spec | None, _SharedPool | None] = None, None

    def allocate(self, spec: Spec) -> Array:
        """Returns an array that the device can read without a further copy."""
        known, shared = self._latest
        if spec is not known:
            shared = None if is_small(spec) else self._pool_for((spec.shape, spec.dtype))
            self._latest = spec, shared
        if shared is None:
            return np.empty(spec.shape, spec.dtype)
        if shared.is_filled:
            try:
                return shared.pool.lease()
            except IndexError:
                pass
        if not shared.clients:  # Another thread has closed the pool, so the next call must join a new one.
            self._latest = None, None
        return self._pools.grow_and_lease(shared)

    def _pool_for(self, size: _Size) -> _SharedPool:
        with self._lock:
            if size not in self._recent:
                self._recent[size] = self._pools.join(size)
            return self._recent[size]

    def adopt(self, value: Any, format: str | None, *, copy: bool = True) -> Value:
        """Describes a user's value, and copies it unless it may be read where it is."""
        if type(value) is not np.ndarray:
            if isinstance(value, DeviceArray):
                self._pools.has_device_arrays = True
                spec = describe(tuple(value.shape), np.dtype(value.dtype), format)
                return Value(ON_DEVICE, spec, backend=value.backend, tensor=value.tensor)
            try:
                value = from_foreign(value)
            except GraphError:
                if format is not None:  # Otherwise only a device that reads it will mind.
                    raise
            if not isinstance(value, np.ndarray):
                if format is not None:
                    raise GraphError(f"expected a {format} array, not {brief(value)}")
                return Value(_detached(value))
        if value.ndim == 0:
            return Value(value.item())
        given = value.dtype
        dtype = given if given.isnative else given.newbyteorder("=")
        try:
            spec = describe(value.shape, dtype, format)
        except GraphError as error:
            if format is not None or isinstance(error, TooLarge):
                raise
            return Value(value.astype(dtype, order="C"))  # Only a device that reads it will mind.
        if spec.records:
            return Value(value.astype(dtype, order="C"), spec)
        if not copy and dtype is given and (flags := value.flags).c_contiguous and flags.aligned:
            allocator = self._pools.device.allocator
            lease: object = value.base
            if (type(lease) is Lease and lease.block.allocator is allocator) or allocator.owns(
                host_view(value)
            ):
                return Value(np.asarray(value), spec, None, True)
        self._pools.copy(array := self.allocate(spec), value)
        adopted = Value(array, spec)
        if self._pools.device.maps_memory:
            finish_writing(adopted)
        return adopted

    def close(self) -> None:
        with self._lock:
            self._latest = None, None
            while self._recent:
                self._recent.popitem()


def finish_writing(value: Value) -> None:
    """Lets a device that maps its memory read a pooled value in place. Its maker must not use the array again."""
    if not value.shared and (array := made_read_only(value.data)) is not None:
        value.data, value.shared = array, True  # The caller may write to a result, so it must get a copy.


def _detached(value: Any) -> Any:
    """Copies plain containers and the arrays in them, since their maker may go on changing them."""
    if type(value) in (list, tuple, set):
        return type(value)(map(_detached, value))
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if type(value) is dict:
        return {key: _detached(item) for key, item in value.items()}
    return value.copy() if isinstance(value, np.ndarray) else value
