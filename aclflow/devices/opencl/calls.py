"""Launches a kernel past pyopencl, which makes an event for each launch and holds the GIL meanwhile.

A network's launches would keep a source's thread from reading, so that no frames would gather into a batch.
"""

from __future__ import annotations

import ctypes
from functools import cache
from typing import Any

import pyopencl as cl

from ...graph.errors import DeviceError

_Sizes = ctypes.c_size_t * 3


@cache
def _enqueue() -> Any:
    """Looking in pyopencl's own library finds the loader that it is linked with."""
    return ctypes.CDLL(cl._cl.__file__).clEnqueueNDRangeKernel


class QuietLaunch:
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
            raise DeviceError(f"a kernel could not be launched: {cl.status_code.to_string(status, '%d')}")
