"""The parts of CUDA's driver interface that hardware decoding needs, called through ctypes."""

from __future__ import annotations

import ctypes
import sys
from ctypes import Structure, byref, c_char_p, c_int, c_uint, c_uint64, c_void_p
from typing import Any

from ...graph.errors import DeviceError

BLOCKING_SYNC = 4  # A thread that waits for the GPU sleeps, and leaves its core to others.
ON_DEVICE, PINNED, FILE_DESCRIPTOR, READ_WRITE = 1, 1, 1, 3
_NAME = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


class AllocationProperties(Structure):
    """`CUmemAllocationProp`."""

    _fields_ = (
        ("type", c_int),
        ("handle_types", c_int),
        ("location_type", c_int),
        ("device", c_int),
        ("win32_metadata", c_void_p),
        ("flags", c_uint64),
    )


class Access(Structure):
    """`CUmemAccessDesc`."""

    _fields_ = (("location_type", c_int), ("device", c_int), ("flags", c_int))


class Driver:
    """The CUDA driver, initialised. Making one raises `OSError` or `DeviceError` if the machine has none.

    `call` converts nothing but small integers, so pass addresses and sizes as ctypes objects. The functions of
    `quick` keep the GIL and return a status. They are for calls that end sooner than another thread could take
    the GIL and give it back.
    """

    def __init__(self) -> None:
        self.blocking: Any = ctypes.CDLL(_NAME)
        self.quick: Any = ctypes.PyDLL(_NAME)
        self.call("cuInit", 0)

    def call(self, name: str, *arguments: object) -> None:
        """Calls a function without the GIL, and raises its failure as a `DeviceError`."""
        if status := getattr(self.blocking, name)(*arguments):
            raise self.failure(name, status)

    def failure(self, name: str, status: int) -> DeviceError:
        text = c_char_p()
        self.quick.cuGetErrorString(status, byref(text))
        return DeviceError(f"CUDA failed in {name}: {text.value.decode() if text.value else status}")

    def uuids(self) -> list[bytes]:
        """Returns the UUID of each GPU, in the order of their ordinals."""
        self.call("cuDeviceGetCount", byref(count := c_uint()))
        found = [ctypes.create_string_buffer(16) for _ in range(count.value)]
        for ordinal, uuid in enumerate(found):
            self.call("cuDeviceGetUuid_v2", uuid, ordinal)
        return [uuid.raw for uuid in found]
