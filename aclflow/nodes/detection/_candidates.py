"""Decodes a detector's outputs into the boxes whose scores pass a threshold, in the source image's pixels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.errors import GraphError
from ...graph.records import DETECTION, Array, keep_strongest, pack_records
from ...graph.spec import records_spec
from ...ir.expr import Expr
from ...ir.routine import Launch, Target, routine
from ...ir.tensor import Tensor, per_channel
from ..algorithms.strongest import selection
from ..algorithms.suppression import MAX_CANDIDATES
from .layouts import FIRST_CLASS, classes_of

_CORNERS, _CENTRES, _OFFSETS = range(3)
# The anchors are split into few rows, because each row that has a candidate sums the counts of all earlier rows.
_MOST_ROWS = {"strips": 256, "tiles": 2048}


@dataclass(frozen=True)
class DetectionHead:
    """A detector's output tensors and their layout. For YOLO, `scores` and `boxes` are the same tensor."""

    layout: str
    scores: Tensor
    boxes: Tensor
    anchors: int
    classes: int


def head_of(outputs: Sequence[Tensor], layout: str) -> DetectionHead:
    """Returns the outputs as float32, or raises a `GraphError` if their shapes do not suit `layout`."""
    shapes = [each.spec.shape for each in outputs]
    classes = classes_of(shapes, layout)
    floats = [
        t if t.spec.dtype == np.float32 else per_channel(t, lambda c: c.here, t.spec.typed(np.float32))
        for t in outputs
    ]
    return DetectionHead(layout, floats[0], floats[-1], shapes[0][-1 if layout == "yolov8" else -2], classes)


def candidates(
    head: DetectionHead,
    geometry: Tensor,
    threshold: Expr,
    background: int | None,
    priors: Tensor | None,
    variances: Sequence[float],
) -> Tensor:
    """Returns the strongest `DETECTION`s above `threshold`, up to `MAX_CANDIDATES` of them.

    Boxes that are empty, or wholly outside the source image, are left out.
    """
    ssd, by_column = head.layout == "ssd", head.layout == "yolov8"
    anchors, classes, first = head.anchors, head.classes, FIRST_CLASS[head.layout]
    if priors is not None and priors.spec.shape not in ((anchors, 4), (1, anchors, 4)):
        raise GraphError(f"the priors are {priors.spec}; for these boxes, give shape ({anchors}, 4)")
    if background is not None and ssd and background >= classes:
        raise GraphError(f"background={background} is not valid; the classes are 0 to {classes - 1}")
    ignored = background if ssd and classes > 1 and background is not None else -1
    coding = _OFFSETS if priors is not None else _CORNERS if ssd else _CENTRES
    room = min(MAX_CANDIDATES, anchors * (classes if ssd else 1))

    def launches(target: Target) -> list[Launch]:
        per_row = -(-anchors // _MOST_ROWS[target.schedule])
        per_row += -per_row % 8 * (target.schedule == "strips")
        rows = -(-anchors // per_row)
        steps = selection(kernel_source("detections"), rows, per_row * (classes if ssd else 1), target)
        return [replace(each, scalars={"per_row": per_row, "height": rows}) for each in steps]

    def by_anchor(values: Array) -> Array:
        return values.reshape(-1, anchors).T if by_column else values.reshape(anchors, -1)

    def numpy(
        scores: Array,
        boxes: Array,
        priors: Array,
        geometry: Array,
        records: Array,
        threshold: float,
        **_: float,
    ) -> None:
        values = by_anchor(scores)
        chances = values[:, first:] * values[:, 4:5] if head.layout == "yolov5" else values[:, first:]
        anchor, kind = np.nonzero(chances > np.float32(threshold))
        if not ssd:
            anchor = np.unique(anchor)
            kind = np.nanargmax(chances[anchor], axis=1)
        near, far = np.split(by_anchor(boxes)[anchor, :4], 2, axis=1)
        if coding == _OFFSETS:
            centre, size = np.split(priors.reshape(-1, 4)[anchor], 2, axis=1)
            near, far = near * variances[0] * size + centre, np.exp(far * variances[1]) * size
        sides = np.stack([near, far] if coding == _CORNERS else [near - 0.5 * far, near + 0.5 * far])
        scale, origin, source, extent = geometry.reshape(4, 2)
        start, end = (sides * (extent if ssd else 1) - origin) / scale
        inside = (source[0] <= 0) | ((end > 0) & (start < source))
        found = np.zeros(len(anchor), DETECTION)
        (found["x"], found["y"]), (found["width"], found["height"]) = start.T, (end - start).T
        found["idx_class"], found["score"], found["track_id"] = kind, chances[anchor, kind], -1
        found = found[(inside & (end > start) & (end - start < 1e18)).all(1) & (kind != ignored)]
        pack_records(found[keep_strongest(found["score"], room)], len(found), records)

    step = 1 if by_column else first + classes
    scalars = {"anchors": anchors, "classes": classes, "first_class": first, "background": ignored}
    scalars |= {
        "anchor_step": step,
        "box_step": 4 if ssd else step,
        "value_step": anchors if by_column else 1,
    }
    scalars |= {"objectness": int(head.layout == "yolov5"), "fractions": int(ssd), "every_class": int(ssd)}
    scalars |= {"coding": coding, "capacity": room}
    inputs = {"scores": head.scores, "boxes": head.boxes, "geometry": geometry}
    return routine(
        "candidates",
        {**inputs, "priors": head.boxes if priors is None else priors},
        {"records": records_spec(DETECTION, room)},
        scalars={
            **scalars,
            "threshold": threshold,
            "centre_variance": variances[0],
            "size_variance": variances[1],
        },
        numpy=np.errstate(all="ignore")(numpy),
        launches=launches,
    )[0]
