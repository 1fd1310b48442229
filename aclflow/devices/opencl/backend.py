"""The OpenCL backend: opening a device, its limits and its memory."""

from __future__ import annotations

import platform
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import pyopencl as cl

from ...compiler.dialect import Dispatch
from ...compiler.kernel import Step
from ...compiler.render.step import obstacle, render
from ...graph.errors import DeviceError
from ...graph.foreign import ForeignMemory
from ...ir.routine import Target
from ...system.cores import limited_driver_threads
from ...system.environment import temporary_variables
from ..backend import (
    DISCRETE_OPERATIONS,
    RANK_OPENCL_CPU,
    RANK_OPENCL_GPU,
    Allocator,
    Backend,
    Context,
    Function,
)
from ..dispatching import ProgramCache, usable_bytes, usable_group
from . import pocl_cache
from .building import Builder, is_nvidia
from .foreign import device_uuid, import_memory
from .kernels import KernelFunction, Program
from .mapping import MappedAllocator
from .memory import Memory, OpenCLAllocator
from .pocl import is_pocl
from .pocl_precompiler import PoclPrecompiler
from .precompiler import Precompiler
from .queues import Device, Queues
from .signals import preserved_handlers
from .tracing import TracedQueues
from .workarounds import keep_invokers_in_memory

_GPU_POLL_SECONDS = 300e-6
_CACHE_BYTES_PER_CORE = 4 << 20
_TABLE_WORDS = 6  # the arguments of a frame table, with their padding


def _devices() -> list[Any]:
    devices = []
    threads = limited_driver_threads("POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT")
    # The loader raises an error when there are no platforms. A broken platform must not hide the rest.
    with preserved_handlers(), temporary_variables(pocl_cache.variables()), threads, suppress(cl.Error):
        for each in cl.get_platforms():
            with suppress(cl.Error):
                devices += each.get_devices()
    return devices


def _is_cpu(device: Any) -> bool:
    return bool(device.type & cl.device_type.CPU)


def _has_tensor_cores(device: Any) -> bool:
    """Returns whether NVIDIA's driver runs `mma.sync` on 16x8x16 tiles here, which it does from Ampere on."""
    return "cl_nv_device_attribute_query" in device.extensions and device.compute_capability_major_nv >= 8


def _describe(device: Any) -> str:
    return f"{device.name.strip()} ({device.platform.name})"


def list_devices() -> list[tuple[str, int]]:
    """Returns the description and rank of each device. It loads every installed driver, so only a probe calls it."""
    pocl_cache.remove_damaged()
    return [(_describe(each), RANK_OPENCL_CPU if _is_cpu(each) else RANK_OPENCL_GPU) for each in _devices()]


def _find(index: int, description: str) -> Any:
    """Returns the device that the probe found. Another library's use of OpenCL can have changed its index."""
    alike = {number: each for number, each in enumerate(_devices()) if _describe(each) == description}
    if not alike:
        raise DeviceError(
            f"{description} is hidden from this process; open it before other libraries use OpenCL"
        )
    return alike[min(alike, key=lambda number: abs(number - index))]


class OpenCLBackend(Backend):
    """One OpenCL device. `shares_memory` overrides what the device says of itself.

    With `needs_tiles`, a CPU gets the schedule of a GPU, because its driver cannot compile wide vectors.
    """

    merges_launches = True

    def __init__(
        self,
        index: int,
        description: str,
        rank: int,
        shares_memory: bool | None = None,
        *,
        needs_tiles: bool = False,
    ) -> None:
        self.name, self.description, self.rank = f"cl:{index}", description, rank
        self._index, self._shares_memory, self.needs_tiles = index, shares_memory, needs_tiles

    def initialize(self) -> None:
        device = self._device = _find(self._index, self.description)
        with preserved_handlers():
            self._context = cl.Context([device])
        keep_invokers_in_memory()
        self.driver = f"{device.driver_version} ({device.platform.version})"
        self.uuid = device_uuid(device)
        self.target = Target(
            "opencl",
            "strips" if _is_cpu(device) and not self.needs_tiles else "tiles",
            cores=device.max_compute_units,
            max_group=usable_group(256, device.max_work_group_size, *device.max_work_item_sizes[:2]),
            shared_bytes=min(device.local_mem_size, 32768),
            max_buffers=32,
            max_buffer_bytes=usable_bytes(device.max_mem_alloc_size),
            item_operations=Target.item_operations if device.host_unified_memory else DISCRETE_OPERATIONS,
            max_arguments=device.max_parameter_size // 4 - _TABLE_WORDS,
            frame_table=True,
            # With 60 arguments, a launch takes NVIDIA's driver 60% longer.
            packs_scalars=not _is_cpu(device),
            matrix_units="ptx" if _has_tensor_cores(device) else None,
            neon=_is_cpu(device) and platform.machine().lower() in ("aarch64", "arm64"),
        )
        self._allocator = self._make_allocator()
        coherent = self._allocator.shares_memory
        self._builder = Builder(self.name, self._context)
        self._programs = ProgramCache(self._builder.build)
        self._shared = Device(
            self._context,
            threading.Lock() if is_pocl(device) else None,
            _CACHE_BYTES_PER_CORE * device.max_compute_units if coherent else None,
            self._make_precompiler(),
            spins=is_nvidia(device),
            allocate_pinned=None if coherent else self._allocator.allocate_host,
            maps_memory=isinstance(self._allocator, MappedAllocator),
        )
        self.poll_seconds = 0 if _is_cpu(device) else _GPU_POLL_SECONDS

    def _make_allocator(self) -> OpenCLAllocator:
        device, limit = self._device, self.target.max_buffer_bytes
        shares = bool(device.host_unified_memory) if self._shares_memory is None else self._shares_memory
        if shares and not _is_cpu(device):
            return MappedAllocator(self._context, limit)
        return OpenCLAllocator(self._context, limit, shares_memory=shares, flat=shares and is_pocl(device))

    def _make_precompiler(self) -> Precompiler | None:
        if is_pocl(self._device) and _is_cpu(self._device):
            return PoclPrecompiler(self._device, self._builder, self._programs)
        return Precompiler(self._device, self._builder, self._programs) if is_nvidia(self._device) else None

    def setup_context(self, slots: int) -> Context:
        return Queues(self._shared, slots)

    def setup_tracing(self, slots: int) -> Context:
        return TracedQueues(self._shared, slots)

    def allocator(self) -> Allocator:
        return self._allocator

    def create_tensor(self, nbytes: int) -> Memory:
        return self._allocator.create_tensor(nbytes)

    def create_subtensor(self, parent: Memory, offset: int, nbytes: int) -> Memory:
        return parent.part(offset)

    def precompile(self, steps: Iterable[Step]) -> None:
        if (precompiler := self._shared.precompiler) is not None:
            dispatches = []
            for step in steps:
                with suppress(Exception):  # if the step itself is at fault, configuring it will say so
                    dispatches += [] if obstacle(step, self.target) else render(step, self.target)
            precompiler.start(dispatches)

    def import_memory(self, memory: ForeignMemory) -> Memory | None:
        return import_memory(self._context, self._device, memory)

    def validate(self, step: Step) -> str | None:
        if (reason := super().validate(step)) is not None or self.target.schedule == "strips":
            return reason
        with suppress(Exception):  # if the step itself is at fault, configuring it will say so
            for dispatch in render(step, self.target):
                reason = reason or self._builder.obstacle(dispatch, self._program(dispatch))
        return reason

    def configure(self, step: Step) -> Function:
        dispatches = render(step, self.target)
        for dispatch in dispatches:
            self._program(dispatch)
        return KernelFunction(dispatches, self._programs)

    def _program(self, dispatch: Dispatch) -> Program:
        precompiler = self._shared.precompiler
        return self._programs.get(dispatch.source, precompiler.finish(dispatch) if precompiler else b"")
