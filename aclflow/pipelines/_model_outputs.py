"""Chooses which outputs of a model the `detect` and `classify` pipelines read, and refuses other kinds of model."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from ..graph.errors import GraphError, brief
from ..graph.records import Array
from ..ir.network import Shape
from ..layers.boxes import prior_boxes
from ..nodes.build import checks as check
from ..nodes.detection.layouts import (
    LAYOUTS,
    OutputOrigin,
    check_stated_task,
    classes_of,
    guess_layout,
    refusal,
)
from ._image_model import ImageModel

_ULTRAFACE_SIZES = {8: (10, 16, 24), 16: (32, 48), 32: (64, 96), 64: (128, 192, 256)}  # by stride
_BOXES = re.compile(r"(?i)box|loc|reg")


@dataclass(frozen=True)
class DetectorOutputs:
    """How to read a detector's outputs. `outputs` names an SSD's scores and boxes, or a YOLO's one output."""

    layout: str
    outputs: list[str]
    classes: int
    gives_logits: bool = False
    priors: npt.ArrayLike | None = None


def detector_of(
    net: ImageModel, layout: str | None, priors: check.PathLike | npt.ArrayLike | None
) -> DetectorOutputs:
    """Returns how to read the model's outputs, or raises a `GraphError` that says what the model seems to be.

    A `layout` settles what the shapes and the graph leave in doubt, but does not overrule the model's metadata.
    """
    model = net.model
    if layout is not None:
        check.choice("layout", layout, LAYOUTS)
    check_stated_task(model)
    if layout is None and model.selects_boxes and len(model.inputs) > 1:
        raise refusal("an RT-DETR or another detector that picks its own boxes", "it has NMS or top-k")
    anchors = _load_priors(priors) if isinstance(priors, str | os.PathLike) else priors
    shapes = net.output_shapes()
    outputs = _detector_outputs(net, shapes, layout)
    chosen = [shapes[name] for name in outputs]
    layout = layout or guess_layout(
        chosen, net.size, OutputOrigin(model, outputs), has_priors=priors is not None
    )
    classes = classes_of(chosen, layout)
    if layout != "ssd":
        return DetectorOutputs(layout, outputs, classes, priors=anchors)
    if anchors is None and model.ends_in_convolutions(outputs[1]):
        anchors = _ultraface_priors(net.size, outputs[1], chosen[1][-2])
    return DetectorOutputs(layout, outputs, classes, model.ends_in_convolutions(outputs[0]), anchors)


def _detector_outputs(net: ImageModel, shapes: Mapping[str, Shape], layout: str | None) -> list[str]:
    first = next(iter(shapes))
    if layout not in (None, "ssd"):
        return [first]
    tables = [name for name, shape in shapes.items() if len(shape) == 3]
    boxes = [name for name in tables if shapes[name][-1] == 4]
    if len(tables) == 2 and boxes:
        if len(boxes) == 2:  # there are four classes
            named = [name for name in boxes if _BOXES.search(name)]
            unlike_scores = [name for name in boxes if not net.model.gives_probabilities(name)]
            boxes = next((each for each in (named, unlike_scores) if len(each) == 1), boxes[1:])
        return [*(name for name in tables if name not in boxes), *boxes]
    if layout is None and not net.model.selects_boxes:
        given = f"it gives {' and '.join(map(str, list(shapes.values())[:6]))}"
        # YOLO exports may also give the three or more feature maps that their first output is made from.
        if len(shapes[first]) == 3 and sum(len(shape) == 4 for shape in shapes.values()) == 1:
            raise refusal("a segmentation model", f"{given}, which includes mask prototypes")
        if len(shapes) > 1 and (len(shapes[first]) < 3 or len({shapes[name] for name in tables}) > 1):
            raise refusal("of an unknown kind", given)
    return [first]


def _load_priors(path: check.PathLike) -> Array:
    try:
        return np.asarray(np.load(check.file_path(path), allow_pickle=False))
    except (EOFError, OSError, ValueError) as error:
        raise GraphError(
            f"priors={brief(path)} cannot be read ({error}); give an array or a .npy file"
        ) from None


def _ultraface_priors(size: tuple[int, int], output: str, count: int) -> Array:
    """Returns UltraFace's priors, the only ones that are known, if the model has as many boxes as they do."""
    priors = np.concatenate(
        [
            prior_boxes((math.ceil(size[0] / stride), math.ceil(size[1] / stride)), size, sizes)
            for stride, sizes in _ULTRAFACE_SIZES.items()
        ]
    ).clip(0, 1)
    if count != len(priors):
        raise GraphError(
            f"the model's output {brief(output)} is offsets from priors that its file does not hold; "
            "give them with --set priors=FILE.npy, as rows of centre x and y, width and height from 0 to 1"
        )
    return priors


def classifier_of(net: ImageModel) -> tuple[str, int]:
    """Returns the output that holds a classifier's scores and its number of classes, or refuses another model."""
    advice = (
        "classify needs one score for each class; use detect for a detector, or run the model with n.onnx"
    )
    if (task := net.model.metadata.task) not in ("", "classify"):
        family = "a detector" if task == "detect" else "no classifier"
        raise refusal(family, f"its metadata gives the task {brief(task)}", advice)
    shapes = net.output_shapes()
    first, shape = next(iter(shapes.items()))
    given = f"it gives {' and '.join(map(str, list(shapes.values())[:6]))}"
    if len(shapes) > 1 and any(
        len(each) > 1 and each[-1] == 4 and each[:-1] != (1,) for each in shapes.values()
    ):
        raise refusal("a detector", f"{given}, which includes boxes", advice)
    if math.prod(shape) != max(shape, default=1):
        raise refusal("a detector, or a model that gives features or masks", given, advice)
    if not net.model.gives_floats(first) or net.model.is_selected(first):
        raise refusal(
            "one that picks its own answers", f"its output {brief(first)} is not every class's score", advice
        )
    return first, math.prod(shape)
