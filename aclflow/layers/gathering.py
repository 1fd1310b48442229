"""Layers that read a tensor by index.

Negative indices count from the end. Indices that are computed at run time are clamped to the axis.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..compiler.dialect import kernel_source
from ..compiler.network.work import each_element
from ..graph.errors import GraphError
from ..graph.records import Array, DType
from ..ir.expr import INT
from ..ir.intervals import Interval
from ..ir.network import Layer, Mover, Shape, Symbol, Work, constant, counting
from ..ir.routine import Launch
from . import formulas as f
from .shapes import around, axis_of, reshape, sliced


@dataclass(frozen=True)
class Gather(Mover):
    """Selects slices along `axis` by index. With `elements`, each element of the output has an index of its own."""

    axis: int
    elements: bool = False

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        x, indices = inputs
        whole = (*x.shape[: self.axis], *indices.shape, *x.shape[self.axis + 1 :])
        return [(indices.shape if self.elements else whole, x.dtype)]

    def numpy(self, *inputs: Array) -> Array:
        x, indices = inputs[0], inputs[1].astype(np.int64)
        side = x.shape[self.axis]
        indices = np.clip(np.where(indices < 0, indices + side, indices), 0, side - 1)
        return np.take_along_axis(x, indices, self.axis) if self.elements else np.take(x, indices, self.axis)

    def launches(self, work: Work) -> Sequence[Launch]:
        x, indices = work.inputs
        _, choices, inner = around(x.shape, self.axis)
        picks = indices.shape[self.axis] if self.elements else indices.symbol.size
        scalars = {"choices": choices, "inner": inner, "picks": picks, "each_its_own": int(self.elements)}
        return [each_element(kernel_source("nn_gather"), "gather", work, scalars=scalars)]


@dataclass(frozen=True)
class FlatIndex(Layer):
    """Turns indices into the axes of lengths `sides` into positions within a tensor `(outer, *sides, inner)`.

    The input counts as `(outer, picks, inner, len(sides))`, and the output is a vector. An index that is outside
    its axis gives -1, unless the layer `clamps` it.
    """

    sides: Shape
    picks: int
    inner: int = 1
    clamps: bool = False

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        return [((inputs[0].size // len(self.sides),), INT)]

    def numpy(self, *inputs: Array) -> Array:
        parts = inputs[0].astype(np.int64).reshape(-1, self.picks, self.inner, len(self.sides))
        parts = np.where(parts < 0, parts + self.sides, parts)
        outer, _, inner = np.indices(parts.shape[:3], sparse=True)
        whole = len(parts), *self.sides, self.inner
        places = np.ravel_multi_index((outer, *np.moveaxis(parts, -1, 0), inner), whole, "clip")
        return np.where(self.clamps | ((parts >= 0) & (parts < self.sides)).all(-1), places, -1)

    def allows_saturation(self, inputs: Sequence[Symbol], given: Sequence[Interval]) -> bool:
        return True

    def launches(self, work: Work) -> Sequence[Launch]:
        work.bind("sides", constant(self.sides, INT))
        scalars = {
            "parts": len(self.sides),
            "picks": self.picks,
            "inner": self.inner,
            "clamps": int(self.clamps),
        }
        return [each_element(kernel_source("nn_flat_index"), "flat_index", work, scalars=scalars)]


def checked_axis(x: Symbol, indices: Symbol, axis: int) -> int:
    """Returns `axis` counted from the front, after checking the type of `indices`, and any constant values."""
    axis = axis_of(x, axis)
    side = x.shape[axis]
    if indices.dtype.kind not in "iu" or indices.dtype == np.uint32:
        raise GraphError(f"indices must be int32, int64 or narrower integers, not {indices.dtype}")
    if indices.size and not side:
        raise GraphError(f"axis {axis} of {x} is empty")
    if indices.value is not None:
        for index in indices.value[(indices.value < -side) | (indices.value >= side)][:1]:
            raise GraphError(f"index {index} is outside axis {axis} of {x}; use {-side} to {side - 1}")
    return axis


def gather(x: Symbol, indices: Symbol, axis: int) -> Symbol:
    axis = checked_axis(x, indices, axis)
    if indices.value is not None and indices.size == 1:
        index = int(indices.value.item()) % x.shape[axis]
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        return reshape(sliced(x, {axis: slice(index, index + 1)}), shape)
    return Gather(axis)(x, indices)


def gather_elements(x: Symbol, indices: Symbol, axis: int) -> Symbol:
    axis = checked_axis(x, indices, axis)
    others = {k: side for k, side in enumerate(indices.shape) if k != axis}
    if indices.ndim != x.ndim or any(side > x.shape[k] for k, side in others.items()):
        raise GraphError(f"indices of shape {indices.shape} must fit within {x}, except on axis {axis}")
    return Gather(axis, elements=True)(sliced(x, {k: slice(side) for k, side in others.items()}), indices)


def checked_parts(x: Symbol, indices: Symbol, first: int) -> Shape:
    """Returns the lengths of the axes of `x`, from `first` on, for which the last axis of `indices` has an index."""
    if not 0 <= first < indices.ndim or not 1 <= indices.shape[-1] <= x.ndim - first:
        raise GraphError(
            f"the last axis of the indices must have an index for 1 to {x.ndim - first} axes of {x}, "
            f"but their shape is {indices.shape}"
        )
    for part in range(indices.shape[-1]):
        checked_axis(
            x, indices if indices.value is None else constant(indices.value[..., part]), first + part
        )
    return x.shape[first : first + indices.shape[-1]]


def gather_nd(x: Symbol, indices: Symbol, batch_axes: int = 0) -> Symbol:
    """Returns the parts of `x` at `indices`, whose last axis has an index for each axis after the `batch_axes`."""
    sides = checked_parts(x, indices, batch_axes)
    if indices.shape[:batch_axes] != x.shape[:batch_axes]:
        raise GraphError(
            f"{x} and indices of shape {indices.shape} must agree on their first {batch_axes} axes"
        )
    last, rows = batch_axes + len(sides), indices
    if last > 1:
        rows = FlatIndex(sides, math.prod(indices.shape[batch_axes:-1]), clamps=True)(indices)
    return Gather(0)(
        reshape(x, (math.prod(x.shape[:last]), *x.shape[last:])), reshape(rows, indices.shape[:-1])
    )


def one_hot(indices: Symbol, depth: int, axis: int) -> Symbol:
    """Returns booleans with a new `axis` of length `depth`, which are true at each index."""
    axis = axis_of(indices, axis, extra=1)
    if depth < 1:
        raise GraphError(f"its depth is {depth}; use at least 1")
    places = counting(depth).reshape(-1, *[1] * (indices.ndim - axis))
    indices = reshape(indices, (*indices.shape[:axis], 1, *indices.shape[axis:]))
    if indices.dtype.kind == "u":
        return f.equal(indices, constant(places, np.uint32))
    return f.bitwise_or(
        f.equal(indices, constant(places, INT)), f.equal(indices, constant(places - depth, INT))
    )
