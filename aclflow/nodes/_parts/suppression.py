"""Removes detections that lie too near a stronger one."""

from __future__ import annotations

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.expr import Expr
from ...graph.records import DETECTION, Array, keep_strongest, pack_records, unpack_records
from ...graph.routine import Launch, Target, lone_group, routine
from ...graph.spec import plain_spec, records_spec
from ...graph.tensor import Tensor
from ...layers.suppression import winners
from .strongest import selection

MAX_CONTENDERS = 4096  # each survivor is compared with all that are left


def _contest(room: int, target: Target, *, ranked: bool) -> Launch:
    source, group = kernel_source("suppress_records") + kernel_source("suppress"), lone_group(target)
    scratch = dict.fromkeys(["waiting"] if ranked else ["waiting", "alive"], plain_spec((room,), np.int32))
    return Launch(source, "suppress", group, group, {"RANKED": int(ranked)}, scratch=scratch)


def _suppress(
    boxes: Array, records: Array, max_overlap: float, min_distance: float, capacity: int, **_: int
) -> None:
    found, _total = unpack_records(boxes, DETECTION)
    left = found[np.sort(winners(found, max_overlap, min_distance))]
    pack_records(left[keep_strongest(left["score"], capacity)], len(left), records)


def suppressed(boxes: Tensor, max_overlap: Expr, min_distance: Expr, capacity: int) -> Tensor:
    """The `DETECTION`s that no stronger survivor of their class removes, in the order they had.

    One removes another if their intersection over union is above `max_overlap`, or their centres are
    less than `min_distance` apart. `boxes` has room for at most `MAX_CONTENDERS`.
    """
    [room] = boxes.spec.shape
    rows = -(-room // 32)
    return routine(
        "suppress",
        {"boxes": boxes},
        {"records": records_spec(DETECTION, capacity)},
        scalars={
            "max_overlap": max_overlap,
            "min_distance": min_distance,
            "capacity": capacity,
            "height": rows,
        },
        numpy=_suppress,
        launches=lambda target: [
            _contest(room, target, ranked=False),
            *selection(kernel_source("suppress_records"), rows, 32, target),
        ],
    )[0]


def _rank(
    boxes: Array, geometry: Array, records: Array, max_overlap: float, capacity: int, **_: float
) -> None:
    found, _total = unpack_records(boxes, DETECTION)
    left = found[winners(found, max_overlap)]
    for start, size, limit in zip("xy", ("width", "height"), geometry[4:6], strict=True):
        if limit > 0:
            end = np.minimum(left[start] + left[size], limit)
            left[start] = left[start].clip(0)
            left[size] = end - left[start]
    pack_records(left[:capacity], len(left), records)


def ranked_survivors(boxes: Tensor, geometry: Tensor, max_overlap: Expr, capacity: int) -> Tensor:
    """As `suppressed`, but strongest first, and then cut to the source that `geometry` describes, if any."""
    return routine(
        "suppress",
        {"boxes": boxes, "geometry": geometry},
        {"records": records_spec(DETECTION, capacity)},
        scalars={"max_overlap": max_overlap, "min_distance": 0.0, "capacity": capacity},
        numpy=_rank,
        launches=lambda target: [_contest(boxes.spec.shape[0], target, ranked=True)],
    )[0]
