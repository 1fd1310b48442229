"""Bayer mosaics. A format's name gives the colours of the top-left two by two pixels, row by row."""

from __future__ import annotations

from collections.abc import Sequence

from ..graph.arithmetic import clamp, equal, total
from ..graph.borders import REFLECT
from ..graph.expr import UINT, Expr, X, Y, convert, uniform, where
from ..graph.spec import Spec
from ..graph.tensor import Plane, Tensor, computed, computed_plane

_GRAY_WEIGHTS, _GRAY_SHIFT = (4899, 9617, 1868), 14


def _sites(spec: Spec, row: Expr) -> tuple[Expr, Expr]:
    """Whether a row has red in it, and whether a pixel of that row is green."""
    cell = str(spec.format).removeprefix("bayer_")
    return equal(row & 1, cell.index("r") // 2), equal(X & 1, (row + cell.index("g")) & 1)


def _fourfold(mosaic: Tensor) -> list[Expr]:
    """Four times the red, green and blue at each pixel. The outer rows repeat their neighbours."""
    [samples], height = mosaic.channels, mosaic.spec.height
    row = clamp(Y, 1, uniform(height - 2)) if height > 2 else Y
    above, below = (samples.sample(row + dy, X, REFLECT, (int(height <= 2), 0)) for dy in (-1, 1))
    level, upright = computed_plane(samples.plane.domain, [samples.at(row, X), above + below])
    beside, corners = (each.near(0, -1) + each.near(0, 1) for each in (level, upright))
    red_row, on_green = _sites(mosaic.spec, row)
    in_row = where(on_green, beside * 2, level.here * 4)
    off_row = where(on_green, upright.here * 2, corners)
    green = where(on_green, level.here * 4, beside + upright.here)
    return [where(red_row, in_row, off_row), green, where(red_row, off_row, in_row)]


def _with_repeated_sides(plane: Plane) -> Sequence[Expr]:
    width = plane.domain.width
    outer = (equal(X, 0) | equal(X, uniform(width - 1))) & (width > 2)
    # By reflection, the left neighbour is the inner one at both sides.
    return [where(outer, channel.near(0, -1, REFLECT), channel.here) for channel in plane]


def demosaiced(mosaic: Tensor, target: Spec) -> Tensor:
    """RGB or gray by bilinear interpolation, with OpenCV's rounding and its borders."""
    colours, shift = _fourfold(mosaic), 2
    if target.family == "gray":
        wide = colours if colours[0].is_float else [convert(colour, UINT) for colour in colours]
        colours = [total(colour * weight for colour, weight in zip(wide, _GRAY_WEIGHTS, strict=True))]
        shift += _GRAY_SHIFT
    means = [each / (1 << shift) if each.is_float else (each + (1 << shift - 1)) >> shift for each in colours]
    return computed(
        target, _with_repeated_sides(computed_plane(mosaic.planes[0].domain, means, target.dtype))
    )


def mosaicked(rgb: Tensor, target: Spec) -> Tensor:
    red, green, blue = (channel.here for channel in rgb.channels)
    red_row, on_green = _sites(target, Y)
    return computed(target, [where(on_green, green, where(red_row, red, blue))])
