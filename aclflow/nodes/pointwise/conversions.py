"""The same picture in another format or type."""

from __future__ import annotations

import operator
from dataclasses import replace

import numpy as np
import numpy.typing as npt

from ...graph.errors import GraphError
from ...graph.formats import FORMATS
from ...graph.spec import plain_spec
from ...graph.stream import Known, Stream
from ...ir import expr
from ...ir.arithmetic import as_float
from ...ir.expr import Expr, wrap
from ...ir.settings import real
from ...ir.tensor import Channel, Tensor, computed, per_channel
from ..build import checks as check
from ..build.checks import Number, Numbers
from ..build.coding import check_coding
from ..build.construction import array_of, compute, like, node
from ..build.operands import ANY, NUMBERS, each_channel, image, raw_image, values
from ..build.overflow import OVERFLOWS, exactly, fitted, is_fixed_at, precision
from ..colour._colour import to_coding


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
    """The same picture in another pixel format, bit depth, colour matrix or range.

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


@node
def cast(
    s: Stream,
    dtype: npt.DTypeLike,
    *,
    scale: Number = 1,
    offset: Number = 0,
    shift: int = 0,
    overflow: str = "saturate",
    device: str | None = None,
) -> Stream:
    """The values in another type: `(s << shift) * scale + offset`, rounded half to even.

    `shift` is for integers; a negative one shifts right, which rounds down. With `overflow="wrap"` an
    integer that does not fit keeps its low bits. The result has the whole range of `dtype`, whatever the
    bit depth of `s`; `convert(s, bits=)` rescales a picture from one depth to another.

    Accuracy: exact, except that `scale` and `offset` are applied in float32 to all but 64-bit types, which is
    within 1 of exact for results of up to 16 bits.
    """
    target, shift = check.data_type(dtype, ANY), check.fixed("shift", shift, -30, 30)
    check.number("scale", scale)
    check.number("offset", offset)
    check.choice("overflow", overflow, OVERFLOWS)

    def define(source: Tensor) -> Tensor:
        spec = replace(source.spec.typed(target), bits=None)
        if shift and source.spec.dtype.kind == "f":
            raise GraphError(f"shift={shift} takes integers, not {source.spec.dtype}; use scale= instead")

        def converted(channel: Channel) -> Expr:
            value, factor = channel.here >> -shift if shift < 0 else channel.here, 1 << max(shift, 0)
            if is_fixed_at(scale, 1) and is_fixed_at(offset, 0) and (target.kind != "f" or factor == 1):
                return value if factor == 1 else exactly(operator.mul, value, wrap(factor), overflow)
            wide = precision(source.spec.dtype, target)
            return expr.convert(value, wide) * factor * real(scale, wide) + real(offset, wide)

        return per_channel(source, lambda channel: fitted(converted(channel), spec, overflow), spec)

    return compute(define, values(s, ANY), gives=Known(s._known.kind, target), device=device)


@node
def to_tensor(s: Stream, mean: Numbers = 0, std: Numbers = 1, *, device: str | None = None) -> Stream:
    """float32 `(1, C, H, W)` holding `(pixel - mean) / std`, with the channels in the image's own order.

    `mean` and `std` are each one number, or one for each channel. Video, YUV and Bayer become RGB.

    Accuracy: within 1e-6 of NumPy's float32 result for a usual normalisation.
    """
    check.numbers("mean", mean)
    check.numbers("std", std, nonzero=True)

    def define(picture: Tensor) -> Tensor:
        spec, count = picture.spec, picture.spec.channels
        parts = zip(
            picture.channels, each_channel("mean", mean, count), each_channel("std", std, count), strict=True
        )
        scaled = [(as_float(channel.here) - centre) / spread for channel, centre, spread in parts]
        return computed(plain_spec((1, count, spec.height, spec.width), np.float32), scaled)

    return compute(define, image(s, NUMBERS), gives=array_of(np.float32), device=device)
