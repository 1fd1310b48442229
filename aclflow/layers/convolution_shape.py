"""The geometry of a convolution: which inputs each output reads. It also has the NumPy implementation."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..graph.errors import GraphError
from ..graph.limits import MAX_SIDE, TooLarge, check_size
from ..graph.records import Array
from ..ir.network import Shape, Symbol, constant

_COLUMN_BYTES = 1 << 25


class ConvolutionAxis(NamedTuple):
    """One spatial axis of a convolution.

    `side` is the length of the input and `made` that of the output. `taps` is the filter's size, and `pad` is the
    padding at the start.
    """

    side: int = 1
    made: int = 1
    taps: int = 1
    stride: int = 1
    pad: int = 0
    dilation: int = 1

    @property
    def reach(self) -> int:
        """The length of input that one window spans, with its dilation."""
        return (self.taps - 1) * self.dilation + 1


@dataclass(frozen=True)
class ConvolutionGeometry:
    """The sizes of a convolution of a batch of `images`.

    Each of its `groups` has `channels` input channels and `filters` output channels.
    """

    images: int
    groups: int
    channels: int
    filters: int
    axes: tuple[ConvolutionAxis, ...]

    @property
    def shape(self) -> Shape:
        return (self.images, self.groups * self.filters, *(axis.made for axis in self.axes))

    @property
    def three_axes(self) -> tuple[ConvolutionAxis, ...]:
        """The axes as depth, height and width, where the missing ones have length 1."""
        return (ConvolutionAxis(),) * (3 - len(self.axes)) + self.axes

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def volume(self) -> int:
        """The number of elements in one channel of the input."""
        return math.prod(axis.side for axis in self.axes)

    @property
    def made_volume(self) -> int:
        """The number of elements in one channel of the output."""
        return math.prod(axis.made for axis in self.axes)

    @property
    def covered(self) -> Shape:
        """The shape of the region that the windows cover, including the padding."""
        return tuple((a.made - 1) * a.stride + a.reach for a in self.axes)

    @cached_property
    def tap_table(self) -> Symbol:
        """A constant with two integers for each channel and tap of a filter.

        The first is the tap's offset in the input from the window's origin. The second has one bit set for each
        axis, which marks the tap's position on that axis.
        """
        shifts, needs = np.arange(self.channels), np.zeros(self.channels, int)
        for axis in self.three_axes:
            taps = np.arange(axis.taps)
            shifts = np.add.outer(shifts * axis.side, taps * axis.dilation)
            needs = np.add.outer(needs << axis.taps, 1 << taps[::-1])
        return constant(np.stack([shifts, needs], axis=-1), np.int32)

    def matrices(self, weights: Array) -> Array:
        """Returns the weights with the axes (group, filter, channel, tap)."""
        return weights.reshape(self.groups, self.filters, self.channels, self.taps)

    def convolve(self, x: Array, weights: Array) -> Array:
        padded, matrices = self._padded(x), self.matrices(weights)
        windows = [
            padded[:, :, *map(_reads, self.axes, tap)]
            for tap in np.ndindex(*(axis.taps for axis in self.axes))
        ]
        at_once = max(1, _COLUMN_BYTES // windows[0].nbytes)
        total = None
        for first in range(0, self.taps, at_once):
            some = windows[first : first + at_once]
            columns = np.stack(some, axis=2) if len(some) > 1 else some[0]
            part = matrices[..., first : first + at_once].reshape(self.groups, self.filters, -1) @ (
                columns.reshape(self.images, self.groups, -1, self.made_volume)
            )
            total = part if total is None else np.add(total, part, out=total)
        return np.reshape(np.asarray(total), self.shape)

    def _padded(self, x: Array) -> Array:
        """Returns the region that the windows cover, padded with zeros."""
        sides, targets, sources = self.covered, [], []
        for axis, side in zip(self.axes, sides, strict=True):
            first = max(0, -axis.pad)
            end = max(first, min(axis.side, side - axis.pad))
            sources.append(slice(first, end))
            targets.append(slice(axis.pad + first, axis.pad + end))
        if all(each == slice(0, side) for each, side in zip(targets, sides, strict=True)):
            return x[:, :, *sources]
        padded = np.zeros((*x.shape[:2], *sides), x.dtype)
        padded[:, :, *targets] = x[:, :, *sources]
        return padded


def _reads(axis: ConvolutionAxis, tap: int) -> slice:
    return slice(tap * axis.dilation, tap * axis.dilation + (axis.made - 1) * axis.stride + 1, axis.stride)


def geometry(
    x: Shape,
    weights: Shape,
    strides: Shape,
    pads: Shape,
    dilations: Shape,
    groups: int,
    *,
    transposed: bool = False,
) -> ConvolutionGeometry:
    """Returns the geometry for an input of shape `x`, or raises a `GraphError` if the arguments do not agree.

    `pads` lists the padding at the start of each axis, and then that at the end of each. If it is `transposed`, only
    the sizes are of use: see `convolution_phases.py`.
    """
    rank = len(x) - 2
    if not 1 <= rank <= 3 or len(weights) != len(x):
        raise GraphError(
            f"it takes an input (N, C, ...) and weights that both have 3, 4 or 5 axes, not shapes {x} and {weights}"
        )
    for name, values, count in (
        ("strides", strides, rank),
        ("dilations", dilations, rank),
        ("pads", pads, 2 * rank),
    ):
        if len(values) != count or (name != "pads" and min(values) < 1):
            least = "" if name == "pads" else " of at least 1"
            raise GraphError(f"{name}={values} is not valid for shape {x}; use {count} numbers{least}")
        if max(map(abs, values)) >= MAX_SIDE:
            raise TooLarge(f"{name}={values} is too large; each must be under {MAX_SIDE:,}")
    if groups < 1 or weights[0] % groups or 0 in weights[2:]:
        raise GraphError(f"weights of shape {weights} cannot be split into {groups} groups of filters")
    channels, filters = (
        (weights[0] // groups, weights[1]) if transposed else (weights[1], weights[0] // groups)
    )
    if x[1] != groups * channels:
        raise GraphError(
            f"weights of shape {weights} with groups={groups} take {groups * channels} channels, "
            f"but the input of shape {x} has {x[1]}"
        )
    axes = []
    for number, side in enumerate(x[2:]):
        axis = ConvolutionAxis(side, 0, weights[2 + number], strides[number], pads[number], dilations[number])
        spare = pads[number] + pads[rank + number] - axis.reach
        made = (side - 1) * axis.stride - spare if transposed else (side + spare) // axis.stride + 1
        if made < 1:
            raise GraphError(
                f"the input of shape {x} is too small for a window of {weights[2:]} "
                f"with dilations {dilations} and padding {pads}"
            )
        axes.append(axis._replace(made=made))
    found = ConvolutionGeometry(x[0], groups, channels, filters, tuple(axes))
    check_size(found.shape if transposed else (*x[:2], *found.covered), np.dtype(np.uint8))
    return found
