"""Everything that bypasses pyopencl or reaches into its private parts, each with its reason."""

from __future__ import annotations

import ctypes
import importlib
import warnings
from collections.abc import Callable, Sequence
from ctypes import c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import pyopencl as cl


def loader_of(extension: Path) -> str:
    """Returns the library in which to find the OpenCL functions that pyopencl's compiled module `extension` calls.

    On Unix, a lookup in the module also searches the libraries that it is linked with. On Windows it does not. There
    the wheel has a loader of its own, with a hash in its name, and any other build uses the system's.
    """
    if extension.suffix != ".pyd":
        return str(extension)
    return str(next(extension.parents[1].glob("pyopencl.libs/[Oo]pen[Cc][Ll]*.dll"), "OpenCL.dll"))


_LOADER = loader_of(Path(cl._cl.__file__))


class DriverCalls:
    """The OpenCL functions that every frame needs, called through ctypes. Each returns OpenCL's status.

    pyopencl makes an event for every command, which nearly doubles its cost on NVIDIA's driver, and it decides
    which calls release the GIL. `launch` and `event_info` convert nothing, so pass their handles and sizes as
    ctypes objects.
    """

    def __init__(self, *, releases_gil: bool) -> None:
        library = ctypes.CDLL(_LOADER) if releases_gil else ctypes.PyDLL(_LOADER)
        self.launch, self.event_info = library.clEnqueueNDRangeKernel, library.clGetEventInfo
        self.write, self.read = library.clEnqueueWriteBuffer, library.clEnqueueReadBuffer
        transfer = c_void_p, c_void_p, c_uint, c_size_t, c_size_t, c_void_p, c_uint, c_void_p, c_void_p
        self.write.argtypes = self.read.argtypes = transfer


def device_bytes(device: Any, name: int, size: int) -> bytes | None:
    """Returns a property of a device that pyopencl does not know, or None if the driver does not either."""
    value = ctypes.create_string_buffer(size)
    failed = ctypes.CDLL(_LOADER).clGetDeviceInfo(c_void_p(device.int_ptr), name, c_size_t(size), value, None)
    return None if failed else value.raw


def buffer_with_properties(context: Any, properties: Sequence[int], nbytes: int) -> tuple[Any, int]:
    """Calls OpenCL 3's `clCreateBufferWithProperties`, which pyopencl lacks. Returns the buffer and the status."""
    create, status = ctypes.CDLL(_LOADER).clCreateBufferWithProperties, ctypes.c_int()
    create.restype = c_void_p
    listed, flags = (c_uint64 * (len(properties) + 1))(*properties), c_uint64(cl.mem_flags.READ_WRITE)
    handle = create(c_void_p(context.int_ptr), listed, flags, c_size_t(nbytes), None, ctypes.byref(status))
    return handle and cl.Buffer.from_int_ptr(handle, retain=False), status.value


def scalar_setter(kernel: Any) -> Callable[[int, bytes], None]:
    """Returns the function that sets a kernel's argument from bytes.

    The public `set_arg` first tries bytes as a buffer object and catches a C++ exception, which takes 14 us.
    This is what it then calls, and takes a hundredth of that.
    """
    setter: Callable[[int, bytes], None] = kernel._set_arg_buf
    return setter


class _Invokers(dict[object, object]):
    store_if_not_present = dict.setdefault


@cache
def keep_invokers_in_memory() -> None:
    """Stops pyopencl from asking a database on disk about each kernel, which fails if it is damaged or read-only."""
    setting, cl._PYOPENCL_NO_CACHE = getattr(cl, "_PYOPENCL_NO_CACHE", False), True
    try:
        vars(importlib.import_module("pyopencl.invoker"))["invoker_cache"] = _Invokers()
    finally:
        cl._PYOPENCL_NO_CACHE = setting


def uncached_program(context: Any, source: str) -> Any:
    """Returns a program that bypasses pyopencl's cache of binaries.

    That cache has no checksums, and a killed process leaves its lock behind.
    """
    return cl.Program(cl._cl._Program(context, source))


def ignore_compiler_output() -> None:
    """Stops pyopencl from warning of a build log. NVIDIA's compiler writes one for every kernel, even with -w."""
    warnings.filterwarnings("ignore", category=cl.CompilerWarning)
