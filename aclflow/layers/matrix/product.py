"""The layer that runs a convolution or a matrix product on matrix units, as an implicit matrix multiplication."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from ...compiler.dialect import kernel_source
from ...graph.records import Array, DType
from ...ir.arithmetic import HALF
from ...ir.network import Application, Layer, Placed, Shape, Symbol, Work
from ...ir.routine import Launch
from ..convolution_shape import ConvolutionAxis
from ..epilogue import OutputCode, epilogue_code, extended, is_along, read_by_channel
from ..gemm import USUAL_BOXES
from ..pointwise import Pointwise
from ..weighted_sum import sum_source, sum_type
from .conversions import BLOCK, FromBlocks, blocks_for
from .tiles import WARPS, ProductSizes, ranked_spreads, ranked_tiles

MAX_PADDED_SIDE = 1 << 14  # The kernel keeps a row and a column of the padded image in one word.
_WARP = 32


class SourceStrides(NamedTuple):
    """Where the first input begins, and the steps to its next matrix, image and block of channels."""

    start: int
    matrix: int
    image: int
    block: int


class Enlargement(NamedTuple):
    """The first `blocks` of channels come from the third input, whose pixels repeat `2 ** doublings` times each way."""

    blocks: int = 0
    doublings: int = 0


@dataclass(frozen=True, kw_only=True)
class TiledProduct(Layer):
    """A batch of `matrices` convolutions, each from `blocks` of channels to `tiles` blocks of filters.

    Its inputs are the values, the weights as fragments, the tensor that is `enlarged` if there is one, and what the
    `epilogue` reads. The matrices are a convolution's groups. A matrix product has an image of one pixel for each row.

    The output has `channels` channels. Its `layout` is "blocks" for a blocked tensor, "planes" for
    (images, channels, pixels), or "rows" for (matrices, images, channels).

    With `has_fillers`, a float16 weight of -0 only fills a tile, so the value beside it must not affect the sum.
    """

    shape: Shape
    layout: Literal["blocks", "planes", "rows"]
    channels: int
    matrices: int
    tiles: int
    blocks: int
    images: int
    source: SourceStrides
    axes: tuple[ConvolutionAxis, ConvolutionAxis] = (ConvolutionAxis(), ConvolutionAxis())
    shares_weights: bool = False  # among the matrices
    has_fillers: bool = False
    enlarged: Enlargement = field(default_factory=Enlargement)
    epilogue: Pointwise | None = None

    @property
    def name(self) -> str:
        name = f"{'upsample+' * bool(self.enlarged.blocks)}{'matmul' if self.layout == 'rows' else 'convolution'}"
        return f"{name}{f'+{self.epilogue.name}' if self.epilogue else ''} on matrix units"

    @property
    def _operands(self) -> int:
        return 3 if self.enlarged.blocks else 2

    @property
    def _area(self) -> int:
        return self.axes[0].made * self.axes[1].made

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        return [(self.shape, self.epilogue.terms[-1].dtype if self.epilogue else sum_type(inputs[0].dtype))]

    def numpy(self, *inputs: Array) -> Array:
        raise TypeError("a tiled product replaces a layer only on a device with matrix units")

    def _by_channel(self, operand: Symbol, shape: Shape) -> bool:
        if self.layout == "blocks":
            return operand.size == 1 or operand.shape == (shape[0], 1, 1, BLOCK)
        return is_along(operand, shape, 1 if self.layout == "planes" else -1)

    def absorb(self, own: Application, reader: Application) -> tuple[Layer, Sequence[Symbol]] | None:
        if isinstance(reader.layer, Pointwise) and self.shape == reader.outputs[0].shape:
            found = extended(self.epilogue, own, self._operands, reader)
            return found and (replace(self, epilogue=found[0]), found[1])
        extras = own.inputs[self._operands :]
        if not isinstance(reader.layer, FromBlocks) or self.layout != "blocks":
            return None
        if not all(
            each.size == 1 or (each.value is not None and self._by_channel(each, self.shape))
            for each in extras
        ):
            return None
        plain = [each if each.size == 1 else reader.layer(each) for each in extras]
        layer = replace(self, layout="planes", shape=reader.outputs[0].shape)
        return layer, [*own.inputs[: self._operands], *plain]

    def _sizes(self, work: Work) -> ProductSizes:
        """Returns the sizes for all frames. Frames that share the weights become further columns."""
        frames, span = work.frames, self.images * self._area
        matrices, columns = (frames, span) if work.inputs[1].step else (1, frames * span)
        taps = self.axes[0].taps * self.axes[1].taps
        return ProductSizes(self.matrices * matrices, self.tiles, columns, self.blocks, taps)

    def launches(self, work: Work) -> Sequence[Launch]:
        sizes = self._sizes(work)
        usual = sizes._replace(matrices=1, columns=USUAL_BOXES * self._area) if work.steady else sizes
        tile = work.choose("block", ranked_tiles(usual, work.target.cores))
        across = work.choose("across", ranked_spreads(sizes, tile))
        filter_groups = math.ceil(self.tiles / (across * tile.filter_tiles))
        column_groups = math.ceil(sizes.columns / (WARPS // across * 8 * tile.column_tiles))

        (source, epilogue_scalars), constants = self._code(work)
        constants |= {name.upper(): value for name, value in tile._asdict().items()}
        scalars = {
            **self._source_scalars(),
            **self._result_scalars(),
            **epilogue_scalars,
            **_divisor("filter_groups", filter_groups),
            "across": across.bit_length() - 1,
            "columns": sizes.columns,
        }
        grid = filter_groups * column_groups * WARPS * _WARP, sizes.matrices // self.matrices, self.matrices
        return [Launch(source, "multiply_blocks", grid, (WARPS * _WARP,), constants, scalars)]

    def _code(self, work: Work) -> tuple[OutputCode, dict[str, int]]:
        """Returns the kernel's source with the scalars of its epilogue, and the constants that do not concern tiles."""
        (values, weights), output = (each.dtype for each in work.inputs[:2]), work.outputs[0]
        # Two neighbouring channels are stored at once if they are neighbours in memory, and aligned.
        is_paired = (
            self.layout != "planes" and (output.start | self._result_scalars()["result_column"]) % 2 == 0
        )
        pair_bytes = is_paired * {"float16": 2, "int8": 1, "uint8": 1}.get(output.dtype.name, 0)

        def read(name: str, operand: Placed) -> str | None:
            if self._by_channel(operand.symbol, self.shape):
                return read_by_channel(name, operand.symbol)
            if pair_bytes and (operand.shape, operand.dtype, operand.start % 2) == (self.shape, HALF, 0):
                return f"half_of(*(__global const uint*)({name} + {name}_at(frame, i - which)), which)"
            return None

        (epilogue, scalars), value = epilogue_code(
            self.epilogue, work, self._operands, sum_type(values), read, native=output.dtype == HALF
        )
        types = ".".join("s8" if each.kind == "i" else "u8" for each in (weights, values))
        source = (
            f'#define BYTE_TYPES "{types}"\n{sum_source(values)}{kernel_source("nn_blocks")}{epilogue}'
            f"out0_type finished(int frame, int i, int channel, SUM total, int which) {{\n    return {value};\n}}\n"
        )
        starts = [work.inputs[0].start + self.source.start, *self.source[1:]]
        flags = {
            "PTX": work.target.matrix_units == "ptx",
            "SIGNED_WEIGHTS": weights.kind != "u",
            "SIGNED_VALUES": values.kind != "u",
            "ALIGNED": all(each % 4 == 0 for each in starts),
            "FILLERS": self.has_fillers and weights == HALF,
            "ENLARGED": self.enlarged.blocks > 0,
            "WINDOWED": any(
                a.taps > 1 or a.pad > 0 or (a.made - 1) * a.stride - a.pad >= a.side for a in self.axes
            ),
        }
        constants = {name: int(flag) for name, flag in flags.items()}
        constants |= {"WORDS": values.itemsize, "PAIRED": pair_bytes}
        return OutputCode(source + kernel_source("nn_matrix"), scalars), constants

    def _source_scalars(self) -> dict[str, int]:
        (high, wide), (small_blocks, doublings) = self.axes, self.enlarged
        steps = self.blocks * high.taps * wide.taps
        small_image = BLOCK * high.side * wide.side >> 2 * doublings
        return {
            **{
                f"{size}_{name}": getattr(axis, size)
                for name, axis in zip("hw", self.axes, strict=True)
                for size in ("side", "stride", "pad", "dilation")
            },
            **{f"source_{name}": value for name, value in self.source._asdict().items()},
            **_divisor("span", self.images * self._area),
            **_divisor("area", self._area),
            **_divisor("made_w", wide.made),
            "sides": high.side << 16 | wide.side,
            "last_tap": high.reach - 1 << 16 | wide.reach - 1,
            "tap_to_row": (high.dilation << 16) - (wide.reach - 1),
            "offset_to_row": BLOCK * (high.dilation * wide.side - (wide.reach - 1)),
            "offset_to_block": self.source.block - BLOCK * ((high.reach - 1) * wide.side + wide.reach - 1),
            "tiles": self.tiles,
            "steps": steps,
            "weights_matrix": 0 if self.shares_weights else steps * self.tiles * BLOCK * BLOCK,
            "small_blocks": small_blocks,
            "small_image": small_image,
            "small_block": small_image * self.images,
            "doublings": doublings,
        }

    def _result_scalars(self) -> dict[str, int]:
        """Returns the output's strides. That of an image is in addition to those of the image's columns."""
        area, channels = self._area, self.channels
        span, filters = self.images * area, BLOCK * self.tiles
        strides = {
            "blocks": (filters * span, 0, BLOCK, BLOCK * span, 1),
            "planes": (filters * area, (channels - 1) * area, 1, BLOCK * area, area),
            "rows": (span * channels, 0, channels, BLOCK, 1),
        }[self.layout]
        names = (f"result_{axis}" for axis in ("matrix", "image", "column", "block", "channel"))
        return {
            **dict(zip(names, strides, strict=True)),
            "channels": channels,
            "stored_channels": BLOCK * blocks_for(channels) if self.layout == "blocks" else channels,
            "matrix_channels": 0 if self.layout == "rows" else filters,
        }


def _divisor(name: str, value: int) -> dict[str, int]:
    """Returns the scalars with which a kernel divides any 31-bit number by `value`, as a product and a shift."""
    shift = 31 + (value - 1).bit_length()
    magic = -(-(1 << shift) // value)
    # The factor has its top bit set and scalars are signed, so it is passed as the int32 with the same bits.
    return {name: value, f"{name}_magic": magic - (1 << 32), f"{name}_shift": shift}
