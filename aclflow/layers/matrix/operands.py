"""Finds the blocked form of a tensor while a network's layout is being changed, or makes it."""

from __future__ import annotations

import math
from typing import NamedTuple

from ...ir.arithmetic import HALF
from ...ir.expr import FLOAT
from ...ir.network import Shape, Symbol
from ..shapes import reshape
from .conversions import BLOCK, FoldedAxis, FromBlocks, ToBlocks

_LARGE = 1 << 22  # elements


class Blocked(NamedTuple):
    """A blocked tensor, and the number of its channels that are not padding."""

    data: Symbol
    channels: int

    @property
    def sides(self) -> Shape:
        """The numbers of images, channels and pixels."""
        return self.data.shape[1], self.channels, self.data.shape[2]

    @property
    def is_whole(self) -> bool:
        """Whether its last block is full."""
        return self.channels % BLOCK == 0

    def plain(self, shape: Shape) -> Symbol:
        """Returns it in the plain layout. The conversion never runs if all its readers find it with `blocked_form`."""
        return reshape(FromBlocks(self.channels)(self.data), shape)


def sides_of(shape: Shape) -> Shape:
    """Returns the numbers of images, channels and pixels in a plain tensor of two or more axes."""
    return *shape[:2], math.prod(shape[2:])


def unshaped(x: Symbol) -> Symbol:
    """Returns the tensor of which `x` is only a reshaping, or else `x`."""
    while x.step is not None and x.step.layer.views(*x.step.inputs) and x.step.inputs[0].size == x.size:
        x = x.step.inputs[0]
    return x


def blocked_form(x: Symbol, sides: Shape | None = None) -> Blocked | None:
    """Returns the blocked tensor that `x` was converted from, if there is one and it has these `sides`."""
    step = unshaped(x).step
    if step is None or not isinstance(step.layer, FromBlocks):
        return None
    found = Blocked(step.inputs[0], step.layer.channels)
    return found if sides in (None, found.sides) else None


def to_blocks(layer: ToBlocks, x: Symbol, channels: int, channel_stride: int) -> Symbol:
    """Applies `layer` to `x`. If that is a cast of float32, the layer takes over the cast and its overflow check."""
    step = x.step
    if step is None or step.layer.name != "cast" or (step.inputs[0].dtype, x.dtype) != (FLOAT, HALF):
        return layer.of(x, channels, channel_stride)
    blocked = layer.of(step.inputs[0], channels, channel_stride)
    assert blocked.step is not None
    blocked.step.origin = step.origin
    return blocked


def wastes_memory(size: int, channels: int) -> bool:
    """Returns whether a large tensor with so few channels would grow severalfold if they were padded to a block."""
    return size > _LARGE and 2 * channels < BLOCK


class Conversions:
    """Converts the tensors of one network to the blocked layout, each of them only once."""

    def __init__(self) -> None:
        self._made: dict[tuple[Symbol, Shape], Symbol] = {}

    def blocked(self, x: Symbol, sides: Shape) -> Symbol:
        """Returns the blocked form of a tensor that has these numbers of images, channels and pixels."""
        if (found := blocked_form(x, sides)) is not None:
            return found.data
        images, channels, pixels = sides
        if (key := (x, sides)) not in self._made:
            layer = ToBlocks(
                x.dtype, images, channels * pixels, (FoldedAxis(), FoldedAxis(pixels, 1, pixels))
            )
            self._made[key] = to_blocks(layer, x, channels, pixels)
        return self._made[key]

    def broadcasting(self, operands: list[Symbol], shape: Shape) -> list[Symbol] | None:
        """Returns the forms of `operands` that broadcast to the blocked form of `shape`, or None if one has none."""
        sides = [sides_of((1,) * (len(shape) - each.ndim) + each.shape) for each in operands]
        if any(pixels not in (1, math.prod(shape[2:])) for _, _, pixels in sides):
            return None
        if any(each.dtype.itemsize > 4 and each.size > 1 for each in operands):
            return None
        return [
            self.blocked(each, own)
            if own[1] > 1 or own == sides_of(shape)
            else reshape(each, (1, own[0], own[2], 1))
            for each, own in zip(operands, sides, strict=True)
        ]
