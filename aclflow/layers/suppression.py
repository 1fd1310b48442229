"""Greedy non-maximum suppression."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..compiler.dialect import kernel_source
from ..compiler.network.work import each_element
from ..graph.errors import GraphError
from ..graph.records import DETECTION, Array, DType
from ..ir.network import Layer, Shape, Symbol, Work, constant, counting
from ..ir.routine import Launch, lone_group
from .ranking import top_k
from .shapes import expand

_INDEX = np.dtype(np.int32)
_MOST_COMPARISONS = 50_000_000  # in a group of 1,024 this stays within llvmpipe's limit on loops


def winners(boxes: Array, max_overlap: float, min_distance: float = 0, most: int | None = None) -> Array:
    """Returns the indices of the `DETECTION` records that survive suppression, highest score first.

    A box is removed if it overlaps, or is too near to, a surviving box of its class with a higher score.
    """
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


@dataclass(frozen=True)
class Suppress(Layer):
    """Non-maximum suppression within each class.

    The inputs are the corners `(B, N, 4)`, the scores `(B, classes, K)` of the candidates, the indices of the
    candidates' boxes, and optionally the class `(B, N)` to report for each box.

    The outputs are the boxes, scores, classes and indices of the survivors, highest score first, and their number.
    Unused entries hold zeros, with -1 for the class and the index.
    """

    threshold: float
    max_overlap: float
    capacity: int
    background: int = -1
    min_size: float = 0
    inclusive: bool = False

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        boxes, scores = inputs[:2]
        items, classes, each = scores.shape
        if classes * each * self.capacity > _MOST_COMPARISONS:
            raise GraphError(
                f"{classes * each:,} contenders for {self.capacity:,} places are too many; lower contenders= or "
                f"capacity= until their product, over all classes, is at most {_MOST_COMPARISONS:,}"
            )
        shape = items, self.capacity
        return [
            ((*shape, 4), boxes.dtype),
            (shape, scores.dtype),
            (shape, _INDEX),
            (shape, _INDEX),
            ((items,), _INDEX),
        ]

    def numpy(self, *inputs: Array) -> Sequence[Array]:
        boxes, scores, places, *labels = inputs
        shape = len(boxes), self.capacity
        corners, strengths, counts = np.zeros((*shape, 4)), np.zeros(shape), np.zeros(len(boxes), _INDEX)
        classes, indices = np.full(shape, -1), np.full(shape, -1)
        for item in range(len(boxes)):
            own, found = places[item].ravel(), np.zeros(scores[item].size, DETECTION)
            starts, ends = np.split(boxes[item, own].astype(np.float32).T, 2)
            (found["x"], found["y"]), sizes = starts, ends - starts + self.inclusive
            (found["width"], found["height"]), found["score"] = sizes, scores[item].ravel()
            found["idx_class"] = np.arange(len(found)) // scores.shape[2]
            passing = (found["score"] > self.threshold) & (found["idx_class"] != self.background)
            kept = np.flatnonzero(passing & (sizes >= self.min_size).all(0))
            kept = kept[winners(found[kept], self.max_overlap, most=self.capacity)]
            counts[item], filled = len(kept), (item, slice(len(kept)))
            corners[filled], strengths[filled] = boxes[item, own[kept]], found["score"][kept]
            classes[filled] = labels[0][item].ravel()[own[kept]] if labels else found["idx_class"][kept]
            indices[filled] = own[kept]
        return corners, strengths, classes, indices, counts

    def launches(self, work: Work) -> Sequence[Launch]:
        (items, classes, each), target = work.inputs[1].shape, work.target
        work.scratch("waiting", (items, classes * each), _INDEX)
        work.scratch("chosen", (items, self.capacity), _INDEX)
        scalars: dict[str, float] = {"box_total": work.inputs[0].shape[1], "contenders": classes * each}
        scalars |= {"per_class": each, "capacity": self.capacity, "background": self.background}
        scalars |= {"threshold": float(self.threshold), "max_overlap": float(self.max_overlap)}
        scalars |= {"min_size": float(self.min_size), "extra": float(self.inclusive), "min_distance": 0.0}
        source, constants = kernel_source("nn_suppress"), {"LABELLED": int(len(work.inputs) > 3)}
        group = lone_group(target)
        return [
            Launch(
                source + kernel_source("suppress"),
                "suppress",
                (*group, items, work.frames),
                group,
                scalars=scalars,
            ),
            each_element(source, "collect_boxes", work, items * self.capacity, scalars=scalars),
            each_element(
                source, "collect_scores", work, items * self.capacity, scalars=scalars, constants=constants
            ),
        ]

    def among(
        self, boxes: Symbol, scores: Symbol, contenders: int | None, *labels: Symbol
    ) -> tuple[Symbol, ...]:
        """Returns the outputs, where the candidates are the `contenders` highest scores of each class, or all if None.

        `scores` has the shape `(B, classes, N)`.
        """
        items, _, count = scores.shape
        if boxes.shape != (items, count, 4) or {boxes.dtype.kind, scores.dtype.kind} != {"f"}:
            raise GraphError(
                f"there are {items} x {count} {scores.dtype} scores, and the boxes are {boxes}; "
                "both must be floats, with four corners for each score"
            )
        if contenders is None or contenders >= count:
            return self.apply(boxes, scores, expand(constant(counting(count), _INDEX), scores.shape), *labels)
        return self.apply(boxes, *top_k(scores, contenders), *labels)
