"""The operators that take the bounded and tabulated tensors of `bounded.py`.

A rule applies the operator's usual translation to the stored tensors, and works out which rows of the result are real.
Whatever has no rule here is refused, so that the model runs on ONNX Runtime and no spare row can reach a result.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from ..graph.limits import check_size
from ..graph.records import Array
from ..ir import arithmetic
from ..ir.expr import Expr, where
from ..ir.network import Symbol, constant, counting
from ..layers import formulas as f
from ..layers import shapes
from ..layers.gathering import gather
from ..layers.joining import concatenate
from ..layers.pointwise import elementwise
from ..layers.reductions import of_nothing, reduce
from ..layers.resampling import pad
from .bounded import (
    Bounded,
    Tabulated,
    UnprovenLength,
    bounded,
    common_count,
    common_length,
    counted,
    filled,
    shape_of,
    sides_of,
    stored,
    table_of,
    tabulated,
)
from .operators.elementwise import ELEMENTWISE
from .operators.moving import slices_of
from .operators.reducing import REDUCTIONS, reduced_axes
from .operators.selecting import SELECTING
from .table import TABLE, OnnxNode, integers
from .translation import translated

Rule: TypeAlias = Callable[..., Symbol | Sequence[Symbol | None]]
R = TypeVar("R", bound=Rule)
_MOVERS = {"Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze"}
_MOVERS |= {"Tile", "Transpose", "Unsqueeze"}
_SHAPED_BY_INPUTS = "ConstantOfShape", "Expand", "Pad", "Range", "Reshape", "Slice"
_MOST_TABULATED = 64  # elements of one tensor
_RULES: dict[str, Rule] = {}


def translated_with_bounds(node: OnnxNode, inputs: Sequence[Symbol | None]) -> Sequence[Symbol | None]:
    """Returns the outputs of a node of which some input is bounded or tabulated."""
    if node.operator in SELECTING:
        return translated(node, inputs)
    if not any(isinstance(each, Bounded) for each in inputs):
        if (tables := _tables(node, inputs)) is not None:
            return tables
        settings = [each for k, each in enumerate(inputs) if k in TABLE[node.operator].constants]
        if node.operator not in _SHAPED_BY_INPUTS or not any(isinstance(e, Tabulated) for e in settings):
            return _usual(node, *inputs)
    if node.operator not in _RULES:
        raise UnprovenLength
    made = _RULES[node.operator](node, *inputs)
    return [made] if isinstance(made, Symbol) else made


def _usual(node: OnnxNode, *inputs: Symbol | None) -> Sequence[Symbol | None]:
    return translated(node, [each and stored(each) for each in inputs[: len(node.inputs)]])


def _rows(node: OnnxNode, axis: int, length: Symbol, *inputs: Symbol | None) -> list[Symbol | None]:
    """Returns the usual outputs, as tensors that have this `length` along `axis`, which may count from the end."""
    return [each and bounded(each, axis % each.ndim, length) for each in _usual(node, *inputs)]


def _rule(*names: str) -> Callable[[R], R]:
    def enter(rule: R) -> R:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return enter


def _only_bounded(x: Symbol, *others: Symbol | None) -> Bounded:
    if not isinstance(x, Bounded) or any(isinstance(each, Bounded) for each in others):
        raise UnprovenLength
    return x


def _fixed(*settings: Symbol | None) -> None:
    if any(each is not None and each.value is None for each in settings):
        raise UnprovenLength


# Arithmetic on shapes.


def _tables(node: OnnxNode, inputs: Sequence[Symbol | None]) -> Sequence[Symbol | None] | None:
    """Returns the outputs as tables, by folding the node for all counts at once, or None if it cannot be folded."""
    given = [each for each in inputs if each is not None]
    counts = {each.count for each in given if isinstance(each, Tabulated)}
    is_known = all(each.value is not None or isinstance(each, Tabulated) for each in given)
    if len(counts) > 1 or not is_known or any(each.size > _MOST_TABULATED for each in given):
        return None
    [count], name = counts, node.operator
    if name in ELEMENTWISE:
        results = translated(node, [each and constant(table_of(each)) for each in inputs])
        return [each and tabulated(count, np.asarray(each.value)) for each in results]
    data = given if name == "Concat" else given[:1]
    settings = inputs[len(data) :]
    if any(isinstance(each, Tabulated) for each in settings):
        return None
    if name in REDUCTIONS:
        axes = shapes.axes_of(data[0], reduced_axes(node, *given))
        total = reduce(constant(table_of(data[0])), REDUCTIONS[name], axes, keepdims=bool(node["keepdims"]))
        return [tabulated(count, np.asarray(total.value))]
    if name not in _MOVERS:
        return None
    # The operator moves the elements' numbers, which then say where their tables go.
    width = max(table_of(each).shape[-1] for each in data)
    pool = np.concatenate([np.broadcast_to(table_of(e), (*e.shape, width)).reshape(-1, width) for e in data])
    starts = itertools.accumulate((each.size for each in data), initial=0)
    numbers = [
        constant(start + counting(e.size).reshape(e.shape)) for e, start in zip(data, starts, strict=False)
    ]
    results = translated(node, [*numbers, *settings])
    if any(each and each.size > _MOST_TABULATED for each in results):
        return None
    return [each and tabulated(count, pool[np.asarray(each.value)]) for each in results]


@_rule("Shape")
def _shape(node: OnnxNode, x: Bounded) -> Symbol:
    return tabulated(x.length.count, table_of(shape_of(x))[node.get("start", 0) : node.get("end")])


@_rule("Size")
def _size(node: OnnxNode, x: Bounded) -> Symbol:
    return tabulated(x.length.count, table_of(shape_of(x)).prod(0))


# Operators that give a tensor a shape.


def _shaped(make: Callable[[Sequence[int]], Symbol], sides: Sequence[Array], count: Symbol) -> Symbol:
    """Returns the tensor with these tables of sides, of which one may vary. `make` gets the greatest sides."""
    varying = [axis for axis, side in enumerate(sides) if side.min() < side.max()]
    if len(varying) > 1 or any(side.min() < 0 for side in sides):
        raise UnprovenLength
    check_size(greatest := [int(side.max()) for side in sides], np.dtype(np.uint8))
    padded = make(greatest)
    return bounded(padded, varying[0], tabulated(count, sides[varying[0]])) if varying else padded


def _reshaped(x: Symbol, sides: Sequence[Array]) -> Symbol:
    """Returns `x` with other sides. Its spare rows stay at the end only if as many elements come before their axis."""
    x = _only_bounded(x)
    result = _shaped(functools.partial(shapes.reshape, x.padded), sides, x.length.count)
    if np.any(math.prod(sides) != math.prod(sides_of(x))) or not isinstance(result, Bounded):
        raise UnprovenLength
    if math.prod(result.shape[: result.axis]) != math.prod(x.shape[: x.axis]):
        raise UnprovenLength
    return result


@_rule("Reshape")
def _reshape(node: OnnxNode, x: Symbol, shape: Symbol | None = None) -> Symbol:
    common_count(_only_bounded(x, shape), shape)
    own, sides = sides_of(x), list(table_of(shape or constant(node["shape"])))
    if not node.get("allowzero"):
        sides[: x.ndim] = [np.where(side == 0, old, side) for side, old in zip(sides, own, strict=False)]
    for axis in [k for k, side in enumerate(sides) if (side == -1).all()][:1]:
        total, rest = np.broadcast_arrays(math.prod(own), -math.prod(sides))
        found = total // np.maximum(rest, 1)
        sides[axis] = np.where(rest == 0, found.max(), found)
    return _reshaped(x, sides)


@_rule("Flatten")
def _flatten(node: OnnxNode, x: Bounded) -> Symbol:
    sides, one = sides_of(x), np.ones(1, np.int64)
    return _reshaped(x, [one * math.prod(part) for part in (sides[: node["axis"]], sides[node["axis"] :])])


@_rule("Squeeze", "Unsqueeze")
def _squeeze(node: OnnxNode, x: Symbol, axes: Symbol | None = None) -> Sequence[Symbol | None]:
    _fixed(axes)
    x, given = _only_bounded(x), node.get("axes") if axes is None else integers(axes)
    if not given:  # The result would lose another axis on the frames that have one row.
        raise UnprovenLength
    if node.operator == "Unsqueeze":
        rank = x.ndim + len(given)
        axis = [k for k in range(rank) if k not in given and k - rank not in given][x.axis]
    elif x.axis in (dropped := shapes.axes_of(x, given)):
        raise UnprovenLength
    else:
        axis = x.axis - sum(k < x.axis for k in dropped)
    return _rows(node, axis, x.length, x, axes)


@_rule("Transpose")
def _transpose(node: OnnxNode, x: Bounded) -> Sequence[Symbol | None]:
    return _rows(node, shapes.axes_of(x, node.get("perm") or range(x.ndim)[::-1]).index(x.axis), x.length, x)


@_rule("Expand")
def _expand(node: OnnxNode, x: Symbol, shape: Symbol) -> Symbol:
    count, sides = common_count(x, shape), []
    for own, asked in itertools.zip_longest(
        sides_of(x)[::-1], table_of(shape)[::-1], fillvalue=np.ones(1, int)
    ):
        if not ((own == 1).all() or (asked == 1).all() or (own == asked).all()):
            raise UnprovenLength
        sides.append(asked if (own == 1).all() else own)
    return _shaped(functools.partial(shapes.expand, stored(x)), sides[::-1], count)


@_rule("ConstantOfShape")
def _constant_of_shape(node: OnnxNode, shape: Symbol) -> Symbol:
    filler = shapes.reshape(node.get("value") or constant(0, np.float32), ())
    return _shaped(functools.partial(shapes.expand, filler), list(table_of(shape)), common_count(shape))


@_rule("Range")
def _range(node: OnnxNode, start: Symbol, limit: Symbol, delta: Symbol) -> Symbol:
    _fixed(start, delta)
    [first], [step], ends = integers(start), integers(delta), table_of(limit).reshape(-1)
    if start.dtype.kind != "i" or not step:
        raise UnprovenLength
    lengths = np.maximum(-((first - ends) // step), 0)
    return _shaped(
        lambda s: constant(first + counting(s[0]) * step, start.dtype), [lengths], common_count(limit)
    )


# Operators that work on each row alone.


@_rule(*ELEMENTWISE, "Identity")
def _elementwise(node: OnnxNode, *inputs: Symbol | None) -> Sequence[Symbol | None]:
    varying = [each for each in inputs if isinstance(each, Bounded)]
    axis = varying[0].axis - varying[0].ndim
    for each in filter(None, inputs):
        broadcasts = each.ndim < -axis or each.shape[axis] == 1
        if not (each.axis - each.ndim == axis if isinstance(each, Bounded) else broadcasts):
            raise UnprovenLength
    return _rows(node, axis, common_length(*varying), *inputs)


@_rule("LogSoftmax", "Softmax", "Split", "TopK", "CumProd", "CumSum")
def _along_another_axis(node: OnnxNode, x: Symbol, *settings: Symbol | None) -> Sequence[Symbol | None]:
    _fixed(*settings)
    x, scans = _only_bounded(x), node.operator.startswith("Cum")
    axis = shapes.axis_of(x, integers(settings[0])[0] if scans and settings[0] else node.get("axis", 0))
    if scans and not node["reverse"]:  # A row depends only on those before it.
        return _rows(node, x.axis, x.length, x, *settings)
    # Before opset 13, a softmax is over all the axes from this one on.
    if axis == x.axis or ("Softmax" in node.operator and node.opset < 13 and axis < x.axis):
        raise UnprovenLength
    return _rows(node, x.axis, x.length, x, *settings)


@_rule("MatMul")
def _matmul(node: OnnxNode, a: Symbol, b: Symbol) -> Sequence[Symbol | None]:
    a = _only_bounded(a, b)
    if a.axis == a.ndim - 1 or b.ndim != 2:
        raise UnprovenLength
    return _rows(node, a.axis, a.length, a, b)


@_rule(*REDUCTIONS, "ArgMax", "ArgMin")
def _reduce(node: OnnxNode, x: Symbol, axes: Symbol | None = None) -> Sequence[Symbol | None]:
    _fixed(axes)
    x, kind = _only_bounded(x), REDUCTIONS.get(node.operator)
    reduced = shapes.axes_of(x, reduced_axes(node, x, axes) if kind else [node["axis"]])
    if x.axis not in reduced:
        return _rows(
            node, x.axis - sum(k < x.axis for k in reduced if not node["keepdims"]), x.length, x, axes
        )
    if kind not in ("sum", "product", "max", "min"):
        raise UnprovenLength
    return _usual(node, filled(x, constant(of_nothing(kind, x.dtype), x.dtype)), axes)


# Operators that choose or add rows.


@_rule("Slice")
def _slice(node: OnnxNode, x: Symbol, *operands: Symbol | None) -> Symbol:
    count, ends = common_count(x, *operands), operands[1] if operands else None
    # Where an end varies, the cut goes all the way at first, and its length is worked out below.
    tables = table_of(ends or constant(node["ends"]))
    fixed_ends = constant(np.where((tables == tables[:, :1]).all(1), tables[:, 0], 2**63 - 1))
    settings = [*operands[:1], fixed_ends, *operands[2:]] if operands else []
    _fixed(*settings)
    cuts, sides = slices_of(node, x, *settings), sides_of(x)
    for (axis, cut), end in zip(list(cuts.items()), tables, strict=True):
        side = sides[axis]
        if side.min() == side.max() and end.min() == end.max():
            sides[axis] = np.array([len(range(side[0])[cut])])
        elif cut.start < 0 or cut.step <= 0:
            raise UnprovenLength
        else:
            stop = np.where(end < 0, np.maximum(end, -side) + side, np.minimum(end, side))
            sides[axis] = np.maximum(-((cut.start - stop) // cut.step), 0)
            cuts[axis] = slice(cut.start, int(stop.max()), cut.step)
    return _shaped(lambda _: shapes.sliced(stored(x), cuts), sides, count)


@_rule("Pad")
def _pad(
    node: OnnxNode,
    x: Symbol,
    pads: Symbol | None = None,
    fill: Symbol | None = None,
    axes: Symbol | None = None,
) -> Symbol:
    _fixed(axes)
    count, amounts = common_count(x, pads), table_of(pads or constant(node["pads"]))
    padded = range(x.ndim) if axes is None else shapes.axes_of(x, integers(axes))
    before, after = (dict(zip(padded, half, strict=True)) for half in np.split(amounts, 2))
    varies_before = any(each.min() != each.max() or each[0] < 0 for each in before.values())
    if node["mode"] != "constant" or varies_before or isinstance(fill, Bounded):
        raise UnprovenLength
    value = stored(fill) if fill and fill.size else constant(node.get("value", 0), x.dtype)
    sides = [side + before.get(k, 0) + after.get(k, 0) for k, side in enumerate(sides_of(x))]

    def make(greatest: Sequence[int]) -> Symbol:
        widths = {k: (int(e[0]), greatest[k] - x.shape[k] - int(e[0])) for k, e in before.items()}
        return pad(filled(x, value), widths, "constant", value)

    return _shaped(make, sides, count)


def _appended(first: Symbol, second: Symbol, axis: int) -> Symbol:
    """Returns the real rows of `first`, followed by those of `second`."""
    for each in (first, second):
        if isinstance(each, Bounded) and each.axis != axis:
            raise UnprovenLength
    lengths = [
        e.length if isinstance(e, Bounded) else constant(e.shape[axis], np.int64) for e in (first, second)
    ]
    whole = concatenate([stored(first), stored(second)], axis)
    if isinstance(first, Bounded):
        rows, end = constant(counting(whole.shape[axis])), stored(first.length)
        later = f.add(f.subtract(rows, end), constant(first.shape[axis], np.int64))
        whole = gather(whole, f.select(f.less(rows, end), rows, later), axis)
    counts = {each.count for each in lengths if isinstance(each, Tabulated)}
    if len(counts) == 1:
        return bounded(whole, axis, tabulated(counts.pop(), table_of(lengths[0]) + table_of(lengths[1])))
    return bounded(whole, axis, counted(f.add(*map(stored, lengths)), whole.shape[axis]))


@_rule("Concat")
def _concat(node: OnnxNode, *parts: Symbol) -> Symbol | Sequence[Symbol | None]:
    axis = shapes.axis_of(parts[0], node.get("axis", 1))
    [varying, *others] = {each.axis for each in parts if isinstance(each, Bounded)}
    if others:
        raise UnprovenLength
    if varying == axis:
        return functools.reduce(functools.partial(_appended, axis=axis), parts)
    return _rows(node, varying, common_length(*parts), *parts)


# Operators that read or write by index.


@elementwise
def _clamp_index(index: Expr, length: Expr) -> Expr:
    return arithmetic.largest(arithmetic.smallest(where(index < 0, index + length, index), length - 1), 0)


def _among_real_rows(indices: Symbol, lengths: Symbol) -> Symbol:
    """Returns the stored `indices`, with the negative ones counted from the true ends of their axes.

    Indices that are not bounded exist even when there are no rows, so they must be constants that are always valid.
    """
    if not isinstance(indices, Bounded):
        known, least = table_of(indices), table_of(lengths).min(-1, keepdims=True)
        if ((known >= least) | (known < -least)).any():
            raise UnprovenLength
    return _clamp_index(f.as_type(stored(indices), np.int64), stored(lengths))


@_rule("Gather")
def _gather(node: OnnxNode, x: Symbol, indices: Symbol) -> Sequence[Symbol | None]:
    axis = shapes.axis_of(x, node["axis"])
    if isinstance(x, Bounded) and x.axis != axis:
        x = _only_bounded(x, indices)
        return _rows(node, x.axis if x.axis < axis else x.axis - x.ndim, x.length, x, indices)
    places = _among_real_rows(indices, x.length) if isinstance(x, Bounded) else indices
    if isinstance(indices, Bounded):
        return _rows(node, axis + indices.axis, indices.length, x, places)
    return _usual(node, x, places)


@_rule("GatherElements")
def _gather_elements(node: OnnxNode, x: Symbol, indices: Symbol) -> Sequence[Symbol | None]:
    places = indices
    indices = _only_bounded(indices)
    if isinstance(x, Bounded) and x.axis != indices.axis:
        raise UnprovenLength
    if indices.axis != shapes.axis_of(x, node["axis"]):
        common_length(x, indices)
    elif isinstance(x, Bounded):
        places = _among_real_rows(indices, x.length)
    return _rows(node, indices.axis, indices.length, x, places)


@_rule("GatherND")
def _gather_nd(node: OnnxNode, x: Symbol, indices: Symbol) -> Sequence[Symbol | None]:
    places = indices
    indices = _only_bounded(indices)
    parts = indices.shape[-1]
    if (
        node.get("batch_dims")
        or indices.axis == indices.ndim - 1
        or (isinstance(x, Bounded) and x.axis >= parts)
    ):
        raise UnprovenLength
    if isinstance(x, Bounded):
        places = _among_real_rows(indices, tabulated(x.length.count, table_of(shape_of(x))[:parts]))
    return _rows(node, indices.axis, indices.length, x, places)


@_rule("ScatterND")
def _scatter_nd(node: OnnxNode, x: Symbol, indices: Symbol, updates: Symbol) -> Sequence[Symbol | None]:
    indices, updates = _only_bounded(indices, x), _only_bounded(updates)
    common_length(indices, updates)
    if indices.axis != updates.axis or indices.axis == indices.ndim - 1:
        raise UnprovenLength
    # An update whose index is outside the tensor is ignored.
    return _usual(node, x, filled(indices, constant(max(x.shape), indices.dtype)), updates)
