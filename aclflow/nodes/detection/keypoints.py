"""The node that turns the output of a YOLO pose model into boxes and keypoints."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral

from ...graph.errors import GraphError, brief
from ...graph.stream import Stream
from ..build import checks as check
from ..build.checks import Number
from ..build.construction import node
from ..build.instances import keypoints_stream
from ._box_values import boxes_and_values
from .onnx import origin_of
from .recognition import OutputOrigin

COCO_SHAPE = 17, 3
_MOST_POINTS = 4096


def has_coco_keypoints(shape: Sequence[int]) -> bool:
    """Returns whether an output has the size of a box of one class and COCO's 17 keypoints, in either layout."""
    extra = COCO_SHAPE[0] * COCO_SHAPE[1]
    return len(shape) > 1 and (shape[-2] == 5 + extra or shape[-1] == 6 + extra)


def stated_shape(kpt_shape: object, origin: OutputOrigin | None) -> tuple[int, int] | None:
    """Returns the shape of an object's keypoints that the user or else the model states, or None if neither does."""
    match shape := origin.model.metadata.value("kpt_shape") if origin and kpt_shape is None else kpt_shape:
        case None:
            return None
        case (Integral() as count, 2 | 3 as size) if 1 <= int(count) <= _MOST_POINTS:
            return int(count), int(size)
    raise GraphError(
        f"kpt_shape={brief(shape)} is not valid; use the number of keypoints, up to {_MOST_POINTS:,}, "
        "and 3 if they have scores or else 2, such as (17, 3)"
    )


def _check_coco_size(shape: Sequence[int]) -> None:
    """Refuses an output whose keypoints nothing describes, unless it has the size for COCO's."""
    if not has_coco_keypoints(shape):
        raise GraphError(
            f"nothing says how many keypoints an output of shape {shape} has; give kpt_shape=, such as (17, 3)"
        )


@node
def keypoints(
    output: Stream,
    *,
    geometry: Stream | None = None,
    kpt_shape: tuple[int, int] | None = None,
    layout: str | None = None,
    threshold: Number = 0.5,
    max_overlap: Number = 0.45,
    capacity: int = 300,
    device: str | None = None,
) -> tuple[Stream, Stream]:
    """Decodes the output of a YOLO pose model, and returns `boxes, keypoints` in the frame's coordinates.

    `kpt_shape` is `(K, D)`, which means that each object has K keypoints of D values: x, y and, if D is 3, a score. By
    default it is read from the model's metadata. Failing that, COCO's `(17, 3)` is used if the output has the right
    size for it with one class.

    `output` has the shape `(1, 4 + classes + K * D, N)` in the layout `"yolov8"`, which YOLO11 also uses, or
    `(1, N, 6 + K * D)` in the layout `"end2end"`, which YOLO26 uses. `boxes` and the other arguments are the same as
    for `detections`.

    `keypoints` is a float32 array of shape `(boxes, K, 3)` that contains x, y and a score. The score is 1 if the model
    has no scores. With `geometry`, a point outside the frame is moved to the frame's edge. `draw_skeleton` reads the
    keypoints on the device.

    Accuracy: within 0.01 pixels of Ultralytics' keypoints.
    """
    shape = stated_shape(kpt_shape, origin_of([check.stream(output)]))
    boxes, records = boxes_and_values(
        output,
        shape or COCO_SHAPE,
        geometry=geometry,
        layout=layout,
        threshold=threshold,
        max_overlap=max_overlap,
        capacity=capacity,
        device=device,
        check_output=None if shape else _check_coco_size,
    )
    return boxes, keypoints_stream(records)
