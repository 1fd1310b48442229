"""The colour handling and the launch that the drawing nodes share."""

from __future__ import annotations

import colorsys
from collections.abc import Mapping, Sequence

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.errors import GraphError, brief
from ...graph.formats import FORMATS
from ...graph.records import DETECTION, Array
from ...graph.spec import Spec
from ...ir.routine import Launch, Target
from ...ir.settings import current
from ..build import checks as check

LUMA = np.array([0.299, 0.587, 0.114])
_MAX_GROUPS = 1024
_COLOUR_FIELDS = {"class": "idx_class", "track": "track_id"}
COLOURS = 16  # a power of two, so that any whole number picks one with its low bits
# Neighbouring numbers are far apart in hue; the second eight are paler.
_PALETTE = [
    [255 * level for level in colorsys.hsv_to_rgb((1 / 3 + k * 0.382) % 1, 1 if k < 8 else 0.55, 1)]
    for k in range(COLOURS)
]


def check_color(color: object, name: str = "color") -> None:
    check.numbers(name, color)
    if np.size(current(color)) not in (1, 3):
        raise GraphError(f"{name}={brief(color)} is not valid; use red, green and blue, or one gray level")


def colour_field(color: object) -> str | None:
    """Checks the `color` of boxes, and returns the field of `DETECTION` that picks it, or None if it is one colour."""
    if not isinstance(color, str):
        check_color(color)
        return None
    if color not in _COLOUR_FIELDS:
        raise GraphError(f"color={brief(color)} is not valid; use (red, green, blue), 'class' or 'track'")
    return _COLOUR_FIELDS[color]


def field_number(field: str | None) -> int:
    """Returns the position of `colour_field` in a record, or 0 if there is none."""
    return list(DETECTION.names or ()).index(field) if field else 0


def colours_of(color: object) -> Sequence[object]:
    """Returns the colours among which boxes choose: the whole palette, or the one that was given."""
    return _PALETTE if isinstance(color, str) else [color]


def rgb(color: object) -> Array:
    """Returns a colour or a gray level as three numbers from 0 to 255."""
    return np.broadcast_to(np.nan_to_num(np.asarray(color, np.float64)).clip(0, 255), 3)


def check_drawable(spec: Spec) -> None:
    if spec.family not in ("gray", "rgb"):
        raise GraphError(f"cannot draw on {spec}; convert it to gray or RGB")


def full_level(spec: Spec) -> int:
    """Returns the sample that stands for a colour's level of 255."""
    return 255 if spec.dtype.kind == "f" else min((1 << spec.bit_depth) - 1, np.iinfo(spec.dtype).max)


def canvas_constants(spec: Spec) -> dict[str, int]:
    """Returns the constants that `kernels/canvas.kernel` needs."""
    is_float = spec.dtype.kind == "f"
    return {"CHANNELS": spec.channels, "IS_FLOAT": is_float, "IS_HALF": spec.dtype == np.float16}


def blend(pixels: Array, ink: Array, opacity: Array | int) -> Array:
    """Moves pixels towards `ink` by `opacity`, which is from 0 to 255, as `kernels/canvas.kernel` does."""
    opacity = np.asarray(opacity, np.int32)
    if pixels.dtype.kind != "f":
        return np.asarray((pixels * (255 - opacity) + ink * opacity + 127) // 255, pixels.dtype)
    with np.errstate(invalid="ignore"):
        wide = pixels.astype(np.promote_types(pixels.dtype, np.float32))
        mixed = wide + (ink - wide) * (opacity.astype(np.float32) * np.float32(1 / 255))
    return np.where(opacity == 255, ink, np.where(opacity == 0, pixels, mixed)).astype(pixels.dtype)


def colour_pixel(color: object, spec: Spec) -> Array:
    """Converts an RGB colour, on a scale of 0 to 255, to one pixel in the format and type of `spec`."""
    check_drawable(spec)
    levels = rgb(color)
    by_letter = dict(zip("rgbay", (*levels, 255, LUMA @ levels), strict=True))
    pixel = np.array([by_letter[letter] for letter in FORMATS[str(spec.format)].letters])
    if spec.dtype.kind != "f":
        pixel = np.rint(pixel * full_level(spec) / 255)
    return np.asarray(pixel, spec.dtype)


def record_launch(
    source: str, entry: str, capacity: int, target: Target, constants: Mapping[str, int]
) -> Launch:
    """Returns a launch that draws records. Each work-group draws one record at a time, until all are done."""
    strips = target.schedule == "strips"
    group = (1, 1) if strips else (16, 8)
    groups = min(capacity, target.cores if strips else _MAX_GROUPS)
    return Launch(kernel_source("canvas") + source, entry, (groups * group[0], group[1]), group, constants)
