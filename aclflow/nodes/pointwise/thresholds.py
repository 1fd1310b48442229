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
    """Compares each value with `level`. The uint8 result is `true_value` above it and `false_value` elsewhere.

    Each channel is compared separately. `level` may be fractional, and may be a stream with one number per frame.

    Accuracy: equals `cv2.threshold` with `THRESH_BINARY`, except that the result is uint8 for every input type.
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
    """Makes a single-channel uint8 mask of the pixels whose channels are all between `low` and `high`, inclusive.

    The mask is `true_value` at those pixels and `false_value` elsewhere. Each bound is a number, a number for each
    channel, or a stream with one number per frame. An array that is not an image is tested element by element.

    Accuracy: equals `cv2.inRange`, except that a fractional bound is not rounded before the comparison.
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
