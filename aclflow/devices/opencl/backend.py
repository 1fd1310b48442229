"""The OpenCL backend: opening a device, its memory and its compiler."""

from __future__ import annotations

import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import pyopencl as cl

from ...compiler.dialect import kernel_source
from ...compiler.kernel import Step
from ...compiler.render.step import render
from ...graph.errors import DeviceError
from ...graph.records import Array
from ...graph.routine import Target
from ...graph.spec import MAX_BYTES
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
from ..caches import cache_folder
from ..dispatching import ProgramCache
from . import pocl_header
from .pocl import Turnstile
from .queues import KernelFunction, Memory, Program, Queues
from .signals import handlers_kept
from .tracing import TracedQueues

_FLAGS = cl.mem_flags
_GPU_POLL_SECONDS = 300e-6


def _devices() -> list[Any]:
    with handlers_kept():
        try:
            platforms = cl.get_platforms()
        except cl.LogicError:  # the loader's way of saying that there are none
            return []
        return [device for platform in platforms for device in platform.get_devices()]


def _is_cpu(device: Any) -> bool:
    return bool(device.type & cl.device_type.CPU)


def _describe(device: Any) -> str:
    return f"{device.name.strip()} ({device.platform.name})"


def list_devices() -> list[tuple[str, int]]:
    """The description and rank of each device. This loads every installed driver."""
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
        self.driver = f"{device.driver_version} ({device.platform.version})"
        self.target = Target(
            "opencl",
            "strips" if _is_cpu(device) else "tiles",
            cores=device.max_compute_units,
            max_group=min(device.max_work_group_size, 256),
            shared_bytes=min(device.local_mem_size, 32768),
            max_buffers=32,
            max_buffer_bytes=min(device.max_mem_alloc_size, MAX_BYTES),
            item_operations=Target.item_operations if device.host_unified_memory else DISCRETE_OPERATIONS,
        )
        shares = bool(device.host_unified_memory) if self._shares_memory is None else self._shares_memory
        self._allocator = _Allocator(self._context, shares, coherent=shares and _is_cpu(device))
        self._programs = ProgramCache(self._build)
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
        return Memory(cl.Buffer(self._context, _FLAGS.READ_WRITE, nbytes))

    def create_subtensor(self, parent: Memory, offset: int, nbytes: int) -> Memory:
        return Memory(parent.buffer, parent.offset + offset)

    def configure(self, step: Step) -> Function:
        return KernelFunction(render(step, self.target), self._programs)

    def _build(self, source: str) -> Program:
        # NVIDIA's compiler has something to say of every kernel, even with -w.
        warnings.filterwarnings("ignore", category=cl.CompilerWarning)
        options = ["-w"]
        if self._device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        try:
            built = self._build_quickly(source, options) or self._compile(source, options)
        except cl.Error as error:
            complaints = [line for line in str(error).splitlines() if "error" in line] or [str(error)]
            raise DeviceError(f"{self.name} could not compile a kernel: {complaints[0]}") from error
        is_pocl = self._device.platform.name == "Portable Computing Language"
        return Program(built, Turnstile() if is_pocl else cl.enqueue_nd_range_kernel)

    def _compile(self, source: str, options: list[str]) -> Any:
        # pyopencl keeps binaries there, except for drivers that have a disk cache of their own.
        return cl.Program(self._context, source).build(options, cache_dir=str(cache_folder() / "opencl"))

    def _build_quickly(self, source: str, options: list[str]) -> Any:
        if " PoCL 3." in self._device.platform.version and source.startswith(kernel_source("prelude_opencl")):
            with suppress(cl.Error):
                return self._compile(pocl_header.declared(source), [*options, pocl_header.OPTION])
        return None


class _Allocator(Allocator):
    """`coherent` says that kernels see host memory as it is, with no call in between."""

    def __init__(self, context: Any, shares_memory: bool, coherent: bool) -> None:
        self._context, self._queue = context, cl.CommandQueue(context)
        self.shares_memory, self.coherent = shares_memory, coherent

    def allocate_host(self, nbytes: int) -> HostBlock:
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
