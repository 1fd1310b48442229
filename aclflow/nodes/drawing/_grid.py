"""The picture of a mosaic: a grid of named tiles, which is put together on the host."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from ...graph.records import Array
from ._fonts import Font
from ._painting import paint
from ._shapes import Label, pack

_MARK = "no signal"
_LINES_PER_TILE, _LEAST_TEXT, _LARGEST_TEXT = 14, 10, 64


class Tile(NamedTuple):
    """What one place of the grid shows. `picture` is RGB, or None before the first."""

    name: str
    picture: Array | None
    is_marked: bool


@dataclass(frozen=True)
class GridLayout:
    """The size of a mosaic in pixels, its number of columns if that is fixed, and the font of its names, if any."""

    width: int
    height: int
    columns: int | None
    font: Font
    has_names: bool

    def shape(self, count: int) -> tuple[int, int]:
        """Returns the number of rows and of columns that hold `count` tiles."""
        columns = self.columns or math.isqrt(max(count, 1) - 1) + 1
        return max(1, -(-count // columns)), columns

    def tile_size(self, count: int) -> tuple[int, int]:
        rows, columns = self.shape(count)
        return max(1, self.height // rows), max(1, self.width // columns)


def fitted_size(height: int, width: float, room: Sequence[int]) -> tuple[int, int]:
    """Returns the greatest height and width within `room` that have the given proportions."""
    scale = min(room[0] / height, room[1] / width)
    return max(1, round(height * scale)), max(1, round(width * scale))


class Grid:
    """Draws tiles row by row. It keeps its picture, and redraws only the tiles that have changed."""

    def __init__(self, layout: GridLayout) -> None:
        self._layout = layout
        self._canvas = np.zeros((layout.height, layout.width, 3), np.uint8)
        self._drawn: dict[int, Tile] = {}
        self._shape = 0, 0

    def draw(self, tiles: Sequence[Tile]) -> Array:
        """Returns the picture, which the next call overwrites."""
        shape, (height, width) = self._layout.shape(len(tiles)), self._layout.tile_size(len(tiles))
        if shape != self._shape:
            self._canvas[:], self._drawn, self._shape = 0, {}, shape
        for place, tile in enumerate(tiles):
            old = self._drawn.get(place)
            if (
                old
                and old.picture is tile.picture
                and (old.name, old.is_marked) == (tile.name, tile.is_marked)
            ):
                continue
            row, column = divmod(place, shape[1])
            self._draw_tile(self._canvas[row * height :, column * width :][:height, :width], tile)
            self._drawn[place] = tile
        return self._canvas

    def _draw_tile(self, area: Array, tile: Tile) -> None:
        height, width, _ = area.shape
        if not area.size:
            return
        if tile.picture is None or tile.picture.shape != area.shape:
            area[:] = 0
        if (picture := tile.picture) is not None:
            down, across = fitted_size(len(picture), picture.shape[1], area.shape)
            if (down, across) != picture.shape[:2]:  # The grid is not the one for which the device scaled it.
                picture = np.asarray(
                    Image.fromarray(picture).resize((across, down), Image.Resampling.BILINEAR)
                )
            top, left = (height - down) // 2, (width - across) // 2
            area[top : top + down, left : left + across] = picture >> 1 if tile.is_marked else picture
        size, font = min(max(height // _LINES_PER_TILE, _LEAST_TEXT), _LARGEST_TEXT), self._layout.font
        labels = [Label(tile.name, (0, 0), size, font=font)] if self._layout.has_names else []
        if tile.is_marked:
            centre, red = (width / 2, height / 2), (200, 0, 0)
            labels.append(Label(_MARK, centre, size, background=red, opacity=1, anchor=(0.5, 0.5), font=font))
        if labels:
            paint(area, pack(labels, False), np.ones(2, np.float32), range(3), 1)
