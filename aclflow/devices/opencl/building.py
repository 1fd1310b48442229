"""Compiles OpenCL C for one device, and asks what the result needs."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

import pyopencl as cl
from pyopencl.characterize import has_src_build_cache

from ...compiler.dialect import Dispatch, kernel_source
from ...graph.errors import DeviceError
from ..caches import is_cached, read_cached, write_cached
from . import pocl_cache, pocl_header
from .kernels import Program
from .pocl import GridGuard, is_pocl
from .workarounds import ignore_compiler_output, uncached_program


def is_nvidia(device: Any) -> bool:
    return "NVIDIA" in device.vendor


class Builder:
    """The compiler of one device. It caches binaries on disk if the driver does not.

    It also does so for NVIDIA, whose driver has a cache but cannot be asked whether a program is in it.
    """

    def __init__(self, name: str, context: Any) -> None:
        self._name, self._context = name, context
        [self._device] = context.devices
        self._is_pocl = is_pocl(self._device)
        self._options = ["-w"]
        if self._device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")

    def build(self, source: str, binary: bytes = b"") -> Program:
        """Returns the program for `source`. `binary` is what another process has made of it, if anything."""
        ignore_compiler_output()
        if self._is_pocl:
            pocl_cache.check_room()
        *quicker, plain = self.attempts(source)
        for attempt in quicker:
            with suppress(cl.Error):
                return self._program(*attempt, binary)
        try:
            return self._program(*plain, binary)
        except cl.Error as error:
            lines = str(error).splitlines()
            complaint = next((line for line in lines if "error" in line), " ".join(lines[:1]))
            raise DeviceError(f"{self._name} could not compile a kernel: {complaint}") from error

    def attempts(self, source: str) -> list[tuple[str, list[str]]]:
        """Returns the sources and options with which to try building a program, in order."""
        if " PoCL 3." in self._device.platform.version and source.startswith(kernel_source("prelude_opencl")):
            quick = pocl_header.declared(source), [*self._options, pocl_header.OPTION]
            return [quick, (source, self._options)]
        return [(source, self._options)]

    def has_binary(self, source: str) -> bool:
        """Returns whether the program's binary is cached on disk."""
        return any(is_cached("opencl", self._facts(*attempt)) for attempt in self.attempts(source))

    def _facts(self, source: str, options: list[str]) -> object:
        return self._device.name, self._device.platform.version, self._device.driver_version, options, source

    def _program(self, source: str, options: list[str], binary: bytes) -> Program:
        return Program(self._compile(source, options, binary), GridGuard() if self._is_pocl else None)

    def _compile(self, source: str, options: list[str], given: bytes) -> Any:
        device, facts = self._device, self._facts(source, options)
        if has_src_build_cache(device) and not is_nvidia(device):
            return uncached_program(self._context, source).build(options)
        if binary := given or read_cached("opencl", facts):
            with suppress(cl.Error):
                built = cl.Program(self._context, [device], [binary]).build(options)
                if given:
                    write_cached("opencl", facts, given)
                return built
        built = uncached_program(self._context, source).build(options)
        with suppress(cl.Error):
            write_cached("opencl", facts, bytes(built.binaries[0]))
        return built

    def obstacle(self, dispatch: Dispatch, program: Program) -> str | None:
        """Returns why the device cannot launch a built kernel, or None. Many registers can mean smaller groups."""
        kernel, asked = cl.Kernel(program.built, dispatch.entry), cl.kernel_work_group_info
        most = kernel.get_work_group_info(asked.WORK_GROUP_SIZE, self._device)
        if (items := math.prod(dispatch.group)) > most:
            return f"one kernel needs groups of {items} items, and it allows that kernel {most}"
        shared = kernel.get_work_group_info(asked.LOCAL_MEM_SIZE, self._device)
        if shared > self._device.local_mem_size:
            return f"one kernel needs {shared:,} bytes of local memory and it has {self._device.local_mem_size:,}"
        return None
