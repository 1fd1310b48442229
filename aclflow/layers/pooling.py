"""Pooling over the spatial axes, which are those after the batch and the channels."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..compiler.dialect import kernel_source
from ..compiler.network.work import each_element
from ..graph.errors import GraphError
from ..graph.limits import MAX_SIDE, check_size
from ..graph.records import Array, DType
from ..ir.intervals import Interval
from ..ir.network import Layer, Shape, Symbol, Work
from ..ir.routine import Launch
from . import formulas as f
from .quantization import saturated
from .reductions import reduce

KINDS = ("max", "argmax", "average", "sum")
_MAX_AXES = 3
_MAX_WINDOW = 16_384  # llvmpipe stops a kernel's loops after 65,535 iterations in total


class Window(NamedTuple):
    """The size and movement of a pooling window along one axis. `before` and `after` are the axis's padding."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def extent(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def positions(self, side: int, ceil: bool) -> int:
        """Returns the number of windows on an axis of length `side`.

        With `ceil`, a last window may reach beyond the padding, unless it would start after the end of the input.
        """
        room = side + self.before + self.after - self.extent
        count = (-(-room // self.stride) if ceil else room // self.stride) + 1
        return count - (ceil and (count - 1) * self.stride >= side + self.before)

    def keeping(self, side: int, *, more_before: bool = False) -> Window:
        """Returns this window with the padding that gives `ceil(side / stride)` positions ("same" padding)."""
        total = max(0, (side - 1) // self.stride * self.stride + self.extent - side)
        before = (total + more_before) // 2
        return self._replace(before=before, after=total - before)


@dataclass(frozen=True)
class Pooling(Layer):
    """Reduces each window by one of `KINDS`. The kind "argmax" gives indices into the whole flattened input."""

    kind: str
    windows: tuple[Window, ...]
    ceil: bool = False
    counts_padding: bool = False

    @property
    def name(self) -> str:
        return f"{self.kind} pool"

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        [x], size = inputs, tuple(window.size for window in self.windows)
        if x.ndim != len(size) + 2 or not 1 <= len(size) <= _MAX_AXES:
            raise GraphError(
                f"a window of size {size} cannot pool {x}; it needs N, C and one to three more axes"
            )
        if any(min(window[:3]) < 1 or min(window) < 0 or max(window) >= MAX_SIDE for window in self.windows):
            raise GraphError(
                "a window's size, stride and dilation must be positive, and its padding not negative"
            )
        if math.prod(size) > _MAX_WINDOW:
            raise GraphError(f"a window of size {size} is too large; it may have {_MAX_WINDOW:,} elements")
        if min(counts := self._counts(x.shape)) < 1 or not all(x.shape[2:]):
            raise GraphError(f"a window of size {size} does not fit in {x} and its padding")
        check_size(self._padded(x.shape), x.dtype)
        return [((*x.shape[:2], *counts), np.dtype(np.int64) if self.kind == "argmax" else x.dtype)]

    def _padded(self, shape: Shape) -> Shape:
        pairs = zip(self.windows, shape[2:], strict=True)
        return (*shape[:2], *(w.before + side + w.after + w.stride * self.ceil for w, side in pairs))

    def effort(self, *inputs: Symbol) -> int:
        shape, taps = inputs[0].shape, math.prod(window.size for window in self.windows)
        return math.prod(self._padded(shape)) + taps * math.prod([*shape[:2], *self._counts(shape)])

    def ranges(self, inputs: Sequence[Symbol], given: Sequence[Interval]) -> Sequence[Interval]:
        return [Interval(-1, inputs[0].size - 1)] if self.kind == "argmax" else ()

    def _counts(self, shape: Shape) -> list[int]:
        return [
            window.positions(side, self.ceil) for window, side in zip(self.windows, shape[2:], strict=True)
        ]

    def _taps(self, x: Array, fill: float, *, padding_too: bool = False) -> Iterator[Array]:
        """Yields an array for each position within a window, which holds that element of every window."""
        pairs = list(zip(self.windows, self._counts(x.shape), strict=True))
        inside = [(0, 0), (0, 0), *((w.before, w.after) for w in self.windows)]
        x = np.pad(x, inside, constant_values=1 if padding_too else fill)
        if self.ceil:
            x = np.pad(x, [(0, 0), (0, 0), *((0, w.stride) for w in self.windows)], constant_values=fill)
        cuts = [
            [slice(k, k + (count - 1) * w.stride + 1, w.stride) for k in range(0, w.extent, w.dilation)]
            for w, count in pairs
        ]
        return (x[:, :, *cut] for cut in itertools.product(*cuts))

    def numpy(self, *inputs: Array) -> Array:
        [x] = inputs
        if self.kind == "max":
            return functools.reduce(np.maximum, self._taps(x, _lowest(x.dtype)))
        if self.kind == "argmax":
            values = np.stack(list(self._taps(x.astype(np.float64), -np.inf)))
            places = np.stack(list(self._taps(np.arange(x.size).reshape(x.shape), -1)))
            values[places >= 0] = np.maximum(values[places >= 0], np.finfo(np.float64).min)
            return np.take_along_axis(places, values.argmax(0)[None], 0)
        x = x.astype(np.promote_types(x.dtype, np.float32), copy=False)
        total = functools.reduce(np.add, self._taps(x, 0))
        if self.kind == "sum":
            return total
        taps = self._taps(np.ones_like(x[:1, :1]), 0, padding_too=self.counts_padding)
        return np.asarray(total / np.maximum(sum(taps), 1))

    def launches(self, work: Work) -> Sequence[Launch]:
        [x], missing = work.inputs, _MAX_AXES - len(self.windows)
        windows = (Window(),) * missing + self.windows
        sides, counts = ((1,) * missing + each.shape[2:] for each in (x, work.outputs[0]))
        scalars = {"counts_padding": int(self.counts_padding), "lowest": float(_lowest(x.dtype))}
        for axis, window in enumerate(windows):
            names = "window", "stride", "dilation", "before", "after", "side", "count"
            scalars |= {
                f"{n}{axis}": v for n, v in zip(names, (*window, sides[axis], counts[axis]), strict=True)
            }
        source = kernel_source("nn_math") + kernel_source("nn_pool")
        return [
            each_element(source, "pool", work, scalars=scalars, constants={"KIND": KINDS.index(self.kind)})
        ]


def _lowest(dtype: DType) -> float:
    return -math.inf if dtype.kind == "f" else np.iinfo(dtype).min


def pool(
    x: Symbol, kind: str, windows: Sequence[Window], *, ceil: bool = False, counts_padding: bool = False
) -> Symbol:
    if x.dtype.kind != "f" and (x.dtype.kind == "b" or x.dtype.itemsize > 2):
        raise GraphError(f"pooling takes floats, or integers of 8 or 16 bits, not {x.dtype}")
    if x.dtype.kind != "f" and kind in ("average", "sum"):
        floats = pool(f.as_type(x, np.float32), kind, windows, ceil=ceil, counts_padding=counts_padding)
        return saturated(floats, x.dtype)
    whole = [(side, 1, 0, 0) for side in x.shape[2:]]
    if windows and kind != "argmax" and [(w.size, w.dilation, w.before, w.after) for w in windows] == whole:
        return reduce(x, "mean" if kind == "average" else kind, range(2, x.ndim))
    return Pooling(kind, tuple(windows), ceil, counts_padding)(x)


def norm_pool(x: Symbol, power: float, windows: Sequence[Window], *, ceil: bool = False) -> Symbol:
    """Returns the p-norm of each window, where p is `power`."""
    if not power > 0:
        raise GraphError(f"p={power} is not valid; use a number above 0")
    total = pool(f.power(f.absolute(f.widened(x)), f.number(power)), "sum", windows, ceil=ceil)
    return f.sqrt(total, dtype=x.dtype) if power == 2 else f.power(total, f.number(1 / power), dtype=x.dtype)
