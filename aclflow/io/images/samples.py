"""Converts samples from the way that a file stores them to upright gray, RGB or RGBA."""

from __future__ import annotations

import numpy as np

from ...graph.records import Array
from ...ir.tone_mapping import standard_array, transfer_and_primaries

_BAND_ROWS = 64

# For each EXIF orientation: whether rows and columns swap, and then the steps down and across.
_ORIENTATIONS: dict[object, tuple[bool, int, int]] = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
_D50_WHITE = (0.96422, 1.0, 0.82521)
_D50_XYZ_TO_SRGB = (
    (3.1338561, -1.6168667, -0.4906146),
    (-0.9787684, 1.9161415, 0.0334540),
    (0.0719453, -0.2289914, 1.4052427),
)


def upright(samples: Array, orientation: object) -> Array:
    """Returns a view of `samples` that is turned and mirrored as an EXIF orientation says.

    Invalid ones do nothing.
    """
    transposed, down, across = _ORIENTATIONS.get(orientation, (False, 1, 1))
    return (samples.swapaxes(0, 1) if transposed else samples)[::down, ::across]


def stretched(samples: Array, white: int) -> Array:
    """Returns samples from 0 to `white`, scaled to fill uint8, or uint16 if they need more than 8 bits."""
    dtype, top = (np.uint8, 255) if white < 256 else (np.uint16, 65535)
    if white == top:
        return samples.astype(dtype, copy=False)
    levels: Array = np.rint(np.arange(white + 1) * top / white).astype(dtype)
    return np.asarray(levels[np.minimum(samples, samples.dtype.type(white))])


def without_gray_alpha(samples: Array) -> Array:
    """Converts gray with alpha to RGBA, since no node takes two channels as an image. Others are unchanged."""
    return samples[..., [0, 0, 0, 1]] if samples.shape[2:] == (2,) else samples


def full_scale(samples: Array) -> float:
    """Returns the value that stands for white, or for opaque."""
    return 1.0 if samples.dtype.kind == "f" else np.iinfo(samples.dtype).max


def _rounded(values: Array, like: Array) -> Array:
    if like.dtype.kind != "f":
        values = np.rint(values).clip(0, full_scale(like))
    return values.astype(like.dtype)


def unpremultiplied(samples: Array) -> Array:
    """Divides the other channels by the last, which is alpha."""
    values = samples.astype(np.promote_types(samples.dtype, np.float32))
    colour, alpha = values[..., :-1], values[..., -1:] / full_scale(samples)
    np.divide(colour, alpha, out=colour, where=alpha > 0)
    return _rounded(values, samples)


def from_cmyk(inks: Array) -> Array:
    """Returns rGB by the plain formula, with no colour profile."""
    left = full_scale(inks) - inks.astype(np.promote_types(inks.dtype, np.float32))
    return _rounded(left[..., :3] * (left[..., 3:] / full_scale(inks)), inks)


def from_lab(lab: Array, like: Array) -> Array:
    """Converts CIE L*a*b* under D50, with L* from 0 to 100, to sRGB of the same type as `like`."""
    y = (lab[..., 0] + 16) / 116
    roots = np.stack([y + lab[..., 1] / 500, y, y - lab[..., 2] / 200], axis=-1)
    xyz = np.where(roots > 6 / 29, roots**3, (roots - 4 / 29) * (108 / 841))
    linear = (xyz @ (np.array(_D50_XYZ_TO_SRGB) * _D50_WHITE).T.astype(xyz.dtype)).clip(0, 1)
    coded = np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)
    return _rounded(coded * full_scale(like), like)


def composited(top: Array, bottom: Array) -> Array:
    """Returns one RGBA picture laid over another. Neither is premultiplied, and nor is the result."""
    scale = np.float32(full_scale(top))
    upper = top[..., 3:] / scale
    lower = bottom[..., 3:] / scale * (1 - upper)
    alpha = upper + lower
    colour = (top[..., :3] * upper + bottom[..., :3] * lower) / np.where(alpha > 0, alpha, 1)
    return _rounded(np.concatenate([colour, alpha * scale], axis=-1), top)


def tone_mapped(samples: Array, transfer_code: int, primaries_code: int) -> Array:
    """Converts 16-bit HDR colours to BT.709, as for video, and leaves others alone. The codes are ITU-T H.273's."""
    transfer, primaries = transfer_and_primaries(transfer_code, primaries_code)
    if transfer == "sdr" or samples.dtype != np.uint16 or samples.shape[2:] not in ((3,), (4,)):
        return samples
    result = samples.copy()
    for top in range(0, len(result), _BAND_ROWS):  # Bands keep a large photograph's floats small.
        band = result[top : top + _BAND_ROWS, :, :3]
        band[:] = standard_array(band, transfer, primaries, 16)
    return result
