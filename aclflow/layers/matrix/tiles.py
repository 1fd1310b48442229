"""The choice of how much of a product each warp computes. The rules are fitted to timings on an NVIDIA H200.

Small tiles win more often than their ratio of loads to products suggests, since more warps then fit on a core and
hide each other's waits for memory.
"""

from __future__ import annotations

from typing import NamedTuple

WARPS = 4  # in a work group
_BUSY_COLUMNS = 500  # A core that has this many columns of 16 filters stays busy with a large tile.
_WIDE_TILES = 24


class WarpTile(NamedTuple):
    """A warp's share of a product: `filter_tiles` times 16 filters, by `column_tiles` times 8 columns.

    It holds the operands of `ahead` steps. No choice changes the order of any sum.
    """

    filter_tiles: int
    column_tiles: int
    ahead: int


class ProductSizes(NamedTuple):
    """The sizes of `matrices` products, each of `tiles` times 16 filters by `columns`, over `taps` for each block."""

    matrices: int
    tiles: int
    columns: int
    blocks: int
    taps: int


SMALL, NARROW, LARGE, WIDE = TILES = (
    WarpTile(2, 2, 4),
    WarpTile(1, 4, 2),
    WarpTile(2, 4, 3),
    WarpTile(4, 4, 2),
)


def ranked_tiles(sizes: ProductSizes, cores: int) -> list[WarpTile]:
    """Returns the tiles, with the one that is expected to be fastest first."""
    if sizes.matrices * sizes.tiles * sizes.columns < _BUSY_COLUMNS * cores:
        best = SMALL
    elif sizes.tiles == 1:
        best = NARROW
    else:
        best = WIDE if sizes.taps == 1 and min(sizes.tiles, sizes.blocks) >= _WIDE_TILES else LARGE
    return sorted(TILES, key=lambda tile: tile != best)


def ranked_spreads(sizes: ProductSizes, tile: WarpTile) -> list[int]:
    """Returns the numbers of a group's warps that may take different filters, with the most promising first.

    The others take different columns, and share their weights in the cache. That pays most if there is a window,
    whose taps already share the values.
    """
    needed = -(-sizes.tiles // tile.filter_tiles)
    return [
        each for each in ((2, 1, 4) if sizes.taps == 1 and needed % 2 == 0 else (1, 2, 4)) if each <= needed
    ]
