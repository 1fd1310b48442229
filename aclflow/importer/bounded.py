"""Tensors whose length along one axis depends on the data, such as the result of NonMaxSuppression.

Shapes on a device are fixed, so such a tensor is stored with room for its greatest length, and its true length follows
from a *count* that the device computes. What the spare rows hold is undefined.

A model may compute with that length, for example to pad its boxes to a fixed number. Those small tensors are worked out
beforehand for every value that the count can have. Two lengths are thereby known to be equal if their tables are, and
a value that is the same for every count is a constant.

Neither kind of symbol may be given to a layer. `bounded_rules.py` has the operators that take them.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from ..graph.records import Array
from ..ir.network import Symbol, constant, counting
from ..layers import formulas as f
from ..layers.gathering import gather
from ..layers.shapes import reshape, sliced
from .table import Missing


class UnprovenLength(Missing):
    """Raised for a use of a bounded tensor in which its spare rows might reach a result."""

    def __init__(self) -> None:
        super().__init__("on a length that depends on the data")


@dataclass(eq=False, repr=False, kw_only=True)
class Tabulated(Symbol):
    """A small tensor that is a function of `count`. `table` has a further last axis, for the counts from 0 on."""

    count: Symbol
    table: Array


@dataclass(eq=False, repr=False, kw_only=True)
class Bounded(Symbol):
    """A tensor that is the first `length` rows of `padded` along `axis`. Its `shape` is that of `padded`."""

    padded: Symbol
    axis: int
    length: Tabulated


def varies(symbol: Symbol | None) -> bool:
    return isinstance(symbol, Bounded | Tabulated)


def tabulated(count: Symbol, table: Array) -> Symbol:
    """Returns the tensor that is `table[..., count]`, which is a constant if the count makes no difference."""
    if count.value is not None:
        return constant(table[..., count.value.item()])
    if (table == table[..., :1]).all():
        return constant(table[..., 0])
    return Tabulated(table.shape[:-1], table.dtype, count=count, table=table)


def counted(count: Symbol, most: int) -> Symbol:
    """Returns the length that is equal to `count`, a single integer from 0 to `most`."""
    return tabulated(count, counting(most + 1))


def bounded(padded: Symbol, axis: int, length: Symbol) -> Symbol:
    """Returns the first `length` rows of `padded` along `axis`, as an ordinary tensor if `length` is a constant."""
    most = int(table_of(length).max())
    assert most <= padded.shape[axis]
    if most < padded.shape[axis]:
        padded = sliced(padded, {axis: slice(most)})
    if not isinstance(length, Tabulated):
        return padded
    return Bounded(padded.shape, padded.dtype, padded=padded, axis=axis, length=length)


def table_of(symbol: Symbol) -> Array:
    """Returns the table of a tabulated tensor, or that of a constant, whose one entry broadcasts to every count."""
    if isinstance(symbol, Tabulated):
        return symbol.table
    if symbol.value is None:
        raise UnprovenLength
    return symbol.value[..., None]


def common_count(*symbols: Symbol | None) -> Symbol:
    """Returns the count on which all those of these tensors depend that vary."""
    lengths = (each.length if isinstance(each, Bounded) else each for each in symbols)
    counts = {each.count for each in lengths if isinstance(each, Tabulated)}
    if len(counts) != 1:
        raise UnprovenLength
    return counts.pop()


def common_length(*tensors: Symbol) -> Tabulated:
    """Returns the length of these tensors, which must all be bounded, and as long as each other on every frame."""
    lengths = [each.length for each in tensors if isinstance(each, Bounded)]
    common_count(*lengths)
    if len(lengths) < len(tensors) or any((each.table != lengths[0].table).any() for each in lengths):
        raise UnprovenLength
    return lengths[0]


def sides_of(x: Symbol) -> list[Array]:
    """Returns the table of each side of `x`."""
    sides = [np.array([side], np.int64) for side in x.shape]
    if isinstance(x, Bounded):
        sides[x.axis] = x.length.table
    return sides


def shape_of(x: Symbol, dtype: npt.DTypeLike = np.int64) -> Symbol:
    if not isinstance(x, Bounded):
        return constant(x.shape, dtype)
    return tabulated(x.length.count, np.array(np.broadcast_arrays(*sides_of(x)), dtype))


def stored(symbol: Symbol) -> Symbol:
    """Returns the ordinary tensor that holds `symbol` on a device, with any spare rows."""
    if isinstance(symbol, Bounded):
        return symbol.padded
    if not isinstance(symbol, Tabulated):
        return symbol
    if not isinstance(made := symbol.derived.get("stored"), Symbol):
        made = symbol.derived["stored"] = gather(constant(symbol.table), symbol.count, -1)
    return made


def filled(x: Symbol, fill: Symbol) -> Symbol:
    """Returns the tensor that stores `x`, with the single number `fill` in any spare rows."""
    if not isinstance(x, Bounded):
        return stored(x)
    rows = constant(counting(x.shape[x.axis]).reshape(-1, *[1] * (x.ndim - 1 - x.axis)))
    return f.select(f.less(rows, stored(x.length)), x.padded, reshape(fill, ()))


def either(condition: Symbol, if_true: Symbol, if_false: Symbol) -> Symbol:
    """Returns the result of an If of which one branch gives no rows, as guards against an empty list of boxes do."""
    is_empty, empty, other = stored(condition), if_true, if_false
    if isinstance(empty, Bounded):
        is_empty, empty, other = f.logical_not(is_empty), other, empty
    if not isinstance(other, Bounded) or varies(empty):
        raise UnprovenLength
    axis = other.axis
    if (empty.shape, empty.dtype) != ((*other.shape[:axis], 0, *other.shape[axis + 1 :]), other.dtype):
        raise UnprovenLength
    count = f.select(reshape(is_empty, ()), constant(0, np.int64), stored(other.length))
    return bounded(other.padded, axis, counted(count, other.shape[axis]))
