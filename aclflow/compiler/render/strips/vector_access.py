"""Chooses how a vector of pixels is read: by shuffling whole loads, through windows, or by gathering words."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np

from ....graph.bounds import Bounds
from ....graph.records import Array
from ....ir.arithmetic import minimum, wrap_around
from ....ir.expr import ALONG_X, ALONG_Y, INT, Expr, X, make, rewrite, uniform, walk
from ....ir.settings import Table
from ....ir.tensor import Plane
from ...kernel import storage_of
from ..numpy_code import Evaluator
from ..scalar_code import row_start
from .vector_windows import Windows, lanes_to_a_window

_WIDEST_STEP = 8  # pixels between lanes beyond which a gather reads less than whole loads would
_patterns: WeakKeyDictionary[Expr, dict[tuple[int, int], tuple[int, ...] | None]] = WeakKeyDictionary()


def _is_fixed(expr: Expr) -> bool:
    """Returns whether `expr` can be evaluated at compile time, provided that its operands can."""
    if expr.op != "load":
        return expr.op not in ("y", "z", "staged", "argument")
    plane = expr.value.plane
    origin = storage_of(plane).origin
    return isinstance(origin, Table) and not origin.params and plane.domain.depth == 1


def _in_each_lane(exprs: Sequence[Expr], lanes: int, width: int) -> Array:
    """Evaluates expressions at compile time, into an array with the axes expression, vector and lane."""
    starts = np.minimum(np.arange(0, width, lanes), width - lanes)
    columns = (starts[:, None] + np.arange(lanes)).astype(np.int32)

    def read(expr: Expr, *place: Array) -> Array:
        if expr is X:
            return columns
        plane, (y, x) = expr.value.plane, (each.astype(np.int64) for each in place)
        table = storage_of(plane).origin
        assert isinstance(table, Table)
        index = plane.offset + (y * plane.domain.width + x) * plane.channels + expr.value.channel
        return np.asarray(table.derive().ravel().view(plane.element)[index])

    return np.array(Evaluator(exprs)(read), np.int64)


def lane_pattern(load: Expr, lanes: int, width: int) -> tuple[int, ...] | None:
    """Returns each lane's column relative to the first lane's, or None if that differs between vectors."""
    row, column = load.args
    if row.varies & ALONG_X:
        return None
    while column.op == "add" and (moving := [arg for arg in column.args if arg.varies & ALONG_X])[1:] == []:
        column = moving[0]
    if column is X:
        return tuple(range(lanes))
    known = _patterns.setdefault(column, {})
    if (lanes, width) not in known:
        known[lanes, width] = _pattern_of(column, lanes, width)
    return known[lanes, width]


def _pattern_of(column: Expr, lanes: int, width: int) -> tuple[int, ...] | None:
    if any(expr.op in ("y", "z", "load", "gather", "staged", "argument") for expr in walk([column])):
        return None
    [columns] = _in_each_lane([column], lanes, width)
    offsets = columns - columns[:, :1]
    regular = (offsets == offsets[0]).all() and np.ptp(offsets[0]) < _WIDEST_STEP * lanes
    return tuple(offsets[0].tolist()) if regular else None


def is_gathered(expr: Expr, lanes: int, width: int) -> bool:
    return expr.op == "load" and bool(expr.varies & ALONG_X) and lane_pattern(expr, lanes, width) is None


def _distance(a: Expr, b: Expr) -> Bounds | None:
    """Returns the range of `a - b` if their form shows that they stay close, and otherwise None."""
    if a is b:
        return 0, 0
    if a.op == "add" and b in a.args:
        return a.args[a.args[0] is b].bounds
    if a.op == b.op and a.op in ("add", "shr") and a.args[1] is b.args[1]:
        inner = _distance(a.args[0], b.args[0])
        shift = a.args[1].bounds[0] if a.op == "shr" else 0
        return inner and (min(inner[0], 0), -(-max(inner[1], 0) >> shift))
    return None


def _index(load: Expr) -> Expr:
    return load.args[1] * int(load.value.plane.channels) + int(load.value.channel)


def with_picks(exprs: Sequence[Expr], lanes: int, width: int) -> tuple[Expr, ...]:
    """Rewrites irregular loads as `pick`s, for each row whose loads all fit windows; see `vector_windows.py`."""
    rows: dict[tuple[Plane, Expr], list[Expr]] = defaultdict(list)
    for expr in walk(exprs):
        if (
            is_gathered(expr, lanes, width)
            and expr.args[0].varies & (ALONG_X | ALONG_Y) == ALONG_Y
            and all(map(_is_fixed, walk(expr.args[1:])))
        ):
            rows[expr.value.plane, expr.args[0]].append(expr)
    sharing: dict[tuple[object, ...], int] = {}
    picks = {}
    for (plane, y), loads in rows.items():
        indices = [_index(load) for load in loads]
        if (key := (plane, *indices)) not in sharing:
            sharing[key] = lanes_to_a_window(plane, _in_each_lane(indices, lanes, width))
        if sharing[key]:
            windows = Windows(plane, minimum(*indices), sharing[key])
            for load, index in zip(loads, indices, strict=True):
                picks[load] = make("pick", (row_start(plane, y), index), load.dtype, load.bounds, windows)

    def pick(expr: Expr) -> Expr:
        if expr.op == "pair" and all(arg.op == "pick" for arg in expr.args):
            a, b = expr.args
            if a.args[0] is b.args[0] and a.value == b.value and a.value.plane.element == np.uint8:
                return make("pick", (*a.args, b.args[1]), INT, None, a.value)
        return picks.get(expr, expr)

    return rewrite(exprs, pick) if picks else tuple(exprs)


def with_gathers(exprs: Sequence[Expr], lanes: int, width: int) -> tuple[Expr, ...]:
    """Rewrites irregular loads as `gather`s, whose operands are a row's start and an index from there.

    Narrow elements are gathered a word at a time, which serves neighbouring pixels and channels too.
    """
    anchors: dict[tuple[Plane, Expr], list[tuple[Expr, int]]] = defaultdict(list)

    def gather(load: Expr) -> Expr:
        if not is_gathered(load, lanes, width):
            return load
        plane, channel = load.value[:2]
        y, x = load.args
        size, row_length = plane.element.itemsize, plane.domain.width * plane.channels
        per_word = 4 // size
        if per_word == 1 or row_length < per_word:
            args = row_start(plane, y), x * plane.channels + channel
            return make("gather", args, load.dtype, load.bounds, (plane, plane.element))
        for anchor, first in anchors[plane, y]:
            apart = _distance(x, anchor)
            if (
                apart
                and apart[0] >= 0
                and first <= channel
                and apart[1] * plane.channels + channel < first + per_word
            ):
                break
        else:
            anchor, first = x, channel - channel % per_word
            anchors[plane, y].append((anchor, first))
        start = minimum(anchor * plane.channels + first, uniform(row_length - per_word))
        word = make("gather", (row_start(plane, y), start), INT, None, (plane, INT))
        skipped = (x * plane.channels + first - start) * (8 * size)
        shifted = make("shr", (word, make(skipped.op, skipped.args, INT, (0, 24))), INT)
        return wrap_around(shifted >> (channel - first) * 8 * size, plane.element)

    return rewrite(exprs, gather)
