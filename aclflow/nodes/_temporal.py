"""Operations that remember earlier frames, on the device."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import numpy.typing as npt

from ..graph.arithmetic import as_float, saturate, working_type
from ..graph.expr import LONG, UINT, Expr, convert, function
from ..graph.records import DType
from ..graph.settings import real
from ..graph.state import State
from ..graph.stream import Known, Stream
from ..graph.tensor import Tensor, computed, constant_tensor, per_channel
from ._parts import checks as check
from ._parts.build import Operand, compute, node
from ._parts.checks import Number
from ._parts.operands import PIXELS, types, values
from ._parts.overflow import exactly, precision

_SUMS = types("uint8", "uint16", "int16", "int32", "int64", "float32", "float64")


def _accumulated(
    s: Operand, dtype: npt.DTypeLike, term: Callable[[Expr, DType], Expr], device: str | None
) -> Stream:
    target = check.data_type(dtype, _SUMS)

    def define(source: Tensor) -> Tensor:
        spec = replace(source.spec.typed(target), bits=None)
        sums = State(constant_tensor(spec))
        pairs = zip(sums.before.channels, source.channels, strict=True)
        sums.after = computed(
            spec, [exactly(operator.add, old.here, term(new.here, target)) for old, new in pairs]
        )
        return sums.after

    return compute(define, s, gives=Known(s.stream._known.kind, target), device=device)


def _term(value: Expr, dtype: DType) -> Expr:
    """`value` in the type in which a sum of `dtype` is computed."""
    return saturate(value, working_type(dtype))


@node
def accumulate(s: Stream, *, dtype: npt.DTypeLike = "float32", device: str | None = None) -> Stream:
    """The sum of this frame and all before it, pixel by pixel.

    An integer `dtype` saturates. The sum stays on the device, and starts afresh after a change of size or a
    reconnect.

    Accuracy: equals `cv2.accumulate` for float32, and is exact for integers.
    """
    return _accumulated(values(s), dtype, _term, device)


@node
def accumulate_squared(
    s: Stream, *, shift: int = 0, dtype: npt.DTypeLike = "float32", device: str | None = None
) -> Stream:
    """The sum of `s * s / 2**shift` over this frame and all before it, kept as `accumulate` keeps its sum.

    For an integer `dtype`, each term is rounded down.

    Accuracy: equals `cv2.accumulateSquare` for uint8 summed in float32, and is exact for integers.
    """
    shift = check.fixed("shift", shift, 0, 15)

    def square(value: Expr, dtype: DType) -> Expr:
        if value.is_float or dtype.kind == "f":
            wide = convert(value, precision(value.dtype, dtype))
            scaled = wide * wide * 2.0**-shift
            return _term(scaled if dtype.kind == "f" else function("floor", scaled), dtype)
        size = convert(abs(value), LONG if dtype == LONG else UINT)
        return _term(size * size >> shift, dtype)

    return _accumulated(values(s, PIXELS), dtype, square, device)


@node
def running_average(s: Stream, alpha: Number = 0.05, *, device: str | None = None) -> Stream:
    """float32 `(1 - alpha) * average + alpha * s`, starting from the first frame.

    This is the weighted accumulator. The average stays on the device, and starts afresh after a change of
    size or a reconnect.

    Accuracy: within 1e-3 of `cv2.accumulateWeighted` for uint8.
    """
    check.number("alpha", alpha, 0, 1)

    def define(source: Tensor) -> Tensor:
        spec = source.spec.typed(np.float32)
        average = State(per_channel(source, lambda channel: channel.here, spec))
        pairs = zip(average.before.channels, source.channels, strict=True)
        average.after = computed(
            spec, [old.here + (as_float(new.here) - old.here) * real(alpha) for old, new in pairs]
        )
        return average.after

    return compute(define, values(s), gives=Known(s._known.kind, np.dtype(np.float32)), device=device)
