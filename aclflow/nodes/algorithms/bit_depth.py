"""Conversions between bit depths."""

from __future__ import annotations

from dataclasses import replace

from ...graph.bounds import Bounds
from ...graph.formats import FORMATS, MAX_BITS
from ...graph.spec import Spec
from ...ir.arithmetic import clamp, minimum, round_shift
from ...ir.expr import INT, UINT, Expr, convert, where
from ...ir.tensor import Tensor, computed, per_channel
from ._yuv import neutral


def stretched(value: Expr, span: Bounds, peak: int) -> Expr:
    """Maps `value` linearly from the range `span` to `0..peak`, and rounds it to the nearest integer."""
    low, high = span
    inside = clamp(value, low, high) - low
    if peak % (high - low) == 0:
        return inside * (peak // (high - low))
    return convert((convert(inside, UINT) * peak + (high - low) // 2) // (high - low), INT)


def _rescaled(value: Expr, letter: str, spec: Spec, target: Spec) -> Expr:
    own, peak = spec.limits[1], target.limits[1]
    # The standards define limited-range levels to double with each added bit.
    if spec.family == "yuv" and not spec.full_range and letter != "a":
        more = target.bit_depth - spec.bit_depth
        return minimum(value << more if more > 0 else round_shift(value, -more), peak)
    if spec.family != "yuv" or letter in "ya":
        return stretched(value, spec.limits, peak)
    size = stretched(abs(value - neutral(spec)), (0, own), peak)
    return clamp(neutral(target) + where(value < neutral(spec), -size, size), 0, peak)


def rescaled(image: Tensor, bits: int) -> Tensor:
    """Converts `image` to another bit depth. Black, white and neutral gray keep their meaning."""
    spec, target = image.spec, replace(image.spec.at_depth(bits), decoded=False)
    assert spec.format is not None
    pairs = zip(image.channels, FORMATS[spec.format].letters, strict=True)
    return computed(target, [_rescaled(channel.here, letter, spec, target) for channel, letter in pairs])


def padding_bits(spec: Spec) -> int:
    """Returns the number of unused low bits in each 16-bit sample. It is 6 for P010 and 0 for most formats."""
    return MAX_BITS - (FORMATS[spec.format or "gray"].high_bits or MAX_BITS)


def to_low_bits(image: Tensor) -> Tensor:
    """Shifts the samples into the low bits of their words, which turns P010 into 10-bit NV12."""
    if not (spare := padding_bits(image.spec)):
        return image
    return per_channel(image, lambda channel: channel.here >> spare, replace(image.spec, format="nv12"))


def to_high_bits(image: Tensor, target: Spec) -> Tensor:
    """Shifts the samples into the high bits of their words, as `target` stores them."""
    return per_channel(image, lambda c: minimum(c.here, target.limits[1]) << padding_bits(target), target)
