"""The node that draws boxes and their labels, and its NumPy definition."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.limits import MAX_SIDE
from ...graph.params import Param
from ...graph.records import DETECTION, Array, unpack_records
from ...graph.spec import Spec, plain_spec
from ...graph.stream import Stream
from ...ir.routine import Launch, Target, routine
from ...ir.settings import table, whole
from ...ir.tensor import Tensor
from ..algorithms.coordinates import box_corners
from ..build import checks as check
from ..build.checks import Numbers, PathLike
from ..build.construction import compute, like, node
from ..build.operands import image, records
from ._box_labels import ATLAS_CONSTANTS, MAX_TEXT_SCALE, TEXT_WORDS, LabelFormat, checked_label_format
from ._canvas import (
    COLOURS,
    LUMA,
    blend,
    canvas_constants,
    colour_field,
    colour_pixel,
    colours_of,
    field_number,
    record_launch,
    rgb,
)

_PASSES = {"PAINT": 0, "CLEAR": 1, "CLAIM": 2, "PAINT_WON": 3}


def _colour_table(color: object, spec: Spec) -> Array:
    """Returns each colour as a pixel, followed by a black or white pixel for text on that colour."""
    pairs = ((each, 0 if LUMA @ rgb(each) >= 128 else 255) for each in colours_of(color))
    return np.concatenate([colour_pixel(each, spec) for pair in pairs for each in pair])


def _draw_label(canvas: Array, coverage: Array, left: int, top: int, inks: Array) -> None:
    left, top = max(min(left, canvas.shape[1] - coverage.shape[1]), 0), max(top - len(coverage), 0)
    area = canvas[top : top + len(coverage), left : left + coverage.shape[1]]
    area[:] = blend(
        np.broadcast_to(inks[0], area.shape), inks[1], coverage[: len(area), : area.shape[1], None]
    )


def _draw(
    canvas: Array, found: Array, inks: Array, thickness: int, label_of: Callable[..., Array | None]
) -> None:
    """Draws all outlines and then all labels. `inks` holds a box colour and a text colour for each box."""
    corners = np.rint(box_corners(found)).astype(np.int64)
    seen = np.flatnonzero((corners[:, :2].clip(0) < np.minimum(corners[:, 2:], canvas.shape[1::-1])).all(1))
    for box in seen:
        left, top, right, bottom = corners[box].tolist()
        for x0, y0, x1, y1 in (
            (left, top, right, min(top + thickness, bottom)),
            (left, max(bottom - thickness, top), right, bottom),
            (left, top, min(left + thickness, right), bottom),
            (max(right - thickness, left), top, right, bottom),
        ):
            canvas[max(y0, 0) : max(y1, 0), max(x0, 0) : max(x1, 0)] = inks[box, 0]
    for box in seen:
        if (coverage := label_of(*found[["idx_class", "score", "track_id"]][box].tolist())) is not None:
            _draw_label(canvas, coverage, corners[box, 0], corners[box, 1], inks[box])


def _launches(
    spec: Spec, capacity: int, field: str | None, label_format: LabelFormat, target: Target
) -> list[Launch]:
    source = kernel_source("boxes") + kernel_source("draw_boxes")
    labelled = label_format.labels or label_format.scores
    constants = {**canvas_constants(spec), "COLOURS": COLOURS, "LABELLED": labelled, **_PASSES}
    constants |= ATLAS_CONSTANTS
    constants["COLOURED_BY"] = field_number(field)
    scalars = {"with_labels": int(label_format.labels), "with_scores": int(label_format.scores)}
    scalars["name_count"] = len(label_format.names)
    passes = ("CLEAR", "CLAIM", "PAINT_WON") if labelled or field else ("PAINT",)
    launches = [
        record_launch(source, "draw_boxes", capacity, target, {**constants, "PASS": _PASSES[each]})
        for each in passes
    ]
    if labelled:
        launches.insert(0, Launch(source, "write_labels", (capacity,), constants=ATLAS_CONSTANTS))
    scratch = {
        "texts": plain_spec((capacity, TEXT_WORDS), np.int32) if labelled else plain_spec((), np.int32),
        "owners": plain_spec((spec.height, spec.width) if len(passes) > 1 else (), np.int32),
    }
    return [replace(launch, scalars=scalars, scratch=scratch) for launch in launches]


@node
def draw_boxes(
    s: Stream,
    boxes: Stream,
    *,
    color: Numbers | str = (0, 255, 0),
    thickness: int | Param = 2,
    labels: bool | Sequence[str] = False,
    scores: bool = False,
    text_scale: int | Param = 2,
    font: PathLike | None = None,
    device: str | None = None,
) -> Stream:
    """Draws the outline of each `DETECTION` box on an image, with an optional label.

    - `color` is an RGB triple from 0 to 255. `"class"` or `"track"` picks one of 16 colours by each box's `idx_class`
      or `track_id`.
    - `thickness` is the width of the outline in pixels, measured inwards from the edges of the box.
    - `labels=True` writes `#track_id` above a tracked box, and the class number above any other. A list of class names
      writes the first 40 characters of the name, followed by the track id if there is one. Names may be in any script.
    - `scores=True` adds the score to the label.
    - `text_scale` sets the font size to `9 * text_scale` pixels. `font` is the same as for `draw_text`.

    Later boxes are drawn over earlier ones, and labels are drawn over outlines.

    Accuracy: an outline equals `thickness` nested `cv2.rectangle`s, and every device draws the same labels.
    """
    field = colour_field(color)
    check.number("thickness", thickness, 1, whole=True)
    check.number("text_scale", text_scale, 1, MAX_TEXT_SCALE, whole=True)
    label_format = checked_label_format(labels, scores, font, text_scale)

    def define(picture: Tensor, detections: Tensor) -> Tensor:
        spec = picture.spec

        def draw(
            boxes: Array, inks: Array, canvas: Array, thickness: int, atlas: Array | None = None, **_: object
        ) -> None:
            found = unpack_records(boxes, DETECTION)[0]
            picks = found[field] % COLOURS if field else np.zeros(len(found), np.intp)
            pairs = inks.reshape(-1, 2, spec.channels)[picks]
            _draw(np.atleast_3d(canvas), found, pairs, int(thickness), partial(label_format.coverage, atlas))

        inputs = {"boxes": detections, "inks": table(_colour_table, color, spec)}
        if label_format.labels or label_format.scores:
            inputs["atlas"] = table(label_format.atlas, text_scale)
        return routine(
            "draw_boxes",
            inputs,
            {"canvas": picture},
            scalars={
                "thickness": whole(thickness, (1, MAX_SIDE)),
                "height": spec.height,
                "width": spec.width,
            },
            numpy=draw,
            launches=lambda target: _launches(spec, detections.spec.shape[0], field, label_format, target),
        )[0]

    return compute(define, image(s), records(boxes, DETECTION), gives=like(s), device=device)
