"""Host memory for a GPU that shares the host's, such as Mali, Adreno and those within Intel's and AMD's processors.

Mali copies memory that a program offers with `CL_MEM_USE_HOST_PTR`, and uses in place only what the driver has
allocated. The host reaches that by mapping it, and drivers clean and invalidate the caches when it is mapped and
unmapped. OpenCL lets a kernel read a buffer that is mapped only for reading, and write one that is not mapped at all.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyopencl as cl

from ..backend import HostBlock, HostView, Job, MappingAllocator
from .errors import attempting
from .memory import DriverBlock, Memory, OpenCLAllocator, serials

_READ, _OVERWRITE = cl.map_flags.READ, cl.map_flags.WRITE_INVALIDATE_REGION
_READ_WRITE = cl.map_flags.READ | cl.map_flags.WRITE
_UNMAPPED = np.empty(0, np.uint8)
_finalizers: dict[int, weakref.finalize[Any, Any]] = {}  # by the id of each mapped array


def _free(key: int, mapping: Any, queue: Any) -> None:
    """Unmaps the memory of an array that has died.

    pyopencl would queue that without flushing, so a driver could keep the memory until the next run.
    """
    del _finalizers[key]
    with suppress(cl.Error):
        mapping.release(queue)
        queue.flush()


class MappedAllocator(OpenCLAllocator, MappingAllocator):
    """Allocates host memory with `CL_MEM_ALLOC_HOST_PTR`, and passes it between the host and the kernels."""

    def _pinned(self, nbytes: int) -> HostBlock:
        buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, nbytes)
        serial = next(serials)
        block = DriverBlock(_UNMAPPED, self, Memory(buffer, serial, 0, buffer, serial, 0, coherent=True))
        self.map(self._queue, block, _READ_WRITE).wait()
        return block

    def share(self, view: HostView) -> Any:
        return MappingAllocator.share(self, view)

    def remap(self, block: HostBlock, *, writable: bool) -> None:
        assert isinstance(block, DriverBlock)
        with attempting("mapping a frame"):
            self.unmap(self._queue, block)
            self.map(self._queue, block, _OVERWRITE if writable else _READ).wait()

    def map(self, queue: Any, block: DriverBlock, access: int) -> Any:
        """Queues the mapping of a block, and returns the event after which its new `memory` may be used."""
        memory, event = self._enqueue_map(queue, block.handle.buffer, access)
        if access == _READ:
            memory.flags.writeable = False
        block.memory, block.address = memory, memory.ctypes.data
        return event

    def unmap(self, queue: Any, block: DriverBlock) -> None:
        """Queues the unmapping of a block, unless it is not mapped."""
        if block.memory is not _UNMAPPED:
            self._enqueue_unmap(queue, block.memory)
            block.memory, block.address = _UNMAPPED, 0

    def _enqueue_map(self, queue: Any, buffer: Any, access: int) -> Any:
        shape = (buffer.size,)
        memory, event = cl.enqueue_map_buffer(queue, buffer, access, 0, shape, np.uint8, is_blocking=False)
        finalizer = _finalizers[id(memory)] = weakref.finalize(memory, _free, id(memory), memory.base, queue)
        finalizer.atexit = False
        return memory, event

    def _enqueue_unmap(self, queue: Any, memory: Any) -> None:
        memory.base.release(queue)
        _finalizers.pop(id(memory)).detach()


def _results(jobs: Sequence[Job]) -> Iterator[tuple[MappedAllocator, DriverBlock]]:
    """Yields the blocks that the jobs write in place, each with its allocator."""
    for job in jobs:
        for (_, block, _), tensor in job.downloads:
            if isinstance(block, DriverBlock) and block.handle is tensor:
                assert isinstance(block.owner, MappedAllocator)
                yield block.owner, block


def unmap_results(queue: Any, jobs: Sequence[Job]) -> None:
    """Gives the kernels that are queued next the blocks that the jobs write in place."""
    for allocator, block in _results(jobs):
        allocator.unmap(queue, block)


def map_results(queue: Any, jobs: Sequence[Job]) -> list[Any]:
    """Gives those blocks back to the host after the commands that are queued so far, and returns the events."""
    return [allocator.map(queue, block, _READ_WRITE) for allocator, block in _results(jobs)]
