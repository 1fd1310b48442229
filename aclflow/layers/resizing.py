"""Resizing, in all of ONNX's modes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..graph.errors import GraphError, one_of
from ..graph.limits import MAX_SIDE, check_size
from ..graph.records import Array
from ..ir.network import Symbol
from .formulas import as_type, number
from .quantization import saturated
from .resampling import SamplingTable, resample

MODES = ("nearest", "linear", "cubic")
COORDINATES = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")
ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda place: np.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: np.floor(place + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_CROP = "tf_crop_and_resize"
_MOST_TAPS = 16_384


class AxisResize(NamedTuple):
    """The new size and the scale of one resized axis.

    `region` is the part of the axis that `tf_crop_and_resize` reads, as fractions of its length.
    """

    size: int
    scale: float
    region: tuple[float, float] = (0, 1)


def scaled_by(side: int, scale: float) -> AxisResize:
    if not 0 < scale < MAX_SIDE:
        raise GraphError(f"a scale of {scale} is not valid; use a number above 0")
    return AxisResize(int(np.float32(side) * np.float32(scale)), scale)


@dataclass(frozen=True)
class Resizer:
    """The options of ONNX's Resize. Calling it resizes a tensor along the given axes."""

    mode: str = "nearest"
    coordinates: str = "half_pixel"
    rounding: str = "round_prefer_floor"
    cubic_slope: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False
    fill: float = 0

    def __call__(self, x: Symbol, stretches: Mapping[int, AxisResize]) -> Symbol:
        known = MODES, (*COORDINATES, "tf_half_pixel_for_nn", _CROP), ROUNDINGS
        for value, choices in zip((self.mode, self.coordinates, self.rounding), known, strict=True):
            if value not in choices:
                raise GraphError(f"{value!r} is not a way to resize; use {one_of(map(repr, choices))}")
        check_size([stretches[k].size if k in stretches else side for k, side in enumerate(x.shape)], x.dtype)
        taps = {}
        for axis, stretch in stretches.items():
            if not (x.size and 0 < stretch.size < MAX_SIDE):
                raise GraphError(f"axis {axis} of {x} cannot be resized to {stretch.size}")
            if stretch != AxisResize(x.shape[axis], 1):
                taps[axis] = self._taps(x.shape[axis], stretch)
        if self.mode == "nearest" or x.dtype.kind == "f":
            return resample(x, taps, number(self.fill))
        return saturated(resample(as_type(x, np.float32), taps, number(self.fill)), x.dtype)

    def _centres(self, side: int, stretch: AxisResize) -> Array:
        """Returns the position in the input of each output. It uses float32, so that ties fall as in ONNX Runtime."""
        size, scale, (start, end) = stretch
        steps, length = np.arange(size, dtype=np.float32), side * scale
        if self.coordinates == _CROP:
            places = steps * (end - start) * (side - 1) / (size - 1) if size > 1 else steps
            return places + (start if size > 1 else (start + end) / 2) * (side - 1)
        if self.coordinates == "align_corners":
            return steps * (side - 1) / (size - 1) if size > 1 else steps
        if self.coordinates == "asymmetric" or (self.coordinates == "pytorch_half_pixel" and size == 1):
            return steps / scale
        shift = side / 2 * (1 - size / length) if self.coordinates == "half_pixel_symmetric" else 0
        return (steps + 0.5) / scale + (shift if self.coordinates == "tf_half_pixel_for_nn" else shift - 0.5)

    def _taps(self, side: int, stretch: AxisResize) -> SamplingTable:
        centres = self._centres(side, stretch).astype(np.float64)
        if self.mode == "nearest":
            places, weights = SamplingTable.picking(ROUNDINGS[self.rounding](centres))
        else:
            narrowing = min(stretch.scale, 1) if self.antialias else 1
            reach = (1 if self.mode == "linear" else 2) / narrowing
            if 2 * reach > _MOST_TAPS:
                raise GraphError(f"antialiasing cannot shrink {side} to {stretch.size}; resize in two steps")
            places = np.floor(centres - reach)[:, None] + 1 + np.arange(math.ceil(2 * reach))
            weights = self.weight(np.abs(places - centres[:, None]) * narrowing)
            if self.exclude_outside:
                weights = weights * ((places >= 0) & (places < side))
            totals = weights.sum(1, keepdims=True)
            weights = weights / np.where(totals == 0, 1, totals)
        places = np.clip(places, 0, side - 1)
        if self.coordinates == _CROP:
            places[(centres < 0) | (centres > side - 1)] = -1
        return SamplingTable(places, weights)

    def weight(self, distance: Array) -> Array:
        """Returns the weight of a sample at each distance from an output, in the linear or the cubic mode."""
        if self.mode == "linear":
            return np.asarray(np.maximum(1 - distance, 0))
        a = self.cubic_slope
        near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
        far = a * (distance - 1) * np.minimum(distance - 2, 0) ** 2
        return np.asarray(np.where(distance <= 1, near, far))
