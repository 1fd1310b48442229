"""Sums, minima and maxima over boxes so wide that unrolling them cell by cell would take minutes to compile."""

from __future__ import annotations

import math

from ...ir.borders import Border
from ...ir.expr import Expr, X, Y
from ...ir.tensor import Channel, Plane, Tensor, computed_plane
from ..algorithms.separable import Pass, separable

_WIDEST_UNROLLED = 40  # at about this size, unrolling and working by runs are equally fast


def over_box(source: Tensor, down: Pass, across: Pass, border: Border) -> list[Expr]:
    """Does what `separable` does, but handles wide windows in two steps.

    Each pass must be associative, as a sum or a maximum is, because it is also applied to its own results.
    """
    if max(down.size, across.size) <= _WIDEST_UNROLLED:
        return separable(source, down, across, border)
    results = []
    reach = down.size // 2, across.size // 2
    for plane in source.planes:
        _, height, width = plane.domain
        domain = plane.domain._replace(height=height + down.size - 1, width=width + across.size - 1)
        padded = computed_plane(domain, (c.sample(Y - reach[0], X - reach[1], border, reach) for c in plane))
        columns = computed_plane(domain._replace(height=height), _by_runs(padded, down, 1, 0))
        results += _by_runs(columns, across, 0, 1)
    return results


def _by_runs(plane: Plane, along: Pass, dy: int, dx: int) -> list[Expr]:
    """Reduces the window that starts at each pixel, in the direction (dy, dx).

    It first reduces runs of about √size cells, and then combines about √size of those with the cells left over.
    """

    def cells(channel: Channel, offsets: range) -> list[Expr]:
        return [channel.at(Y + dy * k, X + dx * k) for k in offsets]

    run = math.isqrt(along.size)
    covered = along.size // run * run
    _, height, width = plane.domain
    domain = plane.domain._replace(height=height - dy * (run - 1), width=width - dx * (run - 1))
    runs = computed_plane(domain, (along.combine(cells(channel, range(run))) for channel in plane))
    return [
        along.combine(cells(of_runs, range(0, covered, run)) + cells(channel, range(covered, along.size)))
        for of_runs, channel in zip(runs, plane, strict=True)
    ]
