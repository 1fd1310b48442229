"""Chooses which outputs of a model the `detect`, `classify` and `embed` pipelines read, and refuses other kinds."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from ..graph.errors import GraphError, brief, one_of
from ..graph.records import Array
from ..ir.network import Shape
from ..layers.boxes import prior_boxes
from ..nodes.build import checks as check
from ..nodes.detection.detector import gives_list
from ..nodes.detection.layouts import END_TO_END, LAYOUTS, SSD, Layout
from ..nodes.detection.recognition import OutputOrigin, check_stated_task, recognised, refusal
from ._image_model import ImageModel

_ULTRAFACE_SIZES = {8: (10, 16, 24), 16: (32, 48), 32: (64, 96), 64: (128, 192, 256)}  # by stride
_BOXES = re.compile(r"(?i)box|loc|reg|dets")
# The names that embeddings have, the most apt first.
_EMBEDDINGS = "image_embeds", "embedding", "embeddings", "pooler_output", "features", "last_hidden_state"


@dataclass(frozen=True)
class DetectorOutputs:
    """How to read a detector's outputs. `outputs` names those that are read, with any scores before their boxes.

    `classes` is None if the outputs do not show their number. `gives_logits` is for an SSD.
    """

    layout: Layout
    outputs: list[str]
    classes: int | None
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
    anchors = _load_priors(priors) if isinstance(priors, str | os.PathLike) else priors
    shapes = net.output_shapes()
    _check_not_backbone(shapes)
    if _is_list(OutputOrigin(model, list(shapes)), shapes, layout):
        return DetectorOutputs(END_TO_END, list(shapes), None, priors=anchors)
    outputs, prototypes = _detector_outputs(net, shapes, layout)
    chosen, origin = [shapes[name] for name in outputs], OutputOrigin(model, outputs, net.files.config)
    read = recognised(chosen, net.size, origin, name=layout, extra=prototypes, has_priors=priors is not None)
    classes = read.score_count(chosen)
    if read is not SSD:
        return DetectorOutputs(read, outputs, classes if read.label is None else None, priors=anchors)
    if anchors is None and model.ends_in_convolutions(outputs[1]):
        anchors = _ultraface_priors(net.size, outputs[1], chosen[1][-2])
    return DetectorOutputs(read, outputs, classes, model.ends_in_convolutions(outputs[0]), anchors)


def _check_not_backbone(shapes: Mapping[str, Shape]) -> None:
    """Refuses a model whose first output is named as an embedding, unless it also gives logits."""
    if (first := next(iter(shapes))) in _EMBEDDINGS and "logits" not in shapes:
        raise refusal(
            "one that gives embeddings", f"it has the output {brief(first)}", "Use the embed pipeline"
        )


def _is_list(origin: OutputOrigin, shapes: Mapping[str, Shape], layout: str | None) -> bool:
    """Returns whether the outputs are separate boxes, scores and classes, of which only the boxes are a table."""
    ranks = sorted(map(len, shapes.values()))
    if not (1 < len(ranks) <= 4 and ranks[-2] < ranks[-1] <= 3):
        return False
    # The graph may not show its selection, which can be in a loop or in an operator of another domain.
    has_boxes = max(shapes.values(), key=len)[-1] in (4, 5)
    return (has_boxes or origin.has("TopK", "NonMaxSuppression")) and gives_list(origin, len(shapes), layout)


def _detector_outputs(
    net: ImageModel, shapes: Mapping[str, Shape], layout: str | None
) -> tuple[list[str], int | None]:
    """Returns the names of the outputs to read, and the number of mask prototypes if the model gives any."""
    first = next(iter(shapes))
    if shapes.keys() >= {"logits", "pred_boxes"}:
        return ["logits", "pred_boxes"], None
    tables = [name for name, shape in shapes.items() if len(shape) == 3]
    boxes = [name for name in tables if shapes[name][-1] == 4]
    if len(tables) == 2 and boxes and (layout is None or LAYOUTS[layout].split):
        if len(boxes) == 2:  # there are four classes
            named = [name for name in boxes if _BOXES.search(name)]
            unlike_scores = [name for name in boxes if not net.model.gives_probabilities(name)]
            boxes = next((each for each in (named, unlike_scores) if len(each) == 1), boxes[1:])
        return [*(name for name in tables if name not in boxes), *boxes], None
    # YOLO exports may also give the three or more feature maps that their first output is made from.
    maps = [shape for shape in shapes.values() if len(shape) == 4]
    if len(shapes[first]) == 3 and len(maps) == 1:
        return [first], maps[0][1]
    is_mixed = len(shapes[first]) < 3 or len({shapes[name] for name in tables}) > 1
    if layout is None and len(shapes) > 1 and is_mixed:
        raise refusal("of an unknown kind", _given(shapes))
    return [first], None


def _given(shapes: Mapping[str, Shape]) -> str:
    return f"it gives {' and '.join(map(str, list(shapes.values())[:6]))}"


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
    given = _given(shapes)
    _check_not_backbone(shapes)
    if len(shapes) > 1 and any(
        len(each) > 1 and each[-1] == 4 and each[:-1] != (1,) for each in shapes.values()
    ):
        raise refusal("a detector", f"{given}, which includes boxes", advice)
    if math.prod(shape) != max(shape, default=1):
        raise refusal("a detector, or a model that gives features or masks", given, advice)
    if OutputOrigin(net.model, [first]).has("NonMaxSuppression"):
        raise refusal("a detector", "it has NMS", advice)
    if not net.model.gives_floats(first) or net.model.is_selected(first):
        raise refusal(
            "one that picks its own answers", f"its output {brief(first)} is not every class's score", advice
        )
    return first, math.prod(shape)


def embedding_of(net: ImageModel, name: str | None) -> tuple[str, Shape]:
    """Returns the output that holds a model's embedding and its shape, or refuses a model that has none.

    `name` is the output that the user chose, if any.
    """
    shapes = net.output_shapes()
    choices = one_of(map(repr, shapes))
    if name is not None and name not in shapes:
        raise GraphError(f"output={brief(name)} is not valid; use {choices}")
    if name is None:
        advice = f"Use the pipeline for that, or say which output is the embedding with output= ({choices})"
        has_nms = OutputOrigin(net.model, list(shapes)).has("NonMaxSuppression")
        if (task := net.model.metadata.task) or "pred_boxes" in shapes or has_nms:
            raise refusal("a classifier" if task == "classify" else "a detector", _given(shapes), advice)
        name = next((each for each in _EMBEDDINGS if each in shapes), None)
        if name is None and (len(shapes) > 1 or "logits" in shapes or net.model.gives_probabilities(*shapes)):
            raise refusal("a classifier or a detector", f"it gives {choices}", advice)
        name = name or next(iter(shapes))
        shape = shapes[name]
        if name not in _EMBEDDINGS and math.prod(shape) != max(shape, default=1):
            raise refusal("a detector, or a model that gives a map", _given(shapes), advice)
    if not net.model.gives_floats(name) or not 1 <= len(shapes[name]) <= 4:
        raise GraphError(
            f"the output {brief(name)} of shape {shapes[name]} is not an embedding; use {choices}"
        )
    return name, shapes[name]
