"""Layers that select a number of elements which depends on the data.

Each result has room for the most that can be selected, and comes with their number.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..compiler.dialect import kernel_source
from ..graph.errors import GraphError
from ..graph.records import Array, DType
from ..ir.expr import FLOAT, INT
from ..ir.intervals import Interval
from ..ir.network import Layer, Shape, Symbol, Work, constant, counting
from ..ir.routine import MAX_GROUPS, Launch, lone_group
from . import formulas as f
from .gathering import gather
from .scans import scan
from .shapes import reshape, sliced
from .sorting import SearchSorted

METHODS = ("hard", "linear", "gaussian")
_FEW_BOXES, _SMALL_GROUP = 2048, 256
# Of two functions with one name, a kernel has the later. This one replaces the test in suppress.kernel.
_CLASH = "bool clash(int a, int b) {\n    return removes(a, b);\n}\n"


@dataclass(frozen=True)
class SelectBoxes(Layer):
    """Non-maximum suppression with a result for each class, which rounds as ONNX Runtime's does.

    The inputs are the boxes `(B, 1 or classes, N, 4)`, the scores `(B, classes, N)`, and optionally how many of the
    boxes are real. Boxes are two opposite corners, or if `centred` centres and sizes. A `threshold` of None lets
    every score but NaN take part.

    The outputs are the indices and the scores `(B, classes, capacity)` of the survivors, strongest first and followed
    by -1 and minus infinity, and their numbers `(B, classes)`.

    With a `method` other than "hard", a winner lowers the scores of the boxes that it overlaps (Soft-NMS), and removes
    those that are then under `min_score`.
    """

    capacity: int
    max_overlap: float
    threshold: float | None
    centred: bool = False
    inclusive: bool = False
    method: str = "hard"
    sigma: float = 1
    min_score: float = 0

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        items, classes, _ = inputs[1].shape
        if items * classes > MAX_GROUPS:
            raise GraphError(f"it takes {MAX_GROUPS:,} classes over all images, not {items * classes:,}")
        shape = items, classes, self.capacity
        return [(shape, INT), (shape, FLOAT), (shape[:2], INT)]

    def effort(self, *inputs: Symbol) -> int:
        return inputs[1].size * min(self.capacity, inputs[1].shape[2])

    def ranges(self, inputs: Sequence[Symbol], given: Sequence[Interval]) -> Sequence[Interval]:
        return Interval(-1, inputs[1].shape[2] - 1), Interval.of_type(FLOAT), Interval(0, self.capacity)

    def _edges(self, boxes: Array) -> tuple[Array, Array]:
        """Returns the lower and the upper edges of the boxes, each with a row for each axis."""
        first, second = np.split(boxes.T.astype(FLOAT), 2)
        if self.centred:
            return first - second / 2, first + second / 2
        return np.minimum(first, second), np.maximum(first, second) + FLOAT.type(self.inclusive)

    def _survivors(self, boxes: Array, scores: Array) -> tuple[list[int], list[float]]:
        waiting = np.flatnonzero(~np.isnan(scores) if self.threshold is None else scores > self.threshold)
        scores, (starts, ends) = scores[waiting], self._edges(boxes[waiting])
        areas, left = (ends - starts).prod(0), np.arange(len(waiting))
        indices: list[int] = []
        strengths: list[float] = []
        while len(left) and len(indices) < self.capacity:
            best = left[scores[left].argmax()]
            indices.append(waiting[best])
            strengths.append(scores[best])
            left = left[left != best]
            sides = np.minimum(ends[:, [best]], ends[:, left]) - np.maximum(
                starts[:, [best]], starts[:, left]
            )
            common = sides.clip(0).prod(0)
            overlaps = np.nan_to_num(common / (areas[best] + areas[left] - common))
            if self.method == "hard":
                left = left[overlaps <= self.max_overlap]
                continue
            linear = np.where(overlaps > self.max_overlap, 1 - overlaps, 1)
            scores[left] *= linear if self.method == "linear" else np.exp(-overlaps * overlaps / self.sigma)
            left = left[scores[left] >= self.min_score]
        return indices, strengths

    def numpy(self, *inputs: Array) -> Sequence[Array]:
        real = int(inputs[2].item()) if len(inputs) > 2 else None
        boxes, scores = inputs[0][:, :, :real], inputs[1][..., :real].astype(FLOAT)
        shape = *scores.shape[:2], self.capacity
        indices, strengths = np.full(shape, -1, INT), np.full(shape, -np.inf, FLOAT)
        for item, kind in np.ndindex(shape[:2]):
            kept, final = self._survivors(boxes[item, kind % boxes.shape[1]], scores[item, kind])
            indices[item, kind, : len(kept)], strengths[item, kind, : len(kept)] = kept, final
        return indices, strengths, (indices >= 0).sum(2)

    def launches(self, work: Work) -> Sequence[Launch]:
        items, classes, total = shape = work.inputs[1].shape
        work.scratch("waiting", shape, INT)
        work.scratch("decayed", (1,) if self.method == "hard" else shape, FLOAT)
        scalars: dict[str, float] = {"box_total": total, "sharing": classes // work.inputs[0].shape[1]}
        scalars |= {"capacity": self.capacity, "centred": int(self.centred), "extra": float(self.inclusive)}
        scalars |= {"has_threshold": int(self.threshold is not None), "threshold": float(self.threshold or 0)}
        scalars |= {"max_overlap": float(self.max_overlap), "sigma": float(self.sigma)}
        scalars |= {"min_score": float(self.min_score)}
        constants = {"METHOD": METHODS.index(self.method), "COUNTED": int(len(work.inputs) > 2)}
        [group] = lone_group(work.target)
        group = min(group, _SMALL_GROUP) if total <= _FEW_BOXES else group
        source = "".join(map(kernel_source, ("nn_math", "nn_select_boxes", "suppress"))) + _CLASH
        return [
            Launch(source, "suppress", (group, items * classes, work.frames), (group,), constants, scalars)
        ]


def _last(vector: Symbol) -> Symbol:
    return reshape(sliced(vector, {0: slice(-1, None)}), ())


def true_positions(mask: Symbol) -> tuple[Symbol, Symbol]:
    """Returns the positions of the true elements of the flattened `mask`, with room for all, and their number."""
    totals = scan(f.as_type(reshape(mask, (mask.size,)), INT), "sum", 0)
    return SearchSorted(0, mask.size)(totals), _last(totals)


def joined_lists(lists: Symbol, counts: Symbol) -> tuple[Symbol, Symbol, Symbol]:
    """Joins the first `counts` entries of each list, along the last axis of `lists`, into one vector.

    It returns the entries, the number of the list that each came from, and how many there are.
    """
    entries, counts = reshape(lists, (lists.size,)), reshape(counts, (counts.size,))
    if counts.size == 1:
        return entries, constant(np.zeros(lists.size), INT), reshape(counts, ())
    ends = scan(counts, "sum", 0)
    owners = SearchSorted(0, lists.size)(ends)
    shifts = f.subtract(constant(counting(counts.size) * lists.shape[-1], INT), f.subtract(ends, counts))
    places = f.add(gather(shifts, owners, 0), constant(counting(lists.size), INT))
    return gather(entries, places, 0), owners, _last(ends)


def coordinates(positions: Symbol, shape: Shape) -> Symbol:
    """Returns the index along each axis of `shape`, in rows, for a vector of positions in the flattened tensor."""
    if len(shape) == 1:
        return reshape(positions, (1, positions.size))
    strides = constant([[math.prod(shape[axis + 1 :])] for axis in range(len(shape))], INT)
    return f.modulo(f.divide(positions, strides), constant(np.array(shape)[:, None], INT))
