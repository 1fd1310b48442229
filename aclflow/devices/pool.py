"""Host arrays on loan: their memory returns when the last view of them dies."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from ..graph.records import Array, DType
from .backend import Allocator, HostView

SPARE_BYTES = 256 << 20  # idle memory kept beyond a pool's reserve, for users who hold results in batches
_Described: TypeAlias = tuple[HostView, dict[str, Any]]  # memory, and its NumPy array interface


class _Lease:
    """NumPy makes this the base of every view, so it dies last. A finalizer on an array would not."""

    __slots__ = ("__array_interface__", "pool", "view")

    def __init__(self, view: HostView, interface: dict[str, Any], pool: Pool | None) -> None:
        self.view, self.__array_interface__, self.pool = view, interface, pool

    def __del__(self) -> None:
        if self.pool is not None:
            self.pool.give_back((self.view, self.__array_interface__))


def _allocate(allocator: Allocator, shape: tuple[int, ...], dtype: DType, nbytes: int) -> _Described:
    block = allocator.allocate_host(max(nbytes, 1))
    interface = {
        "version": 3,
        "shape": shape,
        "typestr": dtype.str,
        "data": (block.memory.ctypes.data, False),
    }
    return HostView(block.memory[:nbytes], block), interface | ({"descr": dtype.descr} if dtype.names else {})


def pinned_array(allocator: Allocator, shape: tuple[int, ...], dtype: DType, nbytes: int) -> Array:
    return np.asarray(_Lease(*_allocate(allocator, shape, dtype, nbytes), None))


def host_view(array: Array) -> HostView:
    """The bytes of a contiguous array, and the block that they lie in, if any."""
    owner: object = array.base
    if type(owner) is _Lease:
        return owner.view
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not isinstance(owner, _Lease):
        return HostView(array.reshape(-1).view(np.uint8))
    offset = array.__array_interface__["data"][0] - owner.__array_interface__["data"][0]
    return HostView(owner.view.memory[offset : offset + array.nbytes], owner.view.block, offset)


class Pool:
    """Arrays of one shape and type. It never waits for one to return: the owner grows it.

    One thread leases; any thread, or the garbage collector, gives back.
    """

    def __init__(self, allocator: Allocator, shape: tuple[int, ...], dtype: DType, spare_bytes: int) -> None:
        self.nbytes = int(np.prod(shape)) * dtype.itemsize
        self._allocator, self._shape, self._dtype = allocator, shape, dtype
        self._idle: list[_Described] = []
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
            self._idle.append(_allocate(self._allocator, self._shape, self._dtype, self.nbytes))

    def lease(self) -> Array:
        view, interface = self._idle.pop()  # the latest back is the likeliest to be in the cache
        return np.asarray(_Lease(view, interface, self))

    def give_back(self, block: _Described) -> None:
        if len(self._idle) < self._reserved + self._spare:
            self._idle.append(block)

    def close(self) -> None:
        """Free the idle blocks, and the others as they return."""
        self._reserved = self._spare = 0
        self._idle.clear()
