"""Nodes that draw points, motion vectors and masks on an image."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.params import Param
from ...graph.records import COORDINATES, KEYPOINT, Array, unpack_records
from ...graph.stream import Stream
from ...ir.arithmetic import as_float, round_shift
from ...ir.expr import INT, Expr, where
from ...ir.routine import routine
from ...ir.settings import derived, real, table, whole
from ...ir.tensor import Channel, Tensor, per_channel
from ..algorithms.coordinates import nearest_pixels
from ..build import checks as check
from ..build.checks import Number, Numbers
from ..build.construction import compute, like, node
from ..build.masks import check_mask_size, mask_operand
from ..build.operands import image, records
from ._canvas import check_color, colour_pixel, record_launch
from ._strokes import LONGEST_LINE, MAX_RADIUS, MAX_THICKNESS, discs, segments

_OPACITY_BITS = 7  # the difference of two bytes times a weight of this many bits fits 16 bits


def _drawing_routine(
    entry: str,
    picture: Tensor,
    inputs: Mapping[str, Tensor],
    color: object,
    sizes: Mapping[str, Expr],
    numpy: Callable[..., None],
) -> Tensor:
    spec, points = picture.spec, inputs["points"].spec
    source = kernel_source("strokes") + kernel_source("draw_points")
    constants = {"CHANNELS": spec.channels, "FIELDS": points.dtype.itemsize // 4, "LONGEST": LONGEST_LINE}
    return routine(
        entry,
        {**inputs, "inks": table(colour_pixel, color, spec)},
        {"canvas": picture},
        scalars={**sizes, "height": spec.height, "width": spec.width},
        numpy=numpy,
        launches=lambda target: [
            record_launch(source, entry, points.shape[0], target, {**constants, "INK": 0})
        ],
    )[0]


@node
def draw_points(
    s: Stream,
    points: Stream,
    *,
    color: Numbers = (0, 255, 0),
    radius: int | Param = 3,
    device: str | None = None,
) -> Stream:
    """Draws a filled circle on an image at each `KEYPOINT` or `COORDINATES` record.

    `color` is an RGB triple from 0 to 255. `radius` is in pixels, and 0 marks a single pixel. Every point is drawn,
    whatever its `tracking_status`.

    Accuracy: equals a filled `cv2.circle` at the nearest pixel.
    """
    check_color(color)
    check.number("radius", radius, 0, MAX_RADIUS, whole=True)

    def define(picture: Tensor, marks: Tensor) -> Tensor:
        def draw(points: Array, inks: Array, canvas: Array, radius: int, **_: object) -> None:
            found = unpack_records(points, marks.spec.dtype)[0]
            discs(canvas, nearest_pixels(found), int(radius), inks)

        sizes = {"radius": whole(radius, (0, MAX_RADIUS))}
        return _drawing_routine("draw_points", picture, {"points": marks}, color, sizes, draw)

    return compute(define, image(s), records(points, KEYPOINT, COORDINATES), gives=like(s), device=device)


def _draw_tracks(
    origins: Array, points: Array, inks: Array, canvas: Array, radius: int, thickness: int, **_: object
) -> None:
    before, after = (unpack_records(each, KEYPOINT)[0] for each in (origins, points))
    followed = np.flatnonzero(after["tracking_status"][: len(before)])
    starts, ends = (nearest_pixels(each[followed]) for each in (before, after))
    segments(canvas, starts, ends, int(thickness), inks)
    discs(canvas, ends, int(radius), inks)


@node
def draw_tracks(
    s: Stream,
    before: Stream,
    after: Stream,
    *,
    color: Numbers = (0, 255, 0),
    thickness: int | Param = 1,
    radius: int | Param = 2,
    device: str | None = None,
) -> Stream:
    """Draws a line from each `KEYPOINT` in `before` to its match in `after`, with a filled circle at the `after` end.

    Points are matched by their index, which is how `optical_flow` returns them. A point is left out if it has no match,
    if its `tracking_status` in `after` is 0, or if its line would be over 32,767 pixels long.

    `color` is an RGB triple from 0 to 255, and `radius` is the circle's radius in pixels. `thickness` is the line's
    width in pixels, measured along a row or a column, whichever is shorter.

    Accuracy: equals `cv2.line` and a filled `cv2.circle` at `thickness=1`, if both ends are in the image.
    """
    check_color(color)
    check.number("thickness", thickness, 1, MAX_THICKNESS, whole=True)
    check.number("radius", radius, 0, MAX_RADIUS, whole=True)

    def define(picture: Tensor, origins: Tensor, points: Tensor) -> Tensor:
        inputs = {"origins": origins, "points": points}
        sizes = {
            "radius": whole(radius, (0, MAX_RADIUS)),
            "thickness": whole(thickness, (1, MAX_THICKNESS)),
        }
        return _drawing_routine("draw_tracks", picture, inputs, color, sizes, _draw_tracks)

    ends = records(before, KEYPOINT), records(after, KEYPOINT)
    return compute(define, image(s), *ends, gives=like(s), device=device)


@node
def draw_mask(
    s: Stream,
    mask: Stream,
    *,
    color: Numbers = (0, 255, 0),
    opacity: Number = 0.5,
    device: str | None = None,
) -> Stream:
    """Tints an image where `mask` is not zero.

    `mask` must have one channel and the same size as the image. `color` is an RGB triple from 0 to 255, and `opacity=1`
    paints a solid colour.

    Accuracy: within 1 of `cv2.addWeighted` of the image and the colour.
    """
    check_color(color)
    check.number("opacity", opacity, 0, 1)
    check.stream(mask, "mask")

    def define(picture: Tensor, marks: Tensor) -> Tensor:
        check_mask_size(marks, picture)
        covered, [inks] = marks.channels[0].here, table(colour_pixel, color, picture.spec).channels

        def tinted(channel: Channel) -> Expr:
            step = inks.at(0, channel.number) - channel.here
            if picture.spec.dtype.itemsize > 1:
                return where(covered, channel.here + as_float(step) * real(opacity), channel.here)
            solid = 1 << _OPACITY_BITS
            weight = derived(opacity, lambda share: round(share * solid), INT, (0, solid))
            return channel.here + round_shift(step * where(covered, weight, 0), _OPACITY_BITS)

        return per_channel(picture, tinted)

    return compute(define, image(s), mask_operand(mask), gives=like(s), device=device)
