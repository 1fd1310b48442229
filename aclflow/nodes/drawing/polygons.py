"""The node that draws a polygon or a line."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...graph.errors import GraphError, brief
from ...graph.params import Param
from ...graph.records import Array, as_array
from ...graph.stream import Stream
from ..build import checks as check
from ..build.checks import Number, Numbers
from ..build.construction import node
from ..build.polygons import MAX_CORNERS, Polygons, as_figure, checked, polygon_of
from ._canvas import check_color
from ._display import draw_shapes
from ._shapes import Polygon
from ._strokes import MAX_THICKNESS


def _paths_of(name: str, value: Any, fractions: bool) -> list[Array]:
    """Returns the points of one polygon or line, or of each in a list or a mapping."""
    if isinstance(value, Mapping):
        value = list(value.values())
    is_list = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)
    listed = value if is_list and (len(value) == 0 or as_array(value[0]).ndim == 2) else [value]
    paths = [polygon_of(name, each, fractions, closed=False) for each in listed]
    if sum(map(len, paths)) > MAX_CORNERS:
        raise GraphError(f"{name}={brief(value)} has too many corners; use at most {MAX_CORNERS} in all")
    return paths


@node
def draw_polygon(
    s: Stream,
    polygon: Polygons | Stream,
    *,
    color: Numbers = (0, 255, 0),
    thickness: int | Param = 2,
    opacity: Number = 0.25,
    frame: Stream | None = None,
    device: str | None = None,
) -> Stream:
    """Draws the outline of a polygon on an image, and tints its interior. Two points draw a line.

    - `polygon` is a list of points `(x, y)`. It may be concave, and may extend outside the image. It may also be a list
      of polygons and lines with up to 512 points in total, or a `Param` or a stream that contains any of these. The
      number of points can change without recompiling.
    - `frame` is a stream. If you pass it, the points are fractions of its size instead of pixels.
    - `color` is an RGB triple from 0 to 255.
    - `opacity` applies to the interior, which follows the even-odd rule. 0 leaves the interior unchanged, and 1 paints
      it a solid colour.
    - `thickness` is the side, in pixels, of a square pen that moves along the edges. 0 draws no outline.

    Accuracy: with the corners at their nearest pixels, the outline equals `cv2.polylines` dilated by the square pen,
    except where an edge passes midway between two pixels. Every device draws the same integer pixels.
    """
    fractions = frame is not None
    if not isinstance(polygon, Stream):
        as_figure(checked(_paths_of, "polygon", polygon, fractions), "path", fractions)
    check_color(color)
    check.number("thickness", thickness, 0, MAX_THICKNESS, whole=True)
    check.number("opacity", opacity, 0, 1)

    def polygons(value: object, *style: Any) -> list[Polygon]:
        return [Polygon(points, *style) for points in _paths_of("polygon", value, fractions)]

    return draw_shapes(s, polygons, polygon, color, thickness, opacity, frame=frame, device=device)
