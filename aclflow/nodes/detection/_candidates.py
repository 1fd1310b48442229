"""Decodes a detector's outputs into the boxes whose scores pass a threshold, in the source image's pixels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.errors import GraphError
from ...graph.records import DETECTION, Array, keep_strongest, pack_records
from ...graph.spec import records_spec
from ...ir.expr import Expr, function
from ...ir.routine import Launch, Target, routine
from ...ir.tensor import Tensor, per_channel
from ..algorithms.strongest import selection
from .layouts import Layout, pyramids

_CORNERS, _CENTRES, _OFFSETS = range(3)
# The anchors are split into few rows, because each row that has a candidate sums the counts of all earlier rows.
_MOST_ROWS = {"strips": 256, "tiles": 2048}


@dataclass(frozen=True)
class DetectionHead:
    """A detector's output tensors and their layout. Unless the layout is split, `scores` and `boxes` are one tensor.

    Each of the `anchors` has `classes` scores.
    """

    layout: Layout
    scores: Tensor
    boxes: Tensor
    anchors: int
    classes: int

    @property
    def values(self) -> int:
        """The number of values that an anchor has in `scores`."""
        return self.layout.sides(self.scores.spec.shape)[1]

    @property
    def places(self) -> dict[str, int]:
        """The scalars with which a kernel finds an anchor's values."""
        layout = self.layout
        step = 1 if layout.by_column else self.values
        return {
            "anchors": self.anchors,
            "anchor_step": step,
            "box_step": 4 if layout.split else step,
            "value_step": self.anchors if layout.by_column else 1,
            "first_box": layout.first_box,
            "label": -1 if layout.label is None else layout.label,
            "angle": self.values - 1,
        }


def as_float32(tensor: Tensor) -> Tensor:
    """Returns a tensor of floats of any width as float32."""
    if tensor.spec.dtype == np.float32:
        return tensor
    return per_channel(tensor, lambda channel: channel.here, tensor.spec.typed(np.float32))


def head_of(outputs: Sequence[Tensor], layout: Layout) -> DetectionHead:
    """Returns the outputs as float32, or raises a `GraphError` if their shapes do not suit `layout`."""
    shapes = [each.spec.shape for each in outputs]
    classes = layout.score_count(shapes)
    floats = [as_float32(each) for each in outputs]
    return DetectionHead(layout, floats[0], floats[-1], layout.sides(shapes[0])[0], classes)


def _softmax(logits: Array, chances: Array, **_: int) -> None:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    chances[:] = powers / powers.sum(-1, keepdims=True)


def _probabilities(head: DetectionHead) -> Tensor:
    """Returns the head's scores after the activation of its layout."""
    if head.layout.activation != "softmax":
        return (
            per_channel(head.scores, lambda c: 1 / (1 + function("exp", -c.here)))
            if head.layout.activation
            else head.scores
        )
    return routine(
        "softmax",
        {"logits": head.scores},
        {"chances": head.scores.spec},
        scalars={"queries": head.anchors, "logit_count": head.values},
        numpy=np.errstate(all="ignore")(_softmax),
        launches=lambda _: [Launch(kernel_source("query_softmax"), "query_softmax", (head.anchors,), (32,))],
    )[0]


def grid_priors(size: tuple[int, int] | None, count: int) -> Array:
    """Returns the corner and the sides, in pixels, of each of the `count` cells of YOLOX's grids over its input.

    An input of unknown size is taken to be square.
    """
    side = 32 * math.isqrt(count // 21)
    width, height = size or (side, side)
    if (strides := pyramids((width, height)).get(count)) is None:
        of_input = f"a {width}x{height} input" if size else "a square input; give the geometry of n.letterbox"
        raise GraphError(
            f"layout='yolox' has a box for each grid cell, but {count:,} boxes do not suit {of_input}"
        )
    cells = [(x, y, s, s) for s in strides for y in range(0, height, s) for x in range(0, width, s)]
    return np.array(cells, np.float32)


def candidates(
    head: DetectionHead,
    geometry: Tensor,
    threshold: Expr,
    *,
    background: int | None,
    priors: Tensor | None,
    variances: Sequence[float],
    most: int,
    keeps_rows: bool,
) -> Tensor:
    """Returns the `most` strongest `DETECTION`s above `threshold`.

    Boxes that are empty, or wholly outside the source image, are left out. With `keeps_rows`, the `track_id` of
    each is the number of its anchor.
    """
    layout, anchors, classes = head.layout, head.anchors, head.classes
    if priors is not None and priors.spec.shape not in ((anchors, 4), (1, anchors, 4)):
        raise GraphError(f"the priors are {priors.spec}; for these boxes, give shape ({anchors}, 4)")
    background = background if layout.name == "ssd" else None
    if background is not None and background >= classes:
        raise GraphError(f"background={background} is not valid; the classes are 0 to {classes - 1}")
    ignored = background if classes > 1 and background is not None else -1
    coding = _OFFSETS if priors is not None else _CENTRES if layout.centres else _CORNERS
    per_anchor = classes if layout.every_class else 1
    room = min(most, anchors * per_anchor)

    def launches(target: Target) -> list[Launch]:
        per_row = -(-anchors // _MOST_ROWS[target.schedule])
        per_row += -per_row % 8 * (target.schedule == "strips")
        rows = -(-anchors // per_row)
        steps = selection(kernel_source("detections"), rows, per_row * per_anchor, target)
        sizes, constants = {"per_row": per_row, "height": rows}, {"ROTATED": int(layout.rotated)}
        return [replace(each, scalars=sizes, constants=constants) for each in steps]

    def numpy(
        scores: Array,
        boxes: Array,
        priors: Array,
        geometry: Array,
        records: Array,
        threshold: float,
        **_: float,
    ) -> None:
        values = layout.rows(scores)
        chances = values[:, layout.first_score :][:, :classes]
        chances = chances * values[:, 4:5] if layout.objectness else chances
        anchor, kind = np.nonzero(chances > np.float32(threshold))
        if not layout.every_class:
            anchor = np.unique(anchor)
            kind = np.nanargmax(chances[anchor], axis=1)
        near, far = np.split(layout.rows(boxes)[anchor, layout.first_box : layout.first_box + 4], 2, axis=1)
        if layout.rotated:
            turn = values[anchor, -1:]
            far = abs(far * np.cos(turn)) + abs(far[:, ::-1] * np.sin(turn))
        if coding == _OFFSETS:
            centre, size = np.split(priors.reshape(-1, 4)[anchor], 2, axis=1)
            near, far = near * variances[0] * size + centre, np.exp(far * variances[1]) * size
        sides = np.stack([near, far] if coding == _CORNERS else [near - 0.5 * far, near + 0.5 * far])
        scale, origin, source, extent = geometry.reshape(4, 2)
        start, end = (sides * (extent if layout.fractions else 1) - origin) / scale
        inside = (source[0] <= 0) | ((end > 0) & (start < source))
        labels = kind if layout.label is None else values[anchor, layout.label]
        has_class = (labels >= 0) & (labels < 1e9) & (kind != ignored)
        found = np.zeros(len(anchor), DETECTION)
        (found["x"], found["y"]), (found["width"], found["height"]) = start.T, (end - start).T
        found["idx_class"], found["score"] = labels + 0.5, chances[anchor, kind]
        found["track_id"] = anchor if keeps_rows else -1
        found = found[(inside & (end > start) & (end - start < 1e18)).all(1) & has_class]
        pack_records(found[keep_strongest(found["score"], room)], len(found), records)

    inputs = {"scores": _probabilities(head), "boxes": head.boxes, "geometry": geometry}
    return routine(
        "candidates",
        {**inputs, "priors": head.boxes if priors is None else priors},
        {"records": records_spec(DETECTION, room)},
        scalars={
            **head.places,
            "classes": classes,
            "first_class": layout.first_score,
            "background": ignored,
            "objectness": int(layout.objectness),
            "fractions": int(layout.fractions),
            "every_class": int(layout.every_class),
            "keeps_rows": int(keeps_rows),
            "coding": coding,
            "capacity": room,
            "threshold": threshold,
            "centre_variance": variances[0],
            "size_variance": variances[1],
        },
        numpy=np.errstate(all="ignore")(numpy),
        launches=launches,
    )[0]
