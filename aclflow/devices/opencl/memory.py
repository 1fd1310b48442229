"""OpenCL's device memory, and the host memory that suits it."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from ...graph.records import Array
from ...system.forking import left_to_parent
from ..backend import Allocator, HostBlock, HostView, page_aligned
from .errors import attempting

_FLAGS = cl.mem_flags
serials = itertools.count(1)  # Buffers are told apart by these, because drivers reuse handles.


@dataclass(eq=False, slots=True)
class Memory:
    """A tensor: the bytes of `buffer` from `offset` on. `serial` identifies the buffer.

    Kernels add the offset themselves, because NVIDIA's driver crashes on overlapping sub-buffers. A merged launch
    finds the tensor `position` bytes from the start of the buffer `base`, so it can serve all tensors that have
    one base. A `coherent` tensor is host memory that needs no transfer.
    """

    buffer: Any
    serial: int
    offset: int
    base: Any
    base_serial: int
    position: int
    coherent: bool = False

    def part(self, offset: int) -> Memory:
        """Returns the tensor that starts `offset` bytes into this one."""
        start, position = self.offset + offset, self.position + offset
        return Memory(self.buffer, self.serial, start, self.base, self.base_serial, position)


@dataclass(eq=False)
class DriverBlock(HostBlock):
    """Host memory that the driver has pinned or adopted. Its address is kept because NumPy is slow to give it."""

    address: int = 0


class OpenCLAllocator(Allocator):
    """Allocates host and device memory in one OpenCL context.

    With `shares_memory`, which is for CPUs, kernels see host memory as it is, with no call in between. With `flat`, a
    kernel's pointers are also plain host addresses, so that all tensors can share one base.
    """

    def __init__(
        self, context: Any, max_bytes: int, *, shares_memory: bool = False, flat: bool = False
    ) -> None:
        self._context, self._queue, self._max_bytes = context, cl.CommandQueue(context), max_bytes
        self.shares_memory = shares_memory
        self._base: Memory | None = None
        if flat:
            memory = page_aligned(1)
            self._base, self._base_address = self._adopt(memory, _FLAGS.READ_WRITE, False), memory.ctypes.data

    def create_tensor(self, nbytes: int) -> Memory:
        with attempting(f"allocating {nbytes:,} bytes"):
            if self._base is not None:
                return self._adopt(page_aligned(nbytes)[:nbytes], _FLAGS.READ_WRITE, False)
            buffer, serial = cl.Buffer(self._context, _FLAGS.READ_WRITE, nbytes), next(serials)
            return Memory(buffer, serial, 0, buffer, serial, 0)

    def allocate_host(self, nbytes: int) -> HostBlock:
        with attempting(f"allocating {nbytes:,} bytes on the host"):
            return left_to_parent(self._allocate(nbytes))

    def _allocate(self, nbytes: int) -> HostBlock:
        if nbytes > self._max_bytes:  # The nodes of such a frame will move to another device.
            return HostBlock(page_aligned(nbytes), self)
        if self.shares_memory:
            memory = page_aligned(nbytes)
            tensor = self._adopt(memory, _FLAGS.READ_WRITE, True)
            return DriverBlock(memory, self, tensor, memory.ctypes.data)
        return self._pinned(nbytes)

    def _pinned(self, nbytes: int) -> HostBlock:
        pinned = cl.Buffer(self._context, _FLAGS.ALLOC_HOST_PTR, nbytes)
        access = cl.map_flags.READ | cl.map_flags.WRITE
        memory, _ = cl.enqueue_map_buffer(self._queue, pinned, access, 0, (nbytes,), np.uint8)
        return DriverBlock(memory, self, None, memory.ctypes.data)

    def owns(self, view: HostView) -> bool:
        return self.shares_memory or (view.block is not None and view.block.owner is self)

    def share(self, view: HostView) -> Any:
        memory, block, offset = view
        if block is not None and block.owner is self and offset == 0 and block.handle is not None:
            return block.handle
        return self._adopt(memory, _FLAGS.READ_ONLY, True) if self.shares_memory else None

    def _adopt(self, memory: Array, access: int, coherent: bool) -> Memory:
        buffer, serial = cl.Buffer(self._context, _FLAGS.USE_HOST_PTR | access, hostbuf=memory), next(serials)
        if (base := self._base) is None:
            return Memory(buffer, serial, 0, buffer, serial, 0, coherent)
        position = memory.__array_interface__["data"][0] - self._base_address
        return Memory(buffer, serial, 0, base.buffer, base.serial, position, coherent)
