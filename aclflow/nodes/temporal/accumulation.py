"""Nodes that keep a running sum or average of frames on the device."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace

import numpy.typing as npt

from ...graph.params import Param
from ...graph.records import DType
from ...graph.stream import Known, Stream
from ...ir.arithmetic import saturate, working_type
from ...ir.expr import DOUBLE, FLOAT, LONG, UINT, Expr, convert, function, uniform, where
from ...ir.settings import real
from ...ir.state import State
from ...ir.tensor import Tensor, computed, constant_tensor, per_channel
from ..build import checks as check
from ..build.checks import Number
from ..build.construction import StreamOperand, compute, node
from ..build.operands import PIXELS, types, values
from ..build.overflow import checked_arithmetic, precision

_SUMS = types("uint8", "uint16", "int16", "int32", "int64", "float32", "float64")
_LARGEST_FLOAT = 3.4028234e38
# A float32 average stops moving when its relative distance from the input is below 2**-24 / alpha. That error is
# negligible from this alpha up. Smaller ones use compensated summation.
_LEAST_PLAIN_ALPHA = 1 / 64


def _usual_type(is_number: bool) -> DType:
    return DOUBLE if is_number else FLOAT


def _known(s: Stream, dtype: DType | None) -> Known:
    kind = s._known.kind
    return Known(kind, _usual_type(kind == "number") if dtype is None and kind is not None else dtype)


def _two_sum(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Returns the rounded sum of two floats, and the exact error of that rounding (Knuth's two-sum)."""
    # A shader compiler may simplify `(a + b) - a` to `b`. It cannot see through a factor that is an argument.
    one = uniform(1.0)
    total = (a + b) * one
    share_of_b = (total - a) * one
    lost = (a - (total - share_of_b) * one) + (b - share_of_b)
    return total, where(abs(total) <= _LARGEST_FLOAT, lost, 0)


def _add_any(old: Expr, carried: Expr, term: Expr) -> tuple[Expr, Expr]:
    """Returns the rounded sum of three floats, and the error of that rounding."""
    rough, error = _two_sum(old, term)
    return _two_sum(rough, error + carried)


def _add_small(old: Expr, carried: Expr, term: Expr) -> tuple[Expr, Expr]:
    """Does what `_add_any` does in a third of the time, for terms that are integers of up to 16 bits.

    Such a term and the carry add up exactly, and Dekker's shorter two-sum is then exact too.
    """
    one, step = uniform(1.0), term + carried
    total = (old + step) * one
    return total, step - (total - old) * one


def _add_compensated(
    sums: State, terms: list[Expr], add: Callable[[Expr, Expr, Expr], tuple[Expr, Expr]] = _add_any
) -> Tensor:
    """Adds `terms` to float32 `sums`, and carries the rounding error into the next frame, so no term is lost."""
    spec = sums.before.spec
    lost = State(constant_tensor(spec))
    totals, rests = [], []
    for old, carried, term in zip(sums.before.channels, lost.before.channels, terms, strict=True):
        total, rest = add(old.here, carried.here, term)
        totals.append(total)
        rests.append(rest)
    # Made in this order, the two share one kernel, which then updates both in place.
    lost.after, sums.after = computed(spec, rests), computed(spec, totals)
    return sums.after


def _accumulated(
    s: StreamOperand,
    dtype: npt.DTypeLike | None,
    term: Callable[[Expr, DType], Expr],
    power: int,
    device: str | None,
) -> Stream:
    """Creates a node that sums the `term` of each pixel over the frames.

    A term is the pixel raised to `power`, and may be divided by a power of two.
    """
    chosen = None if dtype is None else check.data_type(dtype, _SUMS)

    def define(source: Tensor) -> Tensor:
        target = _usual_type(not source.spec.shape) if chosen is None else chosen
        spec = replace(source.spec.typed(target), bits=None)
        sums, terms = State(constant_tensor(spec)), [term(new.here, target) for new in source.channels]
        if target == FLOAT:
            small = source.spec.dtype.kind != "f" and power * source.spec.dtype.itemsize <= 2
            return _add_compensated(sums, terms, _add_small if small else _add_any)
        pairs = zip(sums.before.channels, terms, strict=True)
        sums.after = computed(spec, [checked_arithmetic(operator.add, old.here, new) for old, new in pairs])
        return sums.after

    return compute(define, s, gives=_known(s.stream, chosen), device=device)


def _term(value: Expr, dtype: DType) -> Expr:
    """Converts `value` to the type in which a sum of `dtype` is computed."""
    return saturate(value, working_type(dtype))


@node
def accumulate(s: Stream, *, dtype: npt.DTypeLike | None = None, device: str | None = None) -> Stream:
    """Computes the sum of this frame and all earlier frames, pixel by pixel.

    `dtype` defaults to float32 for arrays and float64 for single numbers. A float32 sum is stored with twice its usual
    precision, so it keeps growing even when each term is tiny in comparison. An integer sum saturates. The sum stays on
    the device, and is reset when the image size changes or the source reconnects.

    Accuracy: a float32 sum is the true sum rounded once, so it equals `cv2.accumulate` for whole numbers up to 2**24.
    Sums in integers are exact.
    """
    return _accumulated(values(s), dtype, _term, 1, device)


@node
def accumulate_squared(
    s: Stream, *, shift: int = 0, dtype: npt.DTypeLike | None = None, device: str | None = None
) -> Stream:
    """Computes the sum of `s * s / 2**shift` over this frame and all earlier frames.

    The sum is stored and reset in the same way as for `accumulate`. With an integer `dtype`, each term is rounded down.

    Accuracy: the same as `accumulate`, so it equals `cv2.accumulateSquare` for uint8 up to 2**24.
    """
    shift = check.fixed("shift", shift, 0, 15)

    def square(value: Expr, dtype: DType) -> Expr:
        if value.is_float or dtype.kind == "f":
            wide = convert(value, precision(value.dtype, dtype))
            scaled = wide * wide * 2.0**-shift
            return _term(scaled if dtype.kind == "f" else function("floor", scaled), dtype)
        size = convert(abs(value), LONG if dtype == LONG else UINT)
        return _term(size * size >> shift, dtype)

    return _accumulated(values(s, PIXELS), dtype, square, 2, device)


@node
def running_average(s: Stream, alpha: Number = 0.05, *, device: str | None = None) -> Stream:
    """Computes the exponential moving average `(1 - alpha) * average + alpha * s`, starting from the first frame.

    The average is float32 for arrays and float64 for single numbers. It keeps following `s` even when `alpha` is tiny.
    The average stays on the device, and is reset when the image size changes or the source reconnects.

    Accuracy: within 1e-3 of `cv2.accumulateWeighted` in float64, for uint8.
    """
    check.number("alpha", alpha, 0, 1)

    def define(source: Tensor) -> Tensor:
        dtype = _usual_type(not source.spec.shape)
        spec = source.spec.typed(dtype)
        average = State(per_channel(source, lambda channel: channel.here, spec))
        pairs = list(zip(average.before.channels, source.channels, strict=True))
        steps = [(convert(new.here, dtype) - old.here) * real(alpha, dtype) for old, new in pairs]
        if dtype == FLOAT and (isinstance(alpha, Param) or alpha < _LEAST_PLAIN_ALPHA):
            return _add_compensated(average, steps)
        average.after = computed(spec, [old.here + step for (old, _), step in zip(pairs, steps, strict=True)])
        return average.after

    return compute(define, values(s), gives=_known(s, None), device=device)
