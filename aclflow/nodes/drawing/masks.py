"""The node that tints each object's mask."""

from __future__ import annotations

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.errors import GraphError
from ...graph.masks import WORD_BITS
from ...graph.records import DETECTION, Array, unpack_records
from ...graph.spec import Spec, plain_spec
from ...graph.stream import Stream
from ...ir.expr import INT
from ...ir.routine import Launch, Target, routine
from ...ir.settings import derived, real, table
from ...ir.tensor import Tensor
from ..build import checks as check
from ..build.checks import Number, Numbers
from ..build.construction import compute, like, node
from ..build.instances import TABLE_COLUMNS, masks_in, packed_masks
from ..build.operands import image, records
from ._canvas import COLOURS, colour_field, colour_pixel, colours_of, field_number

_OPACITY_BITS = 8
_WORDS_AT_ONCE = 4  # along a row, on a GPU
_OTHER_SIZE, _OTHER_COUNT = 1, 2


def _mismatch(status: int) -> GraphError:
    if status == _OTHER_SIZE:
        return GraphError(
            "the masks and the image differ in size; draw on the frames that the masks were found in"
        )
    return GraphError(
        "there must be one mask for each box; if you leave out some boxes, leave out their masks too"
    )


def _inks(color: object, spec: Spec) -> Array:
    return np.concatenate([colour_pixel(each, spec) for each in colours_of(color)])


def _tinted(pixels: Array, ink: Array, weight: int, opacity: float) -> Array:
    if pixels.dtype.kind == "f":
        wide = pixels.astype(np.promote_types(pixels.dtype, np.float32))
        return np.asarray(wide + (ink - wide) * wide.dtype.type(opacity))
    step = ink.astype(np.int32) - pixels
    return np.asarray(pixels + ((step * weight + (1 << _OPACITY_BITS - 1)) >> _OPACITY_BITS))


def _launch(spec: Spec, field: str | None, target: Target) -> Launch:
    lanes, words = (1, 1) if target.schedule == "strips" else (WORD_BITS, _WORDS_AT_ONCE)
    constants = {"CHANNELS": spec.channels, "FLOAT_BYTES": spec.dtype.itemsize * (spec.dtype.kind == "f")}
    constants |= {"COLOURS": COLOURS, "COLOURED_BY": field_number(field), "OPACITY_BITS": _OPACITY_BITS}
    constants |= {"LANES": lanes, "WORDS_AT_ONCE": words, "TABLE_COLUMNS": TABLE_COLUMNS}
    constants |= {"OTHER_SIZE": _OTHER_SIZE, "OTHER_COUNT": _OTHER_COUNT}
    source = kernel_source("boxes") + kernel_source("draw_masks")
    return Launch(source, "draw_masks", (lanes * words, spec.height), (lanes, 4), constants)


@node
def draw_masks(
    s: Stream,
    masks: Stream,
    boxes: Stream,
    *,
    color: Numbers | str = "class",
    opacity: Number = 0.5,
    device: str | None = None,
) -> Stream:
    """Tints the area of each object's mask on an image.

    `masks` is the result of `instance_masks`, or an array of shape `(boxes, height, width)` that matches the image's
    size. `boxes` must have one `DETECTION` for each mask, in the same order. `track` preserves that order.

    `color` is the same as for `draw_boxes`, so a mask can have the colour of its box. `opacity=1` paints a solid
    colour. Where masks overlap, later ones are drawn over earlier ones.

    Accuracy: each mask is within 1 of `cv2.addWeighted` of the image and its colour, for uint8.
    """
    field = colour_field(color)
    check.number("opacity", opacity, 0, 1)

    def define(picture: Tensor, detections: Tensor, places: Tensor, bits: Tensor) -> Tensor:
        spec = picture.spec

        def draw(
            boxes: Array,
            table: Array,
            words: Array,
            inks: Array,
            canvas: Array,
            status: Array,
            weight: int,
            opacity: float,
            **_: object,
        ) -> None:
            found, shapes = unpack_records(boxes, DETECTION)[0], masks_in(table, words)
            is_sized = shapes.shape[1:] == canvas.shape[:2]
            status[...] = _OTHER_SIZE if not is_sized else _OTHER_COUNT if len(shapes) != len(found) else 0
            if status.any():
                return
            picks = found[field] % COLOURS if field else np.zeros(len(found), np.intp)
            for ink, (region, inside) in zip(
                inks.reshape(-1, spec.channels)[picks], shapes._patches(), strict=True
            ):
                area = np.atleast_3d(canvas)[region]
                area[inside] = _tinted(area[inside], ink, int(weight), opacity)

        solid = 1 << _OPACITY_BITS
        drawn, status = routine(
            "draw_masks",
            {"boxes": detections, "table": places, "words": bits, "inks": table(_inks, color, spec)},
            {"canvas": picture, "status": plain_spec((), np.int32)},
            scalars={
                "weight": derived(opacity, lambda share: round(share * solid), INT, (0, solid)),
                "opacity": real(opacity),
                "height": spec.height,
                "width": spec.width,
            },
            numpy=draw,
            launches=lambda target: [_launch(spec, field, target)],
        )
        status.dense().check = _mismatch
        return drawn

    operands = image(s), records(check.stream(boxes, "boxes"), DETECTION), *packed_masks(masks)
    return compute(define, *operands, gives=like(s), device=device)
