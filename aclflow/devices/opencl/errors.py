"""Turns OpenCL's failures into `DeviceError`s."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import pyopencl as cl

from ...graph.errors import DeviceError


def failure(doing: str, reason: object) -> DeviceError:
    return DeviceError(f"OpenCL failed while {doing}: {reason}")


def frame_failure(status: int) -> DeviceError:
    """Returns the error for a command that the driver refused, or that ended with `status`."""
    return failure("running a frame", cl.status_code.to_string(status, "error %d"))


@contextmanager
def attempting(doing: str) -> Iterator[None]:
    try:
        yield
    except (cl.Error, MemoryError) as error:
        raise failure(doing, str(error) or "out of memory") from error
