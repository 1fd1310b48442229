"""Nodes that convert values to another type, and images to a network's tensors."""

from __future__ import annotations

import operator
from dataclasses import replace

import numpy as np
import numpy.typing as npt

from ...graph.errors import GraphError
from ...graph.spec import plain_spec
from ...graph.stream import Known, Stream
from ...ir import expr
from ...ir.arithmetic import as_float
from ...ir.expr import Expr, wrap
from ...ir.settings import real
from ...ir.tensor import Channel, Tensor, computed, per_channel
from ..build import checks as check
from ..build.checks import Number, Numbers
from ..build.construction import array_of, compute, node
from ..build.operands import ANY, NUMBERS, each_channel, image, values
from ..build.overflow import OVERFLOWS, checked_arithmetic, fit_to_type, is_fixed_at, precision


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
    """Converts values to another type. The result is `(s << shift) * scale + offset`, with halves rounded to even.

    `shift` applies only to integers. A negative `shift` shifts to the right, which rounds down. Values are saturated by
    default. With `overflow="wrap"`, an integer that does not fit keeps its low bits instead.

    The result may use the full range of `dtype`, whatever the bit depth of `s`. To rescale an image from one bit depth
    to another, use `convert(s, bits=...)`.

    Accuracy: exact, except that `scale` and `offset` are applied in float32 to all but 64-bit types, which is within 1
    of exact for results of up to 16 bits.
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
                return (
                    value if factor == 1 else checked_arithmetic(operator.mul, value, wrap(factor), overflow)
                )
            wide = precision(source.spec.dtype, target)
            return expr.convert(value, wide) * factor * real(scale, wide) + real(offset, wide)

        return per_channel(source, lambda channel: fit_to_type(converted(channel), spec, overflow), spec)

    return compute(define, values(s, ANY), gives=Known(s._known.kind, target), device=device)


@node
def to_tensor(s: Stream, mean: Numbers = 0, std: Numbers = 1, *, device: str | None = None) -> Stream:
    """Converts an image to a float32 tensor of shape `(1, C, H, W)` that contains `(pixel - mean) / std`.

    The channels stay in the image's order. `mean` and `std` are each a single number, or one number per channel. Video,
    YUV and Bayer images are converted to RGB.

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
