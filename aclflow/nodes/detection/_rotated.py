"""Non-maximum suppression of rotated boxes."""

from __future__ import annotations

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.records import DETECTION, Array, pack_records, unpack_records
from ...graph.spec import plain_spec
from ...ir.expr import Expr
from ...ir.routine import Launch, Target, routine
from ...ir.tensor import Tensor
from ..algorithms.strongest import selection
from ._candidates import DetectionHead

MOST_ROTATED = 30_000  # each candidate is compared with all the others
_PER_ROW = 128
_TINY = np.float32(1e-7)


def _overlaps(one: Array, others: Array) -> Array:
    """Returns the probabilistic overlap (ProbIoU) of one rotated box with others. Each is a row of a head's values."""

    def moments(box: Array) -> Array:
        along, aside = box[..., 2] ** 2 / 12, box[..., 3] ** 2 / 12
        c, s = np.cos(box[..., -1]), np.sin(box[..., -1])
        return np.stack(
            [along * c * c + aside * s * s, along * s * s + aside * c * c, (along - aside) * c * s], -1
        )

    (across, down, both), (dx, dy) = (moments(one) + moments(others)).T, (others[:, :2] - one[:2]).T
    determinant = across * down - both * both
    areas = abs(one[2] * one[3] * others[:, 2] * others[:, 3]) / 144
    apart = 0.25 * (across * dy * dy + down * dx * dx - 2 * both * dx * dy) / (determinant + _TINY)
    distance = apart + 0.5 * np.log(determinant / (4 * areas + _TINY) + _TINY)
    return np.asarray(1 - np.sqrt(1 - np.exp(-distance.clip(_TINY, 100)) + _TINY))


def rotated_survivors(boxes: Tensor, head: DetectionHead, max_overlap: Expr, *, keeps_rows: bool) -> Tensor:
    """Returns those of the candidates `boxes` that no stronger one of their class overlaps by over `max_overlap`.

    Each `track_id` must be the box's anchor in `head`, and becomes -1 unless `keeps_rows` is set. As in the
    post-processing that these models are evaluated with, a box removes weaker ones even if it is itself removed.
    """
    [room] = boxes.spec.shape
    rows = -(-room // _PER_ROW)

    def numpy(boxes: Array, values: Array, records: Array, max_overlap: float, **_: float) -> None:
        found, _total = unpack_records(boxes, DETECTION)
        order = np.argsort(-found["score"], kind="stable")
        sides, kinds = head.layout.rows(values)[found["track_id"][order]], found["idx_class"][order]
        alive = [
            not (_overlaps(box, sides[:k][kinds[:k] == kinds[k]]) > np.float32(max_overlap)).any()
            for k, box in enumerate(sides)
        ]
        left = found[np.sort(order[np.array(alive, bool)])]
        if not keeps_rows:
            left["track_id"] = -1
        pack_records(left, len(left), records)

    def launches(target: Target) -> list[Launch]:
        hooks, alive = kernel_source("suppress_records"), {"alive": plain_spec((room,), np.int32)}
        source = hooks + kernel_source("suppress_rotated")
        steps = [
            Launch(source, "mark_rotated", (room,), scratch=alive),
            *selection(hooks, rows, _PER_ROW, target),
        ]
        return steps if keeps_rows else [*steps, Launch(source, "forget_rows", (room,))]

    return routine(
        "suppress",
        {"boxes": boxes, "values": head.boxes},
        {"records": boxes.spec},
        scalars=head.places
        | {"max_overlap": max_overlap, "capacity": room, "height": rows, "per_row": _PER_ROW},
        numpy=np.errstate(all="ignore")(numpy),
        launches=launches,
    )[0]
