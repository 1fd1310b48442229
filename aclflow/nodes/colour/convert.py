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

    The formats are `gray`, `rgb`, `bgr`, `rgba`, `bgra`; `hsv`; planar `i420`, `i422`, `i444`; `nv12`,
    `nv21`, `p010` (10-bit NV12 in the high bits of uint16); packed `yuv444`, `yuyv`, `uyvy`; and
    `bayer_rggb`, `bayer_bggr`, `bayer_grbg`, `bayer_gbrg`, named by their top-left cell. Any becomes any
    other. Hue is 0 to 179 in uint8; in floats it is in degrees, and saturation is 0 to 1.

    `bits` (8 to 16) rescales so that white stays white, and gives uint8 for 8, else uint16. `matrix`
    (`bt601`, `bt709`, `bt2020`, `smpte240m` or `fcc`) and `full_range` are for a YUV `format`. What is
    not asked for stays as it is, and YUV made from anything else is limited-range BT.601.

    Colour video gives 8 bits unless `bits` asks for more, so `bits=16` gives all of a 10-bit file. `rgba`
    gives a video's alpha. HDR and wide-gamut video is tone-mapped to BT.709, at any depth.

    Accuracy: equals `cv2.cvtColor` for integers, except that it is within 1 from HSV (where OpenCV's
    vector code truncates), stretches gray from limited-range YUV to full range, and
    interpolates mosaics under 3 pixels a side; other matrices, ranges and depths are within 1 of their
    standards' formulas.
    """
    coding = check_coding(format, bits, matrix, full_range)
    if format is None and bits is None:
        raise GraphError('it needs a format or a depth, as in n.convert(s, "gray") or n.convert(s, bits=8)')
    depth = coding.bits or FORMATS[str(format)].high_bits
    gives = like(check.stream(s)) if depth is None else array_of(np.uint8 if depth == 8 else np.uint16)
    return compute(lambda picture: to_coding(picture, coding), raw_image(s), gives=gives, device=device)
