"""Tables of source positions and weights, for nodes that resize as OpenCV does."""

from __future__ import annotations

import numpy as np

from ...graph.records import Array
from ...ir.expr import Expr
from ...ir.settings import table

WEIGHT_ONE = 1 << 11  # OpenCV's fixed point for resizing bytes


def linear_positions(size: int, count: int) -> tuple[Array, Array]:
    """Maps `count` output pixels onto `size` source pixels, for linear interpolation.

    It returns the index of the source pixel before each output, which may be -1, and the distance past that
    pixel.
    """
    place = ((np.arange(count) + 0.5) * (1 / (count / size)) - 0.5).astype(np.float32)
    return np.floor(place).astype(np.int32), place - np.floor(place)


def read_rows(values: Array, position: Expr) -> list[Expr]:
    """Uploads `values` as a table, and returns the entry of each of its rows at `position`.

    A table that is computed on the host has the same values on every device.
    """
    [channel] = table(np.asarray, values).channels
    return [channel.at(row, position) for row in range(len(values))]
