"""Draws the lines, zones and counts of the `count` pipeline."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ...graph.records import Array
from ...graph.stream import Stream
from ..analytics.counting import Shapes, named_shapes
from ._display import draw_shapes
from ._shapes import Label, Polygon, Shape

_LINE, _EMPTY_ZONE, _OCCUPIED_ZONE = (255, 220, 0), (0, 200, 255), (255, 90, 90)
_TEXT_SIZE = 18
_LONGEST_NAME = 40
_ARROW = 0.035  # of the frame's height
_WIDE = np.array([16 / 9, 1])  # In a frame of other proportions the arrow is a little askew.


def _line_shapes(name: str, points: Array, totals: Mapping[str, int]) -> Iterator[Shape]:
    """Yields a line, an arrowhead that points the way in, and the totals on its other side."""
    middle, along = points.mean(0), (points[1] - points[0]) * _WIDE
    along /= np.hypot(*along)
    inward = np.array([-along[1], along[0]])
    yield Polygon(points, _LINE, 3)
    yield Polygon(middle + _ARROW * np.array([along * 0.7, inward, along * -0.7]) / _WIDE, _LINE, 1, 1)
    text = f"{name[:_LONGEST_NAME]}: {totals['in']} in, {totals['out']} out"
    x, y = (0.5 + 0.5 * np.sign(np.round(inward, 1))).tolist()
    yield Label(text, middle - 0.2 * _ARROW * inward, _TEXT_SIZE, _LINE, anchor=(x, y))


def _zone_shapes(name: str, points: Array, present: int) -> Iterator[Shape]:
    colour = _OCCUPIED_ZONE if present else _EMPTY_ZONE
    yield Polygon(points, colour, 2, 0.15)
    yield Label(f"{name[:_LONGEST_NAME]}: {present}", points[points.sum(1).argmin()], _TEXT_SIZE, colour)


def _shapes(counts: Mapping[str, Any], lines: object, zones: object) -> list[Shape]:
    shapes: list[Shape] = []
    for name, points in named_shapes(zones, "zone").items():
        shapes += _zone_shapes(name, np.asarray(points, np.float64), counts["zones"][name])
    for name, points in named_shapes(lines, "line").items():
        shapes += _line_shapes(name, np.asarray(points, np.float64), counts["lines"][name])
    return sorted(shapes, key=lambda shape: isinstance(shape, Label))  # No outline covers a text.


def draw_counts(s: Stream, counts: Stream, lines: Shapes, zones: Shapes) -> Stream:
    return draw_shapes(s, _shapes, counts, lines, zones, frame=s)
