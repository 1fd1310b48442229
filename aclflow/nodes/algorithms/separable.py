"""Separable filters, which make one pass down the columns and one along the rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...ir.arithmetic import HALF, half_value, weighted_sum
from ...ir.borders import Border
from ...ir.expr import Expr
from ...ir.tensor import Channel, Tensor, computed_plane, encode


class Pass(NamedTuple):
    """A one-dimensional filter, in which `combine` reduces `size` neighbouring values to one.

    If `size` is even, the extra value lies before the centre.
    """

    size: int
    combine: Callable[[Sequence[Expr]], Expr]

    @property
    def offsets(self) -> range:
        return range(-(self.size // 2), self.size - self.size // 2)


def weighted(weights: Sequence[float]) -> Pass:
    """Returns the pass that computes a weighted sum."""
    return Pass(len(weights), lambda values: weighted_sum(weights, values))


def separable(source: Tensor, down: Pass, across: Pass, border: Border) -> list[Expr]:
    """Applies `down` and then `across`, and returns the value of each channel without rounding it."""
    results = []
    for plane in source.planes:
        columns = computed_plane(
            plane.domain, (down.combine([c.near(dy, 0, border) for dy in down.offsets]) for c in plane)
        )
        # Beyond a constant border, the first pass would have seen a whole column of that constant.
        outside = [half_value(value) if plane.dtype == HALF else value for value in border.values]
        beyond = Border(
            border.mode, tuple(encode(down.combine([v] * down.size), columns.dtype) for v in outside)
        )
        results += [_along(channel, across, beyond) for channel in columns]
    return results


def _along(channel: Channel, across: Pass, border: Border) -> Expr:
    return across.combine([channel.near(0, dx, border) for dx in across.offsets])
