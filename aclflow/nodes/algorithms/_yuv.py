"""Converts between YUV and RGB, in OpenCV's fixed point for 8-bit samples and in float32 for deeper ones."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...graph.formats import MATRICES
from ...graph.spec import Spec
from ...ir.arithmetic import as_float, clamp, maximum, saturate, total
from ...ir.expr import Expr, Operand, X, where

_SHIFT = 20
# OpenCV rounds the weights of limited-range BT.601 to three decimals. Using the same ones gives equal results.
_OPENCV_DECODING = (1220542, 0, 1673527), (1220542, -409993, -852492), (1220542, 2116026, 0)
_OPENCV_ENCODING = (269484, 528482, 102760), (-155188, -305135, 460324), (460324, -385875, -74448)
# Its weights for packed 4:2:2 are coarser still.
_OPENCV_PACKING, _PACKING_SHIFT = ((4211, 8258, 1606), (-2424, -4768, 7192), (7192, -6030, -1164)), 14


def neutral(spec: Spec) -> int:
    """Returns the chroma value of a pixel that has no colour."""
    return 1 << (spec.bit_depth - 1)


def _levels(spec: Spec) -> tuple[int, int, int]:
    """Returns the luma of black, the range of luma and the range of chroma."""
    if spec.full_range:
        return 0, spec.limits[1], spec.limits[1]
    step = 1 << (spec.bit_depth - 8)
    return 16 * step, 219 * step, 224 * step


def _follows_opencv(spec: Spec) -> bool:
    return spec.bit_depth == 8 and spec.matrix == "bt601" and not spec.full_range


def _weights(spec: Spec, *, decoding: bool) -> Sequence[Sequence[float]]:
    """Returns the matrix from YUV to RGB if `decoding`, or else its inverse. It is in fixed point for 8 bits."""
    if _follows_opencv(spec):
        return _OPENCV_DECODING if decoding else _OPENCV_ENCODING
    (red, blue), (_, luma, chroma) = MATRICES[spec.matrix], _levels(spec)
    y = np.array([red, 1 - red - blue, blue])
    u, v = (np.eye(3)[2] - y) / (2 - 2 * blue), (np.eye(3)[0] - y) / (2 - 2 * red)
    encoding = np.stack([y * luma, u * chroma, v * chroma]) / spec.limits[1]
    rows = np.linalg.inv(encoding).round(12) if decoding else encoding
    return [
        [round(each * (1 << _SHIFT)) if spec.bit_depth == 8 else float(each) for each in row] for row in rows
    ]


def _weighted_sample(
    values: Sequence[Expr], weights: Sequence[Operand], offset: int, spec: Spec, shift: int
) -> Expr:
    """Returns the weighted sum divided by `2**shift`, plus `offset`, saturated to a sample of `spec`."""
    terms = [(value, weight) for value, weight in zip(values, weights, strict=True) if weight != 0]
    if spec.bit_depth > 8:
        mean = total(as_float(value) * weight for value, weight in terms) * 2.0**-shift
        return saturate(mean + offset, spec.dtype, spec.limits)
    first, *rest = (value * weight for value, weight in terms)
    # The rounding constant is added to the luma term, so that red, green and blue share that partial sum.
    return clamp((first + ((2 * offset + 1) << (shift - 1)) + total(rest)) >> shift, 0, 255)


def _fraction_bits(spec: Spec) -> int:
    return _SHIFT if spec.bit_depth == 8 else 0


def decode(y: Expr, u: Expr, v: Expr, spec: Spec) -> list[Expr]:
    """Returns red, green and blue for the YUV samples of `spec`."""
    black = _levels(spec)[0]
    centred = (
        (maximum(y, black) if _follows_opencv(spec) else y) - black,
        u - neutral(spec),
        v - neutral(spec),
    )
    return [
        _weighted_sample(centred, row, 0, spec, _fraction_bits(spec)) for row in _weights(spec, decoding=True)
    ]


def encode(pixels: Sequence[Sequence[Expr]], letter: str, spec: Spec) -> Expr:
    """Returns the sample named `letter` for the mean of 1, 2 or 4 RGB pixels.

    `letter` is "y", "u", "v", or "c" for packed chroma, which is U in even columns and V in odd ones.
    """
    rows, shift = _weights(spec, decoding=False), _fraction_bits(spec)
    if _follows_opencv(spec) and spec.format in ("yuyv", "uyvy"):
        rows, shift = _OPENCV_PACKING, _PACKING_SHIFT
    alternating = [where(X & 1, v, u) for u, v in zip(*rows[1:], strict=True)]
    weights = alternating if letter == "c" else rows["yuv".index(letter)]
    offset = _levels(spec)[0] if letter == "y" else neutral(spec)
    sums = [total(colour) for colour in zip(*pixels, strict=True)]
    return _weighted_sample(sums, weights, offset, spec, shift + len(pixels) // 2)


def luma_span(spec: Spec) -> tuple[int, int]:
    """Returns the luma of black and of white."""
    black, span, _ = _levels(spec)
    return black, black + span
