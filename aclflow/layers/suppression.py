"""Greedy non-maximum suppression: the NumPy twin of `kernels/suppress.kernel`."""

from __future__ import annotations

import numpy as np

from ..graph.records import Array


def winners(boxes: Array, max_overlap: float, min_distance: float = 0, most: int | None = None) -> Array:
    """The positions, strongest first, of the `DETECTION`s that no stronger survivor of their class removes."""
    starts, sizes = np.stack([boxes["x"], boxes["y"]]), np.stack([boxes["width"], boxes["height"]])
    ends, areas, classes = starts + sizes, sizes.prod(0), boxes["idx_class"]
    kept: list[int] = []
    waiting = np.argsort(-boxes["score"], kind="stable")
    while len(waiting) and len(kept) != most:
        best, rest = waiting[:1], waiting[1:]
        kept.append(best[0])
        sides = np.minimum(ends[:, best], ends[:, rest]) - np.maximum(starts[:, best], starts[:, rest])
        common = sides.clip(0).prod(0)
        offsets = 0.5 * (starts[:, best] + ends[:, best] - (starts[:, rest] + ends[:, rest]))
        near = common > np.float32(max_overlap) * (areas[best] + areas[rest] - common)
        near |= (offsets**2).sum(0) < np.float32(min_distance) ** 2
        waiting = rest[~near | (classes[rest] != classes[best])]
    return np.array(kept, np.intp)
