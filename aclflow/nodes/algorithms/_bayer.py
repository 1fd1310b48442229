"""Converts Bayer mosaics to and from RGB.

A format's name gives the colours of the top-left two by two pixels, row by row.
"""

from __future__ import annotations

import numpy as np

from ...graph.spec import Spec
from ...ir.arithmetic import clamp, equal, round_shift, total
from ...ir.borders import REFLECT
from ...ir.expr import UINT, Expr, X, Y, convert, uniform, where, wrap
from ...ir.settings import table
from ...ir.tensor import Tensor, computed, computed_plane

_RED, _GREEN, _BLUE, _GRAY_SHIFT = 4899, 9617, 1868, 14


class _BayerPattern:
    """Expressions that tell which colour the mosaic holds at each pixel of `row`.

    The column tests are read from a table of bytes, because computing them from `X` would make the vector lanes
    32 bits wide on a CPU.
    """

    def __init__(self, spec: Spec, row: Expr) -> None:
        cell, columns = str(spec.format).removeprefix("bayer_"), np.arange(spec.width)
        outer = np.isin(columns, (0, spec.width - 1)) & (spec.width > 2)
        [flags] = table(
            np.asarray, np.stack([columns % 2 == 0, columns % 2, outer]).astype(np.uint8)
        ).channels
        self.in_red_row = equal(row & 1, cell.index("r") // 2)
        self.is_green = flags.at((row + cell.index("g")) & 1, X) > 0
        self.is_outer = flags.at(2, X) > 0


def _neighbour_sums(mosaic: Tensor, row: Expr, is_green: Expr) -> tuple[Expr, Expr, Expr]:
    """Returns the row's own colour (red or blue), green, and the colour that the row lacks, each times four."""
    [samples] = mosaic.channels
    reach = int(mosaic.spec.height <= 2), 0
    above, below = (samples.sample(row + dy, X, REFLECT, reach) for dy in (-1, 1))
    level, upright = computed_plane(samples.plane.domain, [samples.at(row, X), above + below])
    beside, corners = (each.near(0, -1) + each.near(0, 1) for each in (level, upright))
    return (
        where(is_green, beside * 2, level.here * 4),
        where(is_green, level.here * 4, beside + upright.here),
        where(is_green, upright.here * 2, corners),
    )


def _divided(value: Expr, bits: int) -> Expr:
    return value / (1 << bits) if value.is_float else round_shift(value, bits)


def demosaiced(mosaic: Tensor, target: Spec) -> Tensor:
    """Converts a mosaic to RGB or gray by bilinear interpolation.

    As in OpenCV, the outermost pixels repeat their inner neighbours.
    """
    spec = mosaic.spec
    row = clamp(Y, 1, uniform(spec.height - 2)) if spec.height > 2 else Y
    sites = _BayerPattern(spec, row)
    colours, red_row = _neighbour_sums(mosaic, row, sites.is_green), sites.in_red_row
    if target.family == "gray":
        weights = where(red_row, _RED, _BLUE), wrap(_GREEN), where(red_row, _BLUE, _RED)
        wide = [convert(colour, UINT) if spec.dtype == np.uint16 else colour for colour in colours]
        means = [_divided(total(c * w for c, w in zip(wide, weights, strict=True)), 2 + _GRAY_SHIFT)]
    else:
        own, green, other = (_divided(colour, 2) for colour in colours)
        means = [where(red_row, own, other), green, where(red_row, other, own)]
    inner = computed_plane(mosaic.planes[0].domain, means, target.dtype)
    # The first and last columns copy their inner neighbour. With a reflected border, dx=-1 reads it in both.
    return computed(target, [where(sites.is_outer, each.near(0, -1, REFLECT), each.here) for each in inner])


def mosaicked(rgb: Tensor, target: Spec) -> Tensor:
    """Converts RGB to a mosaic by keeping one colour of each pixel."""
    red, green, blue = (channel.here for channel in rgb.channels)
    sites = _BayerPattern(target, Y)
    return computed(target, [where(sites.is_green, green, where(sites.in_red_row, red, blue))])
