"""Pooling and reductions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ...graph.errors import GraphError
from ...graph.limits import MAX_SIDE
from ...graph.stream import Stream
from ...ir.network import Symbol
from ...layers import reductions
from ...layers.formulas import as_type
from ...layers.pooling import Window, norm_pool, pool
from ..build import checks as check
from ..build.construction import node
from ._arguments import Sides, each_axis, layer, sides, signed


def _spatial(x: Symbol) -> range:
    if x.ndim < 3:
        raise GraphError(f"it takes a tensor of shape (N, C, H, W), not {x}")
    return range(2, x.ndim)


def _pooling(
    apply: Callable[..., Symbol], size: Sides, stride: Sides | None, padding: Sides | str, dilation: Sides
) -> Callable[[Symbol], Symbol]:
    given = {"size": size, "stride": size if stride is None else stride, "dilation": dilation}
    checked = {name: sides(name, value, 1) for name, value in given.items()}
    same = isinstance(padding, str) and check.choice("padding", padding, ("same", "valid")) == "same"
    amounts = (0,) if isinstance(padding, str) else sides("padding", padding, 0)

    def define(x: Symbol) -> Symbol:
        rank = len(_spatial(x))
        pads = amounts if len(amounts) == 2 * rank else 2 * each_axis("padding", amounts, x)
        columns = [each_axis(name, values, x) for name, values in checked.items()]
        windows = list(map(Window, *columns, pads[:rank], pads[rank:]))
        if any(max(window.before, window.after) >= window.extent for window in windows):
            raise GraphError(f"padding={padding} is not valid; it must be less than the window's size")
        return apply(x, windows=list(map(Window.keeping, windows, x.shape[2:])) if same else windows)

    return define


@node
def max_pool(
    s: Stream,
    size: Sides,
    *,
    stride: Sides | None = None,
    padding: Sides | str = 0,
    dilation: Sides = 1,
    ceil: bool = False,
    device: str | None = None,
) -> Stream:
    """Computes the maximum of each window of `size`, over the one to three axes after N and C.

    `stride` defaults to `size`, and `padding` is the same as for `convolution`. With `ceil`, the last window may extend
    past the edge. A window may have at most 16,384 elements, unless it covers the whole image.
    """
    apply = partial(pool, kind="max", ceil=ceil)
    return layer(_pooling(apply, size, stride, padding, dilation), s, "numbers", device)


@node
def max_pool_indices(
    s: Stream,
    size: Sides,
    *,
    stride: Sides | None = None,
    padding: Sides | str = 0,
    dilation: Sides = 1,
    ceil: bool = False,
    device: str | None = None,
) -> Stream:
    """Returns the int64 position in `s` of each result of `max_pool`, for use with `max_unpool`.

    If several values are equal, the first is used. As in ONNX, a position is an index into the whole flattened tensor,
    and does not restart with each channel.

    The arguments are the same as for `max_pool`.
    """
    apply = partial(pool, kind="argmax", ceil=ceil)
    return layer(_pooling(apply, size, stride, padding, dilation), s, "numbers", device)


@node
def average_pool(
    s: Stream,
    size: Sides,
    *,
    stride: Sides | None = None,
    padding: Sides | str = 0,
    dilation: Sides = 1,
    ceil: bool = False,
    count_padding: bool = False,
    device: str | None = None,
) -> Stream:
    """Computes the mean of each window, with the arguments of `max_pool`. `count_padding` counts padding as zeros."""
    apply = partial(pool, kind="average", ceil=ceil, counts_padding=count_padding)
    return layer(_pooling(apply, size, stride, padding, dilation), s, "numbers", device)


@node
def lp_pool(
    s: Stream,
    size: Sides,
    *,
    p: float = 2,
    stride: Sides | None = None,
    padding: Sides | str = 0,
    dilation: Sides = 1,
    ceil: bool = False,
    device: str | None = None,
) -> Stream:
    """Computes `sum(abs(s) ** p) ** (1 / p)` over each window, with the arguments of `max_pool`. The default is L2."""
    apply = partial(norm_pool, power=check.positive("p", p), ceil=ceil)
    return layer(_pooling(apply, size, stride, padding, dilation), s, "floats", device)


def _global(kind: str, s: Stream, device: str | None) -> Stream:
    return layer(
        lambda x: pool(x, kind, [Window(x.shape[axis]) for axis in _spatial(x)]), s, "numbers", device
    )


@node
def global_average_pool(s: Stream, *, device: str | None = None) -> Stream:
    """Computes the mean of each channel. The result has the shape `(N, C, 1, 1)`."""
    return _global("average", s, device)


@node
def global_max_pool(s: Stream, *, device: str | None = None) -> Stream:
    """Computes the maximum of each channel. The result has the shape `(N, C, 1, 1)`."""
    return _global("max", s, device)


@node
def reduce(
    s: Stream, kind: str, *, axis: Sides | None = None, keepdims: bool = False, device: str | None = None
) -> Stream:
    """Reduces `s` along `axis`, which may be one axis or several, and defaults to all of them.

    `kind` is `"sum"`, `"mean"`, `"product"`, `"max"`, `"min"`, `"sum_square"`, `"l1"`, `"l2"`, `"log_sum"` or
    `"log_sum_exp"`. As in NumPy, sums, products and norms of integers are int64, so they do not overflow at the width
    of `s`. All other results have the type of `s`.

    With `keepdims`, each reduced axis stays in the result with length 1. `argmax` and `argmin` accept it too.
    """
    check.choice("kind", kind, reductions.KINDS)
    axes = None if axis is None else sides("axis", axis, 1 - MAX_SIDE)

    def define(x: Symbol) -> Symbol:
        if x.dtype.kind in "iu" and kind in ("sum", "product", "sum_square", "l1", "l2"):
            x = as_type(x, "int64")
        return reductions.reduce(x, kind, range(x.ndim) if axes is None else axes, keepdims=keepdims)

    return layer(define, s, "anything" if kind in ("max", "min") else "numbers", device)


def _place(kind: str, s: Stream, axis: int, keepdims: bool, device: str | None) -> Stream:
    find = partial(reductions.place_of, kind=kind, axis=signed("axis", axis), keepdims=keepdims)
    return layer(find, s, "anything", device)


@node
def argmax(s: Stream, *, axis: int = -1, keepdims: bool = False, device: str | None = None) -> Stream:
    """Returns the int64 index of the largest value along `axis`. The first index wins a tie."""
    return _place("max", s, axis, keepdims, device)


@node
def argmin(s: Stream, *, axis: int = -1, keepdims: bool = False, device: str | None = None) -> Stream:
    """Returns the int64 index of the smallest value along `axis`. The first index wins a tie."""
    return _place("min", s, axis, keepdims, device)
