"""Layers that make boxes, and that read features through them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...graph.errors import GraphError, brief
from ...graph.stream import Stream
from ...ir.network import Symbol, constant
from ...layers import boxes as box_layers
from ...layers.formulas import as_type, select, sigmoid
from ...layers.joining import concatenate
from ...layers.regions import MOST_SAMPLES, RoiAlign, RoiPool
from ...layers.shapes import reshape
from ..build import checks as check
from ..build.construction import node
from ..build.network import network, tensor
from ._arguments import Weights, real


def positives(name: str, values: object, counts: Sequence[int] | None = None) -> tuple[float, ...]:
    if not isinstance(values, list | tuple | np.ndarray) or (counts and len(values) not in counts):
        amount = " or ".join(map(str, counts)) + " " if counts else ""
        raise GraphError(f"{name}={brief(values)} is not valid; use a list of {amount}numbers above 0")
    return tuple(check.positive(name, each) for each in values)


def four_variances(variances: object) -> tuple[float, ...]:
    given = positives("variances", variances, (2, 4))
    return given if len(given) == 4 else (given[0], given[0], given[1], given[1])


def check_features(x: Symbol, name: str = "its input") -> None:
    if x.ndim != 4:
        raise GraphError(f"{name} must have shape (N, C, H, W), not {x.shape}")


@node
def prior_boxes(
    s: Stream,
    *,
    width: int,
    height: int,
    min_sizes: Sequence[float],
    max_sizes: Sequence[float] = (),
    aspect_ratios: Sequence[float] = (),
    flip: bool = True,
    clip: bool = False,
    step: float | None = None,
    offset: float = 0.5,
    device: str | None = None,
) -> Stream:
    """Generates SSD's prior boxes for the feature map `s`.

    The result has the shape `(boxes, 4)`, and contains centres and sizes as fractions of a `width` by `height` image.
    The cells of the feature map are in raster order. For each size in `min_sizes`, each cell has these boxes:

    - A square of that size, in pixels.
    - A square whose side is the geometric mean of that size and the matching entry of `max_sizes`, if there is one.
    - A box for each of `aspect_ratios` and, with `flip`, for its inverse.

    `step` is the distance between cells in pixels, and by default spreads them over the image. `offset` is the position
    of the centre within a cell, from 0 to 1. `clip` clips the boxes to the image.
    """
    image = check.fixed("width", width), check.fixed("height", height)
    if not (least := positives("min_sizes", min_sizes)):
        raise GraphError("min_sizes is empty; give at least one size in pixels")
    most, given = (
        positives("max_sizes", max_sizes, (0, len(least))),
        positives("aspect_ratios", aspect_ratios),
    )
    both = (each for ratio in given for each in ((ratio, 1 / ratio) if flip else (ratio,)))
    ratios = list({round(each, 6): each for each in both if each != 1}.values())
    spacing, shift = None if step is None else check.positive("step", step), real("offset", offset, 0, 1)

    def define(x: Symbol) -> Symbol:
        check_features(x)
        priors = box_layers.prior_boxes((x.shape[3], x.shape[2]), image, least, most, ratios, spacing, shift)
        if clip:
            start, end = ((priors[:, :2] + side * priors[:, 2:]).clip(0, 1) for side in (-0.5, 0.5))
            priors = np.hstack([(start + end) / 2, end - start])
        return constant(priors)

    return network(define, check.stream(s), device=device)


@node
def decode_boxes(
    offsets: Stream,
    priors: Weights,
    *,
    variances: Sequence[float] = (1, 1),
    centered: bool = False,
    inclusive: bool = False,
    width: int | None = None,
    height: int | None = None,
    device: str | None = None,
) -> Stream:
    """Applies predicted offsets to prior boxes, and returns corners. This is ACL's BoundingBoxTransform.

    - `offsets` has the shape `(..., boxes, 4 * classes)`.
    - `priors` has the shape `(boxes, 4)`. It contains corners, or with `centered`, centres and sizes.
    - `variances` multiplies the offsets first. It has two values, for centres and for sizes, or one for each of the
      four offsets.
    - `inclusive` makes a box one pixel wider than the distance between its corners, as in Caffe and ACL.
    - `width` and `height` are the image size to which the boxes are clipped.

    A box can grow by a factor of at most 62.5.
    """
    across, down = (0 if v is None else check.fixed(k, v) for k, v in (("width", width), ("height", height)))
    layer = box_layers.DecodeBoxes(four_variances(variances), centered, inclusive, (across, down))
    return network(layer, check.stream(offsets), tensor("priors", priors), device=device)


def _regions(x: Symbol, corners: Symbol) -> tuple[Symbol, Symbol]:
    """Returns the corners as one list, and the item of `x` that each box lies in."""
    check_features(x)
    if corners.ndim < 2 or corners.shape[-1] != 4 or (corners.shape[:-2] or (1,)) != x.shape[:1]:
        raise GraphError(f"for {x}, the boxes must have shape ({x.shape[0]}, R, 4), not {corners.shape}")
    if corners.value is not None:
        corners = constant(corners.value, np.float32)
    items = np.arange(x.shape[0], dtype=np.int32).repeat(corners.shape[-2])
    return reshape(corners, (len(items), 4)), constant(items)


@node
def roi_align(
    s: Stream,
    boxes: Weights,
    *,
    width: int,
    height: int,
    scale: float = 1,
    samples: int = 0,
    aligned: bool = True,
    device: str | None = None,
) -> Stream:
    """Averages the features under each box into a grid of `height` by `width` bins (ROI Align).

    `boxes` contains corners, with the shape `(N, R, 4)` or `(R, 4)`, which are multiplied by `scale`. The result has
    the shape `(N * R, C, height, width)`.

    `samples` is the number of bilinear samples along each side of a bin. 0 takes one sample per pixel, up to 128. With
    `aligned=False`, as in ACL, boxes are shifted by half a pixel and are at least one pixel wide.
    """
    size = check.fixed("width", width), check.fixed("height", height)
    taps = check.fixed("samples", samples, 0, MOST_SAMPLES)
    layer = RoiAlign(*size, check.positive("scale", scale), taps, aligned, takes_max=False)

    def define(x: Symbol, corners: Symbol) -> Symbol:
        return layer(x, *_regions(x, corners))

    return network(define, check.stream(s), tensor("boxes", boxes), device=device)


@node
def roi_pool(
    s: Stream, boxes: Weights, *, width: int, height: int, scale: float = 1, device: str | None = None
) -> Stream:
    """Takes the maximum feature in each of `height` by `width` bins of each box. This is Fast R-CNN's ROI pooling.

    `boxes` contains corners, with the shape `(N, R, 4)` or `(R, 4)`. They are multiplied by `scale` and rounded to
    whole pixels, and those pixels are included in the box. The result has the shape `(N * R, C, height, width)`. A bin
    that lies outside the feature map is 0.
    """
    layer = RoiPool(
        check.fixed("width", width), check.fixed("height", height), check.positive("scale", scale)
    )

    def define(x: Symbol, boxes: Symbol) -> Symbol:
        corners, items = _regions(x, boxes)
        parts = reshape(items, (items.size, 1)), corners
        return layer(x, concatenate([as_type(each, np.float32) for each in parts], 1))

    return network(define, check.stream(s), tensor("boxes", boxes), device=device)


@node
def yolo(s: Stream, classes: int, *, device: str | None = None) -> Stream:
    """Applies the logistic function to all channels except each box's width and height. This is ACL's YOLO layer.

    For each anchor, `s` has these channels: x, y, width, height, objectness, and one score for each of `classes`.
    """
    each = 5 + check.fixed("classes", classes)

    def define(x: Symbol) -> Symbol:
        check_features(x)
        if x.shape[1] % each or x.dtype.kind != "f":
            raise GraphError(
                f"with classes={classes} it takes floats in a multiple of {each} channels, not {x}"
            )
        is_size = np.isin(np.arange(x.shape[1]) % each, (2, 3))
        return select(constant(is_size[:, None, None]), x, sigmoid(x))

    return network(define, check.stream(s), device=device)
