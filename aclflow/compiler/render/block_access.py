"""Finds loads whose position is linear in a work-item's block number. These can be read as whole aligned words."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ...graph.records import Array
from ...ir.expr import Expr, X, Y, walk
from ...ir.tensor import Plane
from .numpy_code import Evaluator

_RUN_TIME_OPS = ("z", "load", "staged", "argument")
WIDEST = 16  # bytes that a GPU moves in one instruction


class AccessPattern(NamedTuple):
    """Where a load reads along one axis, as a function of the block number.

    Block `b` reads at `b * step + offset`. At the edges, the first block uses `first` in place of `offset`, and
    the last block uses `last`.
    """

    step: int
    offset: int
    first: int
    last: int


@lru_cache(maxsize=256)
def _positions(index: Expr, axis: Expr, size: int) -> Array | None:
    """Returns the value of `index` at each position along `axis`, or None if it depends on anything else."""
    if any(each.op in _RUN_TIME_OPS or each is (Y if axis is X else X) for each in walk([index])):
        return None
    [values] = Evaluator([index])(lambda _: np.arange(size, dtype=np.int32))
    return np.broadcast_to(values, size).astype(np.int64)


@lru_cache(maxsize=4096)
def access_pattern(
    index: Expr, axis: Expr, size: int, block: int, place: int, limit: int
) -> AccessPattern | None:
    """Returns the pattern of `index` for the pixel at `place` in each block, or None if it is not linear.

    The axis has `size` pixels in blocks of `block`, and `index` is always below `limit`.
    """
    if (positions := _positions(index, axis, size)) is None:
        return None
    count = size // block
    inner = positions[np.arange(1, count - 1) * block + place]
    step = int(inner[1] - inner[0])
    if (np.diff(inner) != step).any():
        return None
    offset, final = int(inner[0]) - step, (count - 1) * step

    def edge(at: int, base: int) -> int:
        # What is computed beyond the image is not used. Reflecting it shares the loads of the usual border.
        distance = abs(base + offset)
        inside = max(0, min(distance, 2 * limit - 2 - distance))
        return (int(positions[at]) if 0 <= at < size else inside) - base

    return AccessPattern(step, offset, edge(place, 0), edge(size - block + place, final))


def pixel_bytes(plane: Plane) -> int:
    return plane.channels * plane.element.itemsize


def access_bytes(plane: Plane, step: int) -> int:
    """Returns the width of the widest access that is aligned in every block, for blocks `step` pixels apart."""
    start = plane.offset * plane.element.itemsize
    return math.gcd(WIDEST, start, step * pixel_bytes(plane), plane.domain.width * pixel_bytes(plane))
