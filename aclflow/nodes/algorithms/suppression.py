"""Non-maximum suppression, which removes the detections that are too near a stronger one."""

from __future__ import annotations

import math

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.records import DETECTION, Array, keep_strongest, pack_records, unpack_records
from ...graph.spec import plain_spec, records_spec
from ...ir.expr import Expr
from ...ir.routine import Launch, Target, lone_group, routine
from ...ir.tensor import Tensor
from ...layers.suppression import winners
from .strongest import MAX_CAPACITY, selection

MAX_CANDIDATES = MAX_CAPACITY  # boxes above the threshold; a real detector gives far fewer
# Each surviving box is compared with all the remaining ones. Once the result is full, the search continues only
# to count the other survivors, and it stops counting after about this many comparisons.
_COUNTING_COMPARISONS = 1 << 27
_KEEP_ALL = 2.0  # an overlap that no two boxes have, even after rounding


def _suppression_launch(room: int, target: Target, *, ranked: bool, tiled: bool = False) -> Launch:
    source, group = kernel_source("suppress_records") + kernel_source("suppress"), lone_group(target)
    scratch = dict.fromkeys(["waiting"] if ranked else ["waiting", "alive"], plain_spec((room,), np.int32))
    return Launch(
        source,
        "suppress",
        group,
        group,
        {"RANKED": int(ranked)} | ({"TILED": 1} if tiled else {}),
        {"comparisons": _COUNTING_COMPARISONS},
        scratch,
    )


def _survivor_limit(boxes: int, capacity: int) -> int:
    return max(capacity, _COUNTING_COMPARISONS // max(boxes, 1))


def _suppress(
    boxes: Array, records: Array, max_overlap: float, min_distance: float, capacity: int, **_: int
) -> None:
    found, _total = unpack_records(boxes, DETECTION)
    left = found[np.sort(winners(found, max_overlap, min_distance, _survivor_limit(len(found), capacity)))]
    pack_records(left[keep_strongest(left["score"], capacity)], len(left), records)


def suppressed(boxes: Tensor, max_overlap: Expr, min_distance: Expr, capacity: int) -> Tensor:
    """Returns the `DETECTION`s that survive non-maximum suppression within each class, in their original order.

    A surviving box removes a weaker one if their intersection over union is above `max_overlap`, or if their
    centres are less than `min_distance` apart.
    """
    [room] = boxes.spec.shape
    per_row = max(32, math.isqrt(room))
    rows = -(-room // per_row)
    return routine(
        "suppress",
        {"boxes": boxes},
        {"records": records_spec(DETECTION, capacity)},
        scalars={
            "max_overlap": max_overlap,
            "min_distance": min_distance,
            "capacity": capacity,
            "height": rows,
            "per_row": per_row,
        },
        numpy=_suppress,
        launches=lambda target: [
            _suppression_launch(room, target, ranked=False),
            *selection(kernel_source("suppress_records"), rows, per_row, target),
        ],
    )[0]


def _rank(
    boxes: Array,
    geometry: Array,
    records: Array,
    max_overlap: float,
    capacity: int,
    tiles: int,
    per_tile: int,
    **_: float,
) -> None:
    found, total = unpack_records(boxes, DETECTION)
    rivals = found.copy()
    if tiles > 1:
        rivals["idx_class"] = found["idx_class"] * np.int32(tiles) + found["track_id"] // per_tile
    left = found[winners(rivals, max_overlap, most=_survivor_limit(len(found), capacity))]
    for start, size, limit in zip("xy", ("width", "height"), geometry[4:6], strict=True):
        if limit > 0:
            end = np.minimum(left[start] + left[size], limit)
            left[start] = left[start].clip(0)
            left[size] = end - left[start]
    pack_records(left[:capacity], total if max_overlap > 1 else len(left), records)


def ranked_survivors(
    boxes: Tensor,
    geometry: Tensor,
    max_overlap: Expr | None,
    capacity: int,
    *,
    tiles: int = 1,
    per_tile: int = 1,
) -> Tensor:
    """Returns the `DETECTION`s that survive non-maximum suppression by overlap, strongest first.

    All survive if `max_overlap` is None. They are then clipped to the source image, if `geometry` gives its size.
    With several `tiles`, only the boxes of one tile compete. A box's `track_id` is then its row, and each tile has
    `per_tile` rows.
    """
    return routine(
        "suppress",
        {"boxes": boxes, "geometry": geometry},
        {"records": records_spec(DETECTION, capacity)},
        scalars={
            "max_overlap": _KEEP_ALL if max_overlap is None else max_overlap,
            "min_distance": 0.0,
            "tiles": tiles,
            "per_tile": per_tile,
            "capacity": capacity,
        },
        numpy=_rank,
        launches=lambda target: [
            _suppression_launch(boxes.spec.shape[0], target, ranked=True, tiled=tiles > 1)
        ],
    )[0]
