"""Draws a display list in NumPy, as `kernels/draw_shapes.kernel` does on a device."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...graph.records import Array
from ._canvas import blend
from ._shapes import POLYGON, unpack

FARTHEST = 1 << 20  # Points are clamped to this many pixels, which keeps the kernel's arithmetic exact.


def nearest(points: Array, scale: Array) -> Array:
    """Returns the pixels of points, which are multiplied by `scale` first."""
    return np.asarray(np.rint((points * scale).clip(-FARTHEST, FARTHEST)), np.int64)


def _edges(corners: Array) -> list[list[int]]:
    """Returns each edge as the x and y of its upper end, and then of its lower end."""
    ends = np.roll(corners, -1, 0)
    is_downward = corners[:, 1:] <= ends[:, 1:]
    edges: list[list[int]] = np.where(
        is_downward, np.hstack([corners, ends]), np.hstack([ends, corners])
    ).tolist()
    return edges


def interior(corners: Array, height: int, width: int) -> Array:
    """Returns the mask of the pixels within a polygon, by the even-odd rule. Its right and lower edges are outside."""
    flips = np.zeros((height, width + 1), bool)
    for x0, y0, x1, y1 in _edges(corners):
        rows = np.arange(max(y0, 0), min(y1, height))
        flips[rows, (x0 - (rows - y0) * (x0 - x1) // max(y1 - y0, 1)).clip(0, width)] ^= True
    return np.logical_xor.accumulate(flips, 1)[:, :width]


def _outline(corners: Array, thickness: int, height: int, width: int) -> tuple[Array, Array]:
    """Returns the rows and columns that a square of `thickness` covers as it moves along the edges."""
    before, after = thickness // 2, (thickness - 1) // 2
    spans = []
    for x0, y0, x1, y1 in _edges(corners):
        rows, down = np.arange(max(y0 - before, 0), min(y1 + after + 1, height)), y1 - y0
        across = abs(x1 - x0)
        first, last = (rows - after - y0).clip(0, down), (rows + before - y0).clip(0, down)
        if across > down:
            near = np.where(first > 0, (2 * first - 1) * across // max(2 * down, 1) + 1, 0)
            far = np.where(last < down, (2 * last + 1) * across // max(2 * down, 1), across)
        else:
            near, far = ((2 * each * across // max(down, 1) + 1) // 2 for each in (first, last))
        left, right = (x0 + near, x0 + far) if x1 >= x0 else (x0 - far, x0 - near)
        spans.append([rows, (left - before).clip(0, width), (right + after + 1).clip(0, width)])
    rows, left, right = np.hstack(spans)
    lengths = right - left
    return rows.repeat(lengths), np.arange(lengths.sum()) + (right - lengths.cumsum()).repeat(lengths)


def _draw_polygon(canvas: Array, corners: Array, thickness: int, opacity: int, ink: Array) -> None:
    if opacity:
        left, top = corners.min(0).clip(0)
        right, bottom = corners.max(0).clip(0)
        area = canvas[top:bottom, left:right]
        inside = interior(corners - (left, top), *area.shape[:2])
        area[inside] = blend(area[inside], ink, opacity)
    if thickness:
        canvas[_outline(corners, thickness, *canvas.shape[:2])] = ink


def paint(canvas: Array, words: Array, frame_size: Array, letters: Sequence[int], unit: float) -> None:
    """Draws on an (H, W, C) canvas. Its channels are at `letters` in an ink, whose levels are multiplied by `unit`."""
    for shape, content in unpack(words):
        scale = frame_size if shape["is_relative"] else np.ones(2, np.float32)
        inks = np.float32(unit) * np.array([shape["ink"], shape["fill"]])[:, letters]
        ink, fill = inks if canvas.dtype.kind == "f" else np.rint(inks).astype(np.int32)
        if shape["kind"] == POLYGON:
            _draw_polygon(canvas, nearest(content, scale), int(shape["size"][1]), int(shape["opacity"]), ink)
            continue
        corner = nearest(shape["bounds"][:2], scale) + shape["shift"]
        left, top = np.minimum(corner, canvas.shape[1::-1] - shape["size"]).clip(0)
        area = canvas[top : top + len(content), left : left + content.shape[1]]
        area[:] = blend(area, fill, int(shape["opacity"]))
        area[:] = blend(area, ink, content[: len(area), : area.shape[1], None])
