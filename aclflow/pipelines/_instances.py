"""The `segment` and `pose` pipelines, which give a mask or keypoints with each of a YOLO model's boxes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from .. import nodes as n
from ..graph.errors import brief
from ..graph.params import Param
from ..graph.stream import Stream
from ..ir.network import Shape
from ..nodes.build import checks as check
from ..nodes.build.checks import Numbers, PathLike
from ..nodes.detection.keypoints import COCO_SHAPE, has_coco_keypoints, stated_shape
from ..nodes.detection.layouts import LAYOUTS
from ..nodes.detection.recognition import OutputOrigin, recognised, refusal
from ._image_model import ImageModel, ModelSource, Providers

YOLO_PREPROCESSING = {"mean": 0, "std": 255, "fit": "pad"}
# For each of Ultralytics' tasks, the kind of model and what runs it.
_KINDS = {
    "classify": ("a classifier", "Use the classify pipeline"),
    "detect": ("a detector that gives only boxes", "Use the detect pipeline"),
    "obb": ("a YOLO rotated-box model", "Use the detect pipeline"),
    "pose": ("a YOLO pose model", "Use the pose pipeline"),
    "segment": ("a YOLO segmentation model", "Use the segment pipeline"),
}
_DENSE = (
    "one with a dense output, such as a depth map or a class for each pixel",
    "Run it with n.onnx, and bring that to the frame's size with n.unletterbox",
)


def _apparent_task(shapes: Sequence[Shape]) -> str:
    """Returns the one of `_KINDS` that outputs of these shapes suggest, or "dense"."""
    first, maps = shapes[0], [shape for shape in shapes if len(shape) == 4]
    if math.prod(first) == max(first, default=1):
        return "classify"
    if len(maps) == 1 and sum(len(shape) == 3 for shape in shapes) == 1:
        return "segment"
    if len(first) == 4:
        return "dense"
    return "pose" if has_coco_keypoints(first) else "detect"


def _check_kind(
    net: ImageModel, shapes: Mapping[str, Shape], wanted: str, *, trusts_boxes: bool = False
) -> None:
    """Refuses a model whose task is not `wanted`. With `trusts_boxes`, what looks like any detector passes."""
    stated, apparent = net.model.metadata.task, _apparent_task(list(shapes.values()))
    if stated not in ("", wanted):
        family, cure = _KINDS.get(stated, _DENSE)
        raise refusal(family, f"its metadata gives the task {brief(stated)}", cure)
    if apparent != wanted and not (trusts_boxes and apparent == "detect"):
        family, cure = _KINDS.get(apparent, _DENSE)
        if (wanted, apparent) == ("pose", "detect"):
            cure += ", or if it does give keypoints, say how many with kpt_shape=, such as (17, 3)"
        raise refusal(family, f"it gives {' and '.join(map(str, list(shapes.values())[:6]))}", cure)


def _class_count(net: ImageModel, name: str, shape: Shape, layout: str | None, extra: int) -> int | None:
    """Returns the number of classes in the output `name`, or None if its layout does not show that."""
    if layout is not None:
        check.choice("layout", layout, LAYOUTS)
    read = recognised([shape], net.size, OutputOrigin(net.model, [name]), name=layout, extra=extra)
    count = read.score_count([shape])
    return count if read.label is None else None


def segment(
    frames: Stream,
    model: ModelSource = None,
    *,
    threshold: float | Param = 0.5,
    max_overlap: float | Param = 0.45,
    labels: PathLike | Sequence[str] | None = None,
    layout: str | None = None,
    width: int | None = None,
    height: int | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    fit: str | None = None,
    format: str | None = None,
    antialias: bool | str | None = None,
    float16: bool = False,
    providers: Providers = None,
) -> dict[str, Stream]:
    """Finds each object's mask with a YOLO segmentation model, and draws it. Returns `video`, `boxes` and `masks`.

    `masks` has one mask for each box, as returned by `instance_masks`. The arguments are the same as for `detect`. Any
    other kind of model is rejected.
    """
    check.number("threshold", threshold, 0, 1)
    given = {"width": width, "height": height, "mean": mean, "std": std, "fit": fit, "format": format}
    net = ImageModel(model, "segment", given | {"antialias": antialias}, float16=float16, providers=providers)
    _check_kind(net, shapes := net.output_shapes(), "segment")
    rows, maps = (next(name for name in shapes if len(shapes[name]) == rank) for rank in (3, 4))
    names = net.names(labels, _class_count(net, rows, shapes[rows], layout, shapes[maps][1]))
    outputs, geometry = net.run(frames, YOLO_PREPROCESSING)
    boxes, masks = n.instance_masks(
        outputs[rows],
        outputs[maps],
        geometry=geometry,
        layout=layout,
        threshold=threshold,
        max_overlap=max_overlap,
    )
    tinted = n.draw_masks(frames, masks, boxes)
    video = n.draw_boxes(tinted, boxes, color="class", labels=names or True, scores=True)
    return {"video": video, "boxes": boxes, "masks": masks}


def pose(
    frames: Stream,
    model: ModelSource = None,
    *,
    threshold: float | Param = 0.5,
    max_overlap: float | Param = 0.45,
    labels: PathLike | Sequence[str] | None = None,
    layout: str | None = None,
    kpt_shape: tuple[int, int] | None = None,
    width: int | None = None,
    height: int | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    fit: str | None = None,
    format: str | None = None,
    antialias: bool | str | None = None,
    float16: bool = False,
    providers: Providers = None,
) -> dict[str, Stream]:
    """Finds each object's keypoints with a YOLO pose model, and draws them. Returns `video`, `boxes` and `keypoints`.

    `keypoints` has one row for each box, as returned by `n.keypoints`, which also explains `kpt_shape`. `video` shows
    each object's skeleton and box. The other arguments are the same as for `detect`. Any other kind of model is
    rejected.
    """
    check.number("threshold", threshold, 0, 1)
    given = {"width": width, "height": height, "mean": mean, "std": std, "fit": fit, "format": format}
    net = ImageModel(model, "pose", given | {"antialias": antialias}, float16=float16, providers=providers)
    rows = next(iter(shapes := net.output_shapes()))
    points = stated_shape(kpt_shape, OutputOrigin(net.model, [rows]))
    _check_kind(net, shapes, "pose", trusts_boxes=points is not None)
    names = net.names(labels, _class_count(net, rows, shapes[rows], layout, math.prod(points or COCO_SHAPE)))
    outputs, geometry = net.run(frames, YOLO_PREPROCESSING)
    boxes, keypoints = n.keypoints(
        outputs[rows],
        geometry=geometry,
        kpt_shape=points,
        layout=layout,
        threshold=threshold,
        max_overlap=max_overlap,
    )
    boxed = n.draw_boxes(frames, boxes, color="class", labels=names or True, scores=True)
    return {"video": n.draw_skeleton(boxed, keypoints), "boxes": boxes, "keypoints": keypoints}
