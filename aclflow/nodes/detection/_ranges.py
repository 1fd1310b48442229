"""Checks on each frame that a detector's scores and boxes are in the ranges that its layout needs.

A kernel cannot raise an error, so it writes a code, which the runtime reads as the frame's stage ends. Nodes that
read the detections may therefore share that stage. In a frame that fails, they see none, and a negative total.
"""

from __future__ import annotations

from enum import IntEnum

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.errors import GraphError
from ...graph.records import HEADER_BYTES, Array
from ...graph.spec import plain_spec
from ...ir.expr import Expr
from ...ir.routine import Launch, Target, routine
from ...ir.tensor import Tensor
from ._candidates import DetectionHead
from .recognition import refusal

_PROBABILITY_TOLERANCE = 0.01  # a quantised probability may be a little outside 0 to 1
# The four numbers of a box in units of 0 to 1 sum to less than this, even if the box overhangs the image.
_LARGEST_SUM = 8.0
_LARGEST_OFFSETS = 32.0  # the same for two offsets in a cell and two logarithms of sizes
_HIGH_SCORE = 0.1  # a detector scores nearly all of its boxes below this, but an angle is seldom so small
_FEWEST_FOR_ANGLE = 256  # with fewer boxes, one object may give most of them a high score
_MOST_ITEMS, _GROUP = {"strips": 16, "tiles": 32768}, {"strips": 1, "tiles": 128}
_COUNTS = 8


class _RangeError(IntEnum):
    """The codes of the range checks that can fail."""

    NOT_PROBABILITIES = -1
    NOT_CORNERS = -2
    NOT_FRACTIONS = -3
    NOT_PIXELS = -4
    ANGLE = -5
    NOT_LOGITS = -6
    NOT_CLASSES = -7
    NOT_OFFSETS = -8


_MEANINGS: dict[int, tuple[str, ...]] = {
    _RangeError.NOT_PROBABILITIES: (
        "one that gives logits (DETR), or more than boxes and scores (YOLO pose, segmentation, rotated boxes)",
        "some of its scores are outside 0 to 1",
        "Export it with its metadata, or give layout='detr' or 'rtdetr'",
    ),
    _RangeError.NOT_CORNERS: (
        "one that gives centres and sizes (DETR, RT-DETR), or offsets that need priors=",
        "most of its boxes end before they start, so they are not corners",
        "Give its layout=, or its priors",
    ),
    _RangeError.NOT_FRACTIONS: (
        "a detector other than SSD or DETR",
        "its boxes are in pixels, where DETR's and SSD's are from 0 to 1",
    ),
    _RangeError.NOT_PIXELS: (
        "RT-DETR, or a YOLO with normalised or undecoded boxes",
        "its boxes are from 0 to 1, where YOLO's are in pixels",
        "Give layout='rtdetr' or 'yolox' if it is one of those",
    ),
    _RangeError.ANGLE: (
        "a YOLO rotated-box model",
        "its last value is high for most boxes, as an angle is and no score is",
        "Export it with its metadata, which states its task, or read it with n.rotated_boxes",
    ),
    _RangeError.NOT_LOGITS: (
        "an SSD, or a DETR whose graph includes its softmax or sigmoid",
        "all of its scores are from 0 to 1, so they are not logits",
        "Give layout='ssd' if it is one",
    ),
    _RangeError.NOT_CLASSES: (
        "a YOLOv5 with one class, or a list of boxes in another order",
        "the values where an end-to-end model has its classes are not whole numbers",
        "Give layout='yolov5' if it is one",
    ),
    _RangeError.NOT_OFFSETS: (
        "YOLOv6, or a YOLOX that decodes its own boxes",
        "its boxes are in pixels, where YOLOX's are offsets from the cells of its grids",
        "Give layout='yolov5' and the model's own preprocessing (for YOLOX, mean=0, std=1, format='bgr' "
        "and fit='corner')",
    ),
}


def _error(code: int) -> GraphError:
    return refusal(*_MEANINGS[code])


def checked_ranges(
    found: Tensor,
    head: DetectionHead,
    threshold: Expr,
    *,
    has_priors: bool,
    is_placed: bool,
    ends_in_scores: bool,
) -> Tensor:
    """Returns the detections `found`, and fails the frame if `head` is out of range.

    The units of the boxes matter only if they are to be placed in an image, which `is_placed` says.
    `ends_in_scores` says that a box's last value is known to be a score, and not a rotated box's angle.
    """
    layout, anchors = head.layout, head.anchors
    first_score = layout.first_score - layout.objectness
    score_count = head.classes + layout.objectness + (layout.activation == "softmax")
    wants_logits, wants_offsets = layout.activation is not None, layout.on_grid
    wants_corners = not layout.centres and not has_priors
    wants_fractions = layout.fractions and is_placed and not has_priors
    wants_pixels = not layout.fractions and is_placed and not has_priors
    may_be_angle = (
        layout.by_column and not layout.extra and not ends_in_scores and anchors >= _FEWEST_FOR_ANGLE
    )
    largest_sum = _LARGEST_OFFSETS if wants_offsets else _LARGEST_SUM

    def numpy(
        scores: Array, boxes: Array, found: Array, records: Array, status: Array, threshold: float, **_: float
    ) -> None:
        kinds = np.zeros(0) if layout.label is None else layout.rows(scores)[:, layout.label]
        scores = layout.rows(scores)[:, first_score : first_score + score_count]
        a, b, c, d = layout.rows(boxes)[:, layout.first_box : layout.first_box + 4].T
        sums = abs(a) + abs(b) + abs(c) + abs(d)
        present = (sums > 0) & (sums < 3e38)
        count, large = present.sum(), (present & (sums > largest_sum)).sum()
        first_raised, last_raised = (scores[:, [0, -1]] > np.float32(_HIGH_SCORE)).sum(0)
        records[:], status[0] = found, 0
        outside = (scores < -_PROBABILITY_TOLERANCE) | (scores > 1 + _PROBABILITY_TOLERANCE)
        improbable, passing = np.isfinite(scores[outside]).any(), (scores > np.float32(threshold)).any()
        if improbable and not wants_logits:
            status[0] = _RangeError.NOT_PROBABILITIES
        elif wants_logits and passing and not improbable:
            status[0] = _RangeError.NOT_LOGITS
        elif (abs(kinds - np.rint(kinds)) > _PROBABILITY_TOLERANCE).any():
            status[0] = _RangeError.NOT_CLASSES
        elif wants_offsets and 2 * large > count:
            status[0] = _RangeError.NOT_OFFSETS
        elif wants_corners and 2 * (present & ((c < a) | (d < b))).sum() > count:
            status[0] = _RangeError.NOT_CORNERS
        elif wants_fractions and 2 * large > count:
            status[0] = _RangeError.NOT_FRACTIONS
        elif wants_pixels and count and not large and passing:
            status[0] = _RangeError.NOT_PIXELS
        elif may_be_angle and 2 * last_raised > anchors and first_raised < last_raised // 10:
            status[0] = _RangeError.ANGLE
        if status[0]:
            records[:HEADER_BYTES].view(np.int32)[:2] = status[0], 0

    def launches(target: Target) -> list[Launch]:
        per_item, group = -(-anchors // _MOST_ITEMS[target.schedule]), (_GROUP[target.schedule],)
        groups = -(-anchors // (per_item * group[0]))
        source, codes = kernel_source("detection_ranges"), {fault.name: fault.value for fault in _RangeError}
        sizes = {"per_item": per_item, "height": groups}
        scratch = {"counts": plain_spec((groups, _COUNTS), np.int32)}
        return [
            Launch(source, "count_ranges", (groups * group[0],), group, codes, sizes, scratch),
            Launch(source, "check_ranges", group, group, codes, sizes),
        ]

    records, status = routine(
        "ranges",
        {"scores": head.scores, "boxes": head.boxes, "found": found},
        {"records": found.spec, "status": plain_spec((1,), np.int32)},
        scalars={
            **head.places,
            "first_score": first_score,
            "score_count": score_count,
            "threshold": threshold,
            "raised": _HIGH_SCORE,
            "may_be_angle": int(may_be_angle),
            "slack": _PROBABILITY_TOLERANCE,
            "largest_sum": largest_sum,
            "wants_logits": int(wants_logits),
            "wants_offsets": int(wants_offsets),
            "wants_corners": int(wants_corners),
            "wants_fractions": int(wants_fractions),
            "wants_pixels": int(wants_pixels),
        },
        numpy=np.errstate(all="ignore")(numpy),
        launches=launches,
    )
    status.dense().check = _error
    return records
