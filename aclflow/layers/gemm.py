"""Launches of the matrix multiplication (GEMM) kernel, and the choice of its tile size."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from ..compiler.dialect import kernel_source
from ..ir.network import Placed
from ..ir.routine import MAX_GROUPS, Launch, Target
from .epilogue import OutputCode

_QUAD_BYTES = 16
_LANES, _STRIP_ROWS, _STRIP_STAGE = 16, 192, 128
_USUAL_CORES = 32  # assumed for OpenGL ES, which does not report the number
LAUNCH_NS = 8000
USUAL_BOXES = 8  # the number of rows assumed when `Work.steady` forbids using the actual number


class GemmSizes(NamedTuple):
    """The sizes of a batch of `matrices` products, each of a (rows, depth) matrix by a (depth, columns) matrix."""

    matrices: int
    rows: int
    columns: int
    depth: int


class Tile(NamedTuple):
    """The block of a matrix product that one work group of a GPU computes. See `kernels/nn_gemm.kernel`.

    The group has `slices` sets of `items_y` by `items_x` items, which divide the depth among them. Each item
    computes `row_quads` by `column_quads` blocks of 4x4 results. The group holds `stage` elements of the depth in
    shared memory at a time.
    """

    items_y: int
    items_x: int
    row_quads: int
    column_quads: int
    slices: int
    stage: int

    @property
    def rows(self) -> int:
        return 4 * self.items_y * self.row_quads

    @property
    def columns(self) -> int:
        return 4 * self.items_x * self.column_quads

    @property
    def group(self) -> int:
        return self.items_y * self.items_x * self.slices

    @property
    def shared_quads(self) -> int:
        return max(self.stage * (self.rows + self.columns) // 2, 4 * self.group)


_TILES = (
    Tile(8, 16, 2, 2, 1, 8),
    Tile(8, 16, 2, 1, 1, 8),
    Tile(8, 16, 1, 1, 1, 16),
    Tile(4, 16, 1, 1, 1, 16),
    Tile(8, 8, 1, 1, 4, 64),
    Tile(4, 8, 1, 1, 8, 64),
    Tile(4, 4, 1, 1, 16, 128),
    Tile(4, 4, 1, 1, 8, 32),
)


def cores(target: Target) -> int:
    return _USUAL_CORES if target.language == "glsl" else target.cores


def tiles(sizes: GemmSizes, target: Target) -> list[tuple[float, Tile | None]]:
    """Returns the tiles that `target` can run, each after its estimated time in nanoseconds.

    A CPU does not use tiles, so its only entry has None.
    """
    if target.schedule == "strips":
        strips = sizes.matrices * math.ceil(sizes.columns / _LANES)
        return [(strips * (sizes.depth * (0.4 * sizes.rows + 8) + 15 * sizes.rows) / target.cores, None)]
    fitting: list[tuple[float, Tile | None]] = [
        (_estimate(sizes, tile, cores(target)), tile)
        for tile in _TILES
        if tile.group <= target.max_group
        and tile.shared_quads * _QUAD_BYTES <= target.shared_bytes
        and not (target.few_registers and tile.row_quads * tile.column_quads > 1)
    ]
    return fitting or [(math.inf, _TILES[-1])]  # the device will refuse this tile and say why


def _estimate(sizes: GemmSizes, tile: Tile, cores: int) -> float:
    """Returns the time of a product in nanoseconds. The factors are fitted to timings on an NVIDIA H200.

    With few work groups the time is set by the latency of memory, and with many by their competing for cores.
    """
    groups = sizes.matrices * math.ceil(sizes.rows / tile.rows) * math.ceil(sizes.columns / tile.columns)
    turns, area = math.ceil(sizes.depth / tile.stage), tile.rows * tile.columns
    turn = tile.stage * (0.0041 * area + 0.1 * tile.rows + 0.12 * tile.columns)
    alone = turns * (275 + 128 * turn / tile.group)
    busy = math.ceil(groups / cores) * (turns * turn + 0.11 * area + 4 * tile.group)
    return LAUNCH_NS + math.hypot(alone, busy)


def loads_vectors(operand: Placed) -> int:
    """Returns 1 if the operand is stored in the type of the sums, so that a CPU can load vectors of it directly."""
    return int(operand.dtype in ("float32", "int32"))


def gemm_sizes(left: Placed, frames: int, each: GemmSizes) -> GemmSizes:
    """Returns the sizes of the products for all `frames`. Frames that share `left` become further columns."""
    if left.step:
        return each._replace(matrices=each.matrices * frames)
    return each._replace(columns=each.columns * frames)


def gemm_launch(
    layout: str,
    output_code: OutputCode,
    each: GemmSizes,
    whole: GemmSizes,
    tile: Tile | None,
    right: Placed,
    scalars: Mapping[str, float],
) -> Launch:
    """Returns the launch that multiplies the operands bound as `left` and `right`.

    `layout` names the kernel file that locates their elements. `each` has the sizes for one frame, and `whole`
    those for all frames.
    """
    if tile is None:
        entry, group, rows, columns = "multiply_strips", 1, _STRIP_ROWS, _LANES
        shape = {
            "LANES": _LANES,
            "TILE_ROWS": rows,
            "STAGE": _STRIP_STAGE,
            "RIGHT_IS_SUM": loads_vectors(right),
        }
    else:
        entry, group, rows, columns = "multiply_tiles", tile.group, tile.rows, tile.columns
        shape = {name.upper(): value for name, value in tile._asdict().items()}
        shape["SHARED_QUADS"] = tile.shared_quads
        if right.dtype.itemsize < 4:
            shape["NARROW"] = 1
    row_tiles, column_tiles = math.ceil(whole.rows / rows), math.ceil(whole.columns / columns)
    count = whole.matrices * row_tiles * column_tiles
    lines = math.ceil(count / MAX_GROUPS)
    frames = whole.matrices * whole.columns // (each.matrices * each.columns)
    counts = {
        "batches": each.matrices,
        "span": each.columns,
        "rows": whole.rows,
        "columns": whole.columns,
        "depth": whole.depth,
        "tiles": count,
        "row_tiles": row_tiles,
        "column_tiles": column_tiles,
        "right_end": (frames - 1) * right.step + right.symbol.size,
    }
    return Launch(
        output_code.source + kernel_source(layout) + kernel_source("nn_gemm"),
        entry,
        (math.ceil(count / lines) * group, lines),
        (group,),
        shape,
        {**counts, **output_code.scalars, **scalars},
    )


def strides(name: str, **steps: int) -> dict[str, int]:
    """Returns the kernel arguments that give the stride of the operand `name` along each axis."""
    return {f"{name}_{axis}": step for axis, step in steps.items()}
