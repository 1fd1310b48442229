"""Resampling of axes through tables of indices and weights. Padding and resizing are both built on it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..compiler.dialect import kernel_source
from ..compiler.network.work import each_element
from ..graph.errors import GraphError
from ..graph.limits import MAX_SIDE, check_size
from ..graph.records import Array, DType
from ..ir.intervals import Interval
from ..ir.network import Layer, Shape, Symbol, Work, constant
from ..ir.routine import Launch
from .formulas import as_type
from .shapes import around, axes_of, expand, reshape, sliced

_MOST_TAPS_AT_ONCE = 64  # with more taps, resampling one axis after the other is less work
PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


class SamplingTable(NamedTuple):
    """The input indices (`places`) and weights that give each output along one axis.

    Both arrays have the shape (outputs, taps). An output whose indices are negative gets the fill value.
    """

    places: Array
    weights: Array

    @classmethod
    def picking(cls, places: Array) -> SamplingTable:
        """Returns the table in which each output is a copy of the one input at its index in `places`."""
        return cls(places[:, None], np.ones((len(places), 1)))

    def packed(self) -> Array:
        """Returns the table as the kernel reads it: int32 pairs of an index and the bits of a float32 weight."""
        return np.stack([self.places.astype(np.int32), self.weights.astype(np.float32).view(np.int32)], -1)


@dataclass(frozen=True)
class Resample(Layer):
    """Resamples the two middle axes of a tensor of shape (outer, height, width, inner).

    Its inputs are the tensor, the packed tables of both axes, and the fill value. `rows` and `columns` are the
    shapes of the two tables.
    """

    rows: Shape
    columns: Shape

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        x = inputs[0]
        return [((x.shape[0], self.rows[0], self.columns[0], x.shape[3]), x.dtype)]

    def numpy(self, *inputs: Array) -> Array:
        x, table, fill = inputs
        rows, columns = np.split(table, [2 * self.rows[0] * self.rows[1]])
        rows, columns = rows.reshape(*self.rows, 2), columns.reshape(*self.columns, 2)
        for axis, taps in ((1, rows), (2, columns)):
            parts = (np.take(x, places, axis) for places in taps[..., 0].T)
            weights = taps[..., 1].view(np.float32).T.reshape(taps.shape[1], -1, *[1] * (3 - axis))
            x = next(parts) if len(weights) == 1 else np.asarray(sum(map(np.multiply, parts, weights)))
        x[:, rows[:, 0, 0] < 0] = x[:, :, columns[:, 0, 0] < 0] = fill
        return x

    def ranges(self, inputs: Sequence[Symbol], given: Sequence[Interval]) -> Sequence[Interval]:
        return [given[0].union(given[2])] if self._only_picks else ()

    def allows_saturation(self, inputs: Sequence[Symbol], given: Sequence[Interval]) -> bool:
        return self._only_picks

    @property
    def _only_picks(self) -> bool:
        return self.rows[1] == self.columns[1] == 1

    def repetition(self, *inputs: Symbol) -> int:
        """Returns how many times it repeats each pixel along both axes, or 0 if it does anything else."""
        x, table, _ = inputs
        factor = self.rows[0] // x.shape[1]
        if not self._only_picks or table.value is None:
            return 0
        repeated = np.concatenate([np.arange(side).repeat(factor) for side in x.shape[1:3]])
        return factor if np.array_equal(table.value[::2], repeated) else 0

    def effort(self, *inputs: Symbol) -> int:
        outer, _, width, inner = inputs[0].shape
        return outer * inner * (math.prod(self.rows) * width + self.rows[0] * math.prod(self.columns))

    def launches(self, work: Work) -> Sequence[Launch]:
        names = "in_height", "in_width", "inner", "height", "row_taps", "width", "column_taps"
        scalars = dict(zip(names, (*work.inputs[0].shape[1:], *self.rows, *self.columns), strict=True))
        entry = "pick" if self._only_picks else "blend"
        return [each_element(kernel_source("nn_resample"), entry, work, scalars=scalars)]


def resample(x: Symbol, taps: Mapping[int, SamplingTable], fill: Symbol) -> Symbol:
    """Returns `x` resampled along each axis that has a table in `taps`. Adjacent axes are done two at a time."""
    pending, fill = dict(sorted(taps.items())), as_type(reshape(fill, ()), x.dtype)
    while pending:
        last, columns = pending.popitem()
        first, rows = last, SamplingTable.picking(np.zeros(1))
        before = pending.get(last - 1)
        if before and before.places.shape[1] * columns.places.shape[1] <= _MOST_TAPS_AT_ONCE:
            first, rows = pending.popitem()
        outer, area, inner = around(x.shape, first, last)
        table = constant(np.concatenate([rows.packed().ravel(), columns.packed().ravel()]))
        planes = reshape(x, (outer, area // x.shape[last], x.shape[last], inner))
        result = Resample(rows.places.shape, columns.places.shape)(planes, table, fill)
        x = reshape(result, (*x.shape[:first], *result.shape[2 - last + first : 3], *x.shape[last + 1 :]))
    return x


def pad(x: Symbol, widths: Mapping[int, Sequence[int]], mode: str, fill: Symbol) -> Symbol:
    """Returns `x` padded by `widths`, which maps axes to the amounts before and after. Negative amounts crop."""
    widths = dict(zip(axes_of(x, widths), widths.values(), strict=True))
    shape = [side + sum(widths.get(axis, ())) for axis, side in enumerate(x.shape)]
    if mode not in PAD_MODES or fill.size != 1 or not all(0 <= side < MAX_SIDE for side in shape):
        raise GraphError(f"{x} cannot be padded to {tuple(shape)} in mode {mode!r} with {fill}")
    check_size(shape, x.dtype)
    cuts = {
        k: slice(max(-a, 0), max(x.shape[k] + min(b, 0), 0)) for k, (a, b) in widths.items() if min(a, b) < 0
    }
    x = sliced(x, cuts) if cuts else x
    if not x.size:
        return expand(as_type(reshape(fill, ()), x.dtype), shape)
    taps = {}
    for axis, (before, after) in widths.items():
        if max(before, after) > 0:
            options = {"constant_values": -1} if mode == "constant" else {}
            amounts = max(before, 0), max(after, 0)
            places = np.pad(np.arange(x.shape[axis]), amounts, mode, **options)  # type: ignore[call-overload]
            taps[axis] = SamplingTable.picking(places)
    return resample(x, taps, fill)
