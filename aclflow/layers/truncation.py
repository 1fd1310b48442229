"""The cast from floats to int64."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..compiler.dialect import kernel_source
from ..compiler.network.work import each_element
from ..graph.records import Array, DType
from ..ir.expr import LONG
from ..ir.intervals import Interval
from ..ir.network import Layer, Shape, Symbol, Work
from ..ir.routine import Launch


@dataclass(frozen=True)
class Truncate(Layer):
    """Converts floats to int64 by dropping their fractions. Values beyond int64 saturate, and NaN gives 0.

    Unlike the other layers, it is exact in all 64 bits on every device.
    """

    stores_64_bits = True

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        return [(inputs[0].shape, LONG)]

    def numpy(self, *inputs: Array) -> Array:
        x, limits = inputs[0].astype(np.float64), np.iinfo(LONG)
        fitting = np.where(np.abs(x) < 2.0**63, x, 0).astype(LONG)
        return np.where(x >= 2.0**63, limits.max, np.where(x <= -(2.0**63), limits.min, fitting))

    def launches(self, work: Work) -> Sequence[Launch]:
        return [each_element(kernel_source("nn_copy"), "truncate_elements", work)]

    def ranges(self, inputs: Sequence[Symbol], given: Sequence[Interval]) -> Sequence[Interval]:
        return [given[0].union(Interval(0, 0))]

    def allows_saturation(self, inputs: Sequence[Symbol], given: Sequence[Interval]) -> bool:
        return True
