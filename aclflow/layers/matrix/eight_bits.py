"""Replaces the products of dequantized or centred tensors by products of their 8-bit integers.

The units multiply the integers as they are stored, with zeros for padding. The zero point of the values is taken out
afterwards: its product with the sum of the weights that each output has used.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from ...graph.records import Array
from ...ir.network import Application, Symbol
from .. import formulas
from ..convolution import Convolution
from ..convolution_shape import ConvolutionGeometry
from ..epilogue import is_along
from ..matmul import Matmul
from ..quantization import Quantized
from ..shapes import reshape
from .convolutions import fits_tiles

_BYTES = np.dtype(np.int8), np.dtype(np.uint8)


def with_8_bit_products(step: Application, renamed: Callable[[Symbol], Symbol]) -> list[Symbol] | None:
    """The rule that rewrites a convolution or matrix product of quantized values by constant quantized weights."""
    layer = step.layer
    if not (isinstance(layer, Matmul) or (isinstance(layer, Convolution) and fits_tiles(layer))):
        return None
    x, weights = Quantized.behind(step.inputs[0]), Quantized.behind(step.inputs[1])
    if x is None or weights is None or step.inputs[1].value is None:
        return None
    axis = 0 if isinstance(layer, Convolution) else -2 if layer.transpose_b else -1
    if (
        not all(each.values.dtype in _BYTES for each in (x, weights))
        or any(each and each.size > 1 for each in (x.zero, x.scale))
        or (weights.scale and not is_along(weights.scale, weights.values.shape, axis))
        or (isinstance(layer, Matmul) and weights.values.ndim != 2)
    ):
        return None
    centred = formulas.cast(weights.values, dtype=np.int16)
    centred = formulas.subtract(centred, weights.zero) if weights.zero else centred
    if not (parts := _in_bytes(centred)):
        return None

    values = renamed(x.values)
    result = reduce(formulas.add, (replace(layer, epilogue=None)(values, part) for part in parts))
    if x.zero and (x.zero.value is None or x.zero.value.any()):
        if isinstance(layer, Convolution):
            single = replace(layer.geometry, images=1, channels=1)
            used = centred.derive(("sums", single), partial(_window_sums, single))
        else:
            used = centred.derive(("sums", axis), lambda array: array.sum(-3 - axis, np.int32))
        result = formulas.subtract(result, formulas.multiply(used, renamed(x.zero)))
    if x.scale and weights.scale:
        spatial = len(layer.geometry.axes) if isinstance(layer, Convolution) else 0
        scales = reshape(formulas.widened(weights.scale), (weights.scale.size, *[1] * spatial))
        factors = formulas.multiply(scales, formulas.widened(renamed(x.scale)))
        result = formulas.multiply(formulas.cast(result, dtype=np.float32), factors)
    if layer.epilogue is not None:
        result = layer.epilogue(result, *map(renamed, step.inputs[2:]))
    return [formulas.as_type(result, step.outputs[0].dtype)]


def _in_bytes(weights: Symbol) -> list[Symbol]:
    """Returns 8-bit tensors whose sum is `weights`, which have had their zero point subtracted, or none.

    Symmetric weights need one. Others can span 9 bits, and need two.
    """
    assert weights.value is not None
    least, most = weights.value.min(), weights.value.max()
    for dtype in _BYTES:
        if np.iinfo(dtype.name).min <= least and most <= np.iinfo(dtype.name).max:
            return [formulas.cast(weights, dtype=dtype)]
    if most == np.iinfo(np.uint8).max:
        return []
    first = weights.derive("first byte", lambda array: array.clip(-128, 127).astype(np.int8))
    return [first, formulas.subtract(weights, first, dtype=np.int8)]


def _window_sums(g: ConvolutionGeometry, weights: Array) -> Array:
    """Returns for each output the sum of the weights that meet no padding. `g` has one channel in each group."""
    totals = weights.sum(1, np.float64, keepdims=True)
    sums = g.convolve(np.ones((1, g.groups, *(axis.side for axis in g.axes))), totals).astype(np.int32)
    corner = sums[:, :, *[slice(1)] * len(g.axes)]
    return corner.copy() if (sums == corner).all() else sums
