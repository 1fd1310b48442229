"""Takes arrays from users and decoders into memory that the run's device uploads from directly."""

from __future__ import annotations

import threading
from collections import OrderedDict
from typing import Any

import numpy as np

from ..devices.pool import SPARE_BYTES, Pool, host_view
from ..graph.errors import GraphError, brief
from ..graph.records import Array
from ..graph.spec import Spec, describe
from .device_use import DeviceUse
from .residence import is_small
from .ticket import Value

_KEPT_SIZES = 8


class Intake:
    """`reserve` arrays of a size are made as soon as that size repeats, so a steady stream makes no more."""

    def __init__(self, device: DeviceUse, reserve: int) -> None:
        self._device, self._reserve = device, reserve
        self._pools: OrderedDict[tuple[object, ...], tuple[Pool, bool]] = OrderedDict()
        self._lock = threading.Lock()

    def allocate(self, spec: Spec) -> Array:
        if is_small(spec):
            return np.empty(spec.shape, spec.dtype)
        key = spec.shape, spec.dtype
        with self._lock:
            pool, reserved = self._pools.pop(key, (None, False))
            repeated = pool is not None
            pool = pool or Pool(self._device.allocator, spec.shape, spec.dtype, SPARE_BYTES)
            self._pools[key] = pool, repeated
            if len(self._pools) > _KEPT_SIZES:
                self._pools.popitem(last=False)[1][0].close()
            count = self._reserve if repeated and not reserved else pool.empty
            if count:
                pool.grow(count, reserve=not reserved)
                self._device.allocations += count
            return pool.lease()

    def adopt(self, value: object, format: str | None, *, copy: bool = True) -> Value:
        if (
            not isinstance(value, np.ndarray)
            and getattr(value, "__array_interface__", None)
            and not np.isscalar(value)
        ):
            value = np.asarray(value)
        if not isinstance(value, np.ndarray):
            if format is not None:
                raise GraphError(f"expected a {format} array, not {brief(value)}")
            return Value(_detached(value))
        if value.ndim == 0:
            return Value(value.item())
        dtype = value.dtype if value.dtype.isnative else value.dtype.newbyteorder("=")
        try:
            spec = describe(value.shape, dtype, format)
        except GraphError:
            if format is not None:
                raise
            return Value(value.astype(dtype, order="C"))  # only a device that reads it will mind
        if spec.records:
            return Value(value.astype(dtype, order="C"), spec)
        usable = not copy and value.flags.c_contiguous and value.flags.aligned and value.dtype.isnative
        if usable and self._device.allocator.owns(host_view(value)):
            return Value(np.asarray(value), spec, shared=True)
        array = self.allocate(spec)
        np.copyto(array, value)
        return Value(array, spec)

    def close(self) -> None:
        with self._lock:
            while self._pools:
                self._pools.popitem()[1][0].close()


def _detached(value: Any) -> Any:
    """Plain containers and the arrays in them are copied, since their maker may go on changing them."""
    if type(value) in (list, tuple, set):
        return type(value)(map(_detached, value))
    if type(value) is dict:
        return {key: _detached(item) for key, item in value.items()}
    return value.copy() if isinstance(value, np.ndarray) else value
