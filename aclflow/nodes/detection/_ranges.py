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
from .layouts import refusal

_PROBABILITY_TOLERANCE = 0.01  # a quantised probability may be a little outside 0 to 1
# The four numbers of a box in units of 0 to 1 sum to less than this, even if the box overhangs the image.
_LARGEST_SUM = 8.0
_HIGH_SCORE = 0.1  # a detector scores nearly all of its boxes below this, but an angle is seldom so small
_FEWEST_FOR_ANGLE = 256  # with fewer boxes, one object may give most of them a high score
_MOST_ITEMS, _GROUP = {"strips": 16, "tiles": 32768}, {"strips": 1, "tiles": 128}
_COUNTS = 7


class _RangeError(IntEnum):
    """The codes of the range checks that can fail."""

    NOT_PROBABILITIES = -1
    NOT_CORNERS = -2
    NOT_FRACTIONS = -3
    NOT_PIXELS = -4
    ANGLE = -5


_MEANINGS: dict[int, tuple[str, str]] = {
    _RangeError.NOT_PROBABILITIES: (
        "one that gives logits (DETR), or more than boxes and scores (YOLO pose, segmentation, rotated boxes)",
        "some of its scores are outside 0 to 1",
    ),
    _RangeError.NOT_CORNERS: (
        "one that gives centres and sizes (DETR, RT-DETR), or offsets that need priors=",
        "most of its boxes end before they start, so they are not corners",
    ),
    _RangeError.NOT_FRACTIONS: (
        "a detector other than SSD",
        "its boxes are in pixels, where SSD's are from 0 to 1",
    ),
    _RangeError.NOT_PIXELS: (
        "RT-DETR, or a YOLO with normalised or undecoded boxes",
        "its boxes are from 0 to 1, where YOLO's are in pixels",
    ),
    _RangeError.ANGLE: (
        "a YOLO rotated-box model",
        "its last value is high for most boxes, as an angle is and no score is",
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
    ssd, by_column, anchors = head.layout == "ssd", head.layout == "yolov8", head.anchors
    first_score = 0 if ssd else 4
    wants_corners = ssd and not has_priors
    wants_fractions, wants_pixels = wants_corners and is_placed, not ssd and is_placed
    may_be_angle = by_column and not ends_in_scores and anchors >= _FEWEST_FOR_ANGLE

    def by_anchor(values: Array) -> Array:
        return values.reshape(-1, anchors).T if by_column else values.reshape(anchors, -1)

    def numpy(
        scores: Array, boxes: Array, found: Array, records: Array, status: Array, threshold: float, **_: float
    ) -> None:
        scores = by_anchor(scores)[:, first_score:]
        a, b, c, d = by_anchor(boxes)[:, :4].T
        sums = abs(a) + abs(b) + abs(c) + abs(d)
        present = (sums > 0) & (sums < 3e38)
        count, large = present.sum(), (present & (sums > _LARGEST_SUM)).sum()
        first_raised, last_raised = (scores[:, [0, -1]] > np.float32(_HIGH_SCORE)).sum(0)
        records[:], status[0] = found, 0
        if np.isfinite(
            scores[(scores < -_PROBABILITY_TOLERANCE) | (scores > 1 + _PROBABILITY_TOLERANCE)]
        ).any():
            status[0] = _RangeError.NOT_PROBABILITIES
        elif wants_corners and 2 * (present & ((c < a) | (d < b))).sum() > count:
            status[0] = _RangeError.NOT_CORNERS
        elif wants_fractions and 2 * large > count:
            status[0] = _RangeError.NOT_FRACTIONS
        elif wants_pixels and count and not large and (scores > np.float32(threshold)).any():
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

    values = head.scores.spec.shape[-2 if by_column else -1]
    step = 1 if by_column else values
    records, status = routine(
        "ranges",
        {"scores": head.scores, "boxes": head.boxes, "found": found},
        {"records": found.spec, "status": plain_spec((1,), np.int32)},
        scalars={
            "anchors": anchors,
            "first_score": first_score,
            "score_count": values - first_score,
            "anchor_step": step,
            "box_step": 4 if ssd else step,
            "value_step": anchors if by_column else 1,
            "threshold": threshold,
            "raised": _HIGH_SCORE,
            "may_be_angle": int(may_be_angle),
            "slack": _PROBABILITY_TOLERANCE,
            "largest_sum": _LARGEST_SUM,
            "wants_corners": int(wants_corners),
            "wants_fractions": int(wants_fractions),
            "wants_pixels": int(wants_pixels),
        },
        numpy=np.errstate(all="ignore")(numpy),
        launches=launches,
    )
    status.dense().check = _error
    return records
