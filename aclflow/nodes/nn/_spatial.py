"""Layers that pad, resize and move the pictures of NCHW tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...graph.errors import GraphError, brief
from ...graph.limits import MAX_SIDE
from ...graph.stream import Stream
from ...ir.network import Symbol
from ...layers import blocks, resampling
from ...layers.resizing import COORDINATES, MODES, ROUNDINGS, AxisResize, Resizer, scaled_by
from ..build import checks as check
from ..build.construction import node
from ._arguments import Sides, Weights, alike, each_axis, layer, sides


def _last_axes(x: Symbol, count: int) -> range:
    if count > x.ndim:
        raise GraphError(f"{x} does not have {count} axes")
    return range(x.ndim - count, x.ndim)


@node
def pad(
    s: Stream,
    widths: int | Sequence[Sides],
    *,
    mode: str = "constant",
    value: Weights = 0,
    device: str | None = None,
) -> Stream:
    """Pads the last axes of `s`.

    `widths` has a number or a pair `(before, after)` for each padded axis, or is a single number for both H and W.
    Negative widths crop. `mode` is `"constant"`, `"edge"`, `"reflect"`, `"symmetric"` or `"wrap"`, as in NumPy.
    """
    check.choice("mode", mode, resampling.PAD_MODES)
    listed: Any = widths if isinstance(widths, list | tuple | np.ndarray) else [widths] * 2
    margins = [sides("widths", each, 1 - MAX_SIDE) for each in listed]
    if any(len(each) not in (1, 2) for each in margins):
        raise GraphError(f"widths={brief(widths)} is not valid; use a number or a pair for each axis")

    def define(x: Symbol, value: Symbol) -> Symbol:
        pairs = {
            axis: (each[0], each[-1]) for axis, each in zip(_last_axes(x, len(margins)), margins, strict=True)
        }
        return resampling.pad(x, pairs, mode, alike([x, value])[1])

    return layer(define, s, "anything", device, value=value)


def _resizer(mode: str, coordinates: str, rounding: str, antialias: bool = False) -> Resizer:
    return Resizer(
        check.choice("mode", mode, MODES),
        check.choice("coordinates", coordinates, COORDINATES),
        check.choice("rounding", rounding, ROUNDINGS),
        antialias=antialias,
    )


@node
def resize(
    s: Stream,
    shape: Sides,
    *,
    mode: str = "linear",
    coordinates: str = "half_pixel",
    rounding: str = "round_prefer_floor",
    antialias: bool = False,
    device: str | None = None,
) -> Stream:
    """Resizes the last axes of `s` to `shape`, such as `(height, width)`, like ONNX's Resize.

    - `mode` is `"nearest"`, `"linear"` or `"cubic"`.
    - `coordinates` is `"half_pixel"`, `"half_pixel_symmetric"`, `"pytorch_half_pixel"`, `"align_corners"` or
      `"asymmetric"`.
    - `rounding` applies to `"nearest"`, and is `"round_prefer_floor"`, `"round_prefer_ceil"`, `"floor"` or `"ceil"`.
    """
    resizer, sizes = _resizer(mode, coordinates, rounding, antialias), sides("shape", shape, 1)

    def define(x: Symbol) -> Symbol:
        each = zip(_last_axes(x, len(sizes)), sizes, strict=True)
        return resizer(x, {axis: AxisResize(size, size / x.shape[axis]) for axis, size in each})

    return layer(define, s, "anything" if mode == "nearest" else "numbers", device)


@node
def upsample(s: Stream, factor: Sides, *, mode: str = "nearest", device: str | None = None) -> Stream:
    """Enlarges the axes after N and C by one integer factor, or by one for each axis. `mode` is as for `resize`."""
    resizer, factors = _resizer(mode, "half_pixel", "round_prefer_floor"), sides("factor", factor, 1)

    def define(x: Symbol) -> Symbol:
        if x.ndim < 3:
            raise GraphError(f"it takes a tensor of shape (N, C, H, W), not {x}")
        each = enumerate(each_axis("factor", factors, x), 2)
        return resizer(x, {axis: scaled_by(x.shape[axis], scale) for axis, scale in each})

    return layer(define, s, "anything" if mode == "nearest" else "numbers", device)


@node
def channel_shuffle(s: Stream, groups: int, *, device: str | None = None) -> Stream:
    """Splits the channels into `groups` groups and interleaves them, as in ShuffleNet."""
    groups = check.fixed("groups", groups)
    return layer(lambda x: blocks.shuffle_channels(x, groups), s, "anything", device)


def _depth_move(
    move: Callable[..., Symbol], s: Stream, block: int, channel_first: bool, device: str | None
) -> Stream:
    block = check.fixed("block", block)
    return layer(lambda x: move(x, block, channel_first=channel_first), s, "anything", device)


@node
def space_to_depth(
    s: Stream, block: int, *, channel_first: bool = False, device: str | None = None
) -> Stream:
    """Turns each square of `block` by `block` pixels into one pixel, with `block * block` times as many channels.

    The new channels are ordered by (row, column, channel). With `channel_first`, they are ordered by (channel, row,
    column), as in PyTorch's `pixel_unshuffle`.
    """
    return _depth_move(blocks.space_to_depth, s, block, channel_first, device)


@node
def depth_to_space(
    s: Stream, block: int, *, channel_first: bool = False, device: str | None = None
) -> Stream:
    """Reverses `space_to_depth`."""
    return _depth_move(blocks.depth_to_space, s, block, channel_first, device)


def _batch_move(
    move: Callable[[Symbol, int, int], Symbol], s: Stream, block: Sides, device: str | None
) -> Stream:
    given = sides("block", block, 1)
    if len(given) not in (1, 2):
        raise GraphError(f"block={given} is not valid; use one number, or (rows, columns)")
    return layer(lambda x: move(x, given[0], given[-1]), s, "anything", device)


@node
def space_to_batch(s: Stream, block: Sides, *, device: str | None = None) -> Stream:
    """Spreads the pixels of each block over the batch axis, in the order (row, column, item).

    `block` is the side of a square, or a pair `(rows, columns)`.
    """
    return _batch_move(blocks.space_to_batch, s, block, device)


@node
def batch_to_space(s: Stream, block: Sides, *, device: str | None = None) -> Stream:
    """Reverses `space_to_batch`."""
    return _batch_move(blocks.batch_to_space, s, block, device)
