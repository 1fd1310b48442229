"""Nodes that compute a histogram, and those that use one: equalisation and Otsu's threshold."""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.bounds import type_bounds
from ...graph.params import Param
from ...graph.records import Array
from ...graph.spec import plain_spec
from ...graph.stream import Stream
from ...ir.routine import Launch, Target, routine
from ...ir.settings import table
from ...ir.tensor import Tensor, constant_tensor, per_channel
from ..build import checks as check
from ..build.construction import array_of, compute, node, number_of
from ..build.masks import mask_operand, masked_inputs, masked_pixels
from ..build.operands import BYTES, gray, types

_MAX_BINS = 1 << 16
_MAX_RANGE = 1 << 30
_MAX_LOCAL_BINS = 4096  # 16 KiB, all the shared memory that some devices have


def count_values(pixels: Tensor, bins: int, bin_of: Tensor | None, mask: Tensor | None = None) -> Tensor:
    """Returns the histogram of `pixels`.

    `bin_of` is a table of the bin of each value of the type, or -1 for none. Without it, each byte is its own
    bin.
    """
    size, dtype = math.prod(pixels.spec.shape), pixels.spec.dtype
    lowest = type_bounds(dtype)[0]

    def count(pixels: Array, counts: Array, bin_of: Array | None = None, mask: Array | None = None) -> None:
        values = masked_pixels(pixels, mask).ravel()
        values = values if lowest == 0 else values.astype(np.int32) - lowest
        by_value = np.bincount(values, minlength=1 << 8 * dtype.itemsize)
        counts[:] = by_value if bin_of is None else np.bincount(bin_of + 1, by_value, bins + 1)[1:]

    def launches(target: Target) -> list[Launch]:
        strips = target.schedule == "strips"
        group = 1 if strips else min(target.max_group, 256)
        groups = 4 * target.cores if strips else 512
        chunk = max(-(-size // groups // 1024) * 1024, 1 << 16 if strips else 8192)
        constants = {
            "DIRECT": bin_of is None,
            "MASKED": mask is not None,
            "LOCAL_BINS": min(bins, _MAX_LOCAL_BINS),
            "LOWEST": lowest,
        }
        source = kernel_source("mask") + kernel_source("byte_counts") + kernel_source("histogram")
        entry = "count_bytes" if dtype == np.uint8 else "count_wide"
        grid, scalars = (-(-size // chunk) * group,), {"size": size, "chunk": chunk}
        return [Launch(source, entry, grid, (group,), constants, scalars)]

    inputs = masked_inputs(pixels, mask) | ({} if bin_of is None else {"bin_of": bin_of})
    zeros = constant_tensor(plain_spec((bins,), np.uint32))
    return routine("histogram", inputs, {"counts": zeros}, numpy=count, launches=launches)[0]


def _bin_table(lowest: int, values: int, bins: int, offset: object, span: object) -> Tensor:
    def bins_of(start: float, length: float) -> Array:
        past = np.arange(lowest, lowest + values, dtype=np.int64) - round(start)
        return np.where((past >= 0) & (past < round(length)), past * bins // round(length), -1).astype(
            np.int32
        )

    return table(bins_of, offset, span)


@node
def histogram(
    s: Stream,
    bins: int = 256,
    offset: int | Param = 0,
    range: int | Param | None = None,
    *,
    mask: Stream | None = None,
    device: str | None = None,
) -> Stream:
    """Computes the histogram of a gray image of 8-bit or 16-bit integers, as `bins` uint32 counts.

    A value `p` is counted if `offset <= p < offset + range`, and goes into bin `(p - offset) * bins // range`. `range`
    defaults to the number of values that the image's bit depth allows. If you pass a `mask` of the image's size, only
    pixels where the mask is not zero are counted.

    Accuracy: exact, and equal to `cv2.calcHist` for 256 bins of uint8.
    """
    bins = check.fixed("bins", bins, 1, _MAX_BINS)
    for name, setting, low in (("offset", offset, -_MAX_RANGE), ("range", 1 if range is None else range, 1)):
        if isinstance(setting, Param):
            check.number(name, setting, low, _MAX_RANGE, whole=True)
        else:
            check.fixed(name, setting, low, _MAX_RANGE)

    def define(pixels: Tensor, mask: Tensor | None) -> Tensor:
        spec = pixels.spec
        span = 1 << spec.bit_depth if range is None else range
        if spec.dtype == np.uint8 and (bins, offset, span) == (256, 0, 256):
            return count_values(pixels, bins, None, mask)
        lowest, values = type_bounds(spec.dtype)[0], 1 << 8 * spec.dtype.itemsize
        return count_values(pixels, bins, _bin_table(lowest, values, bins, offset, span), mask)

    operand = gray(s, types("uint8", "int8", "uint16", "int16"))
    return compute(define, operand, mask_operand(mask), gives=array_of(np.uint32), device=device)


def _equalized_levels(counts: Array, levels: Array, size: int) -> None:
    first = np.flatnonzero(counts)[0]
    rest = np.float32(size - int(counts[first]))
    below = (np.cumsum(counts, dtype=np.int64) - int(counts[first])).clip(0).astype(np.float32)
    levels[:] = np.rint(below * (np.float32(255) / rest)).clip(0, 255) if rest else np.arange(256)


@node
def equalize(s: Stream, *, device: str | None = None) -> Stream:
    """Equalises a uint8 gray image, by spreading its levels so that the histogram is as flat as possible.

    Video is converted to gray.

    Accuracy: equals `cv2.equalizeHist`.
    """

    def define(pixels: Tensor) -> Tensor:
        [levels] = routine(
            "equalize",
            {"counts": count_values(pixels, 256, None)},
            {"levels": plain_spec((256,), np.int32)},
            scalars={"size": math.prod(pixels.spec.shape)},
            numpy=_equalized_levels,
            launches=lambda _: [Launch(kernel_source("equalize"), "spread", (256,))],
        )
        return per_channel(pixels, lambda channel: levels.channels[0].at(0, channel.here) & 255)

    return compute(define, gray(s, BYTES), gives=array_of(np.uint8), device=device)


def _best_split(counts: Array, level: Array) -> None:
    below, moments = (np.cumsum(each, dtype=np.int64).tolist() for each in (counts, counts * np.arange(256)))

    def separation(split: int) -> Fraction:
        pairs = below[split] * (below[-1] - below[split])
        return Fraction((moments[-1] * below[split] - moments[split] * below[-1]) ** 2, pairs or 1)

    level[...] = max(range(256), key=separation)


@node
def otsu_level(s: Stream, *, mask: Stream | None = None, device: str | None = None) -> Stream:
    """Finds the threshold that best separates a uint8 gray image into dark and light, by Otsu's method.

    Use it as `threshold(s, otsu_level(s))`. If you pass a `mask` of the image's size, only pixels where the mask is not
    zero are used. The result is 0 for a uniform image.

    Accuracy: equals the level of `cv2.THRESH_OTSU`, except when two levels are equally good. This node always picks the
    lower one, whereas OpenCV's rounding may pick either.
    """

    def define(pixels: Tensor, mask: Tensor | None) -> Tensor:
        source, scratch = kernel_source("otsu"), {"estimates": plain_spec((256,), np.float32)}
        return routine(
            "otsu",
            {"counts": count_values(pixels, 256, None, mask)},
            {"level": plain_spec((), np.int32)},
            numpy=_best_split,
            launches=lambda _: [
                Launch(source, "estimate_splits", (256,), scratch=scratch),
                Launch(source, "pick_split", (1,), (1,)),
            ],
        )[0]

    return compute(define, gray(s, BYTES), mask_operand(mask), gives=number_of(np.int32), device=device)
