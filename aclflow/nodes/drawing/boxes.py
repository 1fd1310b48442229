"""The node that draws boxes and their labels, and its NumPy definition."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.errors import GraphError, brief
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
from ..build.checks import Numbers
from ..build.construction import compute, like, node
from ..build.operands import image, records
from ._canvas import COLOURS, LUMA, colour_field, colour_pixel, colours_of, field_number, record_launch, rgb
from ._font import CELL_HEIGHT, CELL_WIDTH, encode_text, glyphs

_PASSES = {"PAINT": 0, "CLEAR": 1, "CLAIM": 2, "PAINT_WON": 3}
_LONGEST_NAME = 40
_LABEL_OVERHEAD = 36  # room for a label's length, and for the longest class number, track id and score
_MAX_TEXT_SCALE = 32


@dataclass(frozen=True)
class _LabelFormat:
    """The contents of a box's label: its class and track if `labels`, and its score if `scores`."""

    labels: bool
    names: tuple[bytes, ...]
    scores: bool

    def text(self, kind: int, score: float, track: int) -> bytes:
        words = []
        if self.labels:
            if 0 <= kind < len(self.names):
                words.append(self.names[kind])
            elif self.names or track < 0:
                words.append(b"%d" % kind)
            if track >= 0:
                words.append(b"#%d" % track)
        if self.scores and abs(score) < 1e9:
            hundredths = np.rint(np.float32(score) * np.float32(100))
            words.append(b"%.2f" % (hundredths / 100) if abs(score) < 10 else b"%d" % round(score))
        return b" ".join(filter(None, words))

    def name_table(self) -> Array:
        """Returns the names as one array: their offsets, the end of the last one, and then their characters."""
        starts = np.cumsum([len(self.names) + 1, *map(len, self.names)])
        return np.array([*starts, *b"".join(self.names)], np.int32)


def _label_format(labels: object, scores: bool) -> _LabelFormat:
    if isinstance(labels, bool):
        return _LabelFormat(labels, (), scores)
    names = list(labels) if isinstance(labels, Iterable) and not isinstance(labels, str | Mapping) else [None]
    if not all(isinstance(name, str) for name in names):
        raise GraphError(f"labels={brief(labels)} is not valid; use True, False or a list of class names")
    return _LabelFormat(True, tuple(encode_text(str(name))[:_LONGEST_NAME] for name in names), scores)


def _colour_table(color: object, spec: Spec) -> Array:
    """Returns each colour as a pixel, followed by a black or white pixel for text on that colour."""
    pairs = ((each, 0 if LUMA @ rgb(each) >= 128 else 255) for each in colours_of(color))
    return np.concatenate([colour_pixel(each, spec) for pair in pairs for each in pair])


def _font_rows() -> Array:
    return np.asarray(glyphs() @ (1 << np.arange(CELL_WIDTH)), np.int32).ravel()


def _draw_label(canvas: Array, text: bytes, left: int, top: int, scale: int, inks: Array) -> None:
    dots = np.pad(np.hstack(list(glyphs()[list(text)])), ((0, 0), (0, 1)))
    bitmap = dots.repeat(scale, 0).repeat(scale, 1).astype(np.intp)
    left, top = max(min(left, canvas.shape[1] - bitmap.shape[1]), 0), max(top - len(bitmap), 0)
    area = canvas[top : top + len(bitmap), left : left + bitmap.shape[1]]
    area[:] = inks[bitmap[: len(area), : area.shape[1]]]


def _draw(
    canvas: Array, found: Array, inks: Array, thickness: int, label_format: _LabelFormat, text_scale: int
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
        if text := label_format.text(*found[["idx_class", "score", "track_id"]][box].tolist()):
            _draw_label(canvas, text, corners[box, 0], corners[box, 1], text_scale, inks[box])


def _launches(
    spec: Spec, capacity: int, field: str | None, label_format: _LabelFormat, target: Target
) -> list[Launch]:
    source = kernel_source("boxes") + kernel_source("draw_boxes")
    labelled = label_format.labels or label_format.scores
    constants = {"CHANNELS": spec.channels, "COLOURS": COLOURS, "LABELLED": labelled, **_PASSES}
    constants |= {"CELL_WIDTH": CELL_WIDTH, "CELL_HEIGHT": CELL_HEIGHT}
    constants["COLOURED_BY"] = field_number(field)
    room = _LABEL_OVERHEAD + max(map(len, label_format.names), default=0)
    sizes = {"text_room": room, "name_count": len(label_format.names)}
    scalars = {"with_labels": int(label_format.labels), "with_scores": int(label_format.scores), **sizes}
    passes = ("CLEAR", "CLAIM", "PAINT_WON") if labelled or field else ("PAINT",)
    launches = [
        record_launch(source, "draw_boxes", capacity, target, {**constants, "PASS": _PASSES[each]})
        for each in passes
    ]
    if labelled:
        launches.insert(0, Launch(source, "write_labels", (capacity,)))
    scratch = {
        "texts": plain_spec((capacity, room), np.int32) if labelled else plain_spec((), np.int32),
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
    device: str | None = None,
) -> Stream:
    """Outlines each `DETECTION` on the image, inwards from the box's edges, and labels it if asked.

    `color` is RGB from 0 to 255, or `"class"` or `"track"` for one of 16 colours by `idx_class` or
    `track_id`. `labels=True` writes `#track_id` above a box that has one, and else its class number. A list
    of class names writes the name (its first 40 characters) and then any track id. `scores=True` adds the
    score. Text is in Latin capitals, `7 * text_scale` pixels high. Later boxes cover earlier ones, and
    labels cover outlines.

    Accuracy: an outline equals `thickness` nested `cv2.rectangle`s, and every device draws the same labels.
    """
    field = colour_field(color)
    check.number("thickness", thickness, 1)
    check.number("text_scale", text_scale, 1, _MAX_TEXT_SCALE)
    label_format = _label_format(labels, scores)

    def define(picture: Tensor, detections: Tensor) -> Tensor:
        spec = picture.spec

        def draw(
            boxes: Array, inks: Array, canvas: Array, thickness: int, text_scale: int, **_: object
        ) -> None:
            found = unpack_records(boxes, DETECTION)[0]
            picks = found[field] % COLOURS if field else np.zeros(len(found), np.intp)
            pairs = inks.reshape(-1, 2, spec.channels)[picks]
            _draw(np.atleast_3d(canvas), found, pairs, int(thickness), label_format, int(text_scale))

        inputs = {"boxes": detections, "inks": table(_colour_table, color, spec)}
        if label_format.labels or label_format.scores:
            inputs |= {"font": table(_font_rows), "names": table(label_format.name_table)}
        return routine(
            "draw_boxes",
            inputs,
            {"canvas": picture},
            scalars={
                "thickness": whole(thickness, (1, MAX_SIDE)),
                "text_scale": whole(text_scale, (1, _MAX_TEXT_SCALE)),
                "height": spec.height,
                "width": spec.width,
            },
            numpy=draw,
            launches=lambda target: _launches(spec, detections.spec.shape[0], field, label_format, target),
        )[0]

    return compute(define, image(s), records(boxes, DETECTION), gives=like(s), device=device)
