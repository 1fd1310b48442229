"""Stand-ins for NVDEC, the CUDA driver, and devices that import CUDA's memory.

The driver is as unhelpful as a real one may be. A copy spoils its target at once, and fills it only when the
stream is synchronised. So a frame that is read too early, or whose memory is reused too early, is wrong.
"""

import ctypes
import mmap
import os
import threading
from collections import Counter
from contextlib import contextmanager
from functools import cache

import av
import numpy as np
import pyopencl as cl

from aclflow.backend import add_backend
from aclflow.devices import catalog
from aclflow.devices.opencl.backend import OpenCLBackend
from aclflow.devices.opencl.memory import Memory, serials
from aclflow.io.video import hardware, libcuda
from aclflow.io.video.copy_kernel import PLANE, TABLE_BYTES, THREAD_BYTES
from aclflow.io.video.cuda import CudaDevice

UUIDS = [bytes([number]) * 16 for number in (1, 2)]
GRANULARITY = 1 << 16
OUT_OF_MEMORY, NO_CONTEXT, LOST = 2, 201, 719


def _bytes_at(address, *shape, strides=None):
    interface = {"version": 3, "shape": shape, "strides": strides, "typestr": "|u1", "data": (address, False)}
    return np.asarray(type("Bytes", (), {"__array_interface__": interface}))


class FakeDriver(libcuda.Driver):
    """A machine with two GPUs. `calls` counts the calls, and `fail` makes a function return an error."""

    def __init__(self):
        self.blocking = self.quick = _Functions(self)
        self.is_lost = False  # As in CUDA, all later work in the context then fails.
        self.calls, self.failures, self.allocations, self.pending = Counter(), {}, {}, []
        self.lock, self.thread = threading.RLock(), threading.local()

    def fail(self, name, status, after=0):
        self.failures[name] = self.calls[name] + after, status

    def _write_later(self, address, source):
        target = _bytes_at(address, *source.shape)
        end = address + target.nbytes
        assert any(
            start <= address and end <= start + len(each[1]) for start, each in self.allocations.items()
        )
        target[...] = 0x5A
        self.pending.append((target, source.copy()))

    def cuGetErrorString(self, status, text):
        text._obj.value = {OUT_OF_MEMORY: b"out of memory", LOST: b"unspecified launch failure"}.get(status)

    def cuDeviceGetCount(self, count):
        count._obj.value = len(UUIDS)

    def cuDeviceGetUuid_v2(self, uuid, ordinal):
        uuid.raw = UUIDS[ordinal]

    def cuCtxCreate_v2(self, context, flags, ordinal):
        context._obj.value = 1 + ordinal
        self.cuCtxPushCurrent_v2(context._obj)

    def cuCtxPushCurrent_v2(self, context):
        vars(self.thread).setdefault("contexts", []).append(context.value)

    def cuCtxPopCurrent_v2(self, _):
        self.thread.contexts.pop()

    def cuMemGetAllocationGranularity(self, size, properties, option):
        size._obj.value = GRANULARITY

    def cuMemCreate(self, handle, size, properties, flags):
        assert size.value % GRANULARITY == 0
        os.ftruncate(descriptor := os.memfd_create("device memory"), size.value)
        memory = np.frombuffer(mmap.mmap(descriptor, size.value), np.uint8)
        handle._obj.value = self.thread.created = memory.ctypes.data
        self.allocations[memory.ctypes.data] = descriptor, memory

    def cuMemAddressReserve(self, address, *_):
        address._obj.value = self.thread.created

    def cuMemExportToShareableHandle(self, descriptor, handle, *_):
        descriptor._obj.value = os.dup(self.allocations[handle.value][0])

    def cuMemUnmap(self, address, size):
        targets = [target.ctypes.data for target, _ in self.pending]
        assert not any(0 <= each - address.value < size.value for each in targets), "a copy is pending"

    def cuMemRelease(self, handle):
        os.close(self.allocations.pop(handle.value)[0])

    def cuModuleGetFunction(self, function, module, name):
        function._obj.value = 1

    def cuLaunchKernel(self, kernel, groups, count, depth, group, *rest):
        planes = list(PLANE.iter_unpack(ctypes.string_at(rest[-2]._obj.value, TABLE_BYTES)))[:count]
        assert len({plane[0] for plane in planes}) == count, "two copies of one launch have the same target"
        for target, source, down, across, row_bytes, rows, shift in planes:
            assert groups * group >= rows * -(-row_bytes // THREAD_BYTES)
            pixels = _bytes_at(source, rows, row_bytes >> shift, 1 << shift, strides=(down, across, 1))
            self._write_later(target, pixels)

    def cuStreamSynchronize(self, stream):
        pending, self.pending = self.pending, []
        for target, source in pending:
            target[...] = source

    def cuMemcpyDtoH_v2(self, target, address, size):
        self.cuStreamSynchronize(None)
        ctypes.memmove(target, address.value, size.value)


class _Functions:
    _NEED_NO_CONTEXT = "cuGetErrorString", "cuDevice", "cuCtx", "cuMemGetAllocationGranularity"
    _DO_NOTHING = "cuMemMap", "cuMemSetAccess", "cuMemAddressFree", "cuModuleLoadData"

    def __init__(self, driver):
        self._driver = driver

    def __getattr__(self, name):
        def call(*arguments):
            with (driver := self._driver).lock:
                driver.calls[name] += 1
                after, status = driver.failures.get(name, (0, 0))
                if status and driver.calls[name] > after:
                    driver.is_lost |= status == LOST
                    return status
                if driver.is_lost and not name.startswith(self._NEED_NO_CONTEXT):
                    return LOST
                if not (name.startswith(self._NEED_NO_CONTEXT) or getattr(driver.thread, "contexts", None)):
                    return NO_CONTEXT
                if name not in self._DO_NOTHING:
                    getattr(driver, name)(*arguments)
                return 0

        return call


class FakeNvdec(hardware.Hardware):
    """Decodes in software, and gives NVDEC's formats with padded rows. Their host addresses stand for the GPU's.

    It refuses all but 4:2:0. Each of its decoders fails at the packet whose number is `fails_at`.
    """

    fails_at, downloads = None, 0

    def decoder_of(self, stream):
        is_known = stream.codec_context.name in ("h264", "hevc")
        return _Codec(self, stream.codec_context).decode if is_known else None

    def pixel_format(self, frame):
        return frame.format.name if frame.format.name in _Codec.FORMATS.values() else None

    def download(self, frame, scaler):
        self.downloads += 1
        return frame


class _Codec:
    FORMATS = {"yuv420p": "nv12", "yuvj420p": "nv12", "yuv420p10le": "p010le"}  # noqa: RUF012

    def __init__(self, nvdec, codec):
        self._nvdec, self._codec, self._packets = nvdec, codec, 0

    def decode(self, packet):
        if self._packets == self._nvdec.fails_at:
            raise av.error.ExternalError(542398533, "Generic error in an external library")
        self._packets += 1
        return list(map(self._as_nvdec_gives, self._codec.decode(packet)))

    def _as_nvdec_gives(self, frame):
        levels = {"src_color_range": frame.color_range, "dst_color_range": frame.color_range}
        format = self.FORMATS.get(frame.format.name)
        return frame.reformat(format=format, threads=1, **levels) if format else frame


class FakeMachine:
    """The fake `driver`, and the `decoders` of its GPUs that have been asked for, by ordinal."""

    def __init__(self):
        self.driver, self.decoders = FakeDriver(), {}

    def nvdec(self, driver=None, ordinal=0):
        if ordinal not in self.decoders:
            self.decoders[ordinal] = FakeNvdec(None, CudaDevice(self.driver, ordinal))
        return self.decoders[ordinal]


@contextmanager
def fake_nvdec():
    """Gives the machine an NVDEC for the block."""
    machine, names = FakeMachine(), ("_driver", "_nvdec", "_installed_kinds")
    earlier = {name: getattr(hardware, name) for name in names}
    vars(hardware).update(zip(names, (lambda: machine.driver, machine.nvdec, lambda: {"cuda"}), strict=True))
    try:
        yield machine
    finally:
        vars(hardware).update(earlier)


def mapped(memory):
    """Returns the bytes of a `ForeignMemory` of the fake driver."""
    assert memory.kind == "opaque_fd"
    return np.frombuffer(mmap.mmap(memory.handle, memory.nbytes), np.uint8)


class _ImportingOpenCL(OpenCLBackend):
    def import_memory(self, memory):
        if memory.uuid != self.uuid:
            return None
        flags, serial = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR, next(serials)
        buffer = cl.Buffer(self._context, flags, hostbuf=mapped(memory))
        return Memory(buffer, serial, 0, buffer, serial, 0)


@cache
def importing_cl(uuid=UUIDS[0]):
    """The name of a twin of `cl` that copies, as a discrete GPU does, and imports the memory of one fake GPU."""
    real = catalog.resolve("cl")
    backend = _ImportingOpenCL(int(real.name.partition(":")[2]), real.description, 100, False)
    backend.name = f"importing_{uuid[0]}_cl"
    add_backend(backend)
    catalog.resolve(backend.name).uuid = uuid
    return backend.name
