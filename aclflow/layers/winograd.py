"""Winograd's F(4x4, 3x3), which needs a quarter of the multiplications of a plain 3x3 convolution."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ..compiler.dialect import kernel_source
from ..compiler.network.work import each_element
from ..graph.records import Array
from ..ir.network import Symbol, Work
from ..ir.routine import Launch
from .convolution_shape import ConvolutionGeometry
from .epilogue import OutputCode
from .gemm import GemmSizes, Tile, gemm_launch, strides
from .weighted_sum import sum_source

_NEAR, _FAR = 0.625, 1.5  # these interpolation points give smaller rounding errors than 1 and 2
_STORE = "void finish(int frame, int i, int channel, float total) {\n    products_set(0, i, total);\n}\n"


def suits(g: ConvolutionGeometry, weights: Symbol) -> bool:
    """Returns whether Winograd's method can compute this convolution."""
    window = [(axis.taps, axis.stride, axis.dilation) for axis in g.axes] == [(3, 1, 1)] * 2
    return window and g.groups == 1 and weights.value is not None and weights.dtype.kind == "f"


def sizes(g: ConvolutionGeometry, frames: int) -> GemmSizes:
    """Returns the sizes of the 36 matrix products, which have one column for each 4x4 patch of the output."""
    return GemmSizes(
        36, g.filters, frames * g.images * math.prod(math.ceil(a.made / 4) for a in g.axes), g.channels
    )


def _transformed(weights: Array) -> Array:
    """Returns the weights in Winograd's domain, ordered by the two interpolation points, the channel and the filter."""
    points = [0, _NEAR, -_NEAR, _FAR, -_FAR]
    rows = [np.array([1, p, p * p]) / math.prod(p - q for q in points if q != p) for p in points]
    each = np.array([*rows, [0, 0, 1]])
    return (np.kron(each, each) @ weights.T.swapaxes(0, 1).reshape(9, -1)).astype(np.float32)


def launches(tile: Tile | None, g: ConvolutionGeometry, work: Work, output_code: OutputCode) -> list[Launch]:
    """Returns the launches that transform the input, multiply the matrices, and transform the products back."""
    whole, (high, wide) = sizes(g, work.frames), g.axes
    patches, weights = whole.columns, work.inputs[1].symbol
    if tile is None:
        by_filter = (36, g.channels, g.filters)
        left = weights.derive(
            "winograd by filter", lambda w: _transformed(w).reshape(by_filter).swapaxes(1, 2).copy()
        )
    else:
        left = weights.derive("winograd", _transformed)
    work.bind("left", left)
    # The scratch of all frames is used as one tensor, so that their patches lie side by side.
    right = work.scratch("right", (36, g.channels, patches // work.frames), np.float32)
    work.scratch("products", (36, g.filters, patches // work.frames), np.float32)
    scalars = {
        **{
            f"{f}_{name}": getattr(a, f)
            for name, a in (("h", high), ("w", wide))
            for f in ("side", "made", "pad")
        },
        **strides("patches", h=math.ceil(high.made / 4), w=math.ceil(wide.made / 4)),
        "patches": patches,
        "images": g.images,
        "channels_in": g.channels,
        "channels_out": g.filters,
        **output_code.scalars,
    }

    def transform(entry: str, channels: int) -> Launch:
        source, points = output_code.source + kernel_source("nn_winograd"), {"NEAR": _NEAR, "FAR": _FAR}
        launch = each_element(source, entry, work, channels * patches, scalars=scalars, constants=points)
        return replace(launch, grid=launch.grid[:2])

    row, depth = (g.channels, 1) if tile is None else (1, g.filters)
    layout = {
        **strides("left", batch=g.channels * g.filters, row=row, depth=depth),
        **strides("right", batch=g.channels * patches, run=0, column=1, depth=patches),
        **strides("result", batch=g.filters * patches, run=0, column=1, row=patches),
        **strides("channel", batch=0, row=0, column=0),
        "run_length": patches,
        "right_end": 36 * g.channels * patches,
    }
    store = OutputCode(sum_source(right.dtype) + _STORE, {})
    return [
        transform("spread_patches", g.channels),
        gemm_launch("nn_strided", store, whole, whole, tile, right, layout),
        transform("gather_patches", g.filters),
    ]
