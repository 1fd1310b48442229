"""The OpenGL ES calls that moderngl lacks, or makes while holding the GIL."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_ssize_t, c_uint, c_uint64, c_void_p
from typing import Any

from ...graph.errors import DeviceError
from .egl import Egl

STORAGE_BUFFER, COPY_READ_BUFFER, COPY_WRITE_BUFFER = 0x90D2, 0x8F36, 0x8F37
MAP_FOR_GOOD = 0x1 | 0x2 | 0x40 | 0x80  # read, write, persistent, coherent
CLIENT_STORAGE = 0x200
BUFFER_BARRIERS = 0x2000 | 0x200 | 0x4000  # shader storage, buffer update, client mapped
COMMANDS_COMPLETE, TIMEOUT_EXPIRED, WAIT_FAILED = 0x9117, 0x911B, 0x911D
MAX_STORAGE_BLOCKS, MAX_STORAGE_BINDINGS, MAX_BLOCK_SIZE = 0x90DB, 0x90DD, 0x90DE
MAX_INVOCATIONS, MAX_SHARED_SIZE, OFFSET_ALIGNMENT = 0x90EB, 0x8262, 0x90DF
_COMPUTE_SHADER, _LINK_STATUS, _LOG_BYTES = 0x91B9, 0x8B82, 4096


class Gl:
    """Calls that may take long release the GIL. Quick ones keep it, as winning it back costs more."""

    def __init__(self, egl: Egl, *, emulated: bool) -> None:
        def slow(name: str, result: type | None, *args: type) -> Callable[..., Any]:
            return ctypes.CFUNCTYPE(result, *args)(egl.load_opengl_function(f"gl{name}"))

        def quick(name: str, result: type | None, *args: type) -> Callable[..., Any]:
            return ctypes.PYFUNCTYPE(result, *args)(egl.load_opengl_function(f"gl{name}"))

        command = slow if emulated else quick  # a GPU's driver only queues it
        self.bind_buffer = quick("BindBuffer", None, c_uint, c_uint)
        self.bind_range = quick("BindBufferRange", None, c_uint, c_uint, c_uint, c_ssize_t, c_ssize_t)
        self.use_program = quick("UseProgram", None, c_uint)
        self.uniforms = quick("Uniform1iv", None, c_int, c_int, c_char_p)
        self.barrier = quick("MemoryBarrier", None, c_uint)
        self.delete_sync = quick("DeleteSync", None, c_void_p)
        self.get_error = quick("GetError", c_uint)
        self.uniform_location = quick("GetUniformLocation", c_int, c_uint, c_char_p)
        self.dispatch = command("DispatchCompute", None, c_uint, c_uint, c_uint)
        self.copy = command("CopyBufferSubData", None, c_uint, c_uint, c_ssize_t, c_ssize_t, c_ssize_t)
        self.fence = command("FenceSync", c_void_p, c_uint, c_uint)
        self.flush = command("Flush", None)
        self.client_wait = slow("ClientWaitSync", c_uint, c_void_p, c_uint, c_uint64)
        self.client_ask = command("ClientWaitSync", c_uint, c_void_p, c_uint, c_uint64)
        self.buffer_storage = slow("BufferStorageEXT", None, c_uint, c_ssize_t, c_void_p, c_uint)
        self.map_range = slow("MapBufferRange", c_void_p, c_uint, c_ssize_t, c_ssize_t, c_uint)
        self.delete_program = slow("DeleteProgram", None, c_uint)
        self._get_integer = quick("GetInteger64v", None, c_uint, c_void_p)
        self._create_program = slow("CreateShaderProgramv", c_uint, c_uint, c_int, c_void_p)
        self._get_program = slow("GetProgramiv", None, c_uint, c_uint, c_void_p)
        self._get_log = slow("GetProgramInfoLog", None, c_uint, c_int, c_void_p, c_void_p)

    def limit(self, name: int) -> int:
        value = ctypes.c_int64()
        self._get_integer(name, ctypes.byref(value))
        return value.value

    def check(self, doing: str) -> None:
        if code := self.get_error():
            raise DeviceError(f"OpenGL ES failed while {doing}, with error {code:#x}")

    def compile(self, source: str) -> int:
        program: int = self._create_program(_COMPUTE_SHADER, 1, ctypes.byref(c_char_p(source.encode())))
        linked, log = c_int(), ctypes.create_string_buffer(_LOG_BYTES)
        self._get_program(program, _LINK_STATUS, ctypes.byref(linked))
        if not linked.value:
            self._get_log(program, _LOG_BYTES, None, log)
            self.delete_program(program)
            lines = log.value.decode(errors="replace").splitlines()
            complaint = next((line for line in lines if "error" in line.lower()), "no reason given")
            raise DeviceError(f"OpenGL ES could not compile a shader: {complaint}")
        return program
