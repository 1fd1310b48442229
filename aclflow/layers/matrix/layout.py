"""Chooses the layout of each tensor of a network for a device with matrix units.

A convolution that the units compute reads and writes blocked tensors. The layers between convolutions keep to that
layout where they can, so that conversions remain only at the network's edges.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ...graph.limits import TooLarge
from ...ir.network import Application, Symbol
from ..convolution import Convolution
from ..convolution_phases import Interleave
from ..joining import Concatenate, concatenate
from ..matmul import Matmul
from ..pointwise import Pointwise
from ..pooling import Pooling
from ..reductions import Reduce
from ..resampling import Resample
from ..shapes import Rearrange, around, reshape, sliced
from .conversions import BLOCK, blocks_for
from .convolutions import tiled_convolution
from .matmuls import tiled_matmul
from .operands import Blocked, Conversions, blocked_form, sides_of, unshaped
from .pooling import blocked_pooling

_TYPES = tuple(map(np.dtype, ("float16", "int8", "uint8")))


class BlockedLayout:
    """The rule that rewrites one network. Each result is in the plain layout, by a conversion that readers may skip."""

    def __init__(self) -> None:
        self._conversions = Conversions()

    def __call__(self, step: Application, renamed: Callable[[Symbol], Symbol]) -> list[Symbol] | None:
        try:
            return self._rewritten(step, list(map(renamed, step.inputs)))
        except TooLarge:  # Padding has taken a tensor past the limit, so the step stays as it is.
            return None

    def _rewritten(self, step: Application, inputs: list[Symbol]) -> list[Symbol] | None:
        output = step.outputs[0]
        result: Symbol | Blocked | None = None
        match layer := step.layer:
            case Convolution() if all(each.dtype in _TYPES for each in inputs[:2]):
                result = tiled_convolution(layer, inputs, self._conversions)
            case Matmul() if all(each.dtype in _TYPES for each in inputs[:2]):
                result = tiled_matmul(layer, inputs)
            case Pointwise() if output.ndim > 1 and output.dtype.itemsize <= 4:
                result = self._pointwise(layer, inputs, output)
            case Interleave() if output.dtype.itemsize <= 4:
                result = self._interleaved(layer, inputs)
            case Concatenate(dtype=None):
                result = _concatenated(layer, inputs)
            case Rearrange() if x := blocked_form(inputs[0]):
                result = _channel_range(layer, x)
            case Pooling() if x := blocked_form(inputs[0], sides_of(inputs[0].shape)):
                result = blocked_pooling(layer, x, inputs[0].shape[2:])
            case Resample() | Reduce() if x := blocked_form(inputs[0]):
                result = _for_each_channel(layer, x, inputs)
        if isinstance(result, Blocked):
            result = result.plain(output.shape)
        return None if result is None else [result]

    def _pointwise(self, layer: Pointwise, inputs: list[Symbol], output: Symbol) -> Blocked | None:
        # A last block that is not full stays out, since the layer could make infinities of its zeros.
        sides = sides_of(output.shape)
        if sides[1] % BLOCK or not any(blocked_form(each, sides) for each in inputs):
            return None
        operands = self._conversions.broadcasting(inputs, output.shape)
        return None if operands is None else Blocked(layer(*operands), sides[1])

    def _interleaved(self, layer: Interleave, inputs: list[Symbol]) -> Blocked | None:
        """Interleaves whole blocks. A block of one image takes the place of a filter, and its channels are `inner`."""
        step = unshaped(inputs[0]).step
        parts = step.inputs if step and step.layer == Concatenate(0) else inputs[:1]
        found = [each.data for each in map(blocked_form, parts) if each]
        images, channels, *sides = layer.shape
        if layer.filters % BLOCK or len(found) < len(parts):
            return None
        if (extras := self._conversions.broadcasting(inputs[1:], layer.shape)) is None:
            return None
        shape = channels // BLOCK, images, math.prod(sides), BLOCK
        groups, filters = layer.groups // images, layer.filters // BLOCK * images
        blocked = replace(layer, shape=shape, groups=groups, filters=filters, inner=BLOCK)
        return Blocked(
            blocked(concatenate([reshape(each, (each.size,)) for each in found], 0), *extras), channels
        )


def _concatenated(layer: Concatenate, inputs: Sequence[Symbol]) -> Blocked | None:
    sides = [around(each.shape, layer.axis) for each in inputs]
    found = [blocked_form(each, own) for each, own in zip(inputs, sides, strict=True)]
    if not all(found) or any(channels % BLOCK for _, channels, _ in sides[:-1]):
        return None
    return Blocked(
        concatenate([each.data for each in found if each], 0), sum(channels for _, channels, _ in sides)
    )


def _channel_range(view: Rearrange, x: Blocked) -> Blocked | None:
    """Returns the view as a part of `x`, if it is a range of whole blocks."""
    images, channels, pixels = x.sides
    length = view.axes[-1][0] if view.axes else 1
    if view.axes != (*[(images, channels * pixels)] * (images > 1), (length, 1)):
        return None
    first, count = view.start // pixels, length // pixels
    if view.start % (BLOCK * pixels) or length % pixels or (count % BLOCK and first + count != channels):
        return None
    return Blocked(sliced(x.data, {0: slice(first // BLOCK, blocks_for(first + count))}), count)


def _for_each_channel(layer: Resample | Reduce, x: Blocked, inputs: Sequence[Symbol]) -> Blocked | None:
    """Applies a layer for tensors of the shape (outer, ..., inner), if `outer` counts the channels of the images."""
    (outer, *sides, inner), (blocks, images, pixels, _) = inputs[0].shape, x.data.shape
    if (
        (outer, inner) != (images * x.channels, 1)
        or not x.is_whole
        or (isinstance(layer, Reduce) and layer.place)
    ):
        return None
    result = layer(reshape(x.data, (blocks * images, *sides, BLOCK)), *inputs[1:])
    return Blocked(reshape(result, (blocks, images, result.size * pixels // x.data.size, BLOCK)), x.channels)
