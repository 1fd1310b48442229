"""Layers that slide a window as a convolution does, and are composed of other layers."""

from __future__ import annotations

import math

import numpy as np

from ..graph.errors import GraphError
from ..ir.network import Symbol, constant
from .complex_products import ComplexProduct
from .convolution import Numbers, shaped_bias, with_defaults
from .convolution_shape import ConvolutionGeometry, geometry
from .formulas import add, as_type, widened
from .fourier import fast_length, transform_axes
from .matmul import matmul
from .resampling import SamplingTable, pad, resample
from .shapes import expand, reshape, sliced, strided, transpose


def _padded(x: Symbol, g: ConvolutionGeometry) -> Symbol:
    """Returns the region of `x` that the windows cover, padded with zeros."""
    widths = [(axis.pad, side - axis.pad - axis.side) for axis, side in zip(g.axes, g.covered, strict=True)]
    return pad(x, dict(enumerate(widths, 2)), "constant", constant(0, x.dtype))


def _dilated(weights: Symbol, g: ConvolutionGeometry) -> Symbol:
    tables = {}
    for number, axis in enumerate(g.axes, 2):
        if axis.reach > axis.taps:
            places, gaps = np.divmod(np.arange(axis.reach), axis.dilation)
            tables[number] = SamplingTable.picking(np.where(gaps, -1, places))
    return resample(weights, tables, constant(0, weights.dtype))


def fft_convolution(
    x: Symbol,
    weights: Symbol,
    bias: Symbol | None = None,
    *,
    strides: Numbers = None,
    pads: Numbers = None,
    dilations: Numbers = None,
    groups: int = 1,
) -> Symbol:
    """Returns what `convolution` does for floats, as a product of spectra."""
    g = geometry(x.shape, weights.shape, *with_defaults(x, strides, pads, dilations), groups)
    # The correlation is circular, but no window that is kept reaches past the covered region.
    axes, lengths = range(2, x.ndim), [fast_length(side) for side in g.covered]
    signal, filters = (
        transform_axes(reshape(each, (*each.shape, 1)), axes, lengths, onesided=True)
        for each in (_padded(widened(x), g), _dilated(widened(weights), g))
    )
    bins = math.prod(signal.shape[2:-1])
    products = ComplexProduct(conjugate=True)(
        reshape(signal, (g.images, g.groups, g.channels, bins, 2)),
        reshape(filters, (g.groups, g.filters, g.channels, bins, 2)),
    )
    spectra = reshape(products, (*g.shape[:2], *signal.shape[2:]))
    whole = transform_axes(spectra, axes, lengths, inverse=True, onesided=True)
    cuts = {number: slice(0, (a.made - 1) * a.stride + 1, a.stride) for number, a in enumerate(g.axes, 2)}
    result = reshape(sliced(whole, cuts), g.shape)
    return as_type(result if bias is None else add(result, shaped_bias(bias, g)), x.dtype)


def locally_connected(
    x: Symbol,
    weights: Symbol,
    bias: Symbol | None = None,
    *,
    strides: Numbers = None,
    pads: Numbers = None,
    dilations: Numbers = None,
) -> Symbol:
    """Returns the sums of the windows of `x`, each with its own filters.

    `weights` has the shape (positions..., filters, channels, taps...), and `bias` broadcasts to (filters,
    positions...).
    """
    rank = x.ndim - 2
    g = geometry(x.shape, weights.shape[rank:], *with_defaults(x, strides, pads, dilations), 1)
    if weights.shape[:rank] != g.shape[2:]:
        raise GraphError(
            f"the result has {g.shape[2:]} positions, so the weights must have shape "
            f"{(*g.shape[2:], *weights.shape[rank:])}, not {weights.shape}"
        )
    if bias is not None and bias.shape != g.shape[1:]:
        if bias.shape != (g.filters,):
            raise GraphError(f"the bias must have shape {g.shape[1:]} or ({g.filters},), not {bias.shape}")
        bias = expand(shaped_bias(bias, g), g.shape[1:])
    steps = [(axis, math.prod(g.covered[number:])) for number, axis in enumerate(g.axes, 1)]
    plane, depth = math.prod(g.covered), g.channels * g.taps
    windows = strided(
        _padded(x, g),
        [
            *((axis.made, axis.stride * step) for axis, step in steps),
            *((g.images, g.channels * plane), (g.channels, plane)),
            *((axis.taps, axis.dilation * step) for axis, step in steps),
        ],
    )
    by_position = bias and transpose(reshape(bias, (1, g.filters, g.made_volume)), (2, 0, 1))
    sums = matmul(
        reshape(windows, (g.made_volume, g.images, depth)),
        reshape(weights, (g.made_volume, g.filters, depth)),
        by_position,
        transpose_b=True,
    )
    return reshape(transpose(sums, (1, 2, 0)), g.shape)
