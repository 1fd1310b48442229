"""Removes detections that lie too near a stronger one."""

from __future__ import annotations

import numpy as np

from ..compiler.dialect import kernel_source
from ..graph.expr import Expr
from ..graph.records import DETECTION, Array, keep_strongest, pack_records, unpack_records
from ..graph.routine import Launch, Target, routine
from ..graph.spec import plain_spec, records_spec
from ..graph.tensor import Tensor
from ._strongest import selection

MAX_CONTENDERS = 4096  # every pair is compared


def _suppress(
    boxes: Array, records: Array, max_overlap: float, min_distance: float, capacity: int, **_: int
) -> None:
    found, _total = unpack_records(boxes, DETECTION)
    starts, sizes = np.stack([found["x"], found["y"]]), np.stack([found["width"], found["height"]])
    ends, areas = starts + sizes, sizes.prod(0)
    alive = np.zeros(len(found), bool)
    waiting = np.argsort(-found["score"], kind="stable")
    while len(waiting):
        best, rest = waiting[:1], waiting[1:]
        alive[best] = True
        sides = np.minimum(ends[:, best], ends[:, rest]) - np.maximum(starts[:, best], starts[:, rest])
        common = sides.clip(0).prod(0)
        offsets = 0.5 * (starts[:, best] + ends[:, best] - (starts[:, rest] + ends[:, rest]))
        near = common > np.float32(max_overlap) * (areas[best] + areas[rest] - common)
        near |= (offsets**2).sum(0) < np.float32(min_distance) ** 2
        waiting = rest[~near | (found["idx_class"][rest] != found["idx_class"][best])]
    left = found[alive]
    pack_records(left[keep_strongest(left["score"], capacity)], len(left), records)


def suppressed(boxes: Tensor, max_overlap: Expr, min_distance: Expr, capacity: int) -> Tensor:
    """The `DETECTION`s that no stronger survivor of their class removes, in the order they had.

    One removes another if their intersection over union is above `max_overlap`, or their centres are
    less than `min_distance` apart. `boxes` has room for at most `MAX_CONTENDERS`.
    """
    [room] = boxes.spec.shape
    words = -(-room // 32)

    def launches(target: Target) -> list[Launch]:
        source, constants = kernel_source("suppress"), {"WORDS": MAX_CONTENDERS // 32}
        each_box = plain_spec((room,), np.int32)
        scratch = {"order": each_box, "alive": each_box}
        scratch["rivals"] = plain_spec((room, constants["WORDS"]), np.uint32)
        lanes, sweepers = (1, 1) if target.schedule == "strips" else (16, 128)
        return [
            Launch(source, "rank_boxes", (room,), scratch=scratch),
            Launch(source, "find_rivals", (lanes, room), (lanes, 8), constants),
            Launch(source, "sweep", (sweepers,), (sweepers,), constants),
            *selection(source, words, 32, target),
        ]

    return routine(
        "suppress",
        {"boxes": boxes},
        {"records": records_spec(DETECTION, capacity)},
        scalars={
            "max_overlap": max_overlap,
            "min_distance": min_distance,
            "capacity": capacity,
            "height": words,
        },
        numpy=_suppress,
        launches=launches,
    )[0]
