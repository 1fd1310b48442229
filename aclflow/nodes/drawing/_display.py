"""Builds the nodes that draw polygons and labels, which may differ for each source and frame."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.formats import FORMATS
from ...graph.operations import Map
from ...graph.params import Param
from ...graph.records import Array
from ...graph.stream import Stream
from ...ir.routine import Launch, Target, routine
from ...ir.settings import table
from ...ir.tensor import Tensor
from ..build import checks as check
from ..build.construction import add_node, compute, like, output
from ..build.operands import image, raw_image
from ..control.gating import time
from ._canvas import canvas_constants, check_drawable, full_level
from ._painting import FARTHEST, paint
from ._shapes import INK_LETTERS, LEAST_BYTES, POLYGON, SHAPE, Shape, pack

_RUN = 32  # the pixels that a work-item draws at a time, one for each bit of a mask
_FIELDS = {name.upper(): offset // 4 for name, (_, offset, *_) in (SHAPE.fields or {}).items()}


def _draw(picture: Tensor, shapes: Tensor, frame: Tensor) -> Tensor:
    spec = picture.spec
    check_drawable(spec)
    letters = [INK_LETTERS.index(each) for each in FORMATS[str(spec.format)].letters]
    constants = {**canvas_constants(spec), **{f"AT_{name}": at for name, at in _FIELDS.items()}}
    constants |= {"SHAPE_WORDS": SHAPE.itemsize // 4, "POLYGON": POLYGON, "FARTHEST": FARTHEST}
    constants["LETTERS"] = sum(letter << 4 * channel for channel, letter in enumerate(letters))
    unit = float(np.float32(full_level(spec) / 255))

    def launches(target: Target) -> list[Launch]:
        lanes, group = (1, (1, 16)) if target.schedule == "strips" else (-(-spec.width // _RUN), (8, 16))
        source = kernel_source("canvas") + kernel_source("draw_shapes")
        return [Launch(source, "draw_shapes", (lanes, spec.height), group, constants)]

    def draw(shapes: Array, canvas: Array, frame_width: int, frame_height: int, **_: object) -> None:
        paint(np.atleast_3d(canvas), shapes, np.array([frame_width, frame_height], np.float32), letters, unit)

    scalars = {"height": spec.height, "width": spec.width, "unit": unit}
    scalars |= {"frame_height": frame.spec.height, "frame_width": frame.spec.width}
    return routine(
        "draw_shapes", {"shapes": shapes}, {"canvas": picture}, scalars=scalars, numpy=draw, launches=launches
    )[0]


def draw_shapes(
    s: Stream,
    shapes_of: Callable[..., Iterable[Shape]],
    *settings: object,
    frame: Stream | None = None,
    least_bytes: int = LEAST_BYTES,
    device: str | None = None,
) -> Stream:
    """Draws, in order, the `Polygon`s and `Label`s that `shapes_of` makes of each frame's `settings`.

    A setting is a stream, a `Param` or a plain value. If all are plain, `shapes_of` is called only once, and
    otherwise on a thread for every frame. With `frame`, points are fractions of that stream's size. The shapes can
    change without a new plan while they fit `least_bytes`, of which a label takes one for each of its pixels.
    """
    picture, is_relative = image(s), frame is not None
    sized = [] if frame is None or frame is s else [raw_image(check.stream(frame, "frame"))]
    if not any(isinstance(each, Stream | Param) for each in settings):
        fixed = pack(shapes_of(*settings), is_relative)

        def define_fixed(picture: Tensor, frame: Tensor | None = None) -> Tensor:
            return _draw(picture, table(lambda: fixed), frame or picture)

        return compute(define_fixed, picture, *sized, gives=like(s), device=device)

    is_changing = [isinstance(each, Stream | Param) for each in settings]
    plain = [None if changes else each for each, changes in zip(settings, is_changing, strict=True)]

    def display_list(_: float, *values: Any) -> Array:
        latest = iter(values)
        given = (next(latest) if changes else each for each, changes in zip(plain, is_changing, strict=True))
        return pack(shapes_of(*given), is_relative, least_bytes)

    def define(picture: Tensor, shapes: Tensor, frame: Tensor | None = None) -> Tensor:
        return _draw(picture, shapes, frame or picture)

    changing = [each for each in settings if isinstance(each, Stream | Param)]
    # The frame's time ties the node to the frames of `s` without bringing their pixels to the host.
    operands = [time(s), *(each._presented() if isinstance(each, Stream) else each for each in changing)]
    shapes = output(add_node(Map(lambda: display_list), operands))
    return compute(define, picture, shapes, *sized, gives=like(s), device=device)
