"""Reads the coordinates of points and boxes in NumPy, with the same limits as the kernels."""

from __future__ import annotations

import numpy as np

from ...graph.records import Array

_MAX_COORDINATE = 1e8


def _bounded(*positions: Array) -> Array:
    """Stacks coordinates into a row for each record, and clamps them. A NaN lands far outside any image."""
    return np.asarray(np.fmin(np.fmax(np.stack(positions, 1), -_MAX_COORDINATE), _MAX_COORDINATE), np.float32)


def nearest_pixels(points: Array) -> Array:
    """Returns the (x, y) of the pixel that is nearest to each point."""
    return np.rint(_bounded(points["x"], points["y"])).astype(np.int64)


def box_corners(boxes: Array) -> Array:
    """Returns the left, top, right and bottom of each box."""
    with np.errstate(all="ignore"):
        return _bounded(boxes["x"], boxes["y"], boxes["x"] + boxes["width"], boxes["y"] + boxes["height"])
