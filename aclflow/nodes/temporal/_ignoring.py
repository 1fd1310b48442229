"""Works out which cells of the background model lie outside the polygons that are to be ignored."""

from __future__ import annotations

import threading

import cachetools
import numpy as np

from ...graph.records import Array
from ..build.polygons import corner_array, inside_corners

_CACHE_BYTES = 1 << 25  # enough for some hundreds of cameras, each with its own polygons


@cachetools.cached(cachetools.LRUCache(_CACHE_BYTES, lambda mask: mask.nbytes), lock=threading.Lock())
def _watched(corners: bytes, size: tuple[int, int], step: int) -> Array:
    starts = (np.arange(0, side, step) for side in size)
    # These are the centres of each cell's first and last pixels.
    y, x = (
        np.add.outer(each, (0.5, step - 0.5)).ravel().clip(max=side - 0.5)
        for each, side in zip(starts, size, strict=True)
    )
    inside = inside_corners(np.frombuffer(corners, np.float32), x, y[:, None])
    return np.where(inside.reshape(len(y) // 2, 2, -1, 2).any((1, 3)), np.uint8(0), np.uint8(255))


def watched_cells(polygons: object, scale: tuple[int, int], size: tuple[int, int], step: int) -> Array:
    """Returns 0 for each cell of `step` pixels that has a corner within a polygon, and 255 for the others."""
    return _watched(corner_array(polygons, scale).tobytes(), size, step)
