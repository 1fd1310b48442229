"""Layers that read or write by computed indices."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy.typing as npt

from ...graph.errors import GraphError, brief
from ...graph.stream import Stream
from ...ir.network import Symbol
from ...layers import gathering, scattering
from ...layers.formulas import as_type, negative
from ...layers.shapes import expand
from ..build import checks as check
from ..build.construction import node
from ..build.network import network, tensor
from ._arguments import Weights, alike, holding, sides, signed
from ._elementwise import element_type


@node
def gather_nd(s: Weights, indices: Weights, *, batch_axes: int = 0, device: str | None = None) -> Stream:
    """Reads the parts of `s` at `indices`. The last axis of `indices` has an index for each leading axis of `s`.

    For example, indices of shape `(K, 2)` into a tensor of shape `(H, W, C)` produce the shape `(K, C)`. The first
    `batch_axes` axes are shared by `s` and `indices`, and are not indexed. Negative indices count from the end. Indices
    that come from a stream are clamped to their axes.
    """
    define = partial(gathering.gather_nd, batch_axes=check.fixed("batch_axes", batch_axes, 0))
    return network(define, tensor("s", s), tensor("indices", indices), device=device)


def _scatter(
    write: Callable[..., Symbol],
    shape_of_updates: Callable[[Symbol, Symbol], Sequence[int]],
    operands: tuple[Weights, Weights, Weights],
    reduction: str,
    device: str | None,
) -> Stream:
    check.choice("reduction", reduction, (*scattering.REDUCTIONS, "subtract"))

    def define(x: Symbol, indices: Symbol, updates: Symbol) -> Symbol:
        x, updates = alike([x, updates])
        if not updates.ndim:
            updates = expand(updates, shape_of_updates(x, indices))
        if reduction == "subtract":
            return write(x, indices, negative(holding(updates, "numbers")), reduction="sum")
        return write(x, indices, updates, reduction=reduction)

    s, indices, updates = operands
    given = tensor("s", s, exact=True), tensor("indices", indices), tensor("updates", updates, exact=True)
    return network(define, *given, device=device)


@node
def scatter(
    s: Weights,
    indices: Weights,
    updates: Weights,
    *,
    axis: int = 0,
    reduction: str = "replace",
    device: str | None = None,
) -> Stream:
    """Returns a copy of `s` with `updates` written into it, like PyTorch's `scatter` and ONNX's ScatterElements.

    Each update is written at its own position, except that `indices` supplies its index along `axis`. `indices` must
    have as many axes as `s`. `updates` has the shape of `indices`, or is a single number. `reduction` and the rules for
    indices are the same as for `scatter_nd`.
    """
    write = partial(scattering.scatter_elements, axis=signed("axis", axis))
    return _scatter(write, lambda _, places: places.shape, (s, indices, updates), reduction, device)


@node
def scatter_nd(
    s: Weights, indices: Weights, updates: Weights, *, reduction: str = "replace", device: str | None = None
) -> Stream:
    """Returns a copy of `s` with `updates` written where `gather_nd(s, indices)` would read. This is ACL's Scatter.

    `updates` has the shape that `gather_nd` would return, or is a single number. `reduction` says how an update is
    combined with the existing value: "replace", "sum", "subtract", "product", "max", "min" or "mean".

    If an index is repeated, "replace" keeps the last update, and sums are the same on every run. Negative indices count
    from the end. An index that comes from a stream and is outside `s` is ignored.
    """

    def shape_of_updates(x: Symbol, places: Symbol) -> Sequence[int]:
        return *places.shape[:-1], *x.shape[len(gathering.checked_parts(x, places, 0)) :]

    return _scatter(scattering.scatter_nd, shape_of_updates, (s, indices, updates), reduction, device)


@node
def one_hot(
    s: Stream, depth: int, *, axis: int = -1, dtype: npt.DTypeLike = "float32", device: str | None = None
) -> Stream:
    """Encodes the indices `s` along a new `axis` of length `depth`, with a one at each index and zeros elsewhere.

    Negative indices count from the end. An index that is out of range produces only zeros.
    """
    depth, axis, kind = check.fixed("depth", depth), signed("axis", axis), element_type(dtype)
    return network(
        lambda x: as_type(gathering.one_hot(holding(x, "integers"), depth, axis), kind),
        check.stream(s),
        device=device,
    )


@node
def max_unpool(s: Stream, indices: Weights, size: Sequence[int], *, device: str | None = None) -> Stream:
    """Puts the results of `max_pool` back at the positions from `max_pool_indices`, with zeros elsewhere.

    `size` is the lengths of the axes after N and C before pooling, such as `(height, width)`.
    """
    lengths = sides("size", size, 1)

    def define(x: Symbol, places: Symbol) -> Symbol:
        if len(lengths) != x.ndim - 2:
            raise GraphError(
                f"size={brief(size)} is not valid; give a length for each axis of {x} after N and C"
            )
        return scattering.max_unpool(x, places, (*x.shape[:2], *lengths))

    return network(define, check.stream(s), tensor("indices", indices), device=device)
