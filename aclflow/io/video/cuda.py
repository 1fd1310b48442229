"""Copies the pictures that NVDEC has decoded into memory that OpenCL can import, without leaving the GPU.

FFmpeg writes each picture into a buffer of its own, on the default stream of the context that it is given, and
does not wait for that. All the work here is on the same stream. So a copy starts after FFmpeg's write, and ends
before FFmpeg next uses the buffer, although the frame is released as soon as the copy is launched. Only the importer
is outside that order, and the run calls `synchronize` before it lets the importer read.

Copies are queued, and launched together when their result is needed. A call for each frame would wait for the
driver's lock, which the decoders keep busy, and would hand the GIL to another thread.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from ctypes import addressof, byref, c_int, c_size_t, c_uint64, c_void_p, create_string_buffer
from operator import attrgetter

import av

from ...graph.errors import DeviceError
from ...graph.foreign import ForeignMemory
from ...graph.records import Array
from ...graph.spec import Spec
from ...system.forking import fork_safe, left_to_parent
from . import copy_kernel, libcuda
from .libcuda import Driver
from .orientation import Orientation

_PITCH = attrgetter("line_size")
_MOST_QUEUED = 64  # pictures, which hold FFmpeg's buffers meanwhile


class CudaDevice:
    """One GPU, with the context in which all the decoders of the process work on it. It is an `Exporter`.

    The context is not the primary one, so decoding neither waits for PyTorch's kernels nor depends on which of
    the two started first. It lasts as long as the process, and is of no more use once it has a `failure`.
    """

    def __init__(self, driver: Driver, ordinal: int) -> None:
        self.driver, self.ordinal, self.uuid = driver, ordinal, driver.uuids()[ordinal]
        self.context = c_void_p()
        driver.call("cuCtxCreate_v2", byref(self.context), libcuda.BLOCKING_SYNC, ordinal)
        driver.call("cuCtxPopCurrent_v2", None)
        self.properties = libcuda.AllocationProperties(
            libcuda.PINNED, libcuda.FILE_DESCRIPTOR, libcuda.ON_DEVICE, ordinal
        )
        self._queued: deque[tuple[int, list[bytes], int, av.VideoFrame]] = deque()
        self.failure: str | None = None
        self._kernel, self._lock = c_void_p(), fork_safe(threading.Lock())
        with self.current():
            driver.call("cuModuleLoadData", byref(module := c_void_p()), copy_kernel.SOURCE)
            driver.call("cuModuleGetFunction", byref(self._kernel), module, copy_kernel.ENTRY)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes the context that of the calling thread, for the block."""
        if status := self.driver.quick.cuCtxPushCurrent_v2(self.context):
            raise self.driver.failure("cuCtxPushCurrent", status)
        try:
            yield
        finally:
            self.driver.quick.cuCtxPopCurrent_v2(None)

    @property
    def granularity(self) -> int:
        self.driver.call(
            "cuMemGetAllocationGranularity", byref(size := c_size_t()), byref(self.properties), 0
        )
        return size.value

    def allocate(self, nbytes: int) -> CudaMemory:
        return left_to_parent(CudaMemory(self, nbytes))

    def queue_copy(self, address: int, planes: list[bytes], threads: int, frame: av.VideoFrame) -> None:
        """Queues the copy of a frame to `address`, as entries of the kernel's table that need up to `threads` each."""
        if self.failure is not None:
            raise DeviceError(self.failure)
        self._queued.append((address, planes, threads, frame))
        if len(self._queued) >= _MOST_QUEUED and not self._lock.locked():
            self._launch_queued()

    def _launch_queued(self) -> None:
        """Starts the queued copies. A failure spoils the frames of other threads too, so all later calls repeat it."""
        with self._lock:
            # Of two copies to one address, the earlier is of a frame that has been dropped.
            copies = {each[0]: each for each in [self._queued.popleft() for _ in range(len(self._queued))]}
            if self.failure is not None:
                raise DeviceError(self.failure)
            planes = [plane for each in copies.values() for plane in each[1]]
            groups = -(-max([each[2] for each in copies.values()], default=0) // copy_kernel.GROUP)
            try:
                for first in range(0, len(planes), copy_kernel.MOST_PLANES):
                    self._launch(planes[first : first + copy_kernel.MOST_PLANES], groups)
            except DeviceError as error:
                self.failure = str(error)
                raise

    def _launch(self, planes: list[bytes], groups: int) -> None:
        table = create_string_buffer(b"".join(planes), copy_kernel.TABLE_BYTES)
        sizes = groups, len(planes), 1, copy_kernel.GROUP, 1, 1
        with self.current():
            self.driver.call(
                "cuLaunchKernel", self._kernel, *sizes, 0, None, byref(c_void_p(addressof(table))), None
            )

    def synchronize(self) -> None:
        self._launch_queued()
        with self.current():
            try:
                self.driver.call("cuStreamSynchronize", None)
            except DeviceError as error:
                self.failure = str(error)
                raise

    def read(self, address: int, target: Array) -> None:
        self._launch_queued()
        with self.current():
            self.driver.call(
                "cuMemcpyDtoH_v2", c_void_p(target.ctypes.data), c_uint64(address), c_size_t(target.nbytes)
            )


class CudaMemory:
    """An allocation that has been exported as a file descriptor. It is an `ExportedMemory`."""

    def __init__(self, device: CudaDevice, nbytes: int) -> None:
        self._device, self._undo, steps = device, ExitStack(), ExitStack()
        call, undo, size, none = device.driver.call, steps.callback, c_size_t(nbytes), c_uint64(0)
        handle, address, descriptor = c_uint64(), c_uint64(), c_int()
        access = libcuda.Access(libcuda.ON_DEVICE, device.ordinal, libcuda.READ_WRITE)
        with device.current(), steps:
            call("cuMemCreate", byref(handle), size, byref(device.properties), none)
            undo(call, "cuMemRelease", handle)
            call("cuMemAddressReserve", byref(address), size, none, none, none)
            undo(call, "cuMemAddressFree", address, size)
            call("cuMemMap", address, size, none, handle, none)
            undo(call, "cuMemUnmap", address, size)
            undo(device.synchronize)  # The copy of a frame that was dropped may still be pending.
            call("cuMemSetAccess", address, size, byref(access), c_size_t(1))
            call("cuMemExportToShareableHandle", byref(descriptor), handle, libcuda.FILE_DESCRIPTOR, none)
            undo(os.close, descriptor.value)
            self._undo = steps.pop_all()
        self.address = address.value
        self.foreign = ForeignMemory("opaque_fd", descriptor.value, nbytes, device.uuid)

    def __del__(self) -> None:
        with suppress(DeviceError), ExitStack() as stack:
            with suppress(DeviceError):  # The descriptor must be closed even if the context is lost.
                stack.enter_context(self._device.current())
            self._undo.close()


class PlaneCopier:
    """Has the planes of decoded pictures copied upright into dense arrays that `spec` describes, on the GPU."""

    def __init__(self, device: CudaDevice, spec: Spec, turn: Orientation) -> None:
        self.device, self._turn, size = device, turn, spec.dtype.itemsize
        self._planes = [
            (start * size, height, width, channels * size)
            for start, _, height, width, channels in spec.layouts
        ]
        self._pitches: list[int] = []
        self._entries: list[tuple[int, int, tuple[int, ...]]] = []  # for planes that have those pitches
        self._threads = max(
            height * -(-width * pixel_bytes // copy_kernel.THREAD_BYTES)
            for _, height, width, pixel_bytes in self._planes
        )

    def _fit(self, pitches: list[int]) -> None:
        self._pitches, self._entries = pitches, []
        for (offset, height, width, pixel_bytes), pitch in zip(self._planes, pitches, strict=True):
            start, down, across = self._turn.strides(height, width, pitch, pixel_bytes)
            rest = down, across, width * pixel_bytes, height, pixel_bytes.bit_length() - 1
            self._entries.append((offset, start, rest))

    def copy(self, frame: av.VideoFrame, address: int) -> None:
        """Queues the copy of a frame to the array at `address`."""
        planes, entries = frame.planes, []
        if (pitches := list(map(_PITCH, planes))) != self._pitches:
            self._fit(pitches)
        for (offset, start, rest), plane in zip(self._entries, planes, strict=True):
            entries.append(copy_kernel.PLANE.pack(address + offset, plane.buffer_ptr + start, *rest))
        self.device.queue_copy(address, entries, self._threads, frame)
