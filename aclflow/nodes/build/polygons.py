"""Checks the polygons and lines that users give to nodes, and lays polygons out as a table for kernels.

A point is `(x, y)` in pixels, where (0, 0) is the top left corner of the frame and (width, height) the bottom right
one. If a node is given `frame=`, its points are `fractions` of that size.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, TypeAlias

import numpy as np

from ...graph.errors import GraphError, brief
from ...graph.param_usage import Figure
from ...graph.params import Param, as_plain
from ...graph.records import Array, as_array
from ...graph.spec import Spec
from ...ir.settings import current, table
from ...ir.tensor import Tensor

Points: TypeAlias = Sequence[Sequence[float]] | Array | Param
Polygons: TypeAlias = Points | Sequence[Sequence[Sequence[float]] | Array]

MAX_CORNERS = 512  # of one polygon, and of all those in one list
CORNER_WORDS = 3
_MAX_PIXELS = 1 << 20
_FRACTIONS = -1, 2  # A shape may reach beyond the frame, but anything further out was surely meant as pixels.
# The lower edge of a box that the frame cuts is y + height, which float32 may round to just beyond the frame.
EDGE_TOLERANCE = 2.0**-21

_log = logging.getLogger("aclflow")


def _invalid(name: str, value: object, problem: str) -> GraphError:
    shown = as_plain(value) if isinstance(value, np.ndarray) else value
    return GraphError(f"{name}={brief(shown)} is not valid; {problem}")


def _points(name: str, value: object, fractions: bool, wanted: str) -> Array:
    """Returns a list of points as an (N, 2) array of float64."""
    points = as_array(value)
    if points.dtype.kind not in "iuf" or points.shape[1:] != (2,):
        raise _invalid(name, value, f"use {wanted}")
    if not (np.abs(points := points.astype(np.float64)) <= _MAX_PIXELS).all():
        raise _invalid(name, value, f"use coordinates from {-_MAX_PIXELS:,} to {_MAX_PIXELS:,}")
    if fractions and ((points < _FRACTIONS[0]) | (points > _FRACTIONS[1])).any():
        raise _invalid(
            name,
            value,
            "these look like pixels, but the points are fractions of the frame, from (0, 0) at the top left to "
            "(1, 1) at the bottom right, so divide x by the width and y by the height",
        )
    return points


def polygon_of(name: str, value: object, fractions: bool = False, closed: bool = True) -> Array:
    """Returns the corners of a polygon as an (N, 2) array, or with `closed=False` the points of a path."""
    wanted = f"a list of {3 if closed else 2} to {MAX_CORNERS} points (x, y)"
    points = _points(name, value, fractions, wanted)
    if closed and len(points) > 1 and (points[0] == points[-1]).all():
        points = points[:-1]
    if not (3 if closed else 2) <= len(points) <= MAX_CORNERS:
        raise _invalid(name, value, f"use {wanted}")
    if closed and np.linalg.matrix_rank(points - points[0], tol=1e-9) < 2:
        raise _invalid(name, value, "its corners are on one line, so it encloses nothing")
    return points


def line_of(name: str, value: object, fractions: bool = False) -> Array:
    """Returns the two ends of a line as a (2, 2) array."""
    wanted = "two different points, as in [(x0, y0), (x1, y1)]"
    points = _points(name, value, fractions, wanted)
    if len(points) != 2 or (points[0] == points[1]).all():
        raise _invalid(name, value, f"use {wanted}")
    return points


def _listed(value: Any) -> Sequence[Any]:
    """Returns the polygons of a value that is either one polygon or a list of them."""
    is_list = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)
    return value if is_list and (len(value) == 0 or as_array(value[0]).ndim == 2) else [value]


def polygons_of(name: str, value: object, fractions: bool = False) -> tuple[Array, ...]:
    """Returns the corners of one polygon, or of each in a list, which may be empty."""
    if isinstance(value, list | tuple) and any(isinstance(each, Param) for each in value):
        raise GraphError(f"{name} has a Param within a list; put the whole list in one Param")
    polygons = tuple(polygon_of(name, each, fractions) for each in _listed(value))
    if (total := sum(map(len, polygons))) > MAX_CORNERS:
        raise GraphError(f"{name} has {total:,} corners; use at most {MAX_CORNERS} in all")
    return polygons


def named_shapes_of(
    name: str, value: object, fractions: bool, shape_of: Callable[[str, object, bool], Array]
) -> dict[str, Array]:
    """Returns a mapping from names to shapes, each of which is checked by `line_of` or `polygon_of`."""
    if not isinstance(value, Mapping) or not all(isinstance(key, str) and key for key in value):
        raise _invalid(name, value, 'use a mapping from names to points, as in {"door": [(x, y), ...]}')
    shapes = {key: shape_of(f"{name}[{key!r}]", each, fractions) for key, each in value.items()}
    if (total := sum(map(len, shapes.values()))) > MAX_CORNERS:
        raise GraphError(f"{name} has {total:,} points; use at most {MAX_CORNERS} in all")
    return shapes


def checked(parse: Callable[..., Any], name: str, value: object, *options: Any) -> Any:
    """Returns `parse(name, value, *options)`. A `Param` is returned as it is, and is checked whenever it is set."""
    if not isinstance(value, Param):
        return parse(name, value, *options)
    value._require((parse, name, options), lambda each: parse(name, each, *options), any_shape=True)
    return value


def as_figure(value: Any, figure: Figure, fractions: bool) -> Any:
    """Returns a checked value. If it is a `Param`, the live page lets people draw it as this kind of figure."""
    if isinstance(value, Param):
        value._usage.note_figure(figure, fractions)
    return value


def _with_warning(name: str, value: Any, fractions: bool) -> Any:
    """Returns a checked value, and warns if it lies within one pixel. That is right only for boxes from 0 to 1."""
    shapes = _listed(current(value))
    if not fractions and len(shapes) and all(np.min(each) >= 0 and np.max(each) <= 1 for each in shapes):
        _log.warning(
            "the points of %s are in pixels, but look like fractions; for those, give frame=frames", name
        )
    return value


def checked_polygon(name: str, value: object, *, fractions: bool = False, closed: bool = True) -> Any:
    """Checks a polygon, or a `Param` that holds one. With `closed=False` it is a path, and two points are enough."""
    value = as_figure(
        checked(polygon_of, name, value, fractions, closed), "polygon" if closed else "path", fractions
    )
    return _with_warning(name, value, fractions)


def checked_polygons(name: str, value: object, *, fractions: bool = False) -> Any:
    """Checks one polygon or a list of any number of them, or a `Param` that holds either."""
    value = as_figure(checked(polygons_of, name, value, fractions), "polygons", fractions)
    return _with_warning(name, value, fractions)


def checked_line(name: str, value: object, *, fractions: bool = False) -> Any:
    """Checks a line of two points, or a `Param` that holds one."""
    value = as_figure(checked(line_of, name, value, fractions), "line", fractions)
    return _with_warning(name, value, fractions)


def scale_of(frame: Spec | None) -> tuple[int, int]:
    """Returns what a point's x and y are multiplied by to give pixels."""
    return (1, 1) if frame is None else (frame.width, frame.height)


@lru_cache(maxsize=512)
def _corner_array(polygons: tuple[bytes, ...], scale: tuple[int, int], closed: bool) -> Array:
    words = np.zeros(1 + CORNER_WORDS * MAX_CORNERS, np.float32)
    rows, count = words[1:].reshape(-1, CORNER_WORDS), 0
    for each in polygons:
        points = np.frombuffer(each).reshape(-1, 2)
        if closed and (points[0] == points[-1]).all():
            points = points[:-1]
        end = count + len(points)
        rows[count:end, :2], rows[count:end, 2] = points * scale, np.arange(count, end) + 1
        rows[end - 1, 2], count = count if closed else end - 1, end
    words[0] = count
    words.flags.writeable = False
    return words


def corner_array(value: object, scale: tuple[int, int] = (1, 1), closed: bool = True) -> Array:
    """Returns the contents of `corner_table` for a checked value that is not a `Param`."""
    # Sources with polygons of their own take turns in a plan, so this may be asked again for every frame.
    return _corner_array(tuple(np.asarray(p, np.float64).tobytes() for p in _listed(value)), scale, closed)


def corner_table(value: object, frame: Spec | None = None, *, closed: bool = True) -> Tensor:
    """Returns a checked polygon, or list of polygons, as a float32 table of a fixed size, in pixels.

    The first word is the number of corners. Each corner then has three words: its x, its y, and the index of the
    corner that its edge leads to. So a corner is the last of its polygon if that index is not above its own. With
    `closed=False` the last corner leads to itself. If `frame` is given, the points are fractions of its size.
    """
    return table(partial(corner_array, scale=scale_of(frame), closed=closed), value)


def inside_corners(corners: Array, x: Array, y: Array) -> Array:
    """Returns whether each point is inside any polygon of a `corner_table`, or on an edge. `x` and `y` broadcast.

    It is the NumPy definition of `inside_corners` in `kernels/polygons.kernel`.
    """
    x, y = np.asarray(x, np.float32), np.asarray(y, np.float32)
    rows = corners[1:].reshape(-1, CORNER_WORDS)[: int(corners[0])]
    inside, is_odd = np.zeros((2, *np.broadcast_shapes(x.shape, y.shape)), bool)
    for number, (x0, y0, following) in enumerate(rows):
        x1, y1, _ = rows[int(following)]
        along, across = (x1 - x0) * (y - y0), (y1 - y0) * (x - x0)
        if y0 == y1:
            is_on_edge = np.abs(y - y0) <= abs(y0) * np.float32(EDGE_TOLERANCE)
        else:
            is_on_edge = (along == across) & (y >= min(y0, y1)) & (y <= max(y0, y1))
            is_odd ^= ((y0 > y) != (y1 > y)) & ((along > across) == (y1 > y0))
        inside |= is_on_edge & (x >= min(x0, x1)) & (x <= max(x0, x1))
        if following <= number:
            inside |= is_odd
            is_odd = np.zeros_like(inside)
    return np.asarray(inside)
