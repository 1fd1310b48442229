"""Turns a matrix product into a tiled product."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...ir.network import Shape, Symbol
from ...ir.routine import MAX_GROUPS
from ..matmul import Matmul
from ..shapes import Rearrange
from .conversions import BLOCK, FoldedAxis, ToBlocks, ToFragments, blocks_for
from .operands import unshaped, wastes_memory
from .product import SourceStrides, TiledProduct


class _Matrices(NamedTuple):
    """A strided view of `source`. The axes are the matrix, its lines, and the elements along which sums run."""

    source: Symbol
    sides: Shape
    strides: Shape
    start: int


def _matrices(x: Symbol, *, transposed: bool) -> _Matrices:
    """Returns `x` as matrices. If it is a transpose or a slice, as the heads of attention are, that is not made."""
    rows, columns = x.shape[-2:]
    sides = x.size // (rows * columns), rows, columns
    strides: Shape = rows * columns, columns, 1
    source, start = x, 0
    if (step := unshaped(x).step) is not None and isinstance(view := step.layer, Rearrange):
        axes = ((1, 0),) * (3 - len(view.axes)) + view.axes
        if tuple(side for side, _ in axes) == sides:
            source, strides, start = step.inputs[0], tuple(stride for _, stride in axes), view.start
    order = (0, 2, 1) if transposed else (0, 1, 2)
    return _Matrices(source, tuple(sides[k] for k in order), tuple(strides[k] for k in order), start)


def tiled_matmul(layer: Matmul, inputs: Sequence[Symbol]) -> Symbol | None:
    """Returns the output of `layer`, computed on matrix units, or None if they do not suit it.

    The columns of the second operand are the filters. The first operand is read in place if its rows are whole blocks.
    """
    first, second, *extras = inputs
    shape = layer.shape(first, second)
    a, b = _matrices(first, transposed=layer.transpose_a), _matrices(second, transposed=not layer.transpose_b)
    matrices, (count, rows, depth), filters = math.prod(shape[:-2]), a.sides, shape[-1]
    if (
        matrices > MAX_GROUPS
        or wastes_memory(first.size, depth)
        or (second.dtype.kind != "f" and second.value is None)
    ):
        return None
    values, source = a.source, SourceStrides(a.start, a.strides[0], a.strides[1], BLOCK)
    if depth % BLOCK or a.strides[2] != 1:
        lines = FoldedAxis(rows, a.strides[1], rows)
        values = ToBlocks(first.dtype, count, a.strides[0], (FoldedAxis(), lines), a.start).of(
            a.source, depth, a.strides[2]
        )
        source = SourceStrides(0, rows * BLOCK, BLOCK, count * rows * BLOCK)
    if count == 1:
        source = source._replace(matrix=0)
    elif b.sides[0] == 1 and source.matrix == rows * source.image:
        matrices, rows = 1, count * rows
    product = TiledProduct(
        shape=shape,
        layout="rows",
        channels=filters,
        matrices=matrices,
        tiles=blocks_for(filters),
        blocks=blocks_for(depth),
        images=rows,
        source=source,
        shares_weights=b.sides[0] == 1,
        epilogue=layer.epilogue,
    )
    return product(values, ToFragments(b.sides, b.strides, b.start)(b.source), *extras)
