"""Where the tiles of an image lie."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...graph.errors import GraphError
from ...graph.records import Array
from ...graph.spec import Spec
from ...graph.stream import Stream
from .fitting import LetterboxFit

MAX_TILES = 1024


def _starts(side: int, tile: int, overlap: int) -> Array:
    """Returns where the fewest tiles start that cover a side with at least `overlap`, spread evenly."""
    gaps = max(0, -((tile - side) // (tile - overlap)))
    return np.arange(gaps + 1) * max(side - tile, 0) // max(gaps, 1)


@dataclass(frozen=True)
class Tiling(LetterboxFit):
    """A grid of tiles at the image's own scale, which share at least `overlap` pixels across and down."""

    overlap: tuple[int, int] = (0, 0)

    def rectangles(self, source: Spec) -> Array:
        """Returns the x, y, width and height of each tile, row by row."""
        xs = _starts(source.width, self.width, self.overlap[0])
        ys = _starts(source.height, self.height, self.overlap[1])
        if len(xs) * len(ys) > MAX_TILES:
            raise GraphError(
                f"an image of {source.width}x{source.height} needs {len(xs) * len(ys):,} tiles, and {MAX_TILES:,} is "
                "the most; use larger tiles or less overlap"
            )
        return np.array([(x, y, self.width, self.height) for y in ys for x in xs], np.float32)

    def own_geometry(self) -> Array:
        """Returns the geometry that leaves a box in the coordinates of its tile."""
        return np.array([1, 1, 0, 0, *(self.width, self.height) * 2], np.float32)

    def geometry(self, source: Spec) -> Array:
        """Returns a row for each tile, with the eight numbers of the geometry of `letterbox`."""
        corners = self.rectangles(source)[:, :2]
        rows = self.own_geometry()[None].repeat(len(corners), 0)
        rows[:, 4:6] = source.width, source.height
        rows[:, 2:4] -= corners
        return rows


def tiling_of(geometry: Stream | None) -> Tiling | None:
    """Returns the tiling whose geometry a stream is, if it comes straight from `tiles`."""
    operands = () if geometry is None else geometry._port.node.operands
    return next((each for each in operands if isinstance(each, Tiling)), None)
