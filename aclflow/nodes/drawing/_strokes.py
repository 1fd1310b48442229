"""Draws discs and lines in NumPy, as `kernels/strokes.kernel` does on a device."""

from __future__ import annotations

import numpy as np

from ...graph.records import Array

MAX_RADIUS = MAX_THICKNESS = 255
LONGEST_LINE = (1 << 15) - 1  # keeps the arithmetic of a line within 32 bits


def _put(canvas: Array, columns: Array, rows: Array, colour: Array) -> None:
    inside = (columns >= 0) & (columns < canvas.shape[1]) & (rows >= 0) & (rows < len(canvas))
    canvas[rows[inside], columns[inside]] = colour


def discs(canvas: Array, centres: Array, radius: int, colour: Array) -> None:
    offsets = np.arange(-radius, radius + 1)
    for dy in offsets:
        columns = centres[:, :1] + offsets[offsets**2 + dy**2 <= radius**2]
        _put(canvas, columns, np.broadcast_to(centres[:, 1:] + dy, columns.shape), colour)


def segments(canvas: Array, starts: Array, ends: Array, thickness: int, colour: Array) -> None:
    """Draws lines by Bresenham's algorithm, each from its left end."""
    leftward = ends[:, :1] < starts[:, :1]
    origins, spans = np.where(leftward, ends, starts), np.where(leftward, starts - ends, ends - starts)
    counts = abs(spans).max(1) + 1
    line = np.repeat(np.arange(len(spans)), np.where(counts <= LONGEST_LINE + 1, counts, 0))
    along, steps = np.arange(len(line)) - np.searchsorted(line, line), counts[line] - 1
    (left, top), (across, down) = origins[line].T, spans[line].T
    aside = (2 * np.minimum(across, abs(down)) * along + (steps - 1).clip(0)) // (2 * steps).clip(1)
    level = steps == across
    columns, rows = left + np.where(level, along, aside), top + np.sign(down) * np.where(level, aside, along)
    for k in range(-(thickness // 2), (thickness + 1) // 2):
        _put(canvas, columns + k * ~level, rows + k * level, colour)
