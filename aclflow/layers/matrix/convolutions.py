"""Turns a convolution into a tiled product."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...graph.records import Array
from ...ir.network import Symbol
from ...ir.routine import MAX_GROUPS
from ..convolution import Convolution
from ..convolution_shape import ConvolutionAxis, ConvolutionGeometry
from ..joining import Concatenate, concatenate
from ..resampling import Resample
from ..shapes import reshape
from .conversions import BLOCK, FoldedAxis, ToBlocks, blocks_for, fragments
from .operands import Blocked, Conversions, blocked_form, sides_of, to_blocks, unshaped, wastes_memory
from .product import MAX_PADDED_SIDE, Enlargement, SourceStrides, TiledProduct

_FEW_FILTERS = 4  # With fewer, a change of layout costs more than the products.


def fits_tiles(layer: Convolution) -> bool:
    """Returns whether a tiled product can compute this convolution, given operands of the right types."""
    g = layer.geometry
    fills_blocks = g.groups == 1 or (g.channels % BLOCK, g.filters % BLOCK) == (0, 0)
    return (
        layer.method in ("auto", "gemm")
        and len(g.axes) <= 2
        and (fills_blocks or _shares_blocks(g))
        and g.groups <= MAX_GROUPS
        and all(
            max(a.side, covered) + abs(a.pad) < MAX_PADDED_SIDE
            for a, covered in zip(g.axes, g.covered, strict=True)
        )
    )


def _shares_blocks(g: ConvolutionGeometry) -> bool:
    """Returns whether several groups make up each block, in the input and in the output, as when it is depthwise."""
    return g.groups > 1 and g.channels == g.filters < BLOCK and BLOCK % g.channels == 0


def tiled_convolution(
    layer: Convolution, inputs: Sequence[Symbol], conversions: Conversions
) -> Symbol | None:
    """Returns the output of `layer`, computed on matrix units, or None if they do not suit it."""
    (x, weights, *extras), g = inputs, layer.geometry
    if weights.value is None or not fits_tiles(layer):
        return None
    is_plain, filters = blocked_form(x, sides_of(x.shape)) is None, g.shape[1]
    high, wide = g.three_axes[1:]
    if is_plain and (filters < _FEW_FILTERS or wastes_memory(x.size, x.shape[1] * high.stride * wide.stride)):
        return None
    small, enlarged, first, folds = None, Enlargement(), 0, (1, 1)
    if is_plain and g.groups == 1 and _steps(g, high.stride, wide.stride) < _steps(g, 1, 1):
        folds, values = (high.stride, wide.stride), _folded(x, g)
        high, wide = (
            ConvolutionAxis(_folded_side(axis), axis.made, math.ceil(axis.taps / axis.stride))
            for axis in (high, wide)
        )
    else:
        values = conversions.blocked(x, sides_of(x.shape))
        if g.groups == 1 and (found := _split_enlarged(values, high.side, wide.side)):
            values, small, enlarged, first = found
    packed = weights.derive(
        ("fragments", g.groups, folds, first, enlarged.blocks),
        partial(_packed, g, folds, first, enlarged.blocks),
    )
    matrices = blocks_for(filters) if _shares_blocks(g) else g.groups
    blocks, image = blocks_for(x.shape[1] * math.prod(folds)) // matrices, BLOCK * high.side * wide.side
    product = TiledProduct(
        shape=g.shape,
        layout="planes",
        channels=filters,
        matrices=matrices,
        tiles=blocks_for(filters) // matrices,
        blocks=blocks,
        images=g.images,
        source=SourceStrides(0, blocks * g.images * image, image, g.images * image),
        axes=(high, wide),
        has_fillers=_shares_blocks(g) or high.taps * wide.taps * math.prod(folds) > g.taps,
        enlarged=enlarged,
        epilogue=layer.epilogue,
    )
    operands = [values, packed, *([small] if small else [])]
    if (blocked_extras := conversions.broadcasting(extras, g.shape)) is None:
        return product(*operands, *extras)
    product = replace(product, layout="blocks", shape=(blocks_for(filters), g.images, g.made_volume, BLOCK))
    return Blocked(product(*operands, *blocked_extras), filters).plain(g.shape)


def _steps(g: ConvolutionGeometry, fold_h: int, fold_w: int) -> float:
    """Returns the steps of a product for which pixels are folded into channels, which needs a window without gaps."""
    high, wide = g.three_axes[1:]
    if fold_h * fold_w > 1 and max(high.dilation, wide.dilation) > 1:
        return math.inf
    return (
        blocks_for(g.channels * fold_h * fold_w)
        * math.ceil(high.taps / fold_h)
        * math.ceil(wide.taps / fold_w)
    )


def _folded_side(axis: ConvolutionAxis) -> int:
    return axis.made + math.ceil(axis.taps / axis.stride) - 1


def _folded(x: Symbol, g: ConvolutionGeometry) -> Symbol:
    """Returns `x` padded and blocked, with the pixels of each stride as channels.

    A network's first layer has three channels and usually a stride, and would otherwise multiply mostly zeros.
    """
    high, wide = g.three_axes[1:]
    rows, columns = (
        FoldedAxis(axis.side, step, _folded_side(axis), axis.stride, axis.pad)
        for axis, step in ((high, wide.side), (wide, 1))
    )
    layer = ToBlocks(x.dtype, g.images, g.channels * g.volume, (rows, columns))
    return to_blocks(layer, x, g.channels, g.volume)


def _split_enlarged(
    values: Symbol, height: int, width: int
) -> tuple[Symbol, Symbol, Enlargement, int] | None:
    """Finds a range of blocks in `values` that repeats the pixels of a smaller tensor.

    It returns the other blocks, that tensor, its enlargement, and the number of the range's first block.
    """
    step = values.step
    parts = list(step.inputs) if step and step.layer == Concatenate(0) else [values]
    for number, part in enumerate(parts):
        step = unshaped(part).step
        if (
            step is None
            or not isinstance(step.layer, Resample)
            or step.outputs[0].shape[1:] != (height, width, BLOCK)
        ):
            continue
        factor = step.layer.repetition(*step.inputs)
        if factor > 1 and factor.bit_count() == 1 and (small := unshaped(step.inputs[0])).step is not None:
            others = parts[:number] + parts[number + 1 :]
            small = reshape(small, (*part.shape[:2], part.shape[2] // factor**2, BLOCK))
            first = sum(each.shape[0] for each in parts[:number])
            enlarged = Enlargement(part.shape[0], factor.bit_length() - 1)
            return concatenate(others, 0) if others else small, small, enlarged, first
    return None


def _packed(g: ConvolutionGeometry, folds: tuple[int, int], first: int, count: int, weights: Array) -> Array:
    """Returns the fragments of `weights`, with the `count` blocks from `first` on moved to the front."""
    (high, wide), (fold_h, fold_w) = g.three_axes[1:], folds
    # Adding 0 turns each real weight of -0 into +0, so that the kernel can tell the fillers apart.
    weights, filler = weights + weights.dtype.type(0), weights.dtype.type(-0.0)
    matrices = g.matrices(weights)
    if _shares_blocks(g):
        together = BLOCK // g.channels
        matrices = np.pad(matrices, [(0, -g.groups % together), (0, 0), (0, 0), (0, 0)])
        parts = matrices.reshape(-1, together, g.filters, 1, g.channels, g.taps)
        diagonal = np.eye(together, dtype=bool).reshape(together, 1, together, 1, 1)
        matrices = np.where(diagonal, parts, filler).reshape(-1, BLOCK, BLOCK, g.taps)
    elif folds != (1, 1):
        windows = weights.reshape(g.filters, g.channels, high.taps, wide.taps)
        margins = [(0, 0), (0, 0), (0, -high.taps % fold_h), (0, -wide.taps % fold_w)]
        windows = np.pad(windows, margins, constant_values=filler)
        split = windows.reshape(g.filters, g.channels, -1, fold_h, windows.shape[3] // fold_w, fold_w)
        matrices = split.transpose(0, 1, 3, 5, 2, 4).reshape(1, g.filters, g.channels * fold_h * fold_w, -1)
    elif first:
        matrices = np.pad(matrices, [(0, 0), (0, 0), (0, -g.channels % BLOCK), (0, 0)])
        before, moved, after = np.split(matrices, [BLOCK * first, BLOCK * (first + count)], axis=2)
        matrices = np.concatenate([moved, before, after], axis=2)
    return fragments(matrices).reshape(-1, BLOCK * BLOCK)
