"""The gradient of an image, and its direction."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from ...graph.records import DType
from ...ir.arithmetic import as_float, largest, smallest
from ...ir.borders import Border
from ...ir.expr import Expr, where, wrap
from ...ir.tensor import Tensor
from .separable import separable, weighted

# An odd polynomial for the arctangent from 0 to 1, in radians, highest power first.
_ARCTANGENT = (-0.01146545, 0.05194963, -0.11572863, 0.19323498, -0.33256827, 0.99997449)


class GradientFilter(NamedTuple):
    """A separable gradient filter. `slope` weighs pixels along the derivative's axis, and `smooth` across it."""

    smooth: Sequence[int]
    slope: Sequence[int]

    def result_type(self, dtype: DType) -> DType:
        """Returns the type that holds every gradient of an image of `dtype`."""
        if dtype.kind == "f":
            return np.promote_types(dtype, np.float32)
        gain = sum(self.smooth) * sum(weight for weight in self.slope if weight > 0)
        return np.dtype(np.int16 if gain << 8 * dtype.itemsize <= 1 << 15 else np.int32)


def sobel_filter(size: int) -> GradientFilter:
    slope = np.convolve([math.comb(size - 2, k) for k in range(size - 1)], [-1, 1])
    return GradientFilter([math.comb(size - 1, k) for k in range(size)], slope.tolist())


def gradients(source: Tensor, taps: GradientFilter, border: Border) -> tuple[list[Expr], list[Expr]]:
    """Returns the list of each channel's `dx`, and the list of each channel's `dy`."""
    smooth, slope = map(weighted, taps)
    return separable(source, smooth, slope, border), separable(source, slope, smooth, border)


def direction(dx: Expr, dy: Expr, turn: float, *, signed: bool = True) -> Expr:
    """Returns the angle of a gradient, in units of which `turn` make a full circle.

    It is at least 0 and less than `turn`. Unless `signed`, opposite directions are equal, and it is less than
    half of `turn`.
    """
    dx, dy = as_float(dx), as_float(dy)
    across, down = abs(dx), abs(dy)
    ratio = smallest(across, down) / largest(across, down, 1e-37)
    terms = (wrap(coefficient * turn / math.tau) for coefficient in _ARCTANGENT)
    series = reduce(lambda higher, term: higher * (ratio * ratio) + term, terms)
    angle = where(down > across, turn / 4 - series * ratio, series * ratio)
    if signed:
        angle = where(dx < 0, turn / 2 - angle, angle)
    span = turn if signed else turn / 2
    angle = where(dy < 0 if signed else (dx < 0) ^ (dy < 0), span - angle, angle)
    return where(angle >= span, 0, angle)
