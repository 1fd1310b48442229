"""The layer that finds the largest or smallest elements along an axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..compiler.dialect import kernel_source
from ..compiler.network.work import each_element
from ..graph.errors import GraphError
from ..graph.records import Array, DType
from ..ir.intervals import Interval
from ..ir.network import Layer, Shape, Symbol, Work
from ..ir.routine import Launch
from .shapes import around, axis_of

_LONGEST_LOOP = 1 << 15  # llvmpipe stops longer loops early


@dataclass(frozen=True)
class TopK(Layer):
    """Finds the `k` largest or smallest values along `axis`, in order, and their indices.

    Of equal values the earlier comes first. NaN counts as the largest value.
    """

    k: int
    axis: int
    largest: bool

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        [x] = inputs
        if not 0 <= self.k <= x.shape[self.axis]:
            raise GraphError(f"k={self.k} is not valid; axis {self.axis} of {x} has {x.shape[self.axis]}")
        shape = (*x.shape[: self.axis], self.k, *x.shape[self.axis + 1 :])
        return [(shape, x.dtype), (shape, np.dtype(np.int64))]

    def numpy(self, *inputs: Array) -> Sequence[Array]:
        [x], axis = inputs, self.axis
        order = np.argsort(np.flip(x, axis) if self.largest else x, axis, kind="stable")
        if self.largest:
            order = x.shape[axis] - 1 - np.flip(order, axis)
        places = order.take(range(self.k), axis)
        return np.take_along_axis(x, places, axis), places

    def ranges(self, inputs: Sequence[Symbol], given: Sequence[Interval]) -> Sequence[Interval]:
        return given[0], Interval(0, inputs[0].shape[self.axis] - 1)

    def launches(self, work: Work) -> Sequence[Launch]:
        [x] = work.inputs
        _, choices, inner = around(x.shape, self.axis)
        work.scratch("ranks", x.shape if choices > _LONGEST_LOOP else (1,), np.int32)
        scalars = {"choices": choices, "inner": inner, "wanted": self.k, "largest": int(self.largest)}
        scalars["is_signed"] = int(x.dtype.kind == "i")
        return [
            each_element(
                kernel_source("nn_top_k"),
                "top_k",
                work,
                x.symbol.size,
                scalars={**scalars, "from": start, "until": min(start + _LONGEST_LOOP, choices)},
                constants={"FLOATS": int(x.dtype.kind == "f")},
            )
            for start in range(0, choices, _LONGEST_LOOP)
        ]


def top_k(x: Symbol, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Symbol, ...]:
    return TopK(k, axis_of(x, axis), largest).apply(x)
