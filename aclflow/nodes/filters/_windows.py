"""Helpers for windows that are not separable.

A small window is unrolled by columns, which neighbouring windows share. A large one is looped over by a
hand-written kernel, in a padded copy of the image.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ...graph.errors import GraphError, brief
from ...graph.records import Array, DType, as_array
from ...ir.arithmetic import HALF, half_value
from ...ir.borders import Border
from ...ir.expr import Expr, X, Y, uniform
from ...ir.settings import table
from ...ir.tensor import Plane, Tensor, computed_plane, encode, per_channel

MAX_SIZE = 255
_FEW_PARTS = 5
_Tap = Callable[[int], Expr]


def check_window(name: str, value: object) -> Array:
    """Checks a user's footprint or weights, and returns a float64 copy."""
    array = as_array(value)
    fits = array.ndim == 2 and array.size > 0 and max(array.shape) <= MAX_SIZE
    if not fits or array.dtype.kind not in "biuf" or not np.isfinite(array).all():
        raise GraphError(
            f"{name}={brief(value)} is not valid; use a 2-D array of finite numbers, "
            f"with sides from 1 to {MAX_SIZE}"
        )
    return array.astype(np.float64)


def _summary_plane(plane: Plane, inner: Sequence[Expr], outer: Sequence[Expr], border: Border) -> list[_Tap]:
    summary = computed_plane(plane.domain, inner)
    beyond = Border(border.mode, tuple(encode(each, summary.dtype) for each in outer))
    return [partial(channel.near, 0, border=beyond) for channel in summary]


def by_columns(
    source: Tensor, height: int, summarize: Callable[[Sequence[Expr]], Sequence[Expr]], border: Border
) -> Iterator[Sequence[_Tap]]:
    """Applies `summarize` to the column of `height` values around each pixel, and yields its results by channel.

    Each result is a function that reads it at a horizontal offset `dx`, so neighbouring windows share the work.
    """
    rows = range(-(height // 2), height - height // 2)
    for plane in source.planes:
        inner = [summarize([channel.near(dy, 0, border) for dy in rows]) for channel in plane]
        outer = [summarize([half_value(v) if plane.dtype == HALF else v] * height) for v in border.values]
        if plane.channels > 1 and len(inner[0]) <= _FEW_PARTS:
            # A plane for each part repeats some work, but a CPU need not take the channels apart.
            parts = (
                _summary_plane(plane, [each[k] for each in inner], [each[k] for each in outer], border)
                for k in range(len(inner[0]))
            )
            yield from zip(*parts, strict=True)
        else:
            for number, own in enumerate(inner):
                yield _summary_plane(plane, own, outer[number] if outer else (), border)


class PaddedImage(NamedTuple):
    """An image with its border added, stored as `depth` planes of rows with interleaved channels.

    An unpadded row has `length` elements and a padded row has `pitch`. Neighbouring pixels are `step` elements
    apart. The window of element i of a row starts at element i of the padded row.
    """

    pixels: Tensor
    depth: int
    height: int
    length: int
    pitch: int
    step: int

    @property
    def scalars(self) -> dict[str, int]:
        area = self.pixels.spec.height * self.pitch
        return {"height": self.height, "row_length": self.length, "pitch": self.pitch, "padded_area": area}

    def offsets(self, *footprints: Array) -> Tensor:
        """Returns a table of the offset of each cell of each footprint, in elements from the window's start."""
        rows, columns = np.concatenate([np.nonzero(footprint) for footprint in footprints], axis=1)
        return table(lambda: (rows * self.pitch + columns * self.step).astype(np.int32))

    def windows(self, pixels: Array, shape: tuple[int, ...]) -> Array:
        """Returns a view of the padded `pixels` as (depth, height, length, window's rows, window's columns)."""
        span = shape[0], (shape[1] - 1) * self.step + 1
        planes = pixels.reshape(self.depth, -1, self.pitch)
        view = np.lib.stride_tricks.sliding_window_view(planes, span, axis=(1, 2))
        return np.asarray(view[:, : self.height, : self.length, :, :: self.step])


def padded(
    source: Tensor, shape: tuple[int, ...], border: Border, dtype: DType, spare: tuple[int, int]
) -> PaddedImage:
    """Pads `source` for a window of `shape`.

    `spare` adds further rows below and columns on the right, so that a kernel can work in whole vectors.
    """
    spec, reach = source.spec, (shape[0] // 2 + spare[0], shape[1] // 2 + spare[1])
    y, x = Y - uniform(shape[0] // 2), X - uniform(shape[1] // 2)
    larger = spec.resized(spec.height + shape[0] - 1 + spare[0], spec.width + shape[1] - 1 + spare[1]).typed(
        dtype
    )
    pixels = per_channel(source, lambda channel: channel.sample(y, x, border, reach), larger)
    length = spec.width * spec.channels
    depth = math.prod(spec.shape) // (spec.height * length)
    return PaddedImage(pixels, depth, spec.height, length, larger.width * spec.channels, spec.channels)
