"""Runs a detector, for the pipelines that start from boxes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy.typing as npt

from .. import nodes as n
from ..graph.stream import Stream
from ..nodes.build.checks import Number, PathLike
from ..nodes.build.construction import node
from ..nodes.detection.detector import detections
from ._image_model import ImageModel
from ._instances import YOLO_PREPROCESSING
from ._model_outputs import DetectorOutputs, detector_of

IMAGENET = {"mean": (123.675, 116.28, 103.53), "std": (58.395, 57.12, 57.375), "fit": "crop"}
_DETR = IMAGENET | {"fit": "stretch"}
_RTDETR = {"mean": 0, "std": 255, "fit": "stretch"}
_BY_LAYOUT: dict[str, Mapping[str, object]] = {
    "ssd": {"mean": 127, "std": 128, "fit": "stretch"},  # UltraFace's
    "yolox": {"mean": 0, "std": 1, "fit": "corner", "format": "bgr"},
    "detr": _DETR,
    "rtdetr": _RTDETR,
}


def _usual_preprocessing(net: ImageModel, detector: DetectorOutputs) -> Mapping[str, object]:
    """Returns the preprocessing of the family that a detector seems to be of."""
    if detector.outputs == ["labels", "dets"]:  # RF-DETR's own export
        return _DETR
    if any(each.name == "orig_target_sizes" for each in net.model.inputs):  # those of RT-DETR and D-FINE
        return _RTDETR
    return _BY_LAYOUT.get(detector.layout.name, YOLO_PREPROCESSING)


def find_objects(
    frames: Stream,
    net: ImageModel,
    labels: PathLike | Sequence[str] | None,
    layout: str | None,
    priors: PathLike | npt.ArrayLike | None,
    threshold: Number,
    max_overlap: Number,
) -> tuple[Stream, list[str] | None]:
    """Returns the boxes that a detector finds, and the names of its classes if they are known."""
    detector = detector_of(net, layout, priors)
    has_background = detector.layout.name == "ssd" and detector.classes != 1
    names = net.names(labels, detector.classes, has_background=has_background)
    outputs, geometry = net.run(frames, _usual_preprocessing(net, detector))
    heads = [outputs[name] for name in detector.outputs]
    if detector.gives_logits:
        heads[0] = n.nn.softmax(heads[0], axis=-1) if has_background else n.nn.sigmoid(heads[0])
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
    return boxes, names
