"""Layers that write into a tensor by index.

Negative indices count from the end. An update whose index is computed at run time and lies outside the tensor is
ignored. The updates of one element take effect in their order, so every run gives the same result.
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
from ..ir.network import Layer, Mover, Shape, Symbol, Work, constant
from ..ir.routine import Launch
from . import formulas as f
from .gathering import FlatIndex, checked_axis, checked_parts, gather
from .lowering import kernel_type
from .pointwise import leading_type
from .resampling import pad
from .scans import KINDS, combining, range_of_product
from .shapes import around, expand, reshape, sliced
from .sorting import Argsort, SearchSorted

REDUCTIONS = ("replace", *KINDS, "mean")
_CHUNK = 512


@dataclass(frozen=True)
class Scatter(Mover):
    """Replaces rows of a matrix. The inputs are the matrix, the new rows, and the place of each, or -1 for none."""

    sources = 2

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        return [(inputs[0].shape, inputs[0].dtype)]

    def numpy(self, *inputs: Array) -> Array:
        x, updates, rows = inputs
        owners = np.full(len(x) + 1, -1)  # The last one takes the updates that have no place.
        np.maximum.at(owners, rows, np.arange(len(rows)))
        return np.where(owners[:-1, None] < 0, x, updates[owners[:-1]])

    def launches(self, work: Work) -> Sequence[Launch]:
        (rows, inner), source = work.inputs[0].shape, kernel_source("nn_scatter")
        work.scratch("owners", (rows,), INT)
        return [
            each_element(source, "clear_owners", work, rows),
            each_element(source, "claim_rows", work, work.inputs[2].symbol.size),
            each_element(source, "replace_rows", work, scalars={"inner": inner}),
        ]


@dataclass(frozen=True)
class ScatterReduce(Layer):
    """Combines updates with the rows of a matrix, by one of `KINDS`.

    The inputs are the matrix, the updates, a list of the updates in the order of their rows, and the places in that
    list at which each row starts and the last one ends.
    """

    kind: str

    @property
    def name(self) -> str:
        return f"scatter {self.kind}"

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        return [(inputs[0].shape, inputs[0].dtype)]

    def numpy(self, *inputs: Array) -> Array:
        x, updates, order, starts = inputs
        result = x.astype(np.float32 if x.dtype == np.float16 else x.dtype)
        rows = np.arange(len(x)).repeat(np.diff(starts))
        KINDS[self.kind].at(result, rows, updates[order[starts[0] :]].astype(result.dtype))
        return result

    def ranges(self, inputs: Sequence[Symbol], given: Sequence[Interval]) -> Sequence[Interval]:
        both, count = given[0].union(given[1]), inputs[2].size
        if self.kind == "product":
            return range_of_product(both, count + 1)
        return [given[0].plus(given[1].sums(count)) if self.kind == "sum" else both]

    def allows_saturation(self, inputs: Sequence[Symbol], given: Sequence[Interval]) -> bool:
        return self.kind in ("max", "min")

    def launches(self, work: Work) -> Sequence[Launch]:
        x, (updates, inner) = work.inputs[0].symbol, work.inputs[1].shape
        totals = updates // _CHUNK * inner
        work.scratch("totals", (max(totals, 1),), kernel_type(x.dtype))
        return [
            combining("nn_scatter", entry, work, size, self.kind, {"inner": inner}, {"CHUNK": _CHUNK})
            for entry, size in (("combine_chunks", totals), ("combine_rows", x.size))
            if size
        ]


def _scattered(x: Symbol, rows: Symbol, updates: Symbol, reduction: str) -> Symbol:
    """Returns `x` after the updates. They have a row for each of `rows`, which count rows of that length in `x`."""
    if x.dtype.kind == updates.dtype.kind == "f":
        x, updates = (f.as_type(each, leading_type([x, updates])) for each in (x, updates))
    if x.dtype != updates.dtype:
        raise GraphError(f"{x} and its updates, {updates}, must have one type")
    if not updates.size:
        return x
    inner = updates.size // rows.size
    rows, updates = reshape(rows, (rows.size,)), reshape(updates, (rows.size, inner))
    matrix = reshape(x, (x.size // inner, inner))
    if reduction == "replace":
        return reshape(Scatter()(matrix, updates, rows), x.shape)
    if x.dtype == bool:
        if reduction == "mean":
            raise GraphError(f"a mean needs numbers, not {x}")
        reduction = {"sum": "max", "product": "min"}.get(reduction, reduction)
    order = Argsort()(rows)
    starts = SearchSorted(-1, matrix.shape[0] + 1)(gather(rows, order, 0))
    if reduction != "mean":
        return reshape(ScatterReduce(reduction)(matrix, updates, order, starts), x.shape)
    wide = np.promote_types(x.dtype, np.float32) if x.dtype.kind == "f" else np.dtype(np.int64)
    sums = ScatterReduce("sum")(f.as_type(matrix, wide), f.as_type(updates, wide), order, starts)
    counts = f.subtract(sliced(starts, {0: slice(1, None)}), sliced(starts, {0: slice(-1)}))
    counts = reshape(
        f.as_type(f.add(f.maximum(counts, constant(0, INT)), constant(1, INT)), wide), (counts.size, 1)
    )
    if wide.kind != "f":  # The mean of integers is rounded down.
        sums = f.subtract(sums, f.modulo(sums, counts))
    return reshape(f.as_type(f.divide(sums, counts), x.dtype), x.shape)


def scatter_nd(x: Symbol, indices: Symbol, updates: Symbol, reduction: str = "replace") -> Symbol:
    """Returns `x` with updates at `indices`, whose last axis has an index for each of the first axes of `x`."""
    sides = checked_parts(x, indices, 0)
    if updates.shape != (shape := (*indices.shape[:-1], *x.shape[len(sides) :])):
        raise GraphError(
            f"for {x} and indices of shape {indices.shape}, the updates must be {shape}, not {updates}"
        )
    return _scattered(x, FlatIndex(sides, math.prod(indices.shape[:-1]))(indices), updates, reduction)


def scatter_elements(
    x: Symbol, indices: Symbol, updates: Symbol, axis: int, reduction: str = "replace"
) -> Symbol:
    """Returns `x` with each update at its own position, except along `axis`, where `indices` gives it."""
    axis = checked_axis(x, indices, axis)
    pairs = enumerate(zip(x.shape, indices.shape, strict=False))
    gaps = {k: (0, whole - side) for k, (whole, side) in pairs if k != axis and whole != side}
    if indices.ndim != x.ndim or updates.shape != indices.shape or any(gap < 0 for _, gap in gaps.values()):
        raise GraphError(
            f"the indices and the updates must have one shape, which fits within {x} except on axis {axis}, "
            f"not {indices.shape} and {updates.shape}"
        )
    if gaps and updates.size:
        indices = f.as_type(indices, np.promote_types(indices.dtype, INT))
        indices = pad(indices, gaps, "constant", constant(x.shape[axis], indices.dtype))
        updates = pad(updates, gaps, "constant", constant(0, updates.dtype))
    _, picks, inner = around(indices.shape, axis)
    return _scattered(x, FlatIndex((x.shape[axis],), picks, inner)(indices), updates, reduction)


def max_unpool(x: Symbol, indices: Symbol, shape: Shape) -> Symbol:
    """Returns zeros of `shape`, with the elements of `x` at `indices`, which count through the whole result."""
    if indices.shape != x.shape or min(shape, default=0) < 1:
        raise GraphError(f"{x} cannot be unpooled to shape {shape} by indices of shape {indices.shape}")
    zeros = expand(constant(0, x.dtype), (math.prod(shape),))
    return reshape(scatter_nd(zeros, reshape(indices, (*x.shape, 1)), x), shape)
