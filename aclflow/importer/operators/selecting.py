"""Operators whose number of results depends on the data. They give bounded tensors, and may be given them."""

from __future__ import annotations

import numpy as np

from ...graph.errors import GraphError
from ...ir.expr import LONG
from ...ir.network import Symbol, constant
from ...layers import formulas as f
from ...layers.gathering import Gather
from ...layers.joining import concatenate
from ...layers.selection import SelectBoxes, coordinates, joined_lists, true_positions
from ...layers.shapes import axis_of, reshape, sliced, transpose
from ..bounded import Bounded, UnprovenLength, bounded, common_length, counted, filled, stored
from ..table import Missing, OnnxNode, integers, numbers, operator

SELECTING = "Compress", "NonMaxSuppression", "NonZero"


def _true_positions(x: Symbol) -> tuple[Symbol, Symbol]:
    """Returns the positions of the elements that are not zero, and their number.

    PyTorch repeats NonZero for each use of a mask. All the uses get one count, so their lengths are known to agree.
    """
    if not isinstance(found := x.derived.get(true_positions), tuple):
        positions, count = true_positions(f.as_type(filled(x, constant(0, x.dtype)), bool))
        found = x.derived[true_positions] = positions, counted(count, x.size)
    return found


@operator("NonZero")
def _non_zero(node: OnnxNode, x: Symbol) -> Symbol:
    if not x.ndim or not x.size:
        raise Missing("of a single number or an empty tensor")
    positions, length = _true_positions(x)
    if not isinstance(made := x.derived.get(coordinates), Symbol):
        made = x.derived[coordinates] = bounded(f.as_type(coordinates(positions, x.shape), LONG), 1, length)
    return made


@operator("Compress")
def _compress(node: OnnxNode, x: Symbol, condition: Symbol) -> Symbol:
    if isinstance(x, Bounded) or isinstance(condition, Bounded):
        common_length(x, condition)
        if not isinstance(x, Bounded) or x.axis != axis_of(x, node.get("axis", 0)):
            raise UnprovenLength
        if node.get("axis") is None and x.ndim > 1:
            raise UnprovenLength
    x = stored(x) if node.get("axis") is not None else reshape(stored(x), (x.size,))
    axis = axis_of(x, node.get("axis", 0))
    if condition.ndim != 1:
        raise GraphError(f"its condition must have one axis, not the shape {condition.shape}")
    if not x.shape[axis] or not condition.size:
        raise Missing("of an empty tensor")
    if condition.size > x.shape[axis]:
        condition = sliced(stored(condition), {0: slice(x.shape[axis])})
    positions, length = _true_positions(condition)
    return bounded(Gather(axis)(x, positions), axis, length)


@operator("NonMaxSuppression", constants=[2, 3, 4])
def _non_max_suppression(node: OnnxNode, boxes: Symbol, scores: Symbol, *settings: Symbol | None) -> Symbol:
    most, overlap, threshold = (each if each and each.size else None for each in (*settings, *[None] * 3)[:3])
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise GraphError(f"it takes boxes (B, N, 4) and scores (B, classes, N), not {boxes} and {scores}")
    items, classes, total = scores.shape
    real = []
    if isinstance(boxes, Bounded) or isinstance(scores, Bounded):
        real.append(stored(common_length(boxes, scores)))
        if [each.axis for each in (boxes, scores) if isinstance(each, Bounded)] != [1, 2]:
            raise UnprovenLength
    capacity = min(integers(most)[0] if most else 0, total)
    if capacity < 1 or not scores.size:
        return constant(np.empty((0, 3), LONG))
    if not 0 <= (max_overlap := numbers(overlap)[0] if overlap else 0) <= 1:
        raise GraphError(f"its iou_threshold is {max_overlap}; use a number from 0 to 1")
    least = numbers(threshold)[0] if threshold else None
    layer = SelectBoxes(capacity, max_overlap, least, centred=bool(node["center_point_box"]))
    lists, _, counts = layer.apply(reshape(stored(boxes), (items, 1, total, 4)), stored(scores), *real)
    indices, owners, count = joined_lists(lists, counts)
    columns = transpose(coordinates(owners, (items, classes)), (1, 0)), reshape(indices, (indices.size, 1))
    return bounded(f.as_type(concatenate(columns, 1), LONG), 0, counted(count, indices.size))
