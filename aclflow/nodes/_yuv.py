"""The arithmetic between YUV and RGB: OpenCV's fixed point for bytes, and float32 for deeper samples."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..graph.arithmetic import as_float, clamp, maximum, saturate, total
from ..graph.expr import Expr
from ..graph.formats import MATRICES
from ..graph.spec import Spec

_SHIFT = 20
# OpenCV rounds limited-range BT.601 to three decimals, and so must anything that is to equal it.
_OPENCV_DECODING = (1220542, 0, 1673527), (1220542, -409993, -852492), (1220542, 2116026, 0)
_OPENCV_ENCODING = (269484, 528482, 102760), (-155188, -305135, 460324), (460324, -385875, -74448)


def neutral(spec: Spec) -> int:
    """The chroma of gray."""
    return 1 << (spec.bit_depth - 1)


def _levels(spec: Spec) -> tuple[int, int, int]:
    """The luma of black, and the spans of luma and of chroma."""
    if spec.full_range:
        return 0, spec.limits[1], spec.limits[1]
    step = 1 << (spec.bit_depth - 8)
    return 16 * step, 219 * step, 224 * step


def _follows_opencv(spec: Spec) -> bool:
    return spec.bit_depth == 8 and spec.matrix == "bt601" and not spec.full_range


def _weights(spec: Spec, *, decoding: bool) -> Sequence[Sequence[float]]:
    """Rows that give R, G and B from Y, U and V, or the reverse; in fixed point for bytes."""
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


def _mixed(values: Sequence[Expr], weights: Sequence[float], offset: int, spec: Spec) -> Expr:
    terms = [(value, weight) for value, weight in zip(values, weights, strict=True) if weight]
    if spec.bit_depth > 8:
        return saturate(total(as_float(v) * weight for v, weight in terms) + offset, spec.dtype, spec.limits)
    first, *rest = (value * weight for value, weight in terms)
    # The rounding joins the first term, and the rest are summed apart, so that pixels share both.
    return clamp((first + ((2 * offset + 1) << (_SHIFT - 1)) + total(rest)) >> _SHIFT, 0, 255)


def decode(y: Expr, u: Expr, v: Expr, spec: Spec) -> list[Expr]:
    """Red, green and blue from the samples of `spec`."""
    luma = y - _levels(spec)[0]
    centred = maximum(luma, 0) if _follows_opencv(spec) else luma, u - neutral(spec), v - neutral(spec)
    return [_mixed(centred, row, 0, spec) for row in _weights(spec, decoding=True)]


def encode(rgb: Sequence[Expr], letter: str, spec: Spec) -> Expr:
    """The "y", "u" or "v" sample of `spec`."""
    offset = _levels(spec)[0] if letter == "y" else neutral(spec)
    return _mixed(rgb, _weights(spec, decoding=False)["yuv".index(letter)], offset, spec)


def luma_span(spec: Spec) -> tuple[int, int]:
    """The luma of black and of white."""
    black, span, _ = _levels(spec)
    return black, black + span
