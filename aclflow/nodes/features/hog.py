"""Histograms of oriented gradients."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ...graph.errors import GraphError, brief
from ...graph.records import DETECTION
from ...graph.spec import records_spec
from ...graph.stream import Stream
from ...ir.expr import where
from ...ir.settings import real
from ...ir.tensor import Tensor, constant_tensor, per_channel
from ..algorithms.strongest import MAX_CAPACITY
from ..algorithms.suppression import MAX_CANDIDATES, suppressed
from ..build import checks as check
from ..build.borders import BorderOptions
from ..build.checks import Number, Numbers
from ..build.construction import array_of, compute, compute_many, node, records_of
from ..build.operands import BYTES, image
from ..build.overflow import is_fixed_at
from ._hog_blocks import BlockGrid, polar_gradient
from ._hog_scales import shrunk, sizes
from ._hog_windows import HogDetector, WindowScan, accepted_windows
from .hog_model import HogModel, HogWeights


@node
def hog_gradient(
    s: Stream,
    *,
    signed: bool = False,
    gamma: bool = True,
    border: str = "reflect",
    value: Numbers = 0,
    device: str | None = None,
) -> tuple[Stream, Stream]:
    """Computes the gradient of a uint8 image in the way that HOG does, and returns float32 `magnitude, phase`.

    The gradient is the difference between a pixel's two neighbours. With `gamma`, the square root of each pixel is
    taken first. In a colour image, the channel with the steepest gradient is used: blue wins a tie, then green, and
    alpha is ignored. The phase is in degrees from the x axis towards the y axis. It is below 360 with `signed`, and
    below 180 otherwise.

    Accuracy: the magnitude is within 0.0001 and the phase within 0.01 degrees of the formula.
    """
    borders = BorderOptions(border, value)

    def define(pixels: Tensor) -> list[Tensor]:
        magnitude, phase = polar_gradient(pixels, borders, gamma=gamma)
        if not signed:
            phase = per_channel(phase, lambda angle: where(angle.here < 180, angle.here, angle.here - 180))
        return [magnitude, phase]

    magnitude, phase = compute_many(define, image(s, BYTES), gives=[array_of(np.float32)] * 2, device=device)
    return magnitude, phase


@node
def hog_descriptor(
    s: Stream,
    model: HogModel | None = None,
    *,
    border: str = "reflect",
    value: Numbers = 0,
    device: str | None = None,
) -> Stream:
    """Computes the normalised HOG (histogram of oriented gradients) blocks of a whole uint8 image.

    The result is float32, with the shape `(rows, columns, values)`. `model` is a `HogModel`, and defaults to OpenCV's
    settings. Its window and weights are not used. Blocks are one block stride apart, and the image must be large enough
    for at least one block.

    To get the descriptor of one window in the order that OpenCV and a model's weights use, take the window's blocks
    column by column. With the default model, that is `blocks[r : r + 15, c : c + 7].swapaxes(0, 1).ravel()`.

    Accuracy: within 0.001 of `cv2.HOGDescriptor.compute`, except for two quirks of OpenCV. It lets red win ties in the
    last `width % 4` columns of a colour image, and it keeps using the first `clip` that its process saw.
    """
    borders = BorderOptions(border, value)
    if not isinstance(model, HogModel | None):
        raise GraphError(f"model must be an n.HogModel, not {brief(model)}")
    settings = model or HogModel()

    def define(pixels: Tensor) -> Tensor:
        grid = BlockGrid.of(settings, [axis.block_stride for axis in settings._axes])
        if pixels.spec.width < grid.across.block or pixels.spec.height < grid.down.block:
            raise GraphError(
                f"{pixels.spec} is too small; it must hold a block of {grid.across.block}x{grid.down.block}"
            )
        return grid.blocks(polar_gradient(pixels, borders, gamma=grid.gamma))

    return compute(define, image(s, BYTES), gives=array_of(np.float32), device=device)


def _models(given: Any) -> list[HogModel]:
    several = isinstance(given, list | tuple) and not any(map(np.isscalar, given))
    listed = given if several else [given]
    models = [each if isinstance(each, HogModel) else HogModel(each) for each in listed]
    if not models or any(model.weights is None for model in models):
        raise GraphError(
            f"model={brief(given)} has no weights; give an array, an n.HogModel with some, or a list of those"
        )
    return models


def _level_scores(
    pixels: Tensor, borders: BorderOptions, scans: Sequence[WindowScan]
) -> dict[WindowScan, Tensor]:
    """Returns the scores of each scan of one image. Gradients and blocks that scans share are computed once."""
    grids = dict.fromkeys(scan.detector.grid for scan in scans)
    slopes = {gamma: polar_gradient(pixels, borders, gamma=gamma) for gamma in {grid.gamma for grid in grids}}
    slack = max(scan.detector.overrun for scan in scans)
    blocks = {grid: grid.blocks(slopes[grid.gamma], planar=True, slack=slack) for grid in grids}
    return {scan: scan.scores(blocks[scan.detector.grid]) for scan in scans}


@node
def hog_detect(
    s: Stream,
    model: HogModel | HogWeights | Sequence[HogModel | HogWeights],
    *,
    threshold: Number = 0,
    scale_step: float = 1.05,
    levels: int = 64,
    max_overlap: Number = 0.3,
    min_distance: Number = 0,
    capacity: int = 1024,
    border: str = "reflect",
    value: Numbers = 0,
    device: str | None = None,
) -> Stream:
    """Runs a linear HOG detector over a uint8 image at many scales, and returns a `DETECTION` for each match.

    - `model` is a `HogModel`, or plain weights for the default model, such as the 3,781 values from
      `cv2.HOGDescriptor.getDefaultPeopleDetector()`. It may also be a list of models, where each model's position is
      its `idx_class`. The models share their gradients, and also their blocks if their settings agree.
    - `threshold` is the minimum `score` of a window.
    - `levels` is the maximum number of image sizes to scan, and `scale_step` is the ratio between one size and the
      next. Scanning stops when the window no longer fits, so an image smaller than the window has no detections.
    - `max_overlap` and `min_distance` control non-maximum suppression. Starting with the strongest, each remaining box
      removes the boxes of its class whose intersection over union with it is above `max_overlap`, or whose centre is
      closer to its own than `min_distance` pixels. `max_overlap=1` with no `min_distance` keeps every window. `n.count`
      returns the number of boxes after suppression.

    Boxes are in whole pixels of the source image, and are ordered by scale, class, row and column. A window never
    extends outside the image, so use `fill_border` to find objects that nearly fill the image.

    Accuracy: before suppression, which replaces OpenCV's grouping, the boxes equal those of
    `cv2.HOGDescriptor.detectMultiScale`, and the people detector's scores are within 0.005. The exceptions for
    `hog_descriptor` also apply.
    """
    models, borders = _models(model), BorderOptions(border, value)
    check.number("threshold", threshold)
    check.number("scale_step", check.positive("scale_step", scale_step), 1)
    check.number("max_overlap", max_overlap, 0, 1)
    check.number("min_distance", min_distance, 0)
    levels, capacity = (
        check.fixed("levels", levels, 1, 256),
        check.fixed("capacity", capacity, 1, MAX_CAPACITY),
    )

    def define(pixels: Tensor) -> Tensor:
        detectors = [HogDetector(each, number) for number, each in enumerate(models)]
        scores: dict[WindowScan, Tensor] = {}
        for height, width, scans in sizes(pixels.spec, detectors, float(scale_step), levels):
            scores |= _level_scores(shrunk(pixels, height, width), borders, scans)
        if not scores:
            return constant_tensor(records_spec(DETECTION, capacity))
        strongest = partial(accepted_windows, scores, pixels.spec, real(threshold))
        if is_fixed_at(max_overlap, 1) and is_fixed_at(min_distance, 0):
            return strongest(capacity)
        windows = sum(scan.rows * scan.columns for scan in scores)
        return suppressed(
            strongest(min(windows, MAX_CANDIDATES)), real(max_overlap), real(min_distance), capacity
        )

    return compute(define, image(s, BYTES), gives=records_of(DETECTION), device=device)
