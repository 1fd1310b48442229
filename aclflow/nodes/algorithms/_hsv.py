"""Converts between RGB and OpenCV's HSV. Hue runs from 0 to 179 in uint8, and is in degrees in floats."""

from __future__ import annotations

from ...graph.spec import Spec
from ...ir.arithmetic import as_float, clamp, equal, largest, maximum, minimum, round_shift, smallest
from ...ir.expr import INT, UINT, Expr, convert, function, where
from ...ir.tensor import Tensor, computed

_SHIFT = 12
_SECTOR = 30  # a sixth of the hue circle, in bytes
_EPSILON = 2.0**-23


def _ratio(value: Expr, scale: int, divisor: Expr) -> Expr:
    """Returns `value * scale / divisor`, computed with a rounded reciprocal as OpenCV's tables do.

    No quotient lies within four ulp of a half, so a device's inexact division rounds the same way.
    """
    fixed = scale << _SHIFT
    return round_shift(value * convert(fixed / as_float(maximum(divisor, 1)) + 0.5, INT, (0, fixed)), _SHIFT)


def to_hsv(rgb: Tensor, target: Spec) -> Tensor:
    red, green, blue = (channel.here for channel in rgb.channels)
    value = largest(red, green, blue)
    spread = value - smallest(red, green, blue)
    others = where(equal(value, green), blue - red + 2 * spread, red - green + 4 * spread)
    turn = where(equal(value, red), green - blue, others)
    if value.is_float:
        hue, circle = turn * (60 / (spread + _EPSILON)), 360
        saturation = spread / (abs(value) + _EPSILON)
    else:
        hue, circle = _ratio(turn, _SECTOR, spread), 6 * _SECTOR
        saturation = _ratio(spread, 255, value)
    return computed(target, [where(hue < 0, hue + circle, hue), saturation, value])


def from_hsv(image: Tensor, target: Spec) -> Tensor:
    hue, saturation, value = (channel.here for channel in image.channels)
    if hue.is_float:
        sector, hue = 60, hue - 360 * function("floor", hue / 360)
    else:
        sector, hue = _SECTOR, where(hue < 6 * _SECTOR, hue, hue - 6 * _SECTOR)

    def primary(centre: int) -> Expr:
        """Returns the primary colour whose hue is at `centre` sectors.

        A primary is at full strength within one sector of its own hue, and fades across the next sector.
        """
        apart = abs(hue - centre * sector)
        faded = clamp(minimum(apart, 6 * sector - apart) - sector, 0, sector)
        if hue.is_float:
            return value * (1 - saturation * faded / sector)
        whole = 255 * sector
        return convert(convert(value * (whole - saturation * faded) + whole // 2, UINT) // whole, INT)

    return computed(target, [primary(0), primary(2), primary(4)])
