"""The OpenGL ES calls that moderngl lacks, or makes while holding the GIL."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Collection
from ctypes import c_char_p, c_int, c_ssize_t, c_ubyte, c_uint, c_uint64, c_void_p
from typing import Any

from ...graph.errors import DeviceError
from .egl import Egl

STORAGE_BUFFER, COPY_READ_BUFFER, COPY_WRITE_BUFFER = 0x90D2, 0x8F36, 0x8F37
BUFFER_STORAGE = "GL_EXT_buffer_storage"
DYNAMIC_COPY, MAP_READ = 0x88EA, 0x1
MAP_PERSISTENTLY = MAP_READ | 0x2 | 0x40 | 0x80  # write, persistent, coherent
CLIENT_STORAGE = 0x200
COMMANDS_COMPLETE, TIMEOUT_EXPIRED, WAIT_FAILED = 0x9117, 0x911B, 0x911D
MAX_STORAGE_BLOCKS, MAX_STORAGE_BINDINGS, MAX_BLOCK_SIZE = 0x90DB, 0x90DD, 0x90DE
MAX_INVOCATIONS, MAX_SHARED_SIZE, OFFSET_ALIGNMENT = 0x90EB, 0x8262, 0x90DF
MAX_GROUP_SIZE, MAX_UNIFORM_COMPONENTS = 0x91BF, 0x8263
_STORAGE_BARRIER, _UPDATE_BARRIER, _MAPPED_BARRIER = 0x2000, 0x200, 0x4000
_CONTEXT_LOST = 0x507
_ERRORS = {
    0x500: "GL_INVALID_ENUM",
    0x501: "GL_INVALID_VALUE",
    0x502: "GL_INVALID_OPERATION",
    0x505: "it is out of memory",
    _CONTEXT_LOST: "its context is lost, as after a reset of the GPU; restart the program to use it again",
}
_MOST_ERRORS = 16  # a driver may hold several at once, and a lost context never runs out
_COMPUTE_SHADER, _LINK_STATUS, _LOG_BYTES = 0x91B9, 0x8B82, 4096


class Gl:
    """The driver's functions. Those that may take long release the GIL; for the rest, winning it back costs more."""

    def __init__(self, egl: Egl, *, emulated: bool) -> None:
        def slow(name: str, result: type | None, *args: type) -> Callable[..., Any]:
            return ctypes.CFUNCTYPE(result, *args)(egl.load_opengl_function(f"gl{name}"))

        def quick(name: str, result: type | None, *args: type) -> Callable[..., Any]:
            return ctypes.PYFUNCTYPE(result, *args)(egl.load_opengl_function(f"gl{name}"))

        self._reset_calls = {
            f"GL_{maker}_robustness": quick(f"GetGraphicsResetStatus{maker}", c_uint)
            for maker in ("EXT", "KHR")
        }
        self._was_reset: Callable[[], object] = bool
        self._lost = False
        self.buffer_barriers = _STORAGE_BARRIER | _UPDATE_BARRIER
        command = slow if emulated else quick  # a GPU's driver only queues it
        self.bind_buffer = quick("BindBuffer", None, c_uint, c_uint)
        self.bind_range = quick("BindBufferRange", None, c_uint, c_uint, c_uint, c_ssize_t, c_ssize_t)
        self.use_program = quick("UseProgram", None, c_uint)
        self.uniforms = quick("Uniform1iv", None, c_int, c_int, c_char_p)
        self.barrier = quick("MemoryBarrier", None, c_uint)
        self.delete_sync = quick("DeleteSync", None, c_void_p)
        self._get_error = quick("GetError", c_uint)
        self.uniform_location = quick("GetUniformLocation", c_int, c_uint, c_char_p)
        self.dispatch = command("DispatchCompute", None, c_uint, c_uint, c_uint)
        self.copy = command("CopyBufferSubData", None, c_uint, c_uint, c_ssize_t, c_ssize_t, c_ssize_t)
        self.fence = command("FenceSync", c_void_p, c_uint, c_uint)
        self.flush = command("Flush", None)
        self.finish = slow("Finish", None)
        self.client_wait = slow("ClientWaitSync", c_uint, c_void_p, c_uint, c_uint64)
        self.client_ask = command("ClientWaitSync", c_uint, c_void_p, c_uint, c_uint64)
        self.buffer_storage = slow("BufferStorageEXT", None, c_uint, c_ssize_t, c_void_p, c_uint)
        self.buffer_data = slow("BufferData", None, c_uint, c_ssize_t, c_void_p, c_uint)
        self.write = slow("BufferSubData", None, c_uint, c_ssize_t, c_ssize_t, c_void_p)
        self.unmap = slow("UnmapBuffer", c_ubyte, c_uint)
        self.map_range = slow("MapBufferRange", c_void_p, c_uint, c_ssize_t, c_ssize_t, c_uint)
        self.delete_program = slow("DeleteProgram", None, c_uint)
        self._get_integer = quick("GetInteger64v", None, c_uint, c_void_p)
        self._get_indexed = quick("GetIntegeri_v", None, c_uint, c_uint, c_void_p)
        self._create_program = slow("CreateShaderProgramv", c_uint, c_uint, c_int, c_void_p)
        self._get_program = slow("GetProgramiv", None, c_uint, c_uint, c_void_p)
        self._get_log = slow("GetProgramInfoLog", None, c_uint, c_int, c_void_p, c_void_p)

    def attach(self, extensions: Collection[str]) -> None:
        """Starts to use the current context."""
        self.take_error()
        self.buffer_barriers |= _MAPPED_BARRIER * (BUFFER_STORAGE in extensions)
        self._was_reset = next((call for name, call in self._reset_calls.items() if name in extensions), bool)

    def limit(self, name: int) -> int:
        value = ctypes.c_int64()
        self._get_integer(name, ctypes.byref(value))
        return value.value

    def limit_along(self, name: int, axis: int) -> int:
        value = c_int()
        self._get_indexed(name, axis, ctypes.byref(value))
        return value.value

    def limits(self) -> dict[str, int]:
        """Returns the limits on a compute shader."""
        return {
            "invocations": self.limit(MAX_INVOCATIONS),
            "group_x": self.limit_along(MAX_GROUP_SIZE, 0),
            "group_y": self.limit_along(MAX_GROUP_SIZE, 1),
            "shared_bytes": self.limit(MAX_SHARED_SIZE),
            "blocks": self.limit(MAX_STORAGE_BLOCKS),
            "bindings": self.limit(MAX_STORAGE_BINDINGS),
            "block_bytes": self.limit(MAX_BLOCK_SIZE),
            "uniform_components": self.limit(MAX_UNIFORM_COMPONENTS),
        }

    def take_error(self) -> int:
        """Returns the first error since the last call, and clears the rest so that they fail no other job."""
        first: int = self._get_error()
        for _ in range(_MOST_ERRORS if first else 0):
            self._get_error()
        self._lost = self._lost or first == _CONTEXT_LOST
        return _CONTEXT_LOST if self._lost else first

    def check(self, doing: str, succeeded: object = True) -> None:
        if (code := self.take_error()) or not succeeded:
            raise DeviceError(f"OpenGL ES failed while {doing}: {_ERRORS.get(code, f'error {code:#x}')}")

    def check_fence(self, status: int) -> None:
        """Raises if the context is lost, since a reset of the GPU ends every fence as if its commands had run."""
        if status == WAIT_FAILED or self._was_reset():
            self._lost = True
        if self._lost:
            self.check("running a frame")

    def compile(self, source: str) -> int:
        program: int = self._create_program(_COMPUTE_SHADER, 1, ctypes.byref(c_char_p(source.encode())))
        linked, log = c_int(), ctypes.create_string_buffer(_LOG_BYTES)
        self._get_program(program, _LINK_STATUS, ctypes.byref(linked))
        if not linked.value:
            self._get_log(program, _LOG_BYTES, None, log)
            self.delete_program(program)
            self.check("compiling a shader")
            lines = log.value.decode(errors="replace").splitlines()
            complaint = next((line for line in lines if "error" in line.lower()), "no reason given")
            raise DeviceError(f"OpenGL ES could not compile a shader: {complaint}")
        return program
