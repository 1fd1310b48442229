"""Layers that cut, join and reorder tensors."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Sequence
from numbers import Integral

from ...graph.errors import GraphError, brief
from ...graph.limits import MAX_SIDE
from ...graph.stream import Stream
from ...ir.network import Symbol
from ...layers import gathering, joining, shapes
from ..build import checks as check
from ..build.construction import node
from ..build.network import network, network_many, tensor
from ._arguments import Sides, Weights, alike, layer, sides, signed

_MOST_PARTS = 4096


@node
def reshape(s: Stream, shape: Sides, *, device: str | None = None) -> Stream:
    """Returns the same elements in another shape. One length may be -1, and is then inferred."""
    asked = sides("shape", shape, -1)
    if asked.count(-1) > 1 or 0 in asked:
        raise GraphError(f"shape={asked} is not valid; use sides above 0, and at most one -1")

    def define(x: Symbol) -> Symbol:
        if x.size % math.prod(asked):
            raise GraphError(f"{x} cannot be reshaped to {asked}")
        return shapes.reshape(x, (x.size // -math.prod(asked) if side < 0 else side for side in asked))

    return layer(define, s, "anything", device)


@node
def flatten(s: Stream, *, axis: int = 1, device: str | None = None) -> Stream:
    """Merges `axis` and all later axes into one."""
    axis = signed("axis", axis)

    def define(x: Symbol) -> Symbol:
        first = shapes.axis_of(x, axis)
        return shapes.reshape(x, (*x.shape[:first], math.prod(x.shape[first:])))

    return layer(define, s, "anything", device)


@node
def permute(s: Stream, order: Sequence[int], *, device: str | None = None) -> Stream:
    """Reorders the axes of `s`. For example, the order `(0, 2, 3, 1)` converts NCHW to NHWC."""
    axes = sides("order", order, 1 - MAX_SIDE)
    return layer(lambda x: shapes.transpose(x, axes), s, "anything", device)


@node
def expand(s: Stream, shape: Sides, *, device: str | None = None) -> Stream:
    """Broadcasts `s` with `shape`."""
    whole = sides("shape", shape, 1)
    return layer(lambda x: shapes.expand(x, whole), s, "anything", device)


@node
def tile(s: Stream, repeats: Sides, *, device: str | None = None) -> Stream:
    """Repeats `s` along its last axes. `repeats` has a count for each of those axes."""
    counts = sides("repeats", repeats, 1)
    return layer(lambda x: shapes.tile(x, (1,) * (x.ndim - len(counts)) + counts), s, "anything", device)


def _is_index(item: object) -> bool:
    if isinstance(item, builtins.slice):
        return all(each is None or isinstance(each, Integral) for each in (item.start, item.stop, item.step))
    return item is None or item is ... or (isinstance(item, Integral) and not isinstance(item, bool))


@node
def slice(s: Stream, index: object, *, device: str | None = None) -> Stream:
    """Computes `s[index]` with NumPy's basic indexing, as in `slice(s, np.s_[:, 1:3, ..., ::-2])`."""
    items = index if isinstance(index, tuple) else (index,)
    if not all(map(_is_index, items)) or items.count(...) > 1:
        raise GraphError(
            f"index={brief(index)} is not valid; use slices, whole numbers, None and one ..., as in "
            "np.s_[:, 1:3]. nn.gather takes arrays of indices"
        )
    return layer(lambda x: shapes.indexed(x, items), s, "anything", device)


@node
def split(s: Stream, parts: Sides, *, axis: int = 1, device: str | None = None) -> tuple[Stream, ...]:
    """Splits `s` along `axis`. `parts` is a number of equal parts, or a list of their sizes."""
    axis, sizes, equal = signed("axis", axis), sides("parts", parts, 1), isinstance(parts, Integral)
    count = check.fixed("the number of parts", sizes[0] if equal else len(sizes), 1, _MOST_PARTS)

    def define(x: Symbol) -> list[Symbol]:
        side = x.shape[shapes.axis_of(x, axis)]
        if equal and side % count:
            raise GraphError(f"axis {axis} of {x} does not make {count} equal parts; list their sizes")
        return shapes.split(x, [side // count] * count if equal else sizes, axis)

    return network_many(define, check.stream(s), count=count, device=device)


def _joined(
    join: Callable[[Sequence[Symbol], int], Symbol], parts: Sequence[Weights], axis: int, device: str | None
) -> Stream:
    if not isinstance(parts, list | tuple):
        raise GraphError(f"parts must be a list of streams and arrays, not {brief(parts)}")
    axis, operands = signed("axis", axis), [tensor("each part", each, exact=True) for each in parts]
    return network(lambda *symbols: join(alike(symbols), axis), *operands, device=device)


@node
def concatenate(parts: Sequence[Weights], *, axis: int = 1, device: str | None = None) -> Stream:
    """Joins the tensors in the list `parts` along `axis`."""
    return _joined(joining.concatenate, parts, axis, device)


@node
def stack(parts: Sequence[Weights], *, axis: int = 0, device: str | None = None) -> Stream:
    """Stacks the tensors in the list `parts` along a new axis."""
    return _joined(joining.stack, parts, axis, device)


@node
def gather(s: Weights, indices: Weights, *, axis: int = 0, device: str | None = None) -> Stream:
    """Takes the slices of `s` at `indices` along `axis`, like `np.take`. `s` may be a constant table.

    An index that is out of range raises an error if it is in an array. If it comes from a stream, it is clamped.
    """
    axis, operands = signed("axis", axis), (tensor("s", s), tensor("indices", indices))
    return network(lambda x, places: gathering.gather(x, places, axis), *operands, device=device)
