"""Fits an image to a network's input with Pillow's filters, which widen as the image shrinks."""

from __future__ import annotations

import math
from functools import partial

import numpy as np
import numpy.typing as npt

from ...compiler.dialect import kernel_source
from ...graph.records import Array, DType
from ...graph.spec import plain_spec
from ...ir.routine import Launch, Target, routine
from ...ir.settings import table
from ...ir.tensor import Tensor
from ...layers.resizing import Resizer
from ..algorithms.colour import network_colours
from ._candidates import as_float32
from .fitting import LetterboxFit

_BITS = 22  # of the weights for bytes, as in Pillow
_FILTERS = {
    "bilinear": (Resizer("linear"), 1),
    "bicubic": (Resizer("cubic", cubic_slope=-0.5), 2),
}  # with radii


def channel_levels(count: int, *settings: npt.ArrayLike) -> Array:
    """Returns a row for each setting, with its value for each of `count` channels."""
    return np.array([np.broadcast_to(each, count) for each in settings], np.float32)


def network_samples(picture: Tensor, format: str) -> Tensor:
    """Returns an image's interleaved channels in `format`, as integers or as float32."""
    colours = network_colours(picture, format)
    return as_float32(colours) if colours.spec.dtype.kind == "f" else colours


def _taps(size: int, span: tuple[int, int], room: int, method: str, bits: int) -> tuple[Array, Array]:
    """Returns the first source pixel of each output along an axis, or -1 in the padding, and its weights.

    They are integers with `bits` fractional bits, or floats if that is 0.
    """
    (start, count), (resizer, radius) = span, _FILTERS[method]
    places, widening = np.arange(room) - start, max(size / count, 1)
    centres = (places.clip(0, count - 1) + 0.5) * size / count - 0.5
    taps = min(size, math.ceil(2 * radius * widening))
    first = (np.floor(centres - radius * widening) + 1).clip(0, size - taps)
    weights = resizer.weight(np.abs(first[:, None] + np.arange(taps) - centres[:, None]) / widening)
    starts = np.where((places >= 0) & (places < count), first, -1)
    weights /= weights.sum(1, keepdims=True)
    fixed = np.trunc(weights * (1 << bits) + np.copysign(0.5, weights))
    return starts.astype(np.int32), fixed.astype(np.int32) if bits else weights.astype(np.float32)


def _filtered(samples: Array, starts: Array, weights: Array) -> Array:
    """Returns the samples resized along their first axis."""
    sums = np.zeros((len(starts), *samples.shape[1:]), weights.dtype)
    for tap, column in enumerate(weights.T):
        sums += column[:, None, None] * samples[starts.clip(0) + tap]
    return ((sums + (1 << _BITS - 1)) >> _BITS).clip(0, 255) if weights.dtype == np.int32 else sums


def antialiased(picture: Tensor, fitting: LetterboxFit, format: str, *settings: object) -> Tensor:
    """Returns the network's input. `settings` are the mean, the deviation and the value of the padding."""
    colours, spec, width, height = (
        network_samples(picture, format),
        picture.spec,
        fitting.width,
        fitting.height,
    )
    count, (columns, rows) = 1 if format == "gray" else 3, fitting.spans(spec)
    assert fitting.antialias is not None
    bits = _BITS if colours.spec.dtype == np.uint8 else 0
    left, across = _taps(spec.width, columns, width, fitting.antialias, bits)
    top, down = _taps(spec.height, rows, height, fitting.antialias, bits)

    def numpy(picture: Array, levels: Array, fitted: Array, **_: object) -> None:
        samples, (mean, std, value) = picture.reshape(spec.height, spec.width, count), levels
        lines = _filtered(np.ascontiguousarray(samples.swapaxes(0, 1)), left, across)
        sums = _filtered(np.ascontiguousarray(lines.swapaxes(0, 1)), top, down).astype(np.float32)
        sums[top < 0] = sums[:, left < 0] = value
        fitted[0] = ((sums - mean) / std).transpose(2, 0, 1)

    def launches(_: Target) -> list[Launch]:
        source = kernel_source("antialias")
        constants: dict[str, float | DType] = {"CHANNELS": count, "BITS": bits, "SUM": down.dtype}
        scratch = {"lines": plain_spec((count, spec.height, width), np.float32)}
        return [
            Launch(source, "filter_across", (width, spec.height), (32, 4), constants, scratch=scratch),
            Launch(source, "filter_down", (width, count * height), (32, 4), constants),
        ]

    return routine(
        "antialias",
        {
            "picture": colours,
            "starts": table(np.asarray, np.concatenate([left, top])),
            "weights": table(np.asarray, np.concatenate([across.ravel(), down.ravel()])),
            "levels": table(partial(channel_levels, count), *settings),
        },
        {"fitted": plain_spec((1, count, height, width), np.float32)},
        scalars={
            "width": width,
            "height": height,
            "rows": spec.height,
            "columns": spec.width,
            "taps_down": down.shape[1],
            "taps_across": across.shape[1],
        },
        numpy=np.errstate(all="ignore")(numpy),
        launches=launches,
    )[0]
