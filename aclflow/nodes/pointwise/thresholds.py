"""Nodes that make a mask of the pixels that pass a comparison."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import reduce

import numpy as np

from ...graph.spec import describe
from ...graph.stream import Known, Stream
from ...ir.expr import Expr, where
from ...ir.settings import whole
from ...ir.tensor import Tensor, computed, per_channel
from ..build import checks as check
from ..build.checks import Number, Numbers
from ..build.construction import compute, node
from ..build.operands import check_count, values
from ._levels import compared

_MASK = np.dtype(np.uint8)


def _mask_values(true_value: Number, false_value: Number) -> Callable[[Expr], Expr]:
    check.number("true_value", true_value, 0, 255, whole=True)
    check.number("false_value", false_value, 0, 255, whole=True)
    return lambda passed: where(passed, whole(true_value, (0, 255)), whole(false_value, (0, 255)))


@node
def threshold(
    s: Stream,
    level: Stream | Number,
    *,
    true_value: Number = 255,
    false_value: Number = 0,
    device: str | None = None,
) -> Stream:
    """Gives uint8 that is `true_value` where `s` is above `level` and `false_value` elsewhere, in each channel.

    `level` may have a fraction, and may be a stream of one number a frame.

    Accuracy: equals `cv2.threshold` with `THRESH_BINARY`, but gives uint8 for every type.
    """
    if not isinstance(level, Stream):
        check.number("level", level)
    mark = _mask_values(true_value, false_value)

    def define(source: Tensor, level: object) -> Tensor:
        return per_channel(
            source, lambda channel: mark(compared(operator.gt, channel.here, level)), source.spec.typed(_MASK)
        )

    return compute(define, values(s), level, gives=Known(s._known.kind, _MASK), device=device)


@node
def in_range(
    s: Stream,
    low: Stream | Numbers,
    high: Stream | Numbers,
    *,
    true_value: Number = 255,
    false_value: Number = 0,
    device: str | None = None,
) -> Stream:
    """Gives a uint8 mask of one channel, with `true_value` where every channel is from `low` to `high` inclusive.

    Each bound is a number, a number for each channel, or a stream of one number a frame. An array that is no
    image is tested element by element.

    Accuracy: equals `cv2.inRange`, except that a bound with a fraction is compared as it is, not rounded.
    """
    for name, bound in (("low", low), ("high", high)):
        if not isinstance(bound, Stream):
            check.numbers(name, bound)
    mark = _mask_values(true_value, false_value)

    def define(source: Tensor, low: object, high: object) -> Tensor:
        spec = source.spec
        for name, bound in (("low", low), ("high", high)):
            if not isinstance(bound, Tensor):
                check_count(name, bound, spec.channels)
        tests = [
            compared(operator.ge, channel.here, low, number)
            & compared(operator.le, channel.here, high, number)
            for number, channel in enumerate(source.channels)
        ]
        if not spec.is_image:
            return computed(spec.typed(_MASK), [mark(test) for test in tests])
        return computed(describe(spec.shape[:2], _MASK), [mark(reduce(operator.and_, tests))])

    return compute(define, values(s), low, high, gives=Known(s._known.kind, _MASK), device=device)
