"""Builds the node that turns a detector's outputs into boxes, for `n.detections` and the `detect` pipeline."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from ...graph.errors import GraphError, brief
from ...graph.records import DETECTION, Array
from ...graph.stream import Stream
from ...ir.settings import real, table
from ...ir.tensor import Tensor
from ..algorithms.suppression import MAX_CANDIDATES, ranked_survivors
from ..build import checks as check
from ..build.checks import Number
from ..build.construction import compute, records_of
from ..build.operands import FLOATS, types, values
from ._candidates import candidates, head_of
from ._fitting import GEOMETRY, LetterboxFit, geometry_operand
from ._ranges import checked_ranges
from .layouts import LAYOUTS, VALUE_AXIS, OutputOrigin, check_stated_task, guess_layout
from .onnx import origin_of

_IDENTITY_GEOMETRY = np.array([1, 1, 0, 0, 0, 0, 1, 1], np.float32)


def _check_priors(priors: npt.ArrayLike | None) -> Array | None:
    if priors is None:
        return None
    try:
        array = np.array(priors, np.float32)
    except (TypeError, ValueError):
        array = np.empty(0, np.float32)
    if array.ndim < 2 or array.shape[-1] != 4 or not np.isfinite(array).all():
        raise GraphError(
            f"priors={brief(priors)} is not valid; use an array of shape (boxes, 4): centre x and y, width and height"
        )
    return array.reshape(-1, 4)


def _geometry_tensor(given: Tensor | None, layout: str) -> Tensor:
    """Returns the geometry that maps boxes to the source image, from the user's `geometry=` if there is one."""
    if given is None:
        return table(np.asarray, _IDENTITY_GEOMETRY)
    if (given.spec.shape, given.spec.dtype) == (GEOMETRY.shape, GEOMETRY.dtype):
        return given
    if not given.spec.is_image:
        raise GraphError(f"geometry must be the second stream of n.letterbox, or an image, not {given.spec}")
    if layout != "ssd":
        raise GraphError(
            "YOLO's boxes are in pixels of the network's input, so an image does not say where they lie; "
            'give the geometry of n.letterbox, with fit="stretch" if need be'
        )
    return LetterboxFit(1, 1, "stretch").table(given)


def _input_size(geometry: Stream | None, origin: OutputOrigin | None) -> tuple[int, int] | None:
    """Returns the width and height of the network's input, if `letterbox` or the model fixes them."""
    for operand in geometry._port.node.operands if geometry is not None else ():
        if isinstance(operand, LetterboxFit):
            return operand.width, operand.height
    match origin.model.inputs[0].sides if origin else None:
        case (_, 1 | 3, int(height), int(width)) | (_, int(height), int(width), 1 | 3):
            return width, height
    return None


def _ends_in_sigmoid(origin: OutputOrigin | None) -> bool:
    """Returns whether the graph shows the output to be YOLOv8's: computed boxes, and then only probabilities."""
    return origin is not None and origin.model.ends_in_probabilities(origin.outputs[0], VALUE_AXIS["yolov8"])


def detections(
    *outputs: Stream,
    geometry: Stream | None,
    layout: str | None,
    checks_ranges: bool,
    threshold: Number,
    max_overlap: Number,
    priors: Stream | npt.ArrayLike | None,
    variances: Sequence[float] = (0.1, 0.2),
    background: int | None = 0,
    capacity: int = 300,
    device: str | None = None,
) -> Stream:
    """Builds `n.detections`. With `checks_ranges`, a frame whose scores or boxes do not suit the layout is an error."""
    if layout is not None:
        check.choice("layout", layout, LAYOUTS)
    if len(outputs) not in ((1, 2) if layout is None else (2,) if layout == "ssd" else (1,)):
        wanted = LAYOUTS[layout] if layout else "SSD's scores and boxes, or YOLO's one output"
        raise GraphError(f"it takes {wanted}, not {len(outputs)} streams; name the geometry with geometry=")
    if isinstance(outputs[0], str):
        raise GraphError(
            f"{brief(outputs[0])} is the name of an output; give its stream, or *outputs.values()"
        )
    if priors is not None and len(outputs) == 1:
        raise GraphError('priors are for layout="ssd", which takes scores and boxes')
    check.number("threshold", threshold)
    check.number("max_overlap", max_overlap, 0, 1)
    if not isinstance(variances, list | tuple) or len(variances) != 2:
        raise GraphError(
            f"variances={brief(variances)} is not valid; use two numbers: for centres, and for sizes"
        )
    spreads = [check.positive("variances", each) for each in variances]
    anchors = values(priors, types("float32")) if isinstance(priors, Stream) else _check_priors(priors)
    background = None if background is None else check.fixed("background", background, 0)
    capacity = check.fixed("capacity", capacity, 1, MAX_CANDIDATES)
    operands = [values(each, FLOATS) for each in outputs]
    placing = None if geometry is None else geometry_operand(check.stream(geometry, "geometry"))
    origin = origin_of(outputs)
    if origin is not None and layout is None:
        check_stated_task(origin.model)
    size, has_priors = _input_size(geometry, origin), priors is not None
    ends_in_scores = _ends_in_sigmoid(origin)
    if origin is not None and ends_in_scores and origin.model.metadata.task == "detect":
        checks_ranges = False  # Ultralytics' boxes are in pixels, and a sigmoid cannot leave its range

    def define(placed: Tensor | None, fixed: Tensor | Array | None, *tensors: Tensor) -> Tensor:
        if tensors[-1].spec == GEOMETRY:
            raise GraphError(
                "it takes only a network's outputs by position; name the geometry with geometry="
            )
        shapes = [each.spec.shape for each in tensors]
        head = head_of(tensors, layout or guess_layout(shapes, size, origin, has_priors=has_priors))
        placed = _geometry_tensor(placed, head.layout)
        fixed = table(np.asarray, fixed) if isinstance(fixed, np.ndarray) else fixed
        passing = candidates(head, placed, real(threshold), background, fixed, spreads)
        found = ranked_survivors(passing, placed, real(max_overlap), capacity)
        if not checks_ranges:
            return found
        return checked_ranges(
            found,
            head,
            real(threshold),
            has_priors=has_priors,
            is_placed=geometry is not None,
            ends_in_scores=ends_in_scores,
        )

    return compute(define, placing, anchors, *operands, gives=records_of(DETECTION), device=device)
