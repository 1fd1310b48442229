"""Pools of host arrays. An array's memory returns to its pool when the last view of it dies."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ..graph.records import Array, DType
from .backend import Allocator, DeviceTensor, HostView

SPARE_BYTES = 256 << 20  # idle memory that a pool keeps beyond its reserve, for users who hold many results


class Block(NamedTuple):
    """The memory of one array. `tensor` is the same memory on the allocator's device, if that shares it."""

    view: HostView
    interface: dict[str, Any]  # NumPy's array interface
    allocator: Allocator
    tensor: DeviceTensor


class Lease:
    """Lends a block to NumPy, which makes this the base of every view, so that it is the last to die.

    A finalizer on an array would not do, since a view of the array can outlive it.
    """

    __slots__ = ("__array_interface__", "block", "pool")
    __array_interface__: dict[str, Any]
    block: Block
    pool: Pool | None

    def __del__(self) -> None:
        if pool := getattr(self, "pool", None):
            pool.give_back(self.block)


def _allocate(allocator: Allocator, shape: tuple[int, ...], dtype: DType) -> Block:
    nbytes = math.prod(shape) * dtype.itemsize
    block = allocator.allocate_host(max(nbytes, 1))
    interface = {
        "version": 3,
        "shape": shape,
        "typestr": dtype.str,
        "data": (block.memory.ctypes.data, False),
    }
    if dtype.names:
        interface["descr"] = dtype.descr
    view = HostView(block.memory[:nbytes], block)
    return Block(view, interface, allocator, allocator.share(view) if nbytes else None)


def pinned_array(allocator: Allocator, shape: tuple[int, ...], dtype: DType) -> Array:
    """Returns an array in the allocator's memory that belongs to no pool."""
    lease = Lease()
    lease.block = _allocate(allocator, shape, dtype)
    lease.__array_interface__ = lease.block.interface
    return np.asarray(lease)


def host_view(array: Array) -> HostView:
    """Returns the bytes of a contiguous array, and the allocator's block that they lie in, if any."""
    owner: object = array.base
    if type(owner) is Lease:
        return owner.block.view
    while isinstance(owner, np.ndarray):
        owner = owner.base
    if not isinstance(owner, Lease):
        return HostView(array.reshape(-1).view(np.uint8))
    offset, whole = (
        array.__array_interface__["data"][0] - owner.__array_interface__["data"][0],
        owner.block.view,
    )
    return HostView(whole.memory[offset : offset + array.nbytes], whole.block, offset)


class Pool:
    """Arrays of one shape and type. It never waits for an array to return: its owner grows it instead.

    It keeps its `reserved` blocks for good, and up to `spare_bytes` of others while they are `idle`. Any thread
    may lease an array, and any thread or the garbage collector gives one back.
    """

    def __init__(self, allocator: Allocator, shape: tuple[int, ...], dtype: DType, spare_bytes: int) -> None:
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.idle: list[Block] = []
        self.reserved = 0
        self._allocator, self._shape, self._dtype = allocator, shape, dtype
        self._spare = spare_bytes // self.nbytes

    @property
    def extra_bytes(self) -> int:
        """The size of the idle blocks beyond the reserve."""
        return max(0, len(self.idle) - self.reserved) * self.nbytes

    def grow(self, count: int = 1, *, reserve: bool = False) -> None:
        for _ in range(count):
            self.idle.append(_allocate(self._allocator, self._shape, self._dtype))
        self.reserved += count * reserve

    def lease(self) -> Array:
        """Returns an array, or raises `IndexError` if no block is idle."""
        lease = Lease()
        lease.block = block = self.idle.pop()  # The latest to return is the likeliest to be in the cache.
        lease.__array_interface__, lease.pool = block.interface, self
        return np.asarray(lease)

    def give_back(self, block: Block) -> None:
        if len(self.idle) < self.reserved + self._spare:
            self.idle.append(block)

    def close(self) -> None:
        """Frees the idle blocks now, and the others as they return."""
        self.reserved = self._spare = 0
        self.idle.clear()
