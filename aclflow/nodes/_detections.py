"""From a detector's outputs to boxes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from ..graph.errors import GraphError, brief
from ..graph.records import DETECTION, Array
from ..graph.settings import real, table
from ..graph.stream import Stream
from ..graph.tensor import Tensor
from ._parts import checks as check
from ._parts.build import compute, node, records_of
from ._parts.candidates import LAYOUTS, candidates, head_of
from ._parts.checks import Number
from ._parts.fitting import GEOMETRY, Fitting, geometry_operand
from ._parts.operands import FLOATS, types, values
from ._parts.suppression import MAX_CONTENDERS, ranked_survivors

_NO_SOURCE = np.array([1, 1, 0, 0, 0, 0, 1, 1], np.float32)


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


def _placement(given: Tensor | None, layout: str) -> Tensor:
    if given is None:
        return table(np.asarray, _NO_SOURCE)
    if (given.spec.shape, given.spec.dtype) == (GEOMETRY.shape, GEOMETRY.dtype):
        return given
    if not given.spec.is_image:
        raise GraphError(f"geometry must be the second stream of n.letterbox, or an image, not {given.spec}")
    if layout != "ssd":
        raise GraphError(
            "YOLO's boxes are in pixels of the network's input, so an image does not say where they lie; "
            'give the geometry of n.letterbox, with fit="stretch" if need be'
        )
    return Fitting(1, 1, "stretch").table(given)


@node
def detections(
    *outputs: Stream,
    geometry: Stream | None = None,
    layout: str | None = None,
    threshold: Number = 0.5,
    max_overlap: Number = 0.45,
    priors: Stream | npt.ArrayLike | None = None,
    variances: Sequence[float] = (0.1, 0.2),
    background: int | None = 0,
    capacity: int = 300,
    device: str | None = None,
) -> Stream:
    """A `DETECTION` for each object in a detector's `outputs`, strongest first, in the source's coordinates.

    `layout` is worked out from the shapes, unless there are more classes than boxes.
    `"ssd"` takes scores `(1, N, classes)` and then boxes `(1, N, 4)`. These are corners from 0 to 1, or with
    `priors` (`(N, 4)`: centre and size, from 0 to 1) offsets that are scaled by `variances`. Every class counts
    but `background`, unless it is the only one. `"yolov5"` takes `(1, N, 5 + classes)` and `"yolov8"`
    `(1, 4 + classes, N)`, with centres and sizes in pixels; only a box's best class counts.

    Of the 4,096 strongest boxes that score above `threshold`, one removes any weaker one of its class if their
    intersection over union is above `max_overlap`.

    `geometry` comes from `letterbox`. For `"ssd"` it may instead be the image that was stretched to make the input.
    Boxes are cut to the image, and those outside it left out. Without it, they stay in the network's units.

    Accuracy: keeps the boxes that `cv2.dnn.NMSBoxesBatched` keeps, with their sides within 0.01 pixels.
    """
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
    capacity = check.fixed("capacity", capacity, 1, MAX_CONTENDERS)

    def define(placed: Tensor | None, fixed: Tensor | Array | None, *tensors: Tensor) -> Tensor:
        if tensors[-1].spec == GEOMETRY:
            raise GraphError(
                "it takes only a network's outputs by position; name the geometry with geometry="
            )
        head = head_of(tensors, layout)
        placed = _placement(placed, head.layout)
        fixed = table(np.asarray, fixed) if isinstance(fixed, np.ndarray) else fixed
        contenders = candidates(head, placed, real(threshold), background, fixed, spreads)
        return ranked_survivors(contenders, placed, real(max_overlap), capacity)

    placing = None if geometry is None else geometry_operand(check.stream(geometry, "geometry"))
    operands = [values(each, FLOATS) for each in outputs]
    return compute(define, placing, anchors, *operands, gives=records_of(DETECTION), device=device)
