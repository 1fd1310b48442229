"""The ranges of the values in a network's tensors, which may be integers or floats."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..graph.bounds import type_bounds
from ..graph.records import Array, DType

_FLOAT_SLACK = 2.0**-9  # twice the relative rounding error of float16, the coarsest float


class Interval(NamedTuple):
    """The least and the greatest value that a tensor may hold, apart from NaN."""

    low: float
    high: float

    @classmethod
    def around(cls, *values: float) -> Interval:
        """Returns the least interval that holds `values`. If any is NaN, nothing is known."""
        return cls(min(values), max(values)) if all(each == each for each in values) else ANYTHING

    @classmethod
    def of_type(cls, dtype: DType) -> Interval:
        return ANYTHING if dtype.kind == "f" else cls(*type_bounds(dtype))

    @classmethod
    def of_array(cls, array: Array) -> Interval:
        return cls.around(array.min().item(), array.max().item()) if array.size else cls(0, 0)

    @property
    def size(self) -> float:
        """The greatest absolute value."""
        return max(-self.low, self.high)

    def holds(self, other: Interval) -> bool:
        return self.low <= other.low and other.high <= self.high

    def union(self, *others: Interval) -> Interval:
        return Interval.around(*self, *(end for other in others for end in other))

    def plus(self, other: Interval) -> Interval:
        return Interval.around(self.low + other.low, self.high + other.high)

    def negated(self) -> Interval:
        return Interval(-self.high, -self.low)

    def times(self, other: Interval) -> Interval:
        return Interval.around(*(a * b for a in self for b in other))

    def sums(self, count: int) -> Interval:
        """Returns the range of a sum of at most `count` such values."""
        return self.times(Interval(0, count))

    def as_type(self, dtype: DType) -> Interval:
        """Returns the range once the values are stored in `dtype`, where floats are rounded and integers wrap."""
        limits = Interval.of_type(dtype)
        if not math.isfinite(self.size) and dtype.kind != "f":
            return limits
        if dtype.kind == "f":
            largest = float(np.finfo(dtype).max)
            low, high = (self.low - abs(self.low) * _FLOAT_SLACK, self.high + abs(self.high) * _FLOAT_SLACK)
            return Interval.around(
                low if low >= -largest else -math.inf, high if high <= largest else math.inf
            )
        whole = Interval(math.trunc(self.low), math.trunc(self.high))
        return whole if limits.holds(whole) and dtype.kind != "b" else limits


ANYTHING = Interval(-math.inf, math.inf)
