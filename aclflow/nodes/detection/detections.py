"""The node that turns a detector's outputs into boxes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy.typing as npt

from ...graph.stream import Stream
from ..build.checks import Number
from ..build.construction import node
from .detector import detections as build_detections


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
    """Gives a `DETECTION` for each object in a detector's `outputs`, strongest first, in the source's coordinates.

    `"ssd"` takes scores `(1, N, classes)` and then boxes `(1, N, 4)`. These are corners from 0 to 1, or with
    `priors` (`(N, 4)`: centre and size, from 0 to 1) offsets that are scaled by `variances`. Every class counts
    but `background`, unless it is the only one. `"yolov5"` takes `(1, N, 5 + classes)` and `"yolov8"`
    `(1, 4 + classes, N)`, with centres and sizes in pixels; only a box's best class counts.

    With no `layout`, it is worked out from the shapes and, for outputs that come straight from `onnx`, from the
    model's metadata and graph. Outputs that seem to be of another kind (DETR, YOLOX, pose, segmentation, rotated
    boxes, end-to-end) are refused, and so is a frame whose scores or boxes are outside the layout's ranges.
    A `layout` that you give is trusted.

    Of the boxes that score above `threshold`, one removes any weaker one of its class if their
    intersection over union is above `max_overlap`.

    `geometry` comes from `letterbox`. For `"ssd"` it may instead be the image that was stretched to make the input.
    Boxes are cut to the image, and those outside it left out. Without it, they stay in the network's units.

    Accuracy: keeps the boxes that `cv2.dnn.NMSBoxesBatched` keeps, with their sides within 0.01 pixels.
    """
    return build_detections(
        *outputs,
        geometry=geometry,
        layout=layout,
        checks_ranges=layout is None,
        threshold=threshold,
        max_overlap=max_overlap,
        priors=priors,
        variances=variances,
        background=background,
        capacity=capacity,
        device=device,
    )
