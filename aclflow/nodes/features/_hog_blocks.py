"""Computes an image's gradients, and from them a grid of normalised HOG block histograms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...compiler.dialect import kernel_source
from ...graph.records import Array
from ...graph.spec import plain_spec
from ...ir.arithmetic import as_float, sqrt
from ...ir.expr import where
from ...ir.routine import Launch, Target, routine
from ...ir.settings import table
from ...ir.tensor import Tensor, computed, per_channel
from ..algorithms.gradient import direction
from ..build.borders import BorderOptions
from .hog_model import NORMS, SHARED_SUMS, HogModel

_BLOCKS_PER_GROUP = 15  # with the default model, this many blocks span 128 columns of pixels


def polar_gradient(image: Tensor, borders: BorderOptions, *, gamma: bool) -> list[Tensor]:
    """Returns the magnitude and phase of the gradient in the steepest colour. Blue wins a tie, then green."""
    spec, border = image.spec, borders.for_tensor(image)
    if gamma:
        image = per_channel(image, lambda channel: sqrt(channel.here), spec.typed(np.float32))
        border = replace(border, values=tuple(map(sqrt, border.values)))
    colours = image.channels[2::-1] if spec.format in ("rgb", "rgba") else image.channels[:3]
    slopes = []
    for colour in colours:
        dx = as_float(colour.near(0, 1, border) - colour.near(0, -1, border))
        dy = as_float(colour.near(1, 0, border) - colour.near(-1, 0, border))
        slopes.append((dx * dx + dy * dy, dx, dy))
    square, dx, dy = slopes[0]
    for other, other_dx, other_dy in slopes[1:]:
        steeper = other > square
        square, dx, dy = (
            where(steeper, other, square),
            where(steeper, other_dx, dx),
            where(steeper, other_dy, dy),
        )
    plane = plain_spec((spec.height, spec.width), np.float32)
    return [computed(plane, [sqrt(square)]), computed(plane, [direction(dx, dy, 360)])]


class BlockAxis(NamedTuple):
    """The layout of blocks along one axis: a block's size in pixels and in cells, and the step between blocks."""

    block: int
    cells: int
    step: int

    def count(self, size: int) -> int:
        """Returns the number of blocks that fit in `size` pixels."""
        return (size - self.block) // self.step + 1

    def shares(self, sigma: float) -> Array:
        """Returns each pixel's weight in each cell: a triangle over the cell, times a Gaussian over the block."""
        pixels = np.arange(self.block)[:, None]
        tents = 1 - abs((pixels + 0.5) * self.cells / self.block - 0.5 - np.arange(self.cells))
        shares: Array = tents.clip(0) * np.exp(-0.5 * ((pixels - self.block / 2) / sigma) ** 2)
        return shares.astype(np.float32)


@dataclass(frozen=True)
class BlockGrid:
    """The settings that determine an image's block histograms. Models with equal grids share those histograms."""

    across: BlockAxis
    down: BlockAxis
    bins: int
    degrees: int
    sigma: float
    norm: str
    clip: float
    gamma: bool

    @classmethod
    def of(cls, model: HogModel, steps: Sequence[int]) -> BlockGrid:
        across, down = (
            BlockAxis(axis.block, axis.cells, step) for axis, step in zip(model._axes, steps, strict=True)
        )
        sigma, degrees = model.sigma or (across.block + down.block) / 8, 360 if model.signed else 180
        return cls(across, down, int(model.bins), degrees, sigma, model.norm, float(model.clip), model.gamma)

    @property
    def features(self) -> int:
        return self.across.cells * self.down.cells * self.bins

    @cached_property
    def _shares(self) -> dict[str, Tensor]:
        sides = {"shares_x": self.across, "shares_y": self.down}
        return {name: table(side.shares, self.sigma) for name, side in sides.items()}

    def blocks(self, gradient: Sequence[Tensor], *, planar: bool = False, slack: int = 0) -> Tensor:
        """Returns the normalised histograms as (rows, columns, features), or (rows, features, columns) if `planar`.

        Unwritten rows are added at the end, so that a kernel may read `slack` elements past the last block.
        """
        magnitude, phase = gradient
        width = magnitude.spec.width
        rows, columns = self.down.count(magnitude.spec.height), self.across.count(width)
        all_rows = rows + math.ceil(slack / (columns * self.features))
        shape = (all_rows, self.features, columns) if planar else (all_rows, columns, self.features)

        def on_host(magnitude: Array, phase: Array, shares_x: Array, shares_y: Array, blocks: Array) -> None:
            histograms = self._normalised(self._histograms(magnitude, phase, shares_x, shares_y))
            blocks[:rows] = histograms.swapaxes(1, 2) if planar else histograms

        def launches(target: Target) -> list[Launch]:
            fitting = self.across.count(SHARED_SUMS // (self.down.cells * self.bins))
            run, group = min(_BLOCKS_PER_GROUP, fitting), 1 if target.schedule == "strips" else 128
            constants: dict[str, float] = {"RUN": run, "BINS": self.bins, "NORM": NORMS.index(self.norm)}
            for letter, side in (("X", self.across), ("Y", self.down)):
                constants |= {f"{name.upper()}_{letter}": size for name, size in side._asdict().items()}
            scalars = {
                "width": width,
                "columns": columns,
                "column_pitch": 1 if planar else self.features,
                "feature_pitch": columns if planar else 1,
                "bins_per_degree": self.bins / self.degrees,
                "ceiling": self.clip,
            }
            grid = math.ceil(columns / run) * group, rows
            return [Launch(kernel_source("hog_blocks"), "make_blocks", grid, (group, 1), constants, scalars)]

        return routine(
            "hog_blocks",
            {"magnitude": magnitude, "phase": phase, **self._shares},
            {"blocks": plain_spec(shape, np.float32)},
            numpy=on_host,
            launches=launches,
        )[0]

    def _histograms(self, magnitude: Array, phase: Array, shares_x: Array, shares_y: Array) -> Array:
        place = phase * np.float32(self.bins / self.degrees) - 0.5
        lower = np.floor(place)
        upper_votes = magnitude * (place - lower)
        first = lower.astype(np.int32) % self.bins
        rows = []
        for row in range(self.down.count(len(phase))):
            band = slice(row * self.down.step, row * self.down.step + self.down.block)
            votes = np.zeros((*phase[band].shape, self.bins), np.float32)
            np.put_along_axis(
                votes, first[band, :, None], (magnitude[band] - upper_votes[band])[..., None], 2
            )
            np.put_along_axis(votes, (first[band, :, None] + 1) % self.bins, upper_votes[band, :, None], 2)
            column_sums = np.einsum("ic,ixb->xcb", shares_y, votes)
            spans = sliding_window_view(column_sums, self.across.block, 0)[:: self.across.step]
            rows.append(np.einsum("jd,xcbj->xdcb", shares_x, spans).reshape(-1, self.features))
        return np.stack(rows)

    def _normalised(self, blocks: Array) -> Array:
        def divided(values: Array, damping: float) -> Array:
            size = np.linalg.norm(values, 1 if self.norm == "l1" else 2, axis=2, keepdims=True)
            return np.asarray(values / (size + damping))

        blocks = divided(blocks, 0.1 * self.features)
        return divided(blocks.clip(None, self.clip), 0.001) if self.norm == "l2hys" else blocks
