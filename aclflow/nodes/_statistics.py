"""Operations that look at a whole image."""

from __future__ import annotations

import math

import numpy as np

from ..compiler.dialect import kernel_source
from ..graph.arithmetic import as_float, equal, sqrt, total, unequal
from ..graph.bounds import type_bounds
from ..graph.expr import Expr, X, uniform, where
from ..graph.params import Param
from ..graph.records import Array
from ..graph.routine import Launch, Target, routine
from ..graph.settings import table
from ..graph.spec import plain_spec
from ..graph.stream import Known, Stream
from ..graph.tensor import Tensor, computed, constant_tensor, per_channel
from . import _checks as check
from ._build import array_of, compute, compute_many, node, number_of
from ._operands import ANY, BYTES, NUMBERS, gray, image, types
from ._reduce import sums

__all__ = ["count_nonzero", "equalize", "histogram", "mean_stddev"]

_MAX_BINS = 1 << 16
_MAX_RANGE = 1 << 30
_MAX_LOCAL_BINS = 4096  # 16 KiB, all the shared memory that some devices have


def count_values(pixels: Tensor, bins: int, bin_of: Tensor | None) -> Tensor:
    """`bin_of` has the bin of each value of the type, or -1. Without it, a byte is its own bin."""
    size, dtype = math.prod(pixels.spec.shape), pixels.spec.dtype
    lowest = type_bounds(dtype)[0]

    def count(pixels: Array, counts: Array, bin_of: Array | None = None) -> None:
        values = pixels.ravel() if lowest == 0 else pixels.ravel().astype(np.int32) - lowest
        by_value = np.bincount(values, minlength=1 << 8 * dtype.itemsize)
        counts[:] = by_value if bin_of is None else np.bincount(bin_of + 1, by_value, bins + 1)[1:]

    def launches(target: Target) -> list[Launch]:
        strips = target.schedule == "strips"
        group = 1 if strips else min(target.max_group, 256)
        groups = 4 * target.cores if strips else 512
        chunk = max(-(-size // groups // 1024) * 1024, 1 << 16 if strips else 8192)
        entry = (
            "count_wide"
            if dtype != np.uint8
            else "count_bytes_in_strips"
            if strips
            else "count_bytes_in_groups"
        )
        local_bins = 256 if dtype == np.uint8 else min(bins, _MAX_LOCAL_BINS)
        constants = {"DIRECT": bin_of is None, "LOCAL_BINS": local_bins, "LOWEST": lowest}
        grid, scalars = (-(-size // chunk) * group,), {"size": size, "chunk": chunk}
        return [Launch(kernel_source("histogram"), entry, grid, (group,), constants, scalars)]

    inputs = {"pixels": pixels} | ({} if bin_of is None else {"bin_of": bin_of})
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
    device: str | None = None,
) -> Stream:
    """uint32 counts. A value `p` in `offset <= p < offset + range` goes to bin `(p - offset) * bins // range`."""
    bins = check.fixed("bins", bins, 1, _MAX_BINS)
    for name, setting, low in (("offset", offset, -_MAX_RANGE), ("range", 1 if range is None else range, 1)):
        (check.number if isinstance(setting, Param) else check.fixed)(name, setting, low, _MAX_RANGE)

    def define(pixels: Tensor) -> Tensor:
        spec = pixels.spec
        span = 1 << spec.bit_depth if range is None else range
        if spec.dtype == np.uint8 and (bins, offset, span) == (256, 0, 256):
            return count_values(pixels, bins, None)
        lowest, values = type_bounds(spec.dtype)[0], 1 << 8 * spec.dtype.itemsize
        return count_values(pixels, bins, _bin_table(lowest, values, bins, offset, span))

    operand = gray(s, types("uint8", "int8", "uint16", "int16"))
    return compute(define, operand, gives=array_of(np.uint32), device=device)


def _spread(counts: Array, levels: Array, size: int) -> None:
    first = np.flatnonzero(counts)[0]
    rest = np.float32(size - int(counts[first]))
    below = (np.cumsum(counts, dtype=np.int64) - int(counts[first])).clip(0).astype(np.float32)
    levels[:] = np.rint(below * (np.float32(255) / rest)).clip(0, 255) if rest else np.arange(256)


@node
def equalize(s: Stream, *, device: str | None = None) -> Stream:
    """A gray image with its levels spread so that its histogram is as flat as it can be."""

    def define(pixels: Tensor) -> Tensor:
        [levels] = routine(
            "equalize",
            {"counts": count_values(pixels, 256, None)},
            {"levels": plain_spec((256,), np.int32)},
            scalars={"size": math.prod(pixels.spec.shape)},
            numpy=_spread,
            launches=lambda _: [Launch(kernel_source("equalize"), "spread", (256,))],
        )
        return per_channel(pixels, lambda channel: levels.channels[0].at(0, channel.here) & 255)

    return compute(define, gray(s, BYTES), gives=array_of(np.uint8), device=device)


def per_channel_numbers(numbers: list[Expr]) -> Tensor:
    """One number for a gray image, and an array of them for any other."""
    value = numbers[0]
    for number, other in list(enumerate(numbers))[1:]:
        value = where(equal(X, number), other, value)
    return computed(plain_spec(() if len(numbers) == 1 else (len(numbers),), value.dtype), [value])


@node
def mean_stddev(s: Stream, *, device: str | None = None) -> tuple[Stream, Stream]:
    """The `mean, stddev` of the population: floats for gray, and float32 arrays of one a channel for colour."""

    def define(picture: Tensor) -> list[Tensor]:
        size = uniform(float(picture.spec.height * picture.spec.width))
        pixels = [channel.here for channel in picture.channels]
        means = [
            each / size
            for each in sums(picture, [p if p.bounds[1] < 1 << 16 else as_float(p) for p in pixels])
        ]
        # A second pass, since squares summed in float32 would drown a small spread.
        squares = sums(picture, [(pixel - mean) ** 2 for pixel, mean in zip(pixels, means, strict=True)])
        return [per_channel_numbers(means), per_channel_numbers([sqrt(each / size) for each in squares])]

    mean, stddev = compute_many(define, image(s, NUMBERS), gives=[Known(), Known()], device=device)
    return mean, stddev


@node
def count_nonzero(s: Stream, *, device: str | None = None) -> Stream:
    """How many elements are not zero, over all channels."""

    def define(picture: Tensor) -> Tensor:
        marks = total([0, *(unequal(channel.here, 0) for channel in picture.channels)])
        return per_channel_numbers(sums(picture, [marks], floats=False))

    return compute(define, image(s, ANY), gives=number_of(np.int32), device=device)
