"""Pooled arrays in the memory of a `MappingAllocator`, which the host and the kernels use in turns."""

from __future__ import annotations

import numpy as np

from ..graph.errors import DeviceError
from ..graph.records import Array
from .backend import HostView, MappingAllocator
from .pool import Block, Lease, Pool


class InputPool(Pool):
    """Arrays that the host fills once. `made_read_only` then lets kernels read one where it is."""

    def lease(self) -> Array:
        array = super().lease()
        if array.flags.writeable:
            return array
        try:
            return _remapped(array, writable=True)
        except DeviceError:  # The stage that uses the device will say that it has failed.
            return np.empty(array.shape, array.dtype)


def made_read_only(array: object) -> Array | None:
    """Returns an array that replaces one from an `InputPool`, or None for any other. Nobody may use the old one."""
    lease = getattr(array, "base", None)
    if not isinstance(array, np.ndarray) or not isinstance(lease, Lease):
        return None
    block = lease.block.view.block
    if not isinstance(getattr(lease, "pool", None), InputPool) or block is None or block.handle is None:
        return None
    if not (memory := block.memory).flags.writeable:
        return as_mapped_now(array)
    try:
        return _remapped(array, writable=False)
    except DeviceError:
        if (
            block.memory is memory
        ):  # The frame is intact, and the stage that uses the device will say that it failed.
            return None
        raise


def _remapped(array: Array, *, writable: bool) -> Array:
    lease: object = array.base
    assert isinstance(lease, Lease)
    allocator, block = lease.block.allocator, lease.block.view.block
    assert isinstance(allocator, MappingAllocator) and block is not None
    pool, lease.pool = lease.pool, None  # If this fails, the block must not be used again.
    allocator.remap(block, writable=writable)
    lease.pool = pool
    return as_mapped_now(array)


def as_mapped_now(array: Array) -> Array:
    """Returns an array that replaces a pooled one whose block has been mapped again, perhaps at another address."""
    lease: object = array.base
    assert isinstance(lease, Lease)
    (_, block, _), interface, allocator, _ = lease.block
    assert block is not None
    view = HostView(block.memory[: array.nbytes], block)
    interface = {**interface, "data": (block.memory.ctypes.data, not block.memory.flags.writeable)}
    lease.block, lease.__array_interface__ = (
        Block(view, interface, allocator, allocator.share(view)),
        interface,
    )
    return np.asarray(lease)
