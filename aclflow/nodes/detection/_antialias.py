"""Fits an image to a network's input with Pillow's filters, which widen as the image shrinks."""

from __future__ import annotations

import math
from functools import partial

import numpy as np
import numpy.typing as npt

from ...compiler.dialect import kernel_source
from ...graph.records import Array
from ...graph.spec import plain_spec
from ...ir.routine import Launch, Target, routine
from ...ir.settings import table
from ...ir.tensor import Tensor, per_channel
from ...layers.resizing import Resizer
from ..algorithms.colour import network_colours
from .fitting import LetterboxFit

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
    if colours.spec.dtype.kind == "f" and colours.spec.dtype != np.float32:
        return per_channel(colours, lambda channel: channel.here, colours.spec.typed(np.float32))
    return colours


def _taps(size: int, span: tuple[int, int], room: int, method: str) -> tuple[Array, Array]:
    """Returns the first source pixel of each output along an axis, or -1 in the padding, and its weights."""
    (start, count), (resizer, radius) = span, _FILTERS[method]
    places, widening = np.arange(room) - start, max(size / count, 1)
    centres = (places.clip(0, count - 1) + 0.5) * size / count - 0.5
    taps = min(size, math.ceil(2 * radius * widening))
    first = (np.floor(centres - radius * widening) + 1).clip(0, size - taps)
    weights = resizer.weight(np.abs(first[:, None] + np.arange(taps) - centres[:, None]) / widening)
    starts = np.where((places >= 0) & (places < count), first, -1)
    return starts.astype(np.int32), (weights / weights.sum(1, keepdims=True)).astype(np.float32)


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
    left, across = _taps(spec.width, columns, width, fitting.antialias)
    top, down = _taps(spec.height, rows, height, fitting.antialias)
    row_length, ceiling = spec.width * count, 255.0 * (colours.spec.dtype == np.uint8)

    def numpy(picture: Array, levels: Array, fitted: Array, **_: object) -> None:
        samples, (mean, std, value) = picture.reshape(spec.height, spec.width, count), levels
        lines = np.zeros((height, spec.width, count), np.float32)
        sums = np.zeros((height, width, count), np.float32)
        for tap, weights in enumerate(down.T):
            lines += weights[:, None, None] * samples[top.clip(0) + tap]
        for tap, weights in enumerate(across.T):
            sums += weights[:, None] * lines[:, left.clip(0) + tap]
        sums = np.rint(sums.clip(0, ceiling)) if ceiling else sums
        sums[top < 0] = sums[:, left < 0] = value
        fitted[0] = ((sums - mean) / std).transpose(2, 0, 1)

    def launches(target: Target) -> list[Launch]:
        source, constants = kernel_source("antialias"), {"CHANNELS": count}
        scratch = {"lines": plain_spec((height, row_length), np.float32)}
        items, group = (1, (1, 4)) if target.schedule == "strips" else (row_length, (128, 1))
        return [
            Launch(source, "filter_down", (items, height), group, constants, scratch=scratch),
            Launch(source, "filter_across", (width, height), (32, 4), constants),
        ]

    return routine(
        "antialias",
        {
            "picture": colours,
            "starts": table(np.asarray, np.concatenate([top, left])),
            "weights": table(np.asarray, np.concatenate([down.ravel(), across.ravel()])),
            "levels": table(partial(channel_levels, count), *settings),
        },
        {"fitted": plain_spec((1, count, height, width), np.float32)},
        scalars={
            "width": width,
            "height": height,
            "row_length": row_length,
            "taps_down": down.shape[1],
            "taps_across": across.shape[1],
            "ceiling": ceiling,
        },
        numpy=np.errstate(all="ignore")(numpy),
        launches=launches,
    )[0]
