"""Takes arrays from users and decoders into memory that the run's device uploads from directly."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ...devices.pool import SPARE_BYTES, Pool, host_view
from ...graph.errors import GraphError, brief
from ...graph.limits import TooLarge
from ...graph.records import Array, DType
from ...graph.spec import Spec, describe
from ..device_use import DeviceUse
from ..stages.residence import is_small
from ..ticket import Value
from .copying import Copier

_KEPT_SIZES = 8
_RESERVED_AT_ONCE = 8  # pinning memory is slow, and the first frames should not wait for all of it
_Size: TypeAlias = tuple[tuple[int, ...], DType]


@dataclass(eq=False)
class _Stock:
    pool: Pool
    owed: int  # of its reserve
    users: int = 0
    repeats: bool = False


class Shelf:
    """A pool for each size that some intake uses. Sources of one size share it, and it goes with the last.

    `reserve(nbytes)` arrays of a size are made as soon as that size repeats, so a steady stream makes no more.
    """

    def __init__(self, device: DeviceUse, reserve: Callable[[int], int]) -> None:
        self.device, self.lock, self._reserve = device, threading.Lock(), reserve
        self._stocks: dict[_Size, _Stock] = {}

    def join(self, size: _Size) -> _Stock:
        if size not in self._stocks:
            self._stocks[size] = _Stock(*self._pool(size))
        self._stocks[size].users += 1
        return self._stocks[size]

    def leave(self, size: _Size) -> None:
        self._stocks[size].users -= 1
        if not self._stocks[size].users:
            self._stocks.pop(size).pool.close()

    def move_to(self, device: DeviceUse) -> None:
        with self.lock:
            self.device = device
            for size, stock in self._stocks.items():
                stock.pool.close()
                stock.pool, stock.owed = self._pool(size)

    def _pool(self, size: _Size) -> tuple[Pool, int]:
        pool = Pool(self.device.allocator, *size, SPARE_BYTES)
        return pool, self._reserve(pool.nbytes) + 1

    def lease(self, stock: _Stock) -> Array | None:
        """None if the device gives no memory. If it has failed, the stage that uses it will say so."""
        count = min(stock.owed, _RESERVED_AT_ONCE) if stock.repeats else 1
        stock.repeats, stock.owed = True, stock.owed - count
        if count or stock.pool.empty:
            try:
                stock.pool.grow(count or 1, reserve=count > 0)
            except Exception:
                return None
            self.device.allocations += count or 1
        return stock.pool.lease()


class Intake:
    """One source's or one stage's use of a shelf."""

    def __init__(self, shelf: Shelf) -> None:
        self._shelf, self._copier = shelf, Copier()
        self._stocks: OrderedDict[_Size, _Stock] = OrderedDict()

    def allocate(self, spec: Spec) -> Array:
        if is_small(spec):
            return np.empty(spec.shape, spec.dtype)
        size, shelf = (spec.shape, spec.dtype), self._shelf
        with shelf.lock:
            stock = self._stocks.pop(size) if size in self._stocks else shelf.join(size)
            self._stocks[size] = stock
            if len(self._stocks) > _KEPT_SIZES:
                shelf.leave(self._stocks.popitem(last=False)[0])
            array = shelf.lease(stock)
        return np.empty(*size) if array is None else array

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
        except GraphError as error:
            if format is not None or isinstance(error, TooLarge):
                raise
            return Value(value.astype(dtype, order="C"))  # only a device that reads it will mind
        if spec.records:
            return Value(value.astype(dtype, order="C"), spec)
        usable = not copy and value.flags.c_contiguous and value.flags.aligned and value.dtype.isnative
        if usable and self._shelf.device.allocator.owns(host_view(value)):
            return Value(np.asarray(value), spec, shared=True)
        array = self.allocate(spec)
        self._copier.copy(array, value)
        return Value(array, spec)

    def close(self) -> None:
        self._copier.close()
        with self._shelf.lock:
            while self._stocks:
                self._shelf.leave(self._stocks.popitem()[0])


def _detached(value: Any) -> Any:
    """Plain containers and the arrays in them are copied, since their maker may go on changing them."""
    if type(value) in (list, tuple, set):
        return type(value)(map(_detached, value))
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if type(value) is dict:
        return {key: _detached(item) for key, item in value.items()}
    return value.copy() if isinstance(value, np.ndarray) else value
