"""The node that writes text on an image."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral, Real
from string import Formatter
from typing import Any

import numpy as np

from ...graph.errors import GraphError, brief
from ...graph.params import Param
from ...graph.records import as_array
from ...graph.stream import Stream
from ...ir.settings import current
from ..build import checks as check
from ..build.checks import Number, Numbers, PathLike
from ..build.construction import node
from ._canvas import check_color
from ._display import draw_shapes
from ._fonts import checked_font
from ._lettering import MAX_TEXT_SIZE, check_length
from ._shapes import Label

_ANCHORS = {
    "top_left": (0, 0),
    "top": (0.5, 0),
    "top_right": (1, 0),
    "left": (0, 0.5),
    "center": (0.5, 0.5),
    "right": (1, 0.5),
    "bottom_left": (0, 1),
    "bottom": (0.5, 1),
    "bottom_right": (1, 1),
}
_USUAL_CHARACTERS = 128  # A text of this length needs no larger buffer than a short one.
_MAX_RESERVED_BYTES = 1 << 20


def _as_text(value: Any, format: str | None) -> str:
    if isinstance(value, np.ndarray | np.generic) and value.size == 1 and not value.dtype.names:
        value = value.item()
    if format is None:
        return f"{value:.2f}" if isinstance(value, Real) and not isinstance(value, Integral) else str(value)
    try:
        return format.format(value)
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise GraphError(f"format={brief(format)} cannot show {brief(value)}: {error}") from None


def _check_format(format: str) -> None:
    try:
        is_valid = any(name is not None for _, name, *_ in Formatter().parse(format))
    except (TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise GraphError(
            f"format={brief(format)} is not valid; use text with a field, such as 'People: {{}}'"
        )


def _check_position(position: object) -> None:
    if isinstance(position, Param):
        position._require("position", _check_position)
        check.takes_fractions(position)
        return
    point = as_array(position)
    if point.shape != (2,) or point.dtype.kind not in "iuf" or not np.isfinite(point).all():
        raise GraphError(f"position={brief(position)} is not valid; use a point (x, y)")


@node
def draw_text(
    s: Stream,
    text: str | Param | Stream,
    *,
    position: Sequence[float] | Param | Stream = (0, 0),
    anchor: str = "top_left",
    format: str | None = None,
    size: int | Param = 20,
    color: Numbers = (255, 255, 255),
    background: Numbers | None = (0, 0, 0),
    opacity: Number = 0.6,
    font: PathLike | None = None,
    frame: Stream | None = None,
    device: str | None = None,
) -> Stream:
    """Draws text on an image, in any script. A newline character starts a new line.

    - `text` is a string, a `Param`, or a stream of any values, such as `count(boxes)`, `time(s)` or `source(s)`. It may
      have up to 4,096 characters, and can change without recompiling.
    - `format` is a pattern for `str.format`, such as `"People: {}"`. Without it, a float is shown with two decimals.
    - `position` is `(x, y)` in pixels, or in fractions of the size of the stream `frame` if you pass that. Text that
      would extend outside the image is moved inside it.
    - `anchor` is the point of the text that is placed at `position`: `"top_left"`, `"top"`, `"top_right"`, `"left"`,
      `"center"`, and so on up to `"bottom_right"`.
    - `size` is the font size in pixels, up to 512.
    - `color` and `background` are RGB triples from 0 to 255. `opacity` applies to the background, and `background=None`
      draws none.
    - `font` is the path of a TrueType or OpenType file, or the name of an installed font family. The default is
      Pillow's own font, which covers ASCII.

    A character that the font lacks is taken from the system's fonts, which are found through fontconfig. If no font has
    the character, it is drawn as a box and a warning is logged once. Scripts such as Arabic and Devanagari are shaped
    correctly if Pillow has Raqm, which needs the FriBiDi library.

    Accuracy: within 1 of Pillow's `ImageDraw.text`, and every device draws the same integer pixels.
    """
    shift, face = _ANCHORS[check.choice("anchor", anchor, _ANCHORS)], checked_font(font)
    if not isinstance(text, str | Real | Param | Stream):
        raise GraphError(f"text={brief(text)} is not valid; use a string, a Param or a stream")
    if isinstance(text, Param):
        text._require("text", lambda value: check_length(str(value)))
    if format is not None:
        _check_format(format)
    if not isinstance(position, Stream):
        _check_position(position)
    check.number("size", size, 1, MAX_TEXT_SIZE, whole=True)
    check.number("opacity", opacity, 0, 1)
    check_color(color)
    if background is not None:
        check_color(background, "background")

    def labels(value: object, position: Any, *style: Any) -> list[Label]:
        _check_position(position)
        return [Label(_as_text(value, format), position, *style, anchor=shift, font=face)]  # type: ignore[misc]

    reserved = min(_USUAL_CHARACTERS * round(current(size)) ** 2, _MAX_RESERVED_BYTES)
    settings = text, position, size, color, background, opacity
    return draw_shapes(s, labels, *settings, frame=frame, least_bytes=reserved, device=device)
