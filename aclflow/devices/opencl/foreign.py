"""Imports another driver's memory into OpenCL, with `cl_khr_external_memory`."""

from __future__ import annotations

import os
from typing import Any

import pyopencl as cl

from ...graph.foreign import ForeignMemory
from .errors import failure
from .memory import Memory, serials
from .workarounds import buffer_with_properties, device_bytes

_UUID, _UUID_BYTES = 0x106A, 16
_DEVICE_LIST, _END_OF_LIST = 0x2051, 0
# The extension and the property for each kind of handle.
_KINDS = {"opaque_fd": ("cl_khr_external_memory_opaque_fd", 0x2060)}


def device_uuid(device: Any) -> bytes | None:
    return device_bytes(device, _UUID, _UUID_BYTES) if "cl_khr_device_uuid" in device.extensions else None


def import_memory(context: Any, device: Any, memory: ForeignMemory) -> Memory | None:
    """Returns `memory` as a tensor, or None if it is on another GPU or the driver cannot take its kind of handle.

    An opaque handle comes from the device's own driver, where a buffer has one layout and one cache for every
    interface. So there is nothing to acquire or release around its use, once the writes have ended.
    """
    extension, handle_type = _KINDS.get(memory.kind, (None, 0))
    if extension not in device.extensions.split() or device_uuid(device) != memory.uuid:
        return None
    descriptor = os.dup(memory.handle)  # An import that succeeds takes it over.
    properties = handle_type, descriptor, _DEVICE_LIST, device.int_ptr, _END_OF_LIST
    buffer, status = buffer_with_properties(context, properties, memory.nbytes)
    if status:
        os.close(descriptor)
        raise failure("importing a decoder's memory", cl.status_code.to_string(status, "error %d"))
    serial = next(serials)
    return Memory(buffer, serial, 0, buffer, serial, 0)
