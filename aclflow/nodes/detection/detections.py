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

    | `layout` | Takes | In which a box is |
    |---|---|---|
    | `"ssd"` | Scores `(1, N, classes)`, then boxes `(1, N, 4)` | Corners from 0 to 1 |
    | `"yolov5"` | `(1, N, 5 + classes)` | A centre and size in pixels |
    | `"yolov8"` | `(1, 4 + classes, N)` | A centre and size in pixels |
    | `"yolox"` | `(1, N, 5 + classes)` | Offsets from a grid cell |
    | `"detr"` | Softmax logits `(1, N, classes + 1)`, and boxes `(1, N, 4)` | A centre and size from 0 to 1 |
    | `"rtdetr"` | Sigmoid logits `(1, N, classes)`, and boxes `(1, N, 4)` | A centre and size from 0 to 1 |
    | `"end2end"` | `(1, N, 6)`; or boxes, scores and classes. N may vary | Corners in pixels, a score and a class |

    With `priors` (`(N, 4)`: centre and size, from 0 to 1), an SSD's boxes are offsets that are scaled by `variances`.
    An SSD's box counts for every class but `background`, unless that is the only one, and an RT-DETR's for every
    class. In the other layouts only the best class counts. DETR's last logit means no object.

    With no `layout`, it is worked out from the shapes and, for outputs that come straight from `onnx`, from the
    model's metadata, names and graph. Outputs of an uncertain kind are refused, and so is a frame whose scores or
    boxes are outside the layout's ranges. A `layout` that you give is trusted. Of a YOLO for segmentation, pose or
    rotated boxes, it gives only the upright boxes.

    Of the boxes that score above `threshold`, one removes any weaker one of its class if their intersection over
    union is above `max_overlap`. The last three layouts have one box for each object, so there none is removed.

    `geometry` comes from `letterbox`. For boxes from 0 to 1, it may instead be the image that was stretched to make
    the input. Boxes are cut to the image, and those outside it left out. Without it, they stay in the network's
    units. With the geometry of `tiles`, the outputs have a row for each tile. Boxes are then suppressed within each
    tile, and those that several tiles found of one object become one box, with the highest of their scores.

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
