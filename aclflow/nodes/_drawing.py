"""Annotations."""

from __future__ import annotations

import numpy as np

from ..compiler.dialect import kernel_source
from ..graph.errors import GraphError, brief
from ..graph.formats import FORMATS
from ..graph.params import Param
from ..graph.records import DETECTION, Array, unpack_records
from ..graph.routine import Launch, routine
from ..graph.settings import table, whole
from ..graph.spec import MAX_SIDE, Spec
from ..graph.stream import Stream
from ..graph.tensor import Tensor
from . import _checks as check
from ._build import compute, like, node
from ._checks import Numbers
from ._operands import image, records

__all__ = ["draw_boxes"]

_GROUPS = 64
_FAR = 1e8


def _ink(color: object, spec: Spec) -> Array:
    """An RGB colour, on a scale of 0 to 255, as one pixel of `spec`."""
    levels = np.atleast_1d(np.asarray(color, np.float64))
    if len(levels) not in (1, 3) or spec.format is None:
        raise GraphError(
            f"cannot draw color={brief(color)} on {spec}; give red, green and blue for a picture"
        )
    red, green, blue = np.broadcast_to(levels.clip(0, 255), 3)
    by_letter = {"r": red, "g": green, "b": blue, "a": 255, "y": 0.299 * red + 0.587 * green + 0.114 * blue}
    pixel = np.array([by_letter[letter] for letter in FORMATS[spec.format].planes[0][0]])
    if spec.dtype.kind == "f":
        return pixel.astype(spec.dtype)
    return np.rint(pixel * min((1 << spec.bit_depth) - 1, np.iinfo(spec.dtype).max) / 255).astype(spec.dtype)


def _outline(boxes: Array, ink: Array, canvas: Array, thickness: int, height: int, width: int) -> None:
    found = unpack_records(boxes, DETECTION)[0]
    corners = np.stack([found["x"], found["y"], found["x"] + found["width"], found["y"] + found["height"]], 1)
    for left, top, right, bottom in np.rint(np.fmin(np.fmax(corners, -_FAR), _FAR)).astype(int).tolist():
        for x0, y0, x1, y1 in (
            (left, top, right, min(top + thickness, bottom)),
            (left, max(bottom - thickness, top), right, bottom),
            (left, top, min(left + thickness, right), bottom),
            (max(right - thickness, left), top, right, bottom),
        ):
            canvas[max(y0, 0) : max(y1, 0), max(x0, 0) : max(x1, 0)] = ink


@node
def draw_boxes(
    s: Stream,
    boxes: Stream,
    *,
    color: Numbers = (0, 255, 0),
    thickness: int | Param = 2,
    device: str | None = None,
) -> Stream:
    """The image with each `DETECTION` outlined, inwards from its edges. `color` is RGB from 0 to 255."""
    check.numbers("color", color)
    check.number("thickness", thickness, 1)

    def define(picture: Tensor, found: Tensor) -> Tensor:
        spec = picture.spec
        constants = {"CHANNELS": spec.channels}
        return routine(
            "draw_boxes",
            {"boxes": found, "ink": table(_ink, color, spec)},
            {"canvas": picture},
            scalars={
                "thickness": whole(thickness, (1, MAX_SIDE)),
                "height": spec.height,
                "width": spec.width,
            },
            numpy=_outline,
            launches=lambda _: [
                Launch(kernel_source("draw_boxes"), "outline", (_GROUPS * 64,), (64,), constants)
            ],
        )[0]

    return compute(define, image(s), records(boxes, DETECTION), gives=like(s), device=device)
