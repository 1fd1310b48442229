"""Shrinks an image by averaging the area that each new pixel covers."""

from __future__ import annotations

import math

import numpy as np

from ...graph.records import DType
from ...ir.arithmetic import round_shift, total
from ...ir.expr import FLOAT, Expr, X, Y
from ...ir.tensor import Channel, Tensor, per_channel, stored
from ..algorithms.interpolation import read_rows

# Compile time grows steeply with the number of pixels that a kernel reads. Beyond these limits, the averaging is
# split into steps whose results are stored.
_LONGEST_RUN = 8
_LARGEST_BLOCK = 9


def averaged(source: Tensor, height: int, width: int) -> Tensor:
    """Shrinks `source` to a size that is no larger on either side."""
    spec = source.spec
    if all(
        size % count == 0 and size <= _LONGEST_RUN * count
        for size, count in ((spec.height, height), (spec.width, width))
    ):
        return _block_means(source, height, width)
    rows = _shrunk(source, Y, height, np.promote_types(spec.dtype, FLOAT))
    means = _shrunk(stored(rows.dense()), X, width, spec.dtype)
    return Tensor(spec.resized(height, width), means.planes)


def _block_means(source: Tensor, height: int, width: int) -> Tensor:
    spec = source.spec
    down, across = spec.height // height, spec.width // width
    wide = np.promote_types(spec.dtype, FLOAT) if spec.dtype.kind == "f" else f"i{2 * spec.dtype.itemsize}"
    columns = per_channel(
        source,
        lambda channel: total(channel.at(down * Y + dy, X) for dy in range(down)),
        spec.resized(height, spec.width).typed(wide),
    )
    if down * across > _LARGEST_BLOCK:
        columns = stored(columns.dense())

    def mean(channel: Channel) -> Expr:
        summed = total(channel.at(Y, across * X + dx) for dx in range(across))
        # OpenCV rounds ties up in this one case, and to even in the others.
        if down == across == 2 and spec.channels != 2 and not summed.is_float:
            return round_shift(summed, 2)
        return summed * (1 / (down * across))

    return per_channel(columns, mean, spec.resized(height, width))


def _covered(size: int, count: int, position: Expr) -> list[tuple[Expr, Expr]]:
    """Returns the index and the weight of each source pixel that an output covers.

    Positions are measured in units of 1 / `count` of a source pixel, so that they are all integers.
    """
    start = np.arange(count) * size
    taps = math.ceil((size + count - math.gcd(size, count)) / count)
    first = np.minimum(start // count, size - taps)
    edges = (first + np.arange(taps + 1)[:, None]) * count
    shares = np.diff(edges.clip(start, start + size), axis=0) / size
    [index] = read_rows(first[None].astype(np.int32), position)
    return [(index + k, share) for k, share in enumerate(read_rows(shares.astype(np.float32), position))]


def _shrunk(source: Tensor, axis: Expr, count: int, dtype: DType) -> Tensor:
    """Shrinks `source` to `count` pixels along `axis`, which is `X` or `Y`."""
    spec = source.spec
    size = spec.height if axis is Y else spec.width
    if size > _LONGEST_RUN * count:
        finer = count * math.ceil(size / count / _LONGEST_RUN)
        stage = _shrunk(source, axis, finer, np.promote_types(dtype, FLOAT))
        return _shrunk(stored(stage.dense()), axis, count, dtype)
    taps = _covered(size, count, axis)

    def mean(channel: Channel) -> Expr:
        return total((channel.at(at, X) if axis is Y else channel.at(Y, at)) * share for at, share in taps)

    smaller = spec.resized(count, spec.width) if axis is Y else spec.resized(spec.height, count)
    return per_channel(source, mean, smaller.typed(dtype))
