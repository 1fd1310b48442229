"""An OpenCL device that maps memory as awkwardly as the specification allows, and notes each rule that is broken.

Each mapping is a copy of the buffer at a new address, so the host and the kernels see each other's writes only
through a map or an unmap, as with caches that are not coherent. Memory that has been unmapped is filled with poison.
"""

import threading
import weakref
from collections import Counter, deque
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import pyopencl as cl

from aclflow.devices.opencl.backend import OpenCLBackend
from aclflow.devices.opencl.mapping import MappedAllocator

_POISON = 0xC7
_REMEMBERED = 256  # unmapped copies that are kept to see whether the host still writes to them
_broken = []
mappings = Counter()  # by their flags


class _Mapping(NamedTuple):
    buffer: Any
    access: int
    copy: np.ndarray
    event: Any
    unmapper: weakref.finalize


class CheckedAllocator(MappedAllocator):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.mapped, self.unmapped, self._lock = {}, deque(), threading.RLock()

    def _enqueue_map(self, queue, buffer, access):
        if buffer.flags & cl.mem_flags.USE_HOST_PTR or not buffer.flags & cl.mem_flags.ALLOC_HOST_PTR:
            _broken.append("a mapped buffer was not made with ALLOC_HOST_PTR")
        if buffer.int_ptr in self.mapped:
            _broken.append("a buffer was mapped twice")
        mappings[access] += 1
        copy = np.full(buffer.size, _POISON, np.uint8)
        if access == cl.map_flags.WRITE_INVALIDATE_REGION:
            event = cl.enqueue_marker(queue)
        else:
            event = cl.enqueue_copy(queue, copy, buffer, is_blocking=False)
        memory = np.frombuffer(memoryview(copy), np.uint8)
        # pyopencl unmaps memory when its array dies.
        unmapper = weakref.finalize(memory, self.mapped.pop, buffer.int_ptr, None)
        self.mapped[buffer.int_ptr] = _Mapping(buffer, access, copy, event, unmapper)
        return memory, cl.Event.from_int_ptr(event.int_ptr)

    def _enqueue_unmap(self, queue, memory):
        [handle] = [key for key, each in self.mapped.copy().items() if each.copy is memory.base.obj]
        buffer, access, copy, event, unmapper = self.mapped[handle]
        unmapper()
        if event.command_execution_status > 0:
            _broken.append("a buffer was unmapped before its mapping had ended")
        if access != cl.map_flags.READ:
            cl.enqueue_copy(self._queue, buffer, copy)
        else:
            cl.enqueue_copy(self._queue, now := np.empty_like(copy), buffer)
            if not np.array_equal(now, copy):
                _broken.append("a buffer was written while it was mapped for reading")
        copy[:] = _POISON
        self.unmapped.append(copy)
        self.check_unmapped(_REMEMBERED)

    def check_unmapped(self, keep=0):
        with self._lock:
            while len(self.unmapped) > keep:
                if (self.unmapped.popleft() != _POISON).any():
                    _broken.append("the host wrote to memory that was unmapped")

    def check_use(self, tensor):
        """Checks a tensor that a command is about to use."""
        if tensor.buffer.flags & cl.mem_flags.USE_HOST_PTR:
            _broken.append("a buffer was made with USE_HOST_PTR")
        if (mapping := self.mapped.get(tensor.buffer.int_ptr)) and mapping.access != cl.map_flags.READ:
            _broken.append("a command used a buffer that was mapped for writing")


class CheckedBackend(OpenCLBackend):
    """Takes the path of a GPU that shares the host's memory, whatever its device is."""

    def _make_allocator(self):
        allocator = CheckedAllocator(self._context, self.target.max_buffer_bytes)
        _allocators.append(allocator)
        return allocator

    def setup_context(self, slots):
        return self._checked(super().setup_context(slots))

    def setup_tracing(self, slots):
        return self._checked(super().setup_tracing(slots))

    def _checked(self, context):
        for queue in context._queues:
            if "_launch" not in vars(queue):
                self._check(queue)
        return context

    def _check(self, queue):
        launch, transfer, check_use = queue._launch, queue._transfer, self._allocator.check_use

        def checked_launch(replays, *rest):
            for kernels, tensors, _, _ in replays:
                for storage in {each for kernel in kernels for each in kernel.storages}:
                    check_use(tensors[storage])
            launch(replays, *rest)

        def checked_transfer(transfers, *rest):
            for _, tensor in transfers:
                check_use(tensor)
            transfer(transfers, *rest)

        queue._launch, queue._transfer = checked_launch, checked_transfer


_allocators = []


@contextmanager
def checking_maps():
    """Fails if a checked device breaks a rule within the block. Small arrays are pooled and mapped too."""
    _broken.clear()
    mappings.clear()
    with patch("aclflow.runtime.host_pools.SMALL_BYTES", 16):
        yield
    for allocator in _allocators:
        allocator.check_unmapped()
    assert not _broken, sorted(set(_broken))
