"""Reductions along axes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..compiler.dialect import kernel_source
from ..compiler.network.work import each_element
from ..graph.errors import GraphError
from ..graph.records import Array, DType
from ..ir.intervals import Interval
from ..ir.network import Layer, Shape, Symbol, Work, constant
from ..ir.routine import Launch
from . import formulas as f
from .gathering import gather_elements
from .shapes import around, axes_of, axis_of, reshape, transpose

# Longer lines are reduced in parts, for parallelism and precision, and because llvmpipe stops long loops early.
SPAN = 8192
_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "product": np.multiply, "max": np.maximum, "min": np.minimum}
_BUSY_ITEMS = 1 << 15  # about as many work items as keep a GPU busy
_MOST_LANES = 128
KINDS = (*_UFUNCS, "mean", "sum_square", "l1", "l2", "log_sum", "log_sum_exp")


def each_line(
    entry: str, work: Work, parts: int, scalars: Mapping[str, float], *, places: bool = False
) -> Launch:
    """Returns a launch of `entry` in `kernels/nn_reduce.kernel`, for an input of shape (outer, extent, inner).

    A line is the elements along the middle axis, and each is split into `parts`. With `places`, the kernel finds
    indices and not values.
    """
    (outer, extent, inner), dtype = work.inputs[0].shape, work.inputs[0].dtype
    lines, together = outer * parts * inner, work.target.schedule != "strips"
    # The number of frames plays no part, so that a frame's sums do not depend on its batch.
    useful = min(
        extent // 2, _MOST_LANES, work.target.max_group, max(_BUSY_ITEMS // lines, 32 if inner == 1 else 1)
    )
    lanes = 1 << max(useful, 1).bit_length() - 1 if together else 1
    flags = {
        "TOGETHER": together,
        "PLACES": places,
        "FLOATS": dtype.kind == "f",
        "UNSIGNED": dtype == np.uint32,
    }
    value = np.dtype(np.float32 if dtype.kind == "f" else np.int32)
    return each_element(
        kernel_source("nn_math") + kernel_source("nn_reduce"),
        entry,
        work,
        lines * lanes,
        scalars={"lines": lines, "lanes": lanes, "extent": extent, "inner": inner, "parts": parts, **scalars},
        constants={"VALUE": value, **{name: int(flag) for name, flag in flags.items()}},
        least_group=lanes,
    )


@dataclass(frozen=True)
class Reduce(Layer):
    """Reduces each run of `SPAN` elements along the middle axis of a tensor of three axes.

    The result is divided by `divisor`. If `place` is "first" or "last", the output is instead the index of the
    first or last element that equals the result.
    """

    kind: str
    divisor: int = 1
    place: str | None = None

    @property
    def name(self) -> str:
        return f"arg{self.kind}" if self.place else "mean" if self.divisor > 1 else self.kind

    @property
    def passes_masks(self) -> bool:
        return self.kind in ("max", "min") and not self.place

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        outer, extent, inner = inputs[0].shape
        return [((outer, -(-extent // SPAN), inner), np.dtype(np.int64) if self.place else inputs[0].dtype)]

    def numpy(self, *inputs: Array) -> Array:
        [x] = inputs
        return np.stack([self._part(x[:, k : k + SPAN], k) for k in range(0, x.shape[1], SPAN)], 1)

    def _part(self, x: Array, start: int) -> Array:
        if self.place:
            find = np.argmax if self.kind == "max" else np.argmin
            found: Array = find(x, 1) if self.place == "first" else x.shape[1] - 1 - find(x[:, ::-1], 1)
            return start + found
        result = _UFUNCS[self.kind].reduce(x, 1, np.float32 if x.dtype == np.float16 else x.dtype)
        return np.asarray(result if self.divisor == 1 else result / self.divisor)

    def ranges(self, inputs: Sequence[Symbol], given: Sequence[Interval]) -> Sequence[Interval]:
        [x], [each] = inputs, given
        count = min(x.shape[1], SPAN)
        if self.place:
            return [Interval(0, x.shape[1] - 1)]
        if self.kind == "product":
            is_known = x.dtype.kind != "f" and (int(each.size).bit_length() - 1) * count < 64
            most = max(each.size, 1) ** count if is_known else math.inf
            return [Interval(-most, most)] if most < 1 << 63 else ()
        return [each.sums(count) if self.kind == "sum" else each]

    def allows_saturation(self, inputs: Sequence[Symbol], given: Sequence[Interval]) -> bool:
        return self.kind in ("max", "min") and not self.place

    def launches(self, work: Work) -> Sequence[Launch]:
        kind = list(_UFUNCS).index(self.kind)
        scalars = {"kind": kind, "span": SPAN, "divisor": self.divisor, "last": int(self.place == "last")}
        return [each_line("reduce_lines", work, work.outputs[0].shape[1], scalars, places=bool(self.place))]


def _lines(x: Symbol, axes: Sequence[int]) -> Symbol:
    """Returns `x` with the shape (outer, extent, inner), where the middle axis holds all of `axes`."""
    long = sorted(axis for axis in axes if x.shape[axis] != 1)
    extent = math.prod(x.shape[axis] for axis in long)
    if long and around(x.shape, long[0], long[-1])[1] == extent:
        return reshape(x, around(x.shape, long[0], long[-1]))
    others = [axis for axis in range(x.ndim) if axis not in long]
    return reshape(transpose(x, [*others, *long]), (math.prod(x.shape[axis] for axis in others), extent, 1))


def of_nothing(kind: str, dtype: DType) -> float:
    """Returns the result of reducing no elements."""
    if kind in ("sum", "product"):
        return kind == "product"
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if kind == "max" else np.iinfo(dtype).max
    return kind == "min" if dtype.kind == "b" else -math.inf if kind == "max" else math.inf


def _reduced(x: Symbol, kind: str, divisor: int = 1) -> Symbol:
    """Returns the reduction along the middle axis by one of `_UFUNCS`, in several passes if the axis is long."""
    outer, extent, inner = x.shape
    if not extent:
        return constant(np.full((outer, 1, inner), of_nothing(kind, x.dtype), x.dtype))
    if extent > SPAN:
        return f.as_type(_reduced(Reduce(kind)(f.widened(x)), kind, divisor), x.dtype)
    return x if extent == 1 else Reduce(kind, divisor)(x)


def _composed(x: Symbol, kind: str) -> Symbol:
    """Returns the reduction along the middle axis by any of `KINDS`, possibly in a wider type than `x` has."""
    if kind in _UFUNCS:
        return _reduced(x, kind)
    if kind == "mean" and x.dtype.kind == "f" and x.size:
        return _reduced(x, "sum", x.shape[1])
    if x.dtype.kind == "f":
        x = f.widened(x)
    elif kind in ("mean", "l2", "log_sum"):  # these results may fit a type that their sums overflow
        x = f.as_type(x, np.int64)
    else:
        x = f.as_type(x, np.promote_types(x.dtype, np.int32))
    if kind == "mean":
        return f.divide(_reduced(x, "sum"), constant(x.shape[1], x.dtype))
    if kind == "log_sum_exp":
        x = x if x.dtype.kind == "f" else f.as_type(x, np.float32)
        limit = float(np.finfo(x.dtype).max)
        peak = f.clip(_reduced(x, "max"), constant(-limit, x.dtype), constant(limit, x.dtype))
        return f.add(f.log(_reduced(f.exp(f.subtract(x, peak)), "sum")), peak)
    total = _reduced(x if kind == "log_sum" else f.absolute(x) if kind == "l1" else f.square(x), "sum")
    return f.log(total) if kind == "log_sum" else f.sqrt(total) if kind == "l2" else total


def _shape_left(x: Symbol, axes: Sequence[int], keepdims: bool) -> list[int]:
    return [1 if axis in axes else side for axis, side in enumerate(x.shape) if keepdims or axis not in axes]


def reduce(x: Symbol, kind: str, axes: Iterable[int], *, keepdims: bool = True) -> Symbol:
    """Returns `x` reduced along `axes` by one of `KINDS`. The result has the type of `x`."""
    axes = axes_of(x, axes)
    return reshape(f.as_type(_composed(_lines(x, axes), kind), x.dtype), _shape_left(x, axes, keepdims))


def place_of(x: Symbol, kind: str, axis: int, *, keepdims: bool = True, last: bool = False) -> Symbol:
    """Returns the int64 index along `axis` of the first or last extreme value, where `kind` is "max" or "min"."""
    axis = axis_of(x, axis)
    if not x.shape[axis]:
        raise GraphError(f"axis {axis} of {x} is empty")
    lines = reshape(x, around(x.shape, axis))
    places = Reduce(kind, place="last" if last else "first")(lines)
    if places.shape[1] > 1:
        places = gather_elements(places, place_of(gather_elements(lines, places, 1), kind, 1, last=last), 1)
    return reshape(places, _shape_left(x, [axis], keepdims))
