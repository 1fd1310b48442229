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
    """Decodes a detector's `outputs` into one `DETECTION` per object, with the highest score first.

    `layout` says how the outputs are arranged:

    | `layout` | Outputs | Form of a box |
    |---|---|---|
    | `"ssd"` | Scores `(1, N, classes)`, then boxes `(1, N, 4)` | Corners from 0 to 1 |
    | `"yolov5"` | `(1, N, 5 + classes)` | A centre and size in pixels |
    | `"yolov8"` | `(1, 4 + classes, N)` | A centre and size in pixels |
    | `"yolox"` | `(1, N, 5 + classes)` | Offsets from a grid cell |
    | `"detr"` | Softmax logits `(1, N, classes + 1)`, and boxes `(1, N, 4)` | A centre and size from 0 to 1 |
    | `"rtdetr"` | Sigmoid logits `(1, N, classes)`, and boxes `(1, N, 4)` | A centre and size from 0 to 1 |
    | `"end2end"` | `(1, N, 6)`; or boxes, scores and classes. N may vary | Corners in pixels, a score and a class |

    By default, the layout is inferred from the shapes. If the outputs come directly from `onnx`, the model's metadata,
    names and graph are used as well. Outputs are rejected if their layout is uncertain, and a frame is rejected if its
    scores or boxes are outside the inferred layout's ranges. A `layout` that you pass is trusted. For a YOLO model that
    does segmentation, pose or rotated boxes, this node returns only the upright boxes.

    - `geometry` is the second result of `letterbox`, and converts the boxes to the source image's pixels. If the
      model's boxes run from 0 to 1, you can instead pass the image that was stretched to make the input. Boxes are
      clipped to the image, and boxes outside it are removed. Without `geometry`, boxes stay in the network's units.
    - `threshold` is the score that a box must exceed.
    - `max_overlap` controls non-maximum suppression. A box removes any weaker box of its class if their intersection
      over union is above this value. `"detr"`, `"rtdetr"` and `"end2end"` already have one box per object, so none of
      their boxes are suppressed.
    - `priors` is an `(N, 4)` array of centres and sizes from 0 to 1. If you pass it, an SSD's boxes are read as offsets
      from the priors, scaled by `variances`.
    - `background` is the class that an SSD uses for "no object". It is ignored if the model has only one class.
    - `capacity` is the maximum number of boxes.

    An SSD's box is a candidate for every class except `background`, and an RT-DETR's box for every class. In the other
    layouts, only the best class of each box is considered. DETR's last logit means "no object".

    With the `geometry` from `tiles`, the outputs have one row per tile. Boxes are then suppressed within each tile. If
    several tiles find the same object, their boxes are merged into one, which has the highest of their scores.

    Accuracy: keeps the same boxes as `cv2.dnn.NMSBoxesBatched`, with their sides within 0.01 pixels.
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
