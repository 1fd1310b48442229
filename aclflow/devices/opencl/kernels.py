"""Compiled OpenCL programs, and the kernel objects through which a job launches them."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from ctypes import c_size_t, c_void_p
from typing import Any, NamedTuple

import pyopencl as cl

from ...compiler.dialect import Dispatch
from ...ir.routine import MAX_GROUPS
from ...ir.settings import Argument
from ..dispatching import Dispatches, scalar_bytes
from .errors import attempting
from .pocl import GridGuard
from .workarounds import scalar_setter

_Sizes = c_size_t * 3


class Program(NamedTuple):
    """A built pyopencl program. Only PoCL needs a `guard`."""

    built: Any
    guard: GridGuard | None


class KernelFunction(Dispatches[Program]):
    """A step on OpenCL. Its instance is a list of `Kernel`s."""

    shares_instance = True

    @property
    def takes_offsets(self) -> bool:
        return all(dispatch.offsets for dispatch, _ in self.compiled)

    def instantiate(self) -> list[Kernel]:
        with attempting("creating a kernel"):
            return [Kernel(dispatch, program) for dispatch, program in self.compiled]


class Kernel:
    """A kernel object with its grid, and a record of its arguments, so that a launch sets only those that changed.

    The record has the serial numbers of buffers, not the buffers, so it keeps no frame's memory alive.
    `Queue` reads and updates it in line, which saves a Python call for each launch. Once the kernel
    `is_settled`, none of its arguments can change.
    """

    def __init__(self, dispatch: Dispatch, program: Program) -> None:
        kernel = cl.Kernel(program.built, dispatch.entry)
        self.set_buffer, self.set_scalar = kernel.set_arg, scalar_setter(kernel)
        self.handle, self.guard = c_void_p(kernel.int_ptr), program.guard
        x, y, self.depth = (count * size for count, size in zip(dispatch.groups, dispatch.group, strict=True))
        self.grid, self.group, self.side = _Sizes(x, y, self.depth), _Sizes(*dispatch.group), max(x, y)
        self.storages, buffers = dispatch.storages, len(dispatch.storages)
        self.nbytes = sum(storage.spec.nbytes for storage in dispatch.storages)
        # GPUs allow no deeper grid, and PoCL would compile the kernel again for one.
        self.most_frames = (MAX_GROUPS - 1) // max(self.depth, 1) if dispatch.mergeable else 1

        # Each argument after the buffers is a list of scalars.
        packed = dispatch.scalars[: dispatch.packed]
        scalars = [*[packed] * bool(packed), *([each] for each in dispatch.scalars[dispatch.packed :])]
        self.offsets_at = buffers + len(scalars) if dispatch.offsets else None
        self.table_at = 2 * buffers + len(scalars) if dispatch.frame_table else None
        self.serials, self.offsets = [0] * buffers, [-1 if dispatch.offsets else 0] * buffers
        self.table_key: object = None
        self.values: Mapping[Argument, float] | None = None
        self.is_settled = False
        numbered = list(enumerate(scalars, buffers))
        self.changing = [(index, each[0]) for index, each in numbered if each[0].op == "argument"]
        self.arguments = [scalar.value for _, scalar in self.changing]
        for index, each in numbered:
            if each[0].op != "argument":
                self.set_scalar(index, b"".join(scalar_bytes(scalar, {}) for scalar in each))
        if self.table_at is not None:
            self.set_scalar(self.table_at + 2, struct.pack("I", dispatch.groups[2]))
