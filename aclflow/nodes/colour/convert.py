"""The node that converts between pixel formats and bit depths."""

from __future__ import annotations

import numpy as np

from ...graph.errors import GraphError
from ...graph.formats import FORMATS
from ...graph.stream import Stream
from ..algorithms.colour import to_coding
from ..build import checks as check
from ..build.coding import check_coding
from ..build.construction import array_of, compute, like, node
from ..build.operands import raw_image


@node
def convert(
    s: Stream,
    format: str | None = None,
    *,
    bits: int | None = None,
    matrix: str | None = None,
    full_range: bool | None = None,
    device: str | None = None,
) -> Stream:
    """Converts an image to another pixel format, bit depth, colour matrix or range.

    Any of these formats can be converted to any other:

    - `gray`, `rgb`, `bgr`, `rgba` and `bgra`.
    - `hsv`. Hue runs from 0 to 179 in uint8. In floats, hue is in degrees and saturation runs from 0 to 1.
    - Planar YUV: `i420`, `i422` and `i444`.
    - Semi-planar YUV: `nv12`, `nv21` and `p010`, which is 10-bit NV12 in the high bits of uint16.
    - Packed YUV: `yuv444`, `yuyv` and `uyvy`.
    - Bayer: `bayer_rggb`, `bayer_bggr`, `bayer_grbg` and `bayer_gbrg`, each named after its top-left cell.

    `bits` is the new bit depth, from 8 to 16. Values are rescaled so that white stays white, and the result is uint8
    for 8 bits and uint16 otherwise. `matrix` (`bt601`, `bt709`, `bt2020`, `smpte240m` or `fcc`) and `full_range` apply
    when `format` is YUV. A property that you do not specify stays unchanged. YUV that is converted from another kind of
    format defaults to limited-range BT.601.

    Colour video is converted to 8 bits unless `bits` asks for more, so pass `bits=16` to keep the full precision of a
    10-bit file. Convert to `rgba` to get a video's alpha channel. HDR and wide-gamut video is tone-mapped to BT.709 at
    every bit depth.

    Accuracy: equals `cv2.cvtColor` for integers, with three exceptions. Conversion from HSV is within 1, because
    OpenCV's vector code truncates. Gray from limited-range YUV is stretched to the full range. Bayer images with a side
    under 3 pixels are interpolated. Other matrices, ranges and depths are within 1 of the formulas in their standards.
    """
    coding = check_coding(format, bits, matrix, full_range)
    if format is None and bits is None:
        raise GraphError('it needs a format or a depth, as in n.convert(s, "gray") or n.convert(s, bits=8)')
    depth = coding.bits or FORMATS[str(format)].high_bits
    gives = like(check.stream(s)) if depth is None else array_of(np.uint8 if depth == 8 else np.uint16)
    return compute(lambda picture: to_coding(picture, coding), raw_image(s), gives=gives, device=device)
