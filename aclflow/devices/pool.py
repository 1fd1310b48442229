"""Host arrays on loan: their memory returns when the last view of them dies."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..graph.records import Array, DType
from .backend import Allocator, HostBlock, HostView

SPARE_BYTES = 256 << 20  # idle memory kept beyond a pool's reserve, for users who hold results in batches


class _Lease:
    """NumPy makes this the base of every view, so it dies last. A finalizer on an array would not."""

    __slots__ = ("__array_interface__", "block", "pool")

    def __init__(self, block: HostBlock, pool: Pool | None, interface: dict[str, Any]) -> None:
        self.block, self.pool, self.__array_interface__ = block, pool, interface

    def __del__(self) -> None:
        if self.pool is not None:
            self.pool.give_back(self.block)


def _interface(block: HostBlock, shape: tuple[int, ...], dtype: DType) -> dict[str, Any]:
    data = block.memory.ctypes.data, False
    return {"version": 3, "shape": shape, "typestr": dtype.str, "descr": dtype.descr, "data": data}


def pinned_array(allocator: Allocator, shape: tuple[int, ...], dtype: DType, nbytes: int) -> Array:
    block = allocator.allocate_host(max(nbytes, 1))
    return np.asarray(_Lease(block, None, _interface(block, shape, dtype)))


def host_view(array: Array) -> HostView:
    """The bytes of a contiguous array, and the block that they lie in, if any."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not isinstance(owner, _Lease):
        return HostView(array.reshape(-1).view(np.uint8))
    offset = 0
    if not isinstance(array.base, _Lease):
        offset = array.__array_interface__["data"][0] - owner.__array_interface__["data"][0]
    return HostView(owner.block.memory[offset : offset + array.nbytes], owner.block, offset)


class Pool:
    """Arrays of one shape and type. It never waits for one to return: the owner grows it.

    One thread leases; any thread, or the garbage collector, gives back.
    """

    def __init__(self, allocator: Allocator, shape: tuple[int, ...], dtype: DType, spare_bytes: int) -> None:
        self.nbytes = int(np.prod(shape)) * dtype.itemsize
        self._allocator, self._shape, self._dtype = allocator, shape, dtype
        self._idle: list[HostBlock] = []
        self._interfaces: dict[int, dict[str, Any]] = {}
        self._reserved = 0
        self._spare = spare_bytes // self.nbytes

    @property
    def empty(self) -> bool:
        return not self._idle

    @property
    def extra_bytes(self) -> int:
        """Idle memory beyond the reserve."""
        return max(0, len(self._idle) - self._reserved) * self.nbytes

    def grow(self, count: int = 1, *, reserve: bool = False) -> None:
        """Allocate `count` more blocks; reserved ones are kept for good."""
        self._reserved += count * reserve
        for _ in range(count):
            block = self._allocator.allocate_host(self.nbytes)
            self._interfaces[id(block)] = _interface(block, self._shape, self._dtype)
            self._idle.append(block)

    def lease(self) -> Array:
        block = self._idle.pop()  # the latest back is the likeliest to be in the cache
        return np.asarray(_Lease(block, self, self._interfaces[id(block)]))

    def give_back(self, block: HostBlock) -> None:
        if len(self._idle) < self._reserved + self._spare:
            self._idle.append(block)
        else:
            del self._interfaces[id(block)]

    def close(self) -> None:
        """Free the idle blocks, and the others as they return."""
        self._reserved = self._spare = 0
        self._idle.clear()
