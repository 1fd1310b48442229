"""The layouts in which matrix units read their operands, and the layers that convert to and from them.

A *blocked* tensor has the shape (blocks, images, pixels, 16), where a block is 16 consecutive channels. The channels
that fill the last block are zeros. With the blocks outermost, a range of channels is contiguous however many images
there are, so splitting and concatenating channels copies nothing.

*Fragments* are weights in the order in which the lanes of a warp load them: (matrices, steps, tiles, lanes, 8).
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...compiler.dialect import kernel_source
from ...compiler.network.work import each_element
from ...graph.records import Array, DType
from ...ir.network import Layer, Mover, Shape, Symbol, Work, constant
from ...ir.routine import Launch
from .tiles import TILES

BLOCK = 16
_TILE_NUMBERS = BLOCK * BLOCK
# A warp at the last filters loads whole tiles beyond them. It stores nothing from those, but the memory must exist.
_SPARE_NUMBERS = (max(each.filter_tiles for each in TILES) - 1) * _TILE_NUMBERS
_ABSENT = 1 << 30  # a row beyond every tensor


def blocks_for(channels: int) -> int:
    return -(-channels // BLOCK)


class FoldedAxis(NamedTuple):
    """A spatial axis of `side` elements that are `stride` apart.

    Output `i` of `made` takes the `fold` elements from `i * fold - pad` on, as further channels.
    """

    side: int = 1
    stride: int = 0
    made: int = 1
    fold: int = 1
    pad: int = 0


def block_launches(entry: str, work: Work, size: int, scalars: Mapping[str, int]) -> list[Launch]:
    """Returns the launch of `entry` in `kernels/nn_blocks.kernel`, with `size` items for each frame."""
    output = work.outputs[0]
    constants = {
        "PTX": int(work.target.matrix_units == "ptx"),
        "HALVES": int(output.dtype == np.float16 and output.start % 8 == 0),
    }
    return [each_element(kernel_source("nn_blocks"), entry, work, size, scalars=scalars, constants=constants)]


@dataclass(frozen=True)
class ToBlocks(Mover):
    """Copies a strided view of its first input to a blocked tensor of `dtype`. The second input is `table`'s."""

    dtype: DType
    images: int
    image_stride: int
    axes: tuple[FoldedAxis, FoldedAxis]
    start: int = 0

    def of(self, x: Symbol, channels: int, channel_stride: int) -> Symbol:
        """Returns the blocked form of `x`. The pixels that are folded into one channel become adjacent channels."""
        high, wide = self.axes
        channel, row, column = np.indices((channels, high.fold, wide.fold)).reshape(3, -1)
        table = np.full((BLOCK * blocks_for(len(channel)), 4), (0, _ABSENT, 0, 0), np.int32)
        offset = channel * channel_stride + row * high.stride + column * wide.stride
        table[: len(channel), :3] = np.stack([offset, row, column], axis=1)
        return self(x, constant(table))

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        pixels = self.axes[0].made * self.axes[1].made
        return [((inputs[1].shape[0] // BLOCK, self.images, pixels, BLOCK), self.dtype)]

    def numpy(self, *inputs: Array) -> Array:
        (x, table), (high, wide) = inputs, self.axes
        offset, row, column, _ = table.T.reshape(4, -1, 1, 1, 1, BLOCK)
        image, y, x_ = (each[..., None] for each in np.ogrid[: self.images, : high.made, : wide.made])
        y, x_ = y * high.fold - high.pad, x_ * wide.fold - wide.pad
        inside = (y + row >= 0) & (y + row < high.side) & (x_ + column >= 0) & (x_ + column < wide.side)
        places = self.start + image * self.image_stride + y * high.stride + x_ * wide.stride + offset
        return np.asarray(np.where(inside, x.reshape(-1).take(places, mode="clip"), x.dtype.type(0)))

    def launches(self, work: Work) -> Sequence[Launch]:
        scalars = {"start": self.start, "images": self.images, "image_stride": self.image_stride}
        scalars |= {"row_stride": self.axes[0].stride, "column_stride": self.axes[1].stride}
        for name, axis in zip("hw", self.axes, strict=True):
            scalars |= {f"{field}_{name}": value for field, value in axis._asdict().items()}
        return block_launches("to_blocks", work, work.outputs[0].symbol.size // 8, scalars)


@dataclass(frozen=True)
class FromBlocks(Mover):
    """Copies a blocked tensor to one of the shape (images, channels, pixels)."""

    channels: int

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        _, images, pixels, _ = inputs[0].shape
        return [((images, self.channels, pixels), inputs[0].dtype)]

    def numpy(self, *inputs: Array) -> Array:
        _, images, pixels, _ = inputs[0].shape
        return inputs[0].transpose(1, 0, 3, 2).reshape(images, -1, pixels)[:, : self.channels]

    def launches(self, work: Work) -> Sequence[Launch]:
        scalars = dict(zip(("images", "channels", "pixels"), work.outputs[0].shape, strict=True))
        return block_launches("from_blocks", work, work.inputs[0].symbol.size // BLOCK, scalars)


def fragments(weights: Array) -> Array:
    """Returns the fragments of weights with the axes (matrix, filter, channel, tap), as a flat array.

    The steps go through the taps of one block of channels, and then through those of the next.
    """
    matrices, filters, channels, taps = weights.shape
    padded = np.pad(weights, [(0, 0), (0, -filters % BLOCK), (0, -channels % BLOCK), (0, 0)])
    per_word = 4 // weights.itemsize
    split = padded.reshape(matrices, blocks_for(filters), 8, 2, -1, 4, 4 // per_word, per_word, taps)
    return np.pad(split.transpose(0, 4, 8, 1, 2, 5, 6, 3, 7).reshape(-1), (0, _SPARE_NUMBERS))


@dataclass(frozen=True)
class ToFragments(Layer):
    """Copies a strided view of float16 matrices to fragments. `sides` and `strides` are (matrix, filter, channel)."""

    sides: Shape
    strides: Shape
    start: int = 0

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        matrices, filters, channels = self.sides
        count = matrices * blocks_for(filters) * blocks_for(channels) * _TILE_NUMBERS + _SPARE_NUMBERS
        return [((count // _TILE_NUMBERS, _TILE_NUMBERS), inputs[0].dtype)]

    def numpy(self, *inputs: Array) -> Array:
        flat = np.ascontiguousarray(inputs[0]).reshape(-1)[self.start :]
        view = np.lib.stride_tricks.as_strided(
            flat, self.sides, [step * flat.itemsize for step in self.strides]
        )
        return fragments(view[..., None])

    def launches(self, work: Work) -> Sequence[Launch]:
        names = "matrices", "filters", "channels", "matrix_stride", "filter_stride", "channel_stride"
        scalars = dict(zip(names, (*self.sides, *self.strides), strict=True))
        scalars |= {
            "start": self.start,
            "tiles": blocks_for(self.sides[1]),
            "steps": blocks_for(self.sides[2]),
        }
        return block_launches("to_fragments", work, work.outputs[0].symbol.size // 8, scalars)
