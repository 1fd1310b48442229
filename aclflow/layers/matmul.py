"""Matrix products, with NumPy's broadcasting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..graph.errors import GraphError
from ..graph.records import Array
from ..ir.network import Shape, Symbol, Work, constant
from ..ir.routine import Launch
from . import formulas
from .gemm import USUAL_BOXES, GemmSizes, gemm_launch, gemm_sizes, strides, tiles
from .joining import concatenate
from .shapes import Reshape, expand, sliced
from .weighted_sum import WeightedSum

_FEW_ROWS = 32
_MOST_WEIGHT_BYTES = 1 << 27  # the largest buffer that OpenGL ES 3.1 promises


@dataclass(frozen=True)
class Matmul(WeightedSum):
    """A batch of matrix products. Each operand is either a single matrix or has as many matrices as the result."""

    transpose_a: bool = False
    transpose_b: bool = False

    @property
    def name(self) -> str:
        return self._named("matmul")

    def shape(self, first: Symbol, second: Symbol) -> Shape:
        rows, depth = first.shape[-2:][:: -1 if self.transpose_a else 1]
        other, columns = second.shape[-2:][:: -1 if self.transpose_b else 1]
        if depth != other:
            raise GraphError(
                f"cannot multiply shapes {first.shape} and {second.shape}: rows of {depth} values meet {other}"
            )
        return (*_batch_shape(first, second), rows, columns)

    def depth(self, first: Symbol) -> int:
        return first.shape[-2 if self.transpose_a else -1]

    def sums(self, first: Array, second: Array) -> Array:
        a = first.swapaxes(-1, -2) if self.transpose_a else first
        return np.asarray(a @ (second.swapaxes(-1, -2) if self.transpose_b else second))

    def channel_axis(self) -> int:
        return -1

    def scaled(self, weights: Symbol, factors: Symbol) -> Symbol:
        return formulas.multiply(
            weights, Reshape((factors.size, 1))(factors) if self.transpose_b else factors
        )

    def biased(self, first: Symbol, second: Symbol, bias: Symbol | None) -> Symbol:
        """Returns the product plus `bias`.

        Weights that are too large for one buffer are split into blocks of columns.
        """
        whole = super().biased(first, second, bias)
        columns, weight_bytes = whole.shape[-1], second.size * second.dtype.itemsize
        if second.value is None or weight_bytes <= _MOST_WEIGHT_BYTES:
            return whole
        width, parts = max(1, columns * _MOST_WEIGHT_BYTES // weight_bytes), []
        for start in range(0, columns, width):
            cut = slice(start, start + width)
            own = sliced(bias, {-1: cut}) if bias is not None and bias.shape[-1:] == (columns,) else bias
            parts.append(super().biased(first, sliced(second, {-2 if self.transpose_b else -1: cut}), own))
        return concatenate(parts, -1)

    def launches(self, work: Work) -> Sequence[Launch]:
        a, b = (each.symbol for each in work.inputs[:2])
        *batch, rows, columns = work.outputs[0].shape
        count, depth = math.prod(batch), self.depth(a)
        if b.size == depth * columns and not self.transpose_a:
            count, rows = 1, count * rows
        # Few rows make a poor tile, so with constant weights the rows of all frames become the columns.
        swapped = b.value is not None and rows < _FEW_ROWS
        b_by_column = (
            swapped and work.target.schedule == "strips" if b.value is not None else self.transpose_b
        )
        if b_by_column != self.transpose_b:
            b = b.derive("transposed", lambda array: np.ascontiguousarray(array.swapaxes(-1, -2)))
        # For each operand: the steps to the next matrix, to the next row or column of the result, and in depth.
        a_steps = (rows * depth * (a.size > rows * depth), *((1, rows) if self.transpose_a else (depth, 1)))
        b_steps = (
            depth * columns * (b.size > depth * columns),
            *((depth, 1) if b_by_column else (1, columns)),
        )
        sides = [(a, a_steps, rows, columns), (b, b_steps, columns, 1)]
        (left, lefts, height, down), (right, rights, width, across) = sides[::-1] if swapped else sides
        each = GemmSizes(count, height, width, depth)
        whole = gemm_sizes(work.bind("left", left), work.frames, each)
        scalars = {
            **strides("left", batch=lefts[0], row=lefts[1], depth=lefts[2]),
            **strides("right", batch=rights[0], run=0, column=rights[1], depth=rights[2]),
            **strides("result", batch=rows * columns, run=0, row=down, column=across),
            **strides("channel", batch=0, row=int(swapped), column=int(not swapped)),
            "run_length": width,
        }
        usual = GemmSizes(1, columns, USUAL_BOXES, depth) if work.steady else whole
        ranked = [tile for _, tile in sorted(tiles(usual, work.target), key=lambda pair: pair[0])]
        tile = work.choose("block", ranked, rounds=a.dtype.kind == "f")
        output_code = self.output_code(work)
        return [gemm_launch("nn_strided", output_code, each, whole, tile, work.bind("right", right), scalars)]


def _batch_shape(a: Symbol, b: Symbol) -> Shape:
    try:
        return np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise GraphError(f"the leading axes of shapes {a.shape} and {b.shape} do not broadcast") from None


def matmul(a: Symbol, b: Symbol, bias: Symbol | None = None, *, transpose_b: bool = False) -> Symbol:
    """Returns `a @ b + bias`, with NumPy's rules for vectors and for broadcasting."""
    if not a.ndim or not b.ndim:
        raise GraphError(f"cannot multiply shapes {a.shape} and {b.shape}: each needs at least one axis")
    left = Reshape((1, a.size))(a) if a.ndim == 1 else a
    right = Reshape((b.size, 1))(b) if b.ndim == 1 else b
    batch = _batch_shape(left, right)
    left, right = (
        each if math.prod(each.shape[:-2]) == 1 else expand(each, (*batch, 1, 1)) for each in (left, right)
    )
    result = Matmul(transpose_b=transpose_b).biased(left, right, bias)
    shape = (*batch, *result.shape[-2:-1] * (a.ndim > 1), *result.shape[-1:] * (b.ndim > 1))
    return result if shape == result.shape else Reshape(shape)(result)


def gemm(
    a: Symbol,
    b: Symbol,
    c: Symbol | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Symbol:
    """Returns `alpha * a @ b + beta * c` for two matrices `a` and `b`."""
    if (a.ndim, b.ndim) != (2, 2):
        raise GraphError(f"it multiplies two matrices, not shapes {a.shape} and {b.shape}")
    layer = Matmul(bool(transpose_a), bool(transpose_b))
    if c is not None and beta != 1:
        c = formulas.multiply(c, constant(beta, c.dtype)) if beta else None
    if alpha == 1:
        return layer.biased(a, b, c)
    product = layer.biased(a, b, None)
    product = formulas.multiply(product, constant(alpha, product.dtype))
    return product if c is None else formulas.add(product, c)
