"""Polygons and labels, and the display list in which `kernels/draw_shapes.kernel` receives them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from ...graph.records import Array
from ._canvas import LUMA, rgb
from ._fonts import BUILT_IN, Font
from ._lettering import margin, render

INK_LETTERS = "rgbay"
POLYGON, LABEL = 0, 1
ROW_WORDS = 256
LEAST_BYTES = 1 << 14

# A display list is the number of shapes, a `SHAPE` for each, and then their corners and bitmaps.
SHAPE = np.dtype(
    [
        ("kind", "<i4"),
        ("start", "<i4"),  # the first word of its corners or its bitmap
        ("is_relative", "<i4"),  # whether its points are fractions
        ("bounds", "<f4", 4),  # a polygon's left, top, right and bottom; a label's position, twice
        ("size", "<i4", 2),  # a polygon's number of corners and thickness; a label's width and height
        ("shift", "<i4", 2),  # from a label's position to its top left corner
        ("opacity", "<i4"),  # of `fill`, from 0 to 255
        ("ink", "<f4", len(INK_LETTERS)),
        ("fill", "<f4", len(INK_LETTERS)),
    ]
)


@dataclass(frozen=True)
class Polygon:
    """An outline through `points`, filled with its colour at `opacity`. Two points make a line."""

    points: npt.ArrayLike
    color: object = (0, 255, 0)
    thickness: int = 2
    opacity: float = 0.25


@dataclass(frozen=True)
class Label:
    """A text on a plate of the colour `background`, or on none.

    `anchor` is the point of the plate that lies at `position`, in fractions of the plate's width and height. A plate
    that would leave the picture is moved into it.
    """

    text: str
    position: npt.ArrayLike
    size: int = 20
    color: object = (255, 255, 255)
    background: object = (0, 0, 0)
    opacity: float = 0.6
    anchor: tuple[float, float] = (0, 0)
    font: Font = BUILT_IN


Shape = Polygon | Label


def _levels(color: object) -> list[float]:
    levels = rgb(color)
    return [*levels.tolist(), 255, LUMA @ levels]


def _points(points: npt.ArrayLike) -> Array:
    return np.nan_to_num(np.asarray(points, np.float64).reshape(-1, 2)).clip(-1e8, 1e8).astype(np.float32)


def _polygon_entry(shape: Polygon) -> tuple[tuple[object, ...], bytes]:
    points, ink = _points(shape.points), _levels(shape.color)
    if len(points) < 2:
        return (), b""
    size, opacity = (len(points), round(shape.thickness)), round(255 * shape.opacity) * (len(points) > 2)
    return ([*points.min(0), *points.max(0)], size, (0, 0), opacity, ink, ink), points.tobytes()


def _label_entry(shape: Label) -> tuple[tuple[object, ...], bytes]:
    if not shape.text:
        return (), b""
    size = round(shape.size)
    bitmap = render(shape.text, size, shape.font, margin(size))
    extent = bitmap.shape[::-1]
    shift = [-round(side * share) for side, share in zip(extent, shape.anchor, strict=True)]
    opacity, fill = (0, 0) if shape.background is None else (round(255 * shape.opacity), shape.background)
    bounds = _points(shape.position)[0].tolist() * 2
    return (bounds, extent, shift, opacity, _levels(shape.color), _levels(fill)), bitmap.tobytes()


def pack(shapes: Iterable[Shape], is_relative: bool, least_bytes: int = LEAST_BYTES) -> Array:
    """Returns a display list. Its length is `least_bytes` or more, and a power of four, so few lengths occur."""
    entries = [
        (POLYGON, *_polygon_entry(each)) if isinstance(each, Polygon) else (LABEL, *_label_entry(each))
        for each in shapes
    ]
    entries = [each for each in entries if each[2]]
    headers, contents, start = [], [], 1 + len(entries) * SHAPE.itemsize // 4
    for kind, fields, content in entries:
        headers.append((kind, start, is_relative, *fields))
        contents.append(content + bytes(-len(content) % 4))
        start += len(contents[-1]) // 4
    used = b"".join([np.int32(len(entries)).tobytes(), np.array(headers, SHAPE).tobytes(), *contents])
    words = np.zeros(4 ** -(-(max(len(used), least_bytes, LEAST_BYTES) - 1).bit_length() // 2) // 4, np.int32)
    words[:start] = np.frombuffer(used, np.int32)
    return words.reshape(-1, ROW_WORDS)


def unpack(words: Array) -> Sequence[tuple[np.void, Array]]:
    """Returns each `SHAPE` of a display list, with its corners or its bitmap."""
    words = words.reshape(-1)
    shapes: list[tuple[np.void, Array]] = []
    for shape in words[1 : 1 + words[0] * SHAPE.itemsize // 4].view(SHAPE):
        content, (across, down) = words[shape["start"] :], shape["size"]
        if shape["kind"] == POLYGON:
            shapes.append((shape, content[: 2 * across].view(np.float32).reshape(-1, 2)))
        else:
            shapes.append((shape, content.view(np.uint8)[: across * down].reshape(down, across)))
    return shapes
