"""The choice of how much of a product each warp computes."""

from __future__ import annotations

import math
from typing import NamedTuple

WARPS = 4  # in a work group


class WarpTile(NamedTuple):
    """A warp's share of a product: `filter_tiles` times 16 filters, by `column_tiles` times 8 columns.

    It loads its operands `ahead` steps before it multiplies them. No choice changes the order of any sum.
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


TILES = (WarpTile(2, 2, 4), WarpTile(1, 2, 4))


def ranked_tiles(sizes: ProductSizes, cores: int) -> list[WarpTile]:
    """Returns the tiles, with the one that is estimated to be fastest first."""
    return sorted(
        TILES,
        key=lambda tile: (
            (tile.filter_tiles == 1)
            != (sizes.tiles == 1 or sizes.tiles * sizes.columns * sizes.matrices < 20000)
        ),
    )


def _estimate(sizes: ProductSizes, tile: WarpTile, cores: int) -> float:
    warps = (
        sizes.matrices
        * math.ceil(sizes.tiles / tile.filter_tiles)
        * math.ceil(sizes.columns / (8 * tile.column_tiles))
    )
    area, steps = tile.filter_tiles * tile.column_tiles, sizes.blocks * sizes.taps
    step = max(6.4 * area, 16 * tile.filter_tiles + 8 * tile.column_tiles) + 10
    own = steps * step + 70 * area + 40 * tile.column_tiles
    return math.hypot(own * math.ceil(warps / (4 * cores)), own + steps * 400 / tile.ahead)


def ranked_spreads(sizes: ProductSizes, tile: WarpTile) -> list[int]:
    """Returns the numbers of a group's warps that may take different filters, with the most promising first.

    The other warps take different columns. Warps of one group share what they load through the cache.
    """
    needed = math.ceil(sizes.tiles / tile.filter_tiles)

    def traffic(across: int) -> float:
        loaded = across * 16 * tile.filter_tiles + WARPS // across * 8 * tile.column_tiles / math.sqrt(
            sizes.taps
        )
        return loaded * math.ceil(needed / across) * across

    return sorted((each for each in (1, 2, 4) if each <= needed), key=traffic)
