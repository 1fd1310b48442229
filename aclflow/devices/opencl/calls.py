"""Calls that go past pyopencl's own ways, and its errors as aclflow's."""

from __future__ import annotations

import ctypes
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import pyopencl as cl

from ...graph.errors import DeviceError

_Sizes = ctypes.c_size_t * 3


def failure(doing: str, reason: object) -> DeviceError:
    return DeviceError(f"OpenCL failed while {doing}: {reason}")


def status_text(status: int) -> str:
    return str(cl.status_code.to_string(status, "error %d"))


@contextmanager
def attempting(doing: str) -> Iterator[None]:
    try:
        yield
    except (cl.Error, MemoryError) as error:
        raise failure(doing, str(error) or "out of memory") from error


class _Invokers(dict[object, object]):
    store_if_not_present = dict.setdefault


@cache
def keep_invokers_in_memory() -> None:
    """pyopencl asks a database on disk about each kernel object, and fails if that is damaged or read-only."""
    setting, cl._PYOPENCL_NO_CACHE = getattr(cl, "_PYOPENCL_NO_CACHE", False), True
    try:
        vars(importlib.import_module("pyopencl.invoker"))["invoker_cache"] = _Invokers()
    finally:
        cl._PYOPENCL_NO_CACHE = setting


def uncached_program(context: Any, source: str) -> Any:
    """pyopencl's cache of binaries has no checksums, and a lock that a killed process leaves behind."""
    return cl.Program(cl._cl._Program(context, source))


@cache
def _enqueue() -> Any:
    """Looking in pyopencl's own library finds the loader that it is linked with."""
    return ctypes.CDLL(cl._cl.__file__).clEnqueueNDRangeKernel


class QuietLaunch:
    """pyopencl makes an event for each launch, and holds the GIL meanwhile.

    A network's launches would keep a source's thread from reading, so that no frames would gather into a batch.
    """

    def __init__(self, kernel: Any, grid: tuple[int, ...], group: tuple[int, ...]) -> None:
        self._arguments = (
            ctypes.c_void_p(kernel.int_ptr),
            3,
            None,
            _Sizes(*grid),
            _Sizes(*group),
            0,
            None,
            None,
        )

    def __call__(self, queue: Any) -> None:
        if status := _enqueue()(ctypes.c_void_p(queue.int_ptr), *self._arguments):
            raise failure("launching a kernel", status_text(status))
