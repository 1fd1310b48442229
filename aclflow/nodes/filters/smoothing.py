"""Gaussian and box blurs."""

from __future__ import annotations

import math

import numpy as np

from ...graph.records import Array, DType
from ...graph.stream import Stream
from ...ir.arithmetic import as_float, equal, round_shift, total
from ...ir.expr import Expr
from ...ir.tensor import Tensor, computed
from ..algorithms.separable import Pass, separable, weighted
from ..build import checks as check
from ..build.borders import BorderOptions
from ..build.checks import Numbers
from ..build.construction import compute, like, node
from ..build.operands import planes
from ._wide_boxes import over_box
from ._windows import MAX_SIZE

# OpenCV's kernels for small sizes with no sigma, in 256ths.
_SMALL_GAUSSIANS = {
    1: (256,),
    3: (64, 128, 64),
    5: (16, 64, 96, 64, 16),
    7: (8, 28, 56, 72, 56, 28, 8),
    9: (4, 13, 30, 51, 60, 51, 30, 13, 4),
}


def _gaussian_weights(size: int, sigma: float | None) -> Array:
    if sigma is None and size in _SMALL_GAUSSIANS:
        return np.asarray(np.divide(_SMALL_GAUSSIANS[size], 256))
    bell = np.exp(-0.5 * ((np.arange(size) - size // 2) / (sigma or 0.15 * size + 0.35)) ** 2)
    return np.asarray(bell / bell.sum())


def _in_256ths(weights: Array) -> list[int]:
    """Rounds symmetric weights to integers that sum to 256.

    Each rounding error is carried to the next weight, and the centre takes what remains.
    """
    side, error = [], 0.0
    for weight in weights[: len(weights) // 2]:
        side.append(round(weight * 256 + error))
        error += weight * 256 - side[-1]
    return [*side, 256 - 2 * sum(side), *reversed(side)]


@node
def gaussian(
    s: Stream,
    size: int = 5,
    *,
    sigma: float | None = None,
    border: str = "reflect",
    value: Numbers = 0,
    device: str | None = None,
) -> Stream:
    """Applies a Gaussian blur over `size` by `size` pixels.

    `size` must be odd. `sigma` is the standard deviation in pixels, and by default is derived from `size`.

    Accuracy: equals `cv2.GaussianBlur` for uint8; within 1 for 16-bit integers, and 1e-3 for float32 pixels.
    """
    size, borders = check.fixed("size", size, 1, MAX_SIZE, odd=True), BorderOptions(border, value)
    weights = _gaussian_weights(size, None if sigma is None else check.positive("sigma", sigma))

    def define(source: Tensor) -> Tensor:
        whole = _in_256ths(weights)
        common = math.gcd(*whole)
        bits = 2 * (256 // common).bit_length() - 2
        dtype = source.spec.dtype
        exact = dtype == np.uint8 or (dtype == np.uint16 and bits < 16 and (weights * 256 == whole).all())
        taps = weighted([weight // common for weight in whole] if exact else weights.tolist())
        sums = separable(source, taps, taps, borders.for_tensor(source))
        return computed(source.spec, [round_shift(each, bits) for each in sums] if exact else sums)

    return compute(define, planes(s), gives=like(s), device=device)


def _mean(summed: Expr, area: int, dtype: DType) -> Expr:
    """Divides a sum by `area`, and rounds as OpenCV does. Its rule for ties depends on the type and the area."""
    if summed.is_float:
        return summed * (1 / area)
    if dtype == np.uint8 and 1 < area <= 256:
        return (summed + area // 2 + (area.bit_count() == 1)) // area
    mean = (summed + area // 2) // area
    return mean if area % 2 else mean - (mean & equal(mean * area, summed + area // 2))


@node
def box(
    s: Stream, size: int = 3, *, border: str = "reflect", value: Numbers = 0, device: str | None = None
) -> Stream:
    """Applies a box blur, which replaces each pixel with the rounded mean of a `size` by `size` window.

    If `size` is even, the extra row is above the pixel and the extra column is to its left.

    Accuracy: equals `cv2.blur` for uint8 and int16; within 1e-3 for float32 pixels.
    """
    size, borders = check.fixed("size", size, 1, MAX_SIZE), BorderOptions(border, value)

    def define(source: Tensor) -> Tensor:
        area = size * size
        exact = source.spec.dtype.kind != "f" and area << 8 * source.spec.dtype.itemsize < 1 << 31
        across = Pass(size, total if exact else lambda columns: total(map(as_float, columns)))
        sums = over_box(source, Pass(size, total), across, borders.for_tensor(source))
        return computed(source.spec, [_mean(each, area, source.spec.dtype) for each in sums])

    return compute(define, planes(s), gives=like(s), device=device)
