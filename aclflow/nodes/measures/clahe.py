"""Contrast-limited adaptive histogram equalisation (CLAHE)."""

from __future__ import annotations

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.errors import GraphError, brief
from ...graph.records import Array
from ...graph.spec import Spec, plain_spec
from ...graph.stream import Stream
from ...ir.arithmetic import as_float, maximum, minimum
from ...ir.expr import INT, UINT, Expr, X, Y, convert, function, uniform
from ...ir.routine import Launch, Target, routine
from ...ir.settings import derived
from ...ir.tensor import Channel, Domain, Tensor, computed, computed_plane
from ..build import checks as check
from ..build.checks import Number
from ..build.construction import array_of, compute, node
from ..build.operands import BYTES, gray

_MAX_TILES = 128
_BAND_PIXELS = {"strips": 1 << 18, "tiles": 1 << 12}


def _tile_size(spec: Spec, across: int, down: int) -> tuple[int, int]:
    """Returns a tile's width and height. As in OpenCV, both axes are padded if either does not divide evenly."""
    grown = bool(spec.width % across or spec.height % down)
    return spec.width // across + grown, spec.height // down + grown


def _levels(picture: Tensor, across: int, down: int, clip_limit: object) -> Channel:
    """Returns the lookup tables of the tiles, with 256 entries for each tile and a row for each row of tiles."""
    tile_width, tile_height = _tile_size(picture.spec, across, down)
    area = tile_width * tile_height

    def spread(pixels: Array, levels: Array, limit: int, scale: float, height: int, width: int) -> None:
        growth = (0, down * tile_height - height), (0, across * tile_width - width)
        grown = np.pad(pixels.reshape(height, width), growth, "reflect")
        tiles = grown.reshape(down, tile_height, across, tile_width).swapaxes(1, 2).reshape(-1, area)
        counts = np.array([np.bincount(tile, minlength=256) for tile in tiles])
        share, remainder = np.divmod((counts - limit).clip(0).sum(1, keepdims=True), 256)
        spaced = np.minimum(np.arange(256) // (256 // remainder.clip(1)) + 1, remainder)
        reached = np.cumsum(np.minimum(counts, limit) + share, 1) + spaced
        levels[:] = np.rint(reached.astype(np.float32) * np.float32(scale)).clip(0, 255).reshape(levels.shape)

    def launches(target: Target) -> list[Launch]:
        source = kernel_source("mask") + kernel_source("byte_counts") + kernel_source("clahe")
        group = 1 if target.schedule == "strips" else 64
        rows = -(-_BAND_PIXELS[target.schedule] // max(tile_width, 64))
        bands = -(-tile_height // rows)
        scalars = {"tile_width": tile_width, "tile_height": tile_height, "band_rows": rows, "bands": bands}
        scratch = {"counts": plain_spec((down, across, bands, 256), INT)}
        return [
            Launch(
                source, entry, (across * group, down, depth), (group,), {"MASKED": False}, scalars, scratch
            )
            for entry, depth in (("count_bands", bands), ("spread_tiles", 1))
        ]

    [levels] = routine(
        "clahe",
        {"pixels": picture},
        {"levels": plain_spec((down, across * 256), INT)},
        scalars={
            "limit": derived(
                clip_limit, lambda v: max(int(min(float(v), 256) * area / 256), 1) if v else area, INT
            ),
            "scale": float(np.float32(255) / np.float32(area)),
            "height": picture.spec.height,
            "width": picture.spec.width,
        },
        numpy=spread,
        launches=launches,
    )
    return levels.channels[0]


def _corners(levels: Channel, across: int, down: int) -> Channel:
    """Packs the entries of each four neighbouring tiles into one word, so that a pixel needs only one lookup.

    The result has a table for each cell, which is the rectangle between the centres of those four tiles.
    """
    rows = maximum(Y - 1, 0), minimum(Y, uniform(down - 1))
    columns = maximum((X >> 8) - 1, 0), minimum(X >> 8, uniform(across - 1))
    word = convert(0, UINT)
    for byte, (row, column) in enumerate((row, column) for row in rows for column in columns):
        word |= convert(levels.at(row, column * 256 + (X & 255)), UINT) << 8 * byte
    [corners] = computed_plane(Domain(1, down + 1, (across + 1) * 256), [word])
    return corners


def _cell(position: Expr, tile: int) -> tuple[Expr, Expr]:
    """Returns the index of the cell that holds `position`, and the fraction of the way across that cell."""
    place = as_float(position) * uniform(float(np.float32(1) / np.float32(tile))) - 0.5
    before = function("floor", place)
    return convert(before, INT, (-1, _MAX_TILES)) + 1, place - before


@node
def clahe(
    s: Stream, *, clip_limit: Number = 40, tiles: int | tuple[int, int] = 8, device: str | None = None
) -> Stream:
    """Increases the local contrast of a uint8 gray image, by contrast-limited adaptive histogram equalisation.

    `tiles` is the number of tiles along each side, or a pair `(across, down)`. `clip_limit` caps each bin of a tile's
    histogram at that multiple of the average bin, and 0 means no limit. The default is the same as OpenCV's. Values
    from 2 to 4 have a gentler effect.

    Accuracy: equals `cv2.createCLAHE(clip_limit, tiles).apply`.
    """
    check.number("clip_limit", clip_limit, 0)
    grid = tiles if isinstance(tiles, tuple | list) else (tiles, tiles)
    if len(grid) != 2:
        raise GraphError(f"tiles={brief(tiles)} is not valid; use a whole number, or two: across and down")
    across, down = (check.fixed("tiles", each, 1, _MAX_TILES) for each in grid)

    def define(picture: Tensor) -> Tensor:
        corners = _corners(_levels(picture, across, down, clip_limit), across, down)
        tile_width, tile_height = _tile_size(picture.spec, across, down)
        (column, right), (row, lower) = _cell(X, tile_width), _cell(Y, tile_height)
        word = corners.at(row, column * 256 + picture.channels[0].here)
        a, b, c, d = (as_float(convert((word >> 8 * byte) & 255, INT)) for byte in range(4))
        blend = (a * (1 - right) + b * right) * (1 - lower) + (c * (1 - right) + d * right) * lower
        return computed(picture.spec, [blend])

    return compute(define, gray(s, BYTES), gives=array_of(np.uint8), device=device)
