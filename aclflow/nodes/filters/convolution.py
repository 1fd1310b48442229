"""Convolution with a user's weights."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from ...graph.bounds import type_bounds
from ...graph.errors import GraphError, brief
from ...graph.params import Param
from ...graph.records import Array, DType
from ...graph.stream import Stream
from ...ir.arithmetic import HALF, as_float, clamp, half_value, total, weighted_sum
from ...ir.borders import Border
from ...ir.expr import DOUBLE, FLOAT, INT, Expr
from ...ir.settings import current, derived, table
from ...ir.tensor import Tensor, computed, per_channel
from ..algorithms.rounding import nearest_quotient
from ..algorithms.separable import separable, weighted
from ..build import checks as check
from ..build.borders import BorderOptions
from ..build.checks import Number, Numbers
from ..build.construction import array_of, compute, like, node
from ..build.operands import PIXELS, planes, types
from ._large_convolution import large_sums
from ._windows import check_window

_MOST_TAPS = 250  # counted over all channels; more take too long to compile as one expression
_LARGEST_SUM = 1 << 29  # leaves room for rounding
_FINEST_STEP = 1 << 16


def _check_divisor(divisor: object) -> None:
    if isinstance(divisor, Param):
        divisor._require("divisor", _check_divisor)
        check.takes_fractions(divisor)
        return
    check.number("divisor", divisor)
    if not 0 < abs(current(divisor)) < math.inf:
        raise GraphError(f"divisor={brief(divisor)} is not valid; use a finite number other than 0")


def _as_fraction(weights: Array, divisor: float, dtype: DType) -> tuple[Array, int] | None:
    """Returns the same filter as integer weights and a positive integer divisor.

    It returns None if there is no such form, or if a sum might not fit in 32 bits.
    """
    numbers = np.append(weights, divisor) * math.copysign(_FINEST_STEP, divisor)
    if dtype.kind == "f" or abs(numbers).max() >= 1 << 53 or (numbers % 1).any():
        return None
    whole = numbers.astype(np.int64) // np.gcd.reduce(numbers.astype(np.int64))
    if abs(whole.astype(float)).sum() * max(map(abs, type_bounds(dtype))) >= _LARGEST_SUM:
        return None
    return whole[:-1].reshape(weights.shape), int(whole[-1])


def _factors(weights: Array, precision: DType) -> tuple[Array, Array] | None:
    """Returns a column and a row whose outer product is `weights`, or None if the filter is not separable.

    The product must be exact for integers, and equal within rounding error for floats.
    """
    y, x = np.unravel_index(abs(weights).argmax(), weights.shape)
    if weights[y, x] == 0:
        return weights[:, x], weights[y]
    if weights.dtype.kind == "i":
        row = weights[y] // np.gcd.reduce(weights[y])
        column, slack = weights[:, x] // row[x], 0.0
    else:
        column, row, slack = weights[:, x], weights[y] / weights[y, x], 2 * float(np.finfo(precision).eps)
    return (column, row) if np.allclose(np.outer(column, row), weights, slack, 0) else None


def _looped_sums(
    source: Tensor, cells: Array, weights: object, precision: DType, border: Border
) -> list[Expr]:
    sums = large_sums(source, cells, weights, precision, border)
    values = [channel.here for channel in sums.channels]
    return [each if each.is_float else clamp(each, -_LARGEST_SUM, _LARGEST_SUM) for each in values]


def _taps(source: Tensor, cells: Array, precision: DType, border: Border) -> Iterator[list[Expr]]:
    """Yields the values in the window of each channel. A pixel is converted to float once, not once for each window."""
    if precision != INT and source.spec.dtype != precision:
        decode = half_value if source.spec.dtype == HALF else as_float
        border = Border(border.mode, tuple(map(decode, border.values)))
        source = per_channel(source, lambda channel: channel.here, source.spec.typed(precision))
    offsets = (np.argwhere(cells) - np.array(cells.shape) // 2).tolist()
    return ([channel.near(dy, dx, border) for dy, dx in offsets] for channel in source.channels)


def _fixed_sums(source: Tensor, weights: Array, precision: DType, border: Border) -> list[Expr]:
    if (factors := _factors(weights, precision)) is not None:
        column, row = (each.tolist() for each in factors)
        return separable(source, weighted(column), weighted(row), border)
    cells = weights != 0
    if cells.sum() * len(source.channels) > _MOST_TAPS:
        return _looped_sums(source, cells, weights, precision, border)
    return [weighted_sum(weights[cells].tolist(), taps) for taps in _taps(source, cells, precision, border)]


def _changing_sums(source: Tensor, weights: Param, precision: DType, border: Border) -> list[Expr]:
    cells = np.ones(weights.value.shape, bool)
    if cells.size * len(source.channels) > _MOST_TAPS:
        return _looped_sums(source, cells, weights, precision, border)
    listed = table(lambda latest: latest.astype(precision).ravel(), weights)
    return [
        total(listed.channels[0].at(0, k) * tap for k, tap in enumerate(taps))
        for taps in _taps(source, cells, precision, border)
    ]


@node
def convolve(
    s: Stream,
    weights: npt.ArrayLike | Param,
    *,
    divisor: Number = 1,
    dtype: npt.DTypeLike | None = None,
    border: str = "reflect",
    value: Numbers = 0,
    device: str | None = None,
) -> Stream:
    """Filters an image with a 2-D array of weights.

    Each output pixel is the weighted sum of a window of pixels, divided by `divisor`, and then rounded and saturated to
    `dtype`, which defaults to the type of `s`.

    `weights` may be up to 255 by 255, and is centred on `[rows // 2, columns // 2]`. As in OpenCV, it is not flipped.
    Constant weights that are separable (a column times a row) run as two passes. `weights` and `divisor` may be
    `Param`s.

    Integer results are exact, with halves rounded to even, if all of these are true:

    - The image has an integer type.
    - The weights and the divisor are constant multiples of 1/65,536.
    - With the weights and the divisor reduced to lowest terms, no sum can reach `2**29`.

    Otherwise the sums are computed in floating point. A NaN or infinite pixel affects only the sums in which its weight
    is not zero.

    Accuracy: exact under the conditions in its description. Otherwise within 1 of `cv2.filter2D`, or for floats within
    1e-5 of the largest result.
    """
    borders = BorderOptions(border, value)
    _check_divisor(divisor)
    target = None if dtype is None else check.data_type(dtype, (*PIXELS, *types("int32")))
    if isinstance(weights, Param):
        weights._require("weights", lambda each: check_window("weights", each))
        check.takes_fractions(weights)
    fixed = check_window("weights", current(weights))

    def define(source: Tensor) -> Tensor:
        spec, beyond = source.spec.typed(target or source.spec.dtype), borders.for_tensor(source)
        precision = DOUBLE if source.spec.dtype == DOUBLE else FLOAT
        if isinstance(weights, Param):
            sums = _changing_sums(source, weights, precision, beyond)
        elif isinstance(divisor, Param):
            sums = _fixed_sums(source, fixed, precision, beyond)
        elif fraction := _as_fraction(fixed, divisor, source.spec.dtype):
            sums, whole = _fixed_sums(source, fraction[0], INT, beyond), fraction[1]
            exact = spec.dtype.kind != "f"
            return computed(spec, [nearest_quotient(v, whole) if exact else v * (1 / whole) for v in sums])
        else:
            return computed(spec, _fixed_sums(source, fixed / divisor, precision, beyond))
        scale = derived(
            divisor, lambda latest: 1 / latest, FLOAT if isinstance(divisor, Param) else precision
        )
        return computed(spec, [as_float(each) * scale for each in sums])

    operand = planes(s)
    return compute(define, operand, gives=like(s) if target is None else array_of(target), device=device)
