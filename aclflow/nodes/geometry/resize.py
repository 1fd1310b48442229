"""The node that resizes an image, by nearest-neighbour, bilinear or area interpolation."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from ...graph.records import Array
from ...graph.stream import Stream
from ...ir.arithmetic import as_float
from ...ir.expr import INT, Expr, X, Y, convert, make, uniform
from ...ir.tensor import Channel, Tensor, computed, computed_plane, per_channel
from ..algorithms.interpolation import WEIGHT_ONE, linear_positions, read_rows
from ..build import checks as check
from ..build.construction import compute, like, node
from ..build.operands import ANY, PIXELS, planes
from ._averaging import averaged


def _nearest(source: Tensor, height: int, width: int) -> Tensor:
    def index(size: int, count: int, position: Expr) -> Expr:
        places = np.minimum(np.floor(np.arange(count) * (1 / (count / size))), size - 1)
        return read_rows(places[None].astype(np.int32), position)[0]

    y, x = index(source.spec.height, height, Y), index(source.spec.width, width, X)
    return per_channel(source, lambda channel: channel.at(y, x), source.spec.resized(height, width))


def _overlap(size: int, count: int) -> tuple[Array, Array]:
    """Returns the source pixel in which each output starts, and the share of the output that lies past that pixel."""
    first = np.floor(np.arange(count) * (1 / (count / size)))
    beyond = (np.arange(count) + 1 - (first + 1) * (count / size)).astype(np.float32)
    return first.astype(np.int32), beyond.clip(0) % 1


def _at_most(value: Expr, limit: int) -> Expr:
    """Tells the compiler that `value` is from 0 to `limit`.

    Its range analysis cannot prove this, because it does not know that two weights add up to one.
    """
    return make(value.op, value.args, value.dtype, (0, min(limit, value.bounds[1])), value.value)


def _interpolated(
    source: Tensor, height: int, width: int, places: Callable[[int, int], tuple[Array, Array]]
) -> Tensor:
    spec, exact = source.spec, source.spec.dtype == np.uint8
    rows, down = places(spec.height, height)
    columns, across = places(spec.width, width)
    across[(columns < 0) | (columns >= spec.width - 1)] = 0
    top, bottom = read_rows(np.stack([rows, rows + 1]).clip(0, spec.height - 1), Y)
    [left] = read_rows(columns.clip(0, spec.width - 1)[None], X)
    right = left + convert(left < uniform(spec.width - 1), INT)

    def weights(fraction: Array, position: Expr) -> list[Expr]:
        pair = np.stack([1 - fraction, fraction])
        if not exact:
            return read_rows(pair, position)
        return [
            each & (2 * WEIGHT_ONE - 1)
            for each in read_rows(np.rint(pair * WEIGHT_ONE).astype(np.int32), position)
        ]

    (of_left, of_right), (of_top, of_bottom) = weights(across, X), weights(down, Y)

    def along_row(channel: Channel) -> Expr:
        first, second = channel.at(Y, left), channel.at(Y, right)
        if exact:
            return _at_most((first * of_left + second * of_right) >> 4, 0x7FFF)
        return as_float(first) * of_left + second * of_right

    def between_rows(channel: Channel) -> Expr:
        upper, lower = channel.at(top, X) * of_top, channel.at(bottom, X) * of_bottom
        return _at_most(((upper >> 16) + (lower >> 16) + 2) >> 2, 255) if exact else upper + lower

    # The horizontal pass gets its own planes, so that it can be stored when several result rows read each row.
    # An enlargement has one plane for each channel, which avoids interleaving the channels twice.
    groups: Iterable[Iterable[Channel]] = (
        [[each] for each in source.channels] if height > spec.height else source.planes
    )
    domain = source.planes[0].domain._replace(width=width)
    blended = [computed_plane(domain, map(along_row, group)) for group in groups]
    return computed(spec.resized(height, width), [between_rows(each) for plane in blended for each in plane])


def _bilinear(source: Tensor, height: int, width: int) -> Tensor:
    if (source.spec.height, source.spec.width) == (2 * height, 2 * width):
        return averaged(source, height, width)  # the same pixels, with no tables to look up
    return _interpolated(source, height, width, linear_positions)


def _area(source: Tensor, height: int, width: int) -> Tensor:
    if height > source.spec.height or width > source.spec.width:
        return _interpolated(source, height, width, _overlap)
    return averaged(source, height, width)


_METHODS = {"nearest": (_nearest, ANY), "bilinear": (_bilinear, PIXELS), "area": (_area, PIXELS)}


def resized(source: Tensor, height: int, width: int, method: str = "bilinear") -> Tensor:
    """Resizes `source` as `cv2.resize` does."""
    if (height, width) == (source.spec.height, source.spec.width):
        return source
    result = _METHODS[method][0](source, height, width)
    result.spec = replace(result.spec, aspect=source.spec.scaled_aspect(height, width))
    return result


@node
def resize(
    s: Stream, *, width: int, height: int, method: str = "bilinear", device: str | None = None
) -> Stream:
    """Resizes an image, or each plane of an NCHW tensor.

    `method` is `bilinear`, `nearest` or `area`. `area` averages all the input pixels that an output pixel covers, so it
    shrinks without aliasing. As in OpenCV, it reads only two pixels along each axis if either the width or the height
    grows. If a video's pixels are not square, the result is still displayed with the video's aspect ratio.

    Accuracy: equals `cv2.resize` for `nearest`, for `bilinear` on uint8, and for `area` on uint8 that is enlarged or
    shrunk by whole factors up to 8; otherwise within 1 for integers and 0.01% of the range for float32.
    """
    width, height = check.fixed("width", width), check.fixed("height", height)
    _, dtypes = _METHODS[check.choice("method", method, _METHODS)]
    return compute(resized, planes(s, dtypes), height, width, method, gives=like(s), device=device)
