"""Layers that concatenate and stack tensors."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ..compiler.network.work import each_element
from ..graph.errors import GraphError
from ..graph.records import Array, DType
from ..ir.arithmetic import HALF
from ..ir.expr import FLOAT
from ..ir.network import Application, Layer, Mover, Shape, Symbol, Work
from ..ir.routine import Launch
from .formulas import as_type
from .pointwise import Pointwise, leading_type
from .shapes import around, axis_of, reshape

_MOST_PARTS = 7  # inputs of one kernel, since a device may allow it only eight buffers


@dataclass(frozen=True)
class Concatenate(Mover):
    """Joins tensors along `axis`. With a `dtype`, it also converts their floats to that type."""

    axis: int
    dtype: DType | None = field(default=None, repr=False)
    sources = None

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        first, axis = inputs[0], self.axis
        for other in inputs:
            kept = [
                (each.ndim, each.dtype, each.shape[:axis], each.shape[axis + 1 :]) for each in (first, other)
            ]
            if kept[0] != kept[1]:
                raise GraphError(f"{first} and {other} must have one type, and differ only on axis {axis}")
        side = sum(each.shape[axis] for each in inputs)
        return [((*first.shape[:axis], side, *first.shape[axis + 1 :]), self.dtype or first.dtype)]

    def numpy(self, *inputs: Array) -> Array:
        return np.concatenate(inputs, self.axis)

    def joins(self, *inputs: Symbol) -> bool:
        return self.dtype is None and around(inputs[0].shape, self.axis)[0] == 1

    def absorb(self, own: Application, reader: Application) -> tuple[Layer, Sequence[Symbol]] | None:
        """Takes over the cast that follows the last layer of a model under `float16=True`."""
        is_cast = isinstance(reader.layer, Pointwise) and reader.layer.name == "cast"
        if is_cast and (own.outputs[0].dtype, reader.outputs[0].dtype) == (HALF, FLOAT):
            return None if self.joins(*own.inputs) else (Concatenate(self.axis, FLOAT), own.inputs)
        return None

    def launches(self, work: Work) -> Sequence[Launch]:
        rows = around(work.outputs[0].shape, self.axis)[0]
        edges = [0, *itertools.accumulate(each.symbol.size // rows for each in work.inputs)]
        choices = "".join(
            f"    if (column >= edge{k} && column < edge{k + 1})\n"
            f"        value = in{k}_get(global_z, row * (edge{k + 1} - edge{k}) + column - edge{k});\n"
            for k in range(len(work.inputs))
        )
        source = (
            "void concatenate() {\n    if (element >= size) return;\n"
            "    int row = element / width, column = element % width;\n"
            f"    out0_type value = out0_type(0);\n{choices}    out0_set(global_z, element, value);\n}}\n"
        )
        scalars = {"width": edges[-1], **{f"edge{k}": edge for k, edge in enumerate(edges)}}
        return [each_element(source, "concatenate", work, scalars=scalars)]


def concatenate(parts: Sequence[Symbol], axis: int) -> Symbol:
    parts = [each for each in parts if each.size] or parts
    axis, dtype = axis_of(parts[0], axis), leading_type(parts)
    parts = [as_type(each, dtype) if each.dtype.kind == dtype.kind == "f" else each for each in parts]
    layer = Concatenate(axis)
    while len(parts) > _MOST_PARTS and not layer.joins(*parts):
        parts = [concatenate(parts[k : k + _MOST_PARTS], axis) for k in range(0, len(parts), _MOST_PARTS)]
    return parts[0] if len(parts) == 1 else layer(*parts)


def stack(parts: Sequence[Symbol], axis: int) -> Symbol:
    axis, shape = axis_of(parts[0], axis, extra=1), parts[0].shape
    for other in parts:
        if other.shape != shape:
            raise GraphError(f"{parts[0]} and {other} must have one shape")
    return concatenate([reshape(each, (*shape[:axis], 1, *shape[axis:])) for each in parts], axis)
