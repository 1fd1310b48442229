"""Layers that keep the strongest values or boxes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from ...graph.errors import GraphError
from ...graph.stream import Stream
from ...ir.network import Symbol, constant
from ...layers import formulas as f
from ...layers import ranking
from ...layers.boxes import DecodeBoxes, tiled
from ...layers.gathering import gather_elements, gather_nd
from ...layers.joining import stack
from ...layers.reductions import reduce
from ...layers.selection import METHODS, SelectBoxes
from ...layers.shapes import reshape, sliced, transpose
from ...layers.suppression import Suppress
from ..build import checks as check
from ..build.construction import node
from ..build.network import network_many, tensor
from ._arguments import Weights, real, signed
from ._regions import check_features, four_variances

_MAX_CAPACITY = 4096


def _limits(threshold: float, max_overlap: float, capacity: int) -> tuple[float, float, int]:
    least, overlap = real("threshold", threshold), real("max_overlap", max_overlap, 0, 1)
    return least, overlap, check.fixed("capacity", capacity, 1, _MAX_CAPACITY)


def _contenders(count: int | None) -> int | None:
    return None if count is None else check.fixed("contenders", count)


def _check_scores(scores: Symbol, least_classes: int) -> None:
    if scores.ndim != 3 or scores.shape[2] < least_classes:
        raise GraphError(
            f"the scores must have shape (N, boxes, {least_classes} or more classes), not {scores.shape}"
        )


@node
def top_k(
    s: Stream, k: int, *, axis: int = -1, largest: bool = True, device: str | None = None
) -> tuple[Stream, ...]:
    """Finds the `k` largest or smallest values along `axis`, and returns `values, indices` in sorted order.

    The earlier element wins a tie.
    """
    k, axis = check.fixed("k", k), signed("axis", axis)
    return network_many(
        lambda x: ranking.top_k(x, k, axis, largest=largest), check.stream(s), count=2, device=device
    )


@node
def nms(
    boxes: Stream,
    scores: Stream,
    *,
    threshold: float = -math.inf,
    max_overlap: float = 0.5,
    contenders: int | None = None,
    capacity: int = 100,
    device: str | None = None,
) -> tuple[Stream, ...]:
    """Applies non-maximum suppression, and returns `indices, count`.

    `boxes` contains corners, with the shape `(..., N, 4)`, and `scores` has the shape `(..., N)`. Only boxes that score
    above `threshold` take part. If you pass `contenders`, only that many of the strongest take part. A box removes any
    weaker box if their intersection over union is above `max_overlap`.

    `indices` lists the remaining boxes, strongest first, and is padded with -1 to the length `capacity`.
    """
    layer, most = Suppress(*_limits(threshold, max_overlap, capacity)), _contenders(contenders)

    def define(corners: Symbol, strengths: Symbol) -> Sequence[Symbol]:
        if corners.shape != (*strengths.shape, 4) or not strengths.ndim:
            raise GraphError(
                f"it takes boxes (..., N, 4) and scores (..., N), not {corners.shape} and {strengths.shape}"
            )
        *outer, total = strengths.shape
        items = math.prod(outer)
        *_, indices, count = layer.among(
            reshape(corners, (items, total, 4)), reshape(strengths, (items, 1, total)), most
        )
        return reshape(indices, (*outer, layer.capacity)), reshape(count, outer)

    return network_many(define, check.stream(boxes), check.stream(scores, "scores"), count=2, device=device)


@node
def box_nms_limit(
    boxes: Weights,
    scores: Stream,
    *,
    threshold: float = 0.05,
    max_overlap: float = 0.3,
    method: str = "hard",
    sigma: float = 0.5,
    min_score: float = 0.001,
    background: int | None = 0,
    capacity: int = 100,
    inclusive: bool = False,
    device: str | None = None,
) -> tuple[Stream, ...]:
    """Selects the final detections of Faster R-CNN, and returns `boxes, scores, classes, count`.

    This is ACL's BoxWithNonMaximaSuppressionLimit. `scores` has the shape `(N, R, classes)`. `boxes` contains corners,
    either with the shape `(N, R, 4 * classes)` as returned by `decode_boxes`, or with the shape `(N, R, 4)` if all
    classes share them. `inclusive` is the same as for `decode_boxes`.

    In each class except `background`, the boxes that score above `threshold` go through non-maximum suppression. The
    `capacity` strongest boxes of each image are returned in order, padded with zeros that have the class -1.

    `method` says what a box does to weaker boxes, depending on their intersection over union (IoU):

    - "hard" removes a weaker box if the IoU is above `max_overlap`.
    - "linear" multiplies that box's score by `1 - IoU` instead.
    - "gaussian" multiplies every weaker box's score by `exp(-IoU ** 2 / sigma)`.

    The last two methods are Soft-NMS. They remove a box once its score is below `min_score`.
    """
    least, overlap, most = _limits(threshold, max_overlap, capacity)
    ignored = -1 if background is None else check.fixed("background", background, 0)
    soft = (
        check.choice("method", method, METHODS),
        check.positive("sigma", sigma),
        real("min_score", min_score),
    )
    layer = SelectBoxes(most, overlap, least, False, bool(inclusive), *soft)

    def define(corners: Symbol, strengths: Symbol) -> Sequence[Symbol]:
        _check_scores(strengths, ignored + 1)
        items, total, classes = strengths.shape
        shapes = (items, total, 4), (items, total, 4 * classes)
        if corners.shape not in shapes or {corners.dtype.kind, strengths.dtype.kind} != {"f"}:
            raise GraphError(
                f"it takes floats, and for these scores boxes of shape {shapes[0]} or {shapes[1]}, "
                f"not {corners} and {strengths}"
            )
        sets = corners.shape[2] // 4
        corners = transpose(reshape(corners, (items, total, sets, 4)), (0, 2, 1, 3))
        takes_part = constant(np.arange(classes)[:, None] != ignored)
        by_class = f.select(takes_part, transpose(strengths, (0, 2, 1)), f.number(-math.inf))
        indices, survivors, _ = layer.apply(corners, by_class)
        best, places = ranking.top_k(reshape(survivors, (items, classes * most)), most)
        places = f.as_type(places, np.int32)
        kinds = f.divide(places, constant(most, np.int32))
        chosen = gather_elements(reshape(indices, (items, classes * most)), places, 1)
        # The index of a class is clamped, so it also finds boxes that all the classes share.
        found = gather_nd(corners, stack([kinds, chosen], 2), 1)
        is_real = f.greater_equal(chosen, constant(0, np.int32))
        return (
            f.select(reshape(is_real, (items, most, 1)), found, f.number(0)),
            f.as_type(f.select(is_real, best, f.number(0)), strengths.dtype),
            f.select(is_real, kinds, constant(-1, np.int32)),
            reduce(f.as_type(is_real, np.int32), "sum", [1], keepdims=False),
        )

    return network_many(
        define, tensor("boxes", boxes), check.stream(scores, "scores"), count=4, device=device
    )


@node
def proposals(
    scores: Stream,
    offsets: Stream,
    anchors: npt.ArrayLike,
    *,
    width: int,
    height: int,
    step: float = 16,
    min_size: float = 16,
    max_overlap: float = 0.7,
    contenders: int = 6000,
    capacity: int = 300,
    inclusive: bool = False,
    device: str | None = None,
) -> tuple[Stream, ...]:
    """Computes Faster R-CNN's region proposals (GenerateProposals), and returns `boxes, scores, count`.

    `scores` has the shape `(N, A, H, W)`, and `offsets` has the shape `(N, 4 * A, H, W)`. `anchors` contains the
    `(A, 4)` corners for the first cell, and cells are `step` pixels apart. `width` and `height` are the size of the
    image.

    The `contenders` strongest boxes are decoded as by `decode_boxes`. Boxes with a side shorter than `min_size` are
    removed, and the rest go through `nms`. `boxes` has the shape `(N, capacity, 4)`, and is padded with zeros.
    """
    image, spacing = (
        (check.fixed("width", width), check.fixed("height", height)),
        check.positive("step", step),
    )
    least, most = real("min_size", min_size, 0), check.fixed("contenders", contenders)
    layer = Suppress(*_limits(-math.inf, max_overlap, capacity), min_size=least, inclusive=inclusive)
    decode = DecodeBoxes((1, 1, 1, 1), centred=False, inclusive=layer.inclusive, limits=image)
    if not isinstance(shapes := tensor("anchors", anchors), Symbol) or shapes.shape[1:] != (4,):
        raise GraphError(f"anchors must be an array of shape (A, 4), not {shapes}")
    corners = np.asarray(shapes.value)

    def define(strengths: Symbol, moves: Symbol) -> Sequence[Symbol]:
        check_features(strengths, "scores")
        items, count, rows, columns = strengths.shape
        if count != len(corners) or moves.shape != (items, 4 * count, rows, columns):
            raise GraphError(
                f"{len(corners)} anchors need as many channels of scores, and four times as many of offsets, "
                f"not shapes {strengths.shape} and {moves.shape}"
            )
        priors = constant(tiled(corners, columns, rows, (spacing, spacing), sides=4))
        boxes = decode(reshape(transpose(moves, (0, 2, 3, 1)), (items, *priors.shape)), priors)
        flat = reshape(transpose(strengths, (0, 2, 3, 1)), (items, 1, priors.shape[0]))
        results = layer.among(boxes, flat, most)
        return results[0], results[1], results[4]

    return network_many(
        define, check.stream(scores), check.stream(offsets, "offsets"), count=3, device=device
    )


@node
def detection_output(
    scores: Stream,
    offsets: Stream,
    priors: Weights,
    *,
    variances: Sequence[float] = (0.1, 0.2),
    threshold: float = 0.01,
    max_overlap: float = 0.45,
    background: int | None = 0,
    contenders: int = 400,
    capacity: int = 200,
    device: str | None = None,
) -> tuple[Stream, ...]:
    """Selects the final detections of SSD, and returns `boxes, scores, classes, count`, strongest first.

    `scores` has the shape `(N, boxes, classes)`, `offsets` has the shape `(N, boxes, 4)`, and `priors` is the result of
    `prior_boxes`. Each class except `background` goes through `nms` separately.

    `boxes` contains corners, with the shape `(N, capacity, 4)`. The results are padded with zeros that have the class
    -1. To get `DETECTION` records instead, use `n.detections`.

    `variances` is the same as for `decode_boxes`. `threshold`, `max_overlap` and `contenders` are the same as for
    `nms`.
    """
    ignored = -1 if background is None else check.fixed("background", background, 0)
    layer, most = (
        Suppress(*_limits(threshold, max_overlap, capacity), ignored),
        check.fixed("contenders", contenders),
    )
    decode = DecodeBoxes(four_variances(variances), centred=True)

    def define(strengths: Symbol, moves: Symbol, anchors: Symbol) -> Sequence[Symbol]:
        _check_scores(strengths, ignored + 1)
        results = layer.among(decode(moves, anchors), transpose(strengths, (0, 2, 1)), most)
        return *results[:3], results[4]

    operands = check.stream(scores), check.stream(offsets, "offsets"), tensor("priors", priors)
    return network_many(define, *operands, count=4, device=device)


@node
def detection_post_process(
    scores: Stream,
    offsets: Stream,
    priors: Weights,
    *,
    variances: Sequence[float] = (0.1, 0.2),
    threshold: float = 0.01,
    max_overlap: float = 0.6,
    per_class: bool = False,
    contenders: int | None = None,
    capacity: int = 100,
    device: str | None = None,
) -> tuple[Stream, ...]:
    """Works like TensorFlow Lite's form of `detection_output`, and returns `boxes, scores, classes, count`.

    The first column of `scores` is the background, and class numbers start at the second column. Unless you pass
    `per_class`, each box has only its best class, and can suppress a box of any class. If the offsets and priors have y
    before x, so do the returned corners.

    The other arguments are the same as for `detection_output`.
    """
    layer, most = Suppress(*_limits(threshold, max_overlap, capacity)), _contenders(contenders)
    decode = DecodeBoxes(four_variances(variances), centred=True)

    def define(strengths: Symbol, moves: Symbol, anchors: Symbol) -> Sequence[Symbol]:
        _check_scores(strengths, 2)
        by_class = transpose(sliced(strengths, {2: slice(1, None)}), (0, 2, 1))
        best, *labels = (by_class,) if per_class else ranking.top_k(by_class, 1, 1)
        results = layer.among(decode(moves, anchors), best, most, *labels)
        return *results[:3], results[4]

    operands = check.stream(scores), check.stream(offsets, "offsets"), tensor("priors", priors)
    return network_many(define, *operands, count=4, device=device)
