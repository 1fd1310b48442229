"""Layers that read a tensor by index.

Negative indices count from the end. Indices that are computed at run time are clamped to the axis.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..compiler.dialect import kernel_source
from ..compiler.network.work import each_element
from ..graph.errors import GraphError
from ..graph.records import Array, DType
from ..ir.network import Mover, Shape, Symbol, Work
from ..ir.routine import Launch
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


def _checked_axis(x: Symbol, indices: Symbol, axis: int) -> int:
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
    axis = _checked_axis(x, indices, axis)
    if indices.value is not None and indices.size == 1:
        index = int(indices.value.item()) % x.shape[axis]
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        return reshape(sliced(x, {axis: slice(index, index + 1)}), shape)
    return Gather(axis)(x, indices)


def gather_elements(x: Symbol, indices: Symbol, axis: int) -> Symbol:
    axis = _checked_axis(x, indices, axis)
    others = {k: side for k, side in enumerate(indices.shape) if k != axis}
    if indices.ndim != x.ndim or any(side > x.shape[k] for k, side in others.items()):
        raise GraphError(f"indices of shape {indices.shape} must fit within {x}, except on axis {axis}")
    return Gather(axis, elements=True)(sliced(x, {k: slice(side) for k, side in others.items()}), indices)
