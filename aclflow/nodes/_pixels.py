"""Operations on each pixel by itself."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import numpy.typing as npt

from ..graph.arithmetic import as_float, clamp, maximum, minimum
from ..graph.errors import GraphError, brief
from ..graph.expr import DOUBLE, INT, Expr, Operand, where
from ..graph.formats import check_format
from ..graph.params import Param
from ..graph.records import DType
from ..graph.settings import current, real, table, whole
from ..graph.spec import plain_spec
from ..graph.stream import Known, Stream
from ..graph.tensor import Tensor, computed, per_channel
from . import _checks as check
from ._build import array_of, compute, like, node
from ._checks import Number, Numbers
from ._colour import to_format
from ._operands import ANY, NUMBERS, each_channel, image, raw_image, values

__all__ = ["absdiff", "add", "cast", "convert", "subtract", "threshold", "to_tensor"]

_SUMMABLE = tuple(dtype for dtype in NUMBERS if dtype != np.uint32)
_WIDEST_STEP = 1 << 16  # adding more than this to 16 bits saturates all the same


@node
def convert(s: Stream, format: str, *, device: str | None = None) -> Stream:
    """The image in another pixel format."""
    check_format(format)
    return compute(lambda picture: to_format(picture, format), raw_image(s), gives=like(s), device=device)


@node
def cast(s: Stream, dtype: npt.DTypeLike, *, device: str | None = None) -> Stream:
    """The same values in another type: rounded half to even, and saturated. Nothing is scaled."""
    target = check.data_type(dtype, ANY)

    def define(source: Tensor) -> Tensor:
        return per_channel(source, lambda channel: channel.here, source.spec.typed(target))

    return compute(define, values(s, ANY), gives=Known(s._known.kind, target), device=device)


def matching(first: Tensor, second: Tensor) -> list[Expr]:
    """The values of `second` beside each channel of `first`: the same pixel, or its one number."""
    count = len(first.channels)
    if second.spec.shape == ():
        return [second.channels[0].at(0, 0)] * count
    if first.spec.family == second.spec.family == "rgb" and first.spec.shape == second.spec.shape:
        second = to_format(second, str(first.spec.format))
    if first.spec.layouts != second.spec.layouts:
        raise GraphError(f"its inputs must have the same shape, and are {first.spec} and {second.spec}")
    return [channel.here for channel in second.channels]


def _common_type(first: DType, second: DType) -> DType:
    """NumPy's promotion, without going to 64 bits unless an input has."""
    common = np.result_type(first, second)
    return (
        np.dtype(f"{common.kind}4") if common.itemsize > max(first.itemsize, second.itemsize, 4) else common
    )


def _constant_operand(first: Tensor, setting: object) -> list[Expr]:
    dtype = first.spec.dtype
    if np.ndim(current(setting)) > 1 or len(first.spec.shape) == 1 < np.size(current(setting)):
        return matching(first, table(_narrowed, setting, dtype))
    small = dtype.kind != "f" and dtype.itemsize < 4
    numbers = each_channel("b", setting, len(first.channels), INT if small else dtype)
    return [clamp(each, -_WIDEST_STEP, _WIDEST_STEP) for each in numbers] if small else numbers


def _narrowed(array: npt.NDArray[np.generic], dtype: DType) -> npt.NDArray[np.generic]:
    if dtype.kind == "f":
        return array.astype(DOUBLE if dtype == DOUBLE else np.float32)
    return np.rint(array.astype(np.float64)).clip(-(1 << 30), 1 << 30).astype(np.int32)


def elementwise(combine: Callable[[Expr, Expr], Operand], a: Stream, b: object, device: str | None) -> Stream:
    """`combine` of `a` and a stream, a number, a number for each channel or an array; the result saturates."""
    if not isinstance(b, Stream | Param):
        b = np.array(b)  # a copy, which the user cannot change under a run
        if b.dtype.kind not in "biuf":
            raise GraphError(f"b must be a Stream, a number, an array or a Param, not {brief(b.tolist())}")

    def define(first: Tensor, second: object) -> Tensor:
        spec = first.spec
        if not isinstance(second, Tensor):
            others = _constant_operand(first, second)
        else:
            others = matching(first, second)
            if second.spec.shape or not spec.shape:
                spec = spec.typed(_common_type(spec.dtype, second.spec.dtype))
        return computed(
            spec, [combine(own.here, other) for own, other in zip(first.channels, others, strict=True)]
        )

    first = values(a, _SUMMABLE)
    if isinstance(b, Stream):
        return compute(define, first, values(b, _SUMMABLE), gives=Known(a._known.kind), device=device)
    return compute(define, first, b, gives=like(a), device=device)


@node
def add(a: Stream, b: Stream | Numbers, *, device: str | None = None) -> Stream:
    """`a + b`, saturated. `b` may be a stream, a number, a number for each channel, or an array."""
    return elementwise(lambda p, q: p + q, a, b, device)


@node
def subtract(a: Stream, b: Stream | Numbers, *, device: str | None = None) -> Stream:
    """`a - b`, saturated."""
    return elementwise(lambda p, q: p - q, a, b, device)


@node
def absdiff(a: Stream, b: Stream | Numbers, *, device: str | None = None) -> Stream:
    """`|a - b|`, saturated."""
    return elementwise(
        lambda p, q: abs(p - q) if p.is_float or q.is_float else maximum(p, q) - minimum(p, q), a, b, device
    )


def above(value: Expr, level: object) -> Expr:
    """Whether `value` is above a level that may have a fraction."""
    if value.is_float:
        return value > real(level, value.dtype)
    low, high = value.bounds
    if high >= 1 << 31 and not isinstance(level, Tensor | Param):
        return (value > int(np.clip(np.floor(current(level)), low, min(high, 1 << 62)))) | (
            current(level) < low
        )
    if high >= 1 << 31:
        return as_float(value) > real(level)
    return value > whole(level, (max(low - 1, -(1 << 31)), high), "floor")


@node
def threshold(s: Stream, level: Stream | Number, *, device: str | None = None) -> Stream:
    """uint8: 255 where `s` is above `level`, else 0."""
    if not isinstance(level, Stream):
        check.number("level", level)

    def define(source: Tensor, level: object) -> Tensor:
        return per_channel(source, lambda c: where(above(c.here, level), 255, 0), source.spec.typed(np.uint8))

    return compute(define, values(s), level, gives=Known(s._known.kind, np.dtype(np.uint8)), device=device)


@node
def to_tensor(s: Stream, mean: Numbers = 0, std: Numbers = 1, *, device: str | None = None) -> Stream:
    """float32 `(1, C, H, W)` holding `(pixel - mean) / std`, with the channels in the image's own order."""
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
