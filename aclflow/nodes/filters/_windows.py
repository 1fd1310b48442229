"""Two ways to reach a window that is not separable: by its columns if small, and in a loop if large."""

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
    """A copy of a user's footprint or weights."""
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
    """For each channel, the parts of a summary of `height` values in a column, as functions of `dx`.

    Neighbouring windows share these.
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
    """An image with its border, as `depth` planes of rows in which the channels lie side by side.

    The window of element i of a row starts at element i of the padded row, `pitch` long.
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
        """Where the cells of each footprint lie, in elements from the window's start."""
        rows, columns = np.concatenate([np.nonzero(footprint) for footprint in footprints], axis=1)
        return table(lambda: (rows * self.pitch + columns * self.step).astype(np.int32))

    def windows(self, pixels: Array, shape: tuple[int, ...]) -> Array:
        """A view of the padded `pixels` as (depth, height, length, window's rows, window's columns)."""
        span = shape[0], (shape[1] - 1) * self.step + 1
        planes = pixels.reshape(self.depth, -1, self.pitch)
        view = np.lib.stride_tricks.sliding_window_view(planes, span, axis=(1, 2))
        return np.asarray(view[:, : self.height, : self.length, :, :: self.step])


def padded(
    source: Tensor, shape: tuple[int, ...], border: Border, dtype: DType, spare: tuple[int, int]
) -> PaddedImage:
    """`spare` more rows below and columns on the right let a kernel work in whole vectors."""
    spec, reach = source.spec, (shape[0] // 2 + spare[0], shape[1] // 2 + spare[1])
    y, x = Y - uniform(shape[0] // 2), X - uniform(shape[1] // 2)
    larger = spec.resized(spec.height + shape[0] - 1 + spare[0], spec.width + shape[1] - 1 + spare[1]).typed(
        dtype
    )
    pixels = per_channel(source, lambda channel: channel.sample(y, x, border, reach), larger)
    length = spec.width * spec.channels
    depth = math.prod(spec.shape) // (spec.height * length)
    return PaddedImage(pixels, depth, spec.height, length, larger.width * spec.channels, spec.channels)
