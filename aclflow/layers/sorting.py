"""Layers that sort a vector of int32 keys, and that search a sorted one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..compiler.dialect import kernel_source
from ..compiler.network.work import each_element
from ..graph.records import Array, DType
from ..ir.expr import INT
from ..ir.intervals import Interval
from ..ir.network import Layer, Shape, Symbol, Work
from ..ir.routine import Launch

_FIRST_RUN = 64


@dataclass(frozen=True)
class Argsort(Layer):
    """Gives the positions of the keys in rising order. Of equal keys the earlier comes first."""

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        return [(inputs[0].shape, INT)]

    def numpy(self, *inputs: Array) -> Array:
        return np.argsort(inputs[0], kind="stable")

    def ranges(self, inputs: Sequence[Symbol], given: Sequence[Interval]) -> Sequence[Interval]:
        return [Interval(0, inputs[0].size - 1)]

    def launches(self, work: Work) -> Sequence[Launch]:
        [size] = work.inputs[0].shape
        work.scratch("halves", (2, size), INT)
        merges = ((size - 1) // _FIRST_RUN).bit_length()
        passes = [("sort_runs", _FIRST_RUN), *(("merge_sorted_runs", _FIRST_RUN << k) for k in range(merges))]
        return [
            each_element(
                kernel_source("nn_sort"),
                entry,
                work,
                scalars={"run": run, "source": number % 2 * size, "is_last": int(number == merges)},
            )
            for number, (entry, run) in enumerate(passes)
        ]


@dataclass(frozen=True)
class SearchSorted(Layer):
    """Gives, for each of `count` whole numbers from `first` on, how many of the sorted keys do not exceed it."""

    first: int
    count: int

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        return [((self.count,), INT)]

    def numpy(self, *inputs: Array) -> Array:
        return np.searchsorted(inputs[0], np.arange(self.first, self.first + self.count), "right")

    def ranges(self, inputs: Sequence[Symbol], given: Sequence[Interval]) -> Sequence[Interval]:
        return [Interval(0, inputs[0].size)]

    def launches(self, work: Work) -> Sequence[Launch]:
        scalars = {"keys": work.inputs[0].symbol.size, "first": self.first}
        return [each_element(kernel_source("nn_sort"), "count_up_to", work, scalars=scalars)]
