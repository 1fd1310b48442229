"""The OpenCL backend: opening a device, its limits and its memory."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np
import pyopencl as cl

from ...compiler.kernel import Step
from ...compiler.render.step import render
from ...graph.errors import DeviceError
from ...graph.records import Array
from ...ir.routine import Target
from ...system.forking import left_to_parent
from ..backend import (
    DISCRETE_OPERATIONS,
    RANK_OPENCL_CPU,
    RANK_OPENCL_GPU,
    Allocator,
    Backend,
    Context,
    Function,
    HostBlock,
    HostView,
    page_aligned,
)
from ..dispatching import ProgramCache, usable_bytes, usable_group
from . import pocl_cache
from .building import Builder
from .calls import attempting, keep_invokers_in_memory
from .queues import KernelFunction, Memory, Queues
from .signals import handlers_kept
from .tracing import TracedQueues

_FLAGS = cl.mem_flags
_GPU_POLL_SECONDS = 300e-6


def _devices() -> list[Any]:
    devices = []
    # An error is the loader's way of saying that there are no platforms. A broken one must not hide the rest.
    with handlers_kept(), pocl_cache.usable_folder(), suppress(cl.Error):
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                devices += platform.get_devices()
    return devices


def _is_cpu(device: Any) -> bool:
    return bool(device.type & cl.device_type.CPU)


def _describe(device: Any) -> str:
    return f"{device.name.strip()} ({device.platform.name})"


def list_devices() -> list[tuple[str, int]]:
    """The description and rank of each device. This is a survey's first step, and loads every installed driver."""
    pocl_cache.remove_damaged()
    return [(_describe(each), RANK_OPENCL_CPU if _is_cpu(each) else RANK_OPENCL_GPU) for each in _devices()]


def _find(index: int, description: str) -> Any:
    """Another library's use of OpenCL can change the list from what the trial's process saw."""
    alike = {number: each for number, each in enumerate(_devices()) if _describe(each) == description}
    if not alike:
        raise DeviceError(
            f"{description} is hidden from this process; open it before other libraries use OpenCL"
        )
    return alike[min(alike, key=lambda number: abs(number - index))]


class OpenCLBackend(Backend):
    """`shares_memory` overrides what the device says of itself."""

    def __init__(self, index: int, description: str, rank: int, shares_memory: bool | None = None) -> None:
        self.name, self.description, self.rank = f"cl:{index}", description, rank
        self._index, self._shares_memory = index, shares_memory

    def initialize(self) -> None:
        device = self._device = _find(self._index, self.description)
        with handlers_kept():
            self._context = cl.Context([device])
        keep_invokers_in_memory()
        self.driver = f"{device.driver_version} ({device.platform.version})"
        self.target = Target(
            "opencl",
            "strips" if _is_cpu(device) else "tiles",
            cores=device.max_compute_units,
            max_group=usable_group(256, device.max_work_group_size, *device.max_work_item_sizes[:2]),
            shared_bytes=min(device.local_mem_size, 32768),
            max_buffers=32,
            max_buffer_bytes=usable_bytes(device.max_mem_alloc_size),
            item_operations=Target.item_operations if device.host_unified_memory else DISCRETE_OPERATIONS,
            max_arguments=device.max_parameter_size // 4,
        )
        shares = bool(device.host_unified_memory) if self._shares_memory is None else self._shares_memory
        self._allocator = _Allocator(
            self._context, self.target.max_buffer_bytes, shares, coherent=shares and _is_cpu(device)
        )
        self._builder = Builder(self.name, self._context)
        self._programs = ProgramCache(self._builder.build)
        self._idle_queues: list[Any] = []
        self._idle_traced_queues: list[Any] = []
        self.poll_seconds = 0 if _is_cpu(device) else _GPU_POLL_SECONDS

    def setup_context(self, slots: int) -> Context:
        return Queues(self._context, self._idle_queues, slots)

    def setup_tracing(self, slots: int) -> Context:
        return TracedQueues(self._context, self._idle_traced_queues, slots)

    def allocator(self) -> Allocator:
        return self._allocator

    def create_tensor(self, nbytes: int) -> Memory:
        with attempting(f"allocating {nbytes:,} bytes"):
            return Memory(cl.Buffer(self._context, _FLAGS.READ_WRITE, nbytes))

    def create_subtensor(self, parent: Memory, offset: int, nbytes: int) -> Memory:
        return Memory(parent.buffer, parent.offset + offset)

    def validate(self, step: Step) -> str | None:
        if (reason := super().validate(step)) is not None or self.target.schedule == "strips":
            return reason
        with suppress(Exception):  # if the step itself is at fault, configuring it will say so
            for dispatch in render(step, self.target):
                reason = reason or self._builder.obstacle(dispatch, self._programs[dispatch.source])
        return reason

    def configure(self, step: Step) -> Function:
        return KernelFunction(render(step, self.target), self._programs)


class _Allocator(Allocator):
    """`coherent` says that kernels see host memory as it is, with no call in between."""

    def __init__(self, context: Any, max_bytes: int, shares_memory: bool, coherent: bool) -> None:
        self._context, self._queue, self._max_bytes = context, cl.CommandQueue(context), max_bytes
        self.shares_memory, self.coherent = shares_memory, coherent

    def allocate_host(self, nbytes: int) -> HostBlock:
        with attempting(f"allocating {nbytes:,} bytes on the host"):
            return left_to_parent(self._allocate(nbytes))

    def _allocate(self, nbytes: int) -> HostBlock:
        if nbytes > self._max_bytes:  # a frame whose nodes will move to another device
            return HostBlock(page_aligned(nbytes), self)
        if self.shares_memory:
            memory = page_aligned(nbytes)
            return HostBlock(memory, self, self._adopt(memory, _FLAGS.READ_WRITE))
        pinned = cl.Buffer(self._context, _FLAGS.ALLOC_HOST_PTR, nbytes)
        access = cl.map_flags.READ | cl.map_flags.WRITE
        memory, _ = cl.enqueue_map_buffer(self._queue, pinned, access, 0, (nbytes,), np.uint8)
        return HostBlock(memory, self)

    def owns(self, view: HostView) -> bool:
        return self.coherent or super().owns(view)

    def share(self, view: HostView) -> Any:
        tensor = super().share(view)
        if tensor is None and self.coherent:
            return self._adopt(view.memory, _FLAGS.READ_ONLY)
        return tensor

    def _adopt(self, memory: Array, access: int) -> Memory:
        return Memory(
            cl.Buffer(self._context, _FLAGS.USE_HOST_PTR | access, hostbuf=memory), 0, self.coherent
        )
