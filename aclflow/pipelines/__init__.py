"""Built-in pipelines. Each is a function from a source stream to named streams, as users' own are."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from .. import nodes as n
from ..graph.errors import GraphError
from ..graph.params import Param
from ..graph.records import DETECTION, Array
from ..graph.stream import Stream
from ..nodes.build.checks import Numbers, PathLike
from ..nodes.build.construction import node
from ..nodes.detection.detector import detections
from ..nodes.detection.labels import ranked_classes
from ._image_model import ImageModel
from ._model_outputs import classifier_of, detector_of

__all__ = ["classify", "detect", "edges", "flow", "motion", "stabilize"]

_IMAGENET = {"mean": (123.675, 116.28, 103.53), "std": (58.395, 57.12, 57.375), "fit": "crop"}
_ULTRAFACE = {"mean": 127, "std": 128, "fit": "stretch"}
_YOLO = {"mean": 0, "std": 255, "fit": "pad"}


def motion(frames: Stream, threshold: float | Param = 25, min_area: float | Param = 200) -> dict[str, Stream]:
    """Boxes round what moves in front of a fixed camera."""
    boxes = n.blobs(n.foreground(frames, threshold), min_area=min_area, capacity=256)
    return {"video": n.draw_boxes(frames, boxes, thickness=3), "boxes": boxes}


def edges(
    frames: Stream, low: float | Param = 50, high: float | Param = 150, size: int = 5
) -> dict[str, Stream]:
    """Finds edges with Canny's method, after a Gaussian blur over `size` pixels."""
    return {"video": n.canny(n.gaussian(n.convert(frames, "gray", bits=8), size=size), low=low, high=high)}


def flow(
    frames: Stream, quality: float | Param = 0.001, min_distance: float | Param = 10, capacity: int = 500
) -> dict[str, Stream]:
    """Tracks corners from each frame to the next. Each of `points` is the new position of that one of `origins`.

    As in OpenCV, a change of exposure can look like motion in areas with little texture. A higher `quality`
    leaves out the corners there.
    """
    now = n.convert(frames, "gray", bits=8)
    before = n.previous(now)
    origins = n.harris_corners(before, quality=quality, min_distance=min_distance, capacity=capacity)
    points = n.optical_flow(before, now, origins)
    return {"video": n.draw_tracks(frames, origins, points), "origins": origins, "points": points}


def stabilize(
    frames: Stream, smoothing: float | Param = 0.95, limit: float | Param = 0.1
) -> dict[str, Stream]:
    """Removes the camera's shake from the video. `motion` is the 2x3 matrix from the previous frame to this one."""
    gray = n.convert(frames, "gray", bits=8)
    # Tracking only the detail keeps a change of exposure from passing for motion.
    now = n.add_weighted(gray, n.box(gray, 31), alpha=4, beta=-4, offset=128)
    before = n.previous(now)
    # Weak corners count too, so that a plain background outvotes whatever moves in front of it.
    corners = n.harris_corners(before, quality=0, min_distance=20, capacity=400)
    shake = n.estimate_motion(corners, n.optical_flow(before, now, corners, levels=6), tolerance=1)
    correction = n.steady_motion(frames, shake, smoothing=smoothing, limit=limit)
    return {"video": n.warp_affine(frames, correction, border="replicate"), "motion": shake}


def detect(
    frames: Stream,
    model: PathLike | None = None,
    *,
    threshold: float | Param = 0.5,
    max_overlap: float | Param = 0.45,
    labels: PathLike | Sequence[str] | None = None,
    layout: str | None = None,
    priors: PathLike | npt.ArrayLike | None = None,
    width: int | None = None,
    height: int | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    fit: str | None = None,
    format: str | None = None,
    float16: bool = False,
) -> dict[str, Stream]:
    """Finds objects with an SSD, YOLOv5 or YOLOv8 model in ONNX, and draws boxes round them.

    Any other kind of model is refused. Preprocessing and class names that you do not give come from the model's
    metadata or the files beside it, and a warning lists what had to be assumed. `float16` is as for `onnx`.
    [Networks](networks.md#built-in-pipelines) has the details.
    """
    given = {"width": width, "height": height, "mean": mean, "std": std, "fit": fit, "format": format}
    net = ImageModel(model, "detect", given, float16=float16)
    detector = detector_of(net, layout, priors)
    ssd = detector.layout == "ssd"
    names = net.names(labels, detector.classes, has_background=ssd and detector.classes > 1)
    outputs, geometry = net.run(frames, _ULTRAFACE if ssd else _YOLO)
    heads = [outputs[name] for name in detector.outputs]
    if detector.gives_logits:
        heads[0] = n.nn.softmax(heads[0], axis=-1) if detector.classes > 1 else n.nn.sigmoid(heads[0])
    boxes = node(detections)(
        *heads,
        geometry=geometry,
        layout=detector.layout,
        # A softmax is always in range, and offsets from priors have no range.
        checks_ranges=not detector.gives_logits or detector.priors is None,
        threshold=threshold,
        max_overlap=max_overlap,
        priors=detector.priors,
    )
    return {
        "video": n.draw_boxes(frames, boxes, color="class", labels=names or True, scores=True),
        "boxes": boxes,
    }


def classify(
    frames: Stream,
    model: PathLike | None = None,
    *,
    top: int = 5,
    labels: PathLike | Sequence[str] | None = None,
    softmax: bool | None = None,
    width: int | None = None,
    height: int | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    fit: str | None = None,
    format: str | None = None,
    float16: bool = False,
) -> dict[str, Stream]:
    """Classifies each frame with an ONNX model.

    It gives the `top` `classes`, best first, with their `scores` and, if they have names, their `labels`.
    Preprocessing, class names and `float16` are as for `detect`. A model that is not a classifier is refused.
    """
    given = {"width": width, "height": height, "mean": mean, "std": std, "fit": fit, "format": format}
    net = ImageModel(model, "classify", given, float16=float16)
    first, count = classifier_of(net)
    names = net.names(labels, count)
    logits = not net.model.gives_probabilities(first) if softmax is None else softmax
    if logits and count == 1:
        raise GraphError(
            "the model gives one number, whose softmax is always 1; give softmax=False to get it as it is"
        )
    outputs, geometry = net.run(frames, _IMAGENET)
    flat = n.nn.reshape(outputs[first], (-1,))
    named, classes, scores = node(ranked_classes)(flat, top, names, softmax=logits)
    caption = n.map(_caption_box, classes, scores, geometry)
    streams = {"video": n.draw_boxes(frames, caption, labels=names or True, scores=True)}
    streams |= {"classes": classes, "scores": scores}
    return streams if names is None else streams | {"labels": named}


def _caption_box(classes: Array, scores: Array, geometry: Array) -> Array:
    """Returns one detection that covers the frame and has the best class, which `draw_boxes` shows as a caption."""
    return np.array([(0, 0, *geometry[4:6], classes[0], scores[0], -1)], DETECTION)
