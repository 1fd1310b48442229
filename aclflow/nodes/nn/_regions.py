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
    """SSD's `(boxes, 4)` priors for the feature map `s`: centres and sizes, as fractions of a `width` x `height` image.

    Each cell, in raster order, has for each of `min_sizes` a square of that side, one whose side is its geometric
    mean with its match in `max_sizes`, and a box for each of `aspect_ratios` and, with `flip`, its inverse. Cells are
    `step` pixels apart, by default so as to span the image. `clip` cuts the boxes to the image.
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
    """Corners, from `offsets` of shape `(..., boxes, 4 * classes)` and `(boxes, 4)` priors: ACL's BoundingBoxTransform.

    `priors` are corners, or with `centered` centres and sizes. The offsets are first multiplied by `variances`, which
    are for centres and sizes, or for all four. A box grows at most 62.5 times, and is cut to `width` and `height`.
    With `inclusive`, as in Caffe and ACL, a box is one pixel wider than its corners are apart.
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
    """`(N * R, C, height, width)`: the features under each of the `(N, R, 4)` or `(R, 4)` corners, averaged into bins.

    Corners are multiplied by `scale`. A bin has `samples` bilinear samples a side, or for 0 one for each pixel, up to
    128. Without `aligned`, as in ACL, boxes lie half a pixel further on and are at least one pixel wide.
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
    """`(N * R, C, height, width)`: the largest feature in each bin of each of the `(N, R, 4)` or `(R, 4)` corners.

    This is the ROI pooling of Fast R-CNN. Corners are multiplied by `scale` and rounded to whole pixels, which are
    part of the box. A bin that lies outside the features gives 0.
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
    """The logistic function on all channels but each box's width and height: ACL's YOLO layer.

    The channels of `s` are, for each anchor: x, y, width, height, objectness and `classes` scores.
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
