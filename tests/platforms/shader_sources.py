"""Collects the GLSL that aclflow generates for a target: that of the built-in pipelines, and of every kernel case."""

import sys
import warnings
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from aclflow import Error, Graph, pipelines
from aclflow import nodes as n
from aclflow.devices import catalog
from tests.support import finish_in_batches
from tests.support.kernel_cases import CASES, as_if_large, batched_steps, naming_programs, outcome
from tests.support.paper import paper

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
import models

# Full HD takes the block schedule. The rows of the small size are not whole words, which takes other code.
SIZES = (1920, 1080), (426, 240)
FORMATS = "nv12", "i420"
_SHAPES = {"lines": {"door": [(0, 0.5), (1, 0.5)]}, "zones": {"yard": [(0, 0), (1, 0), (0.5, 0.5)]}}
_SCALING = {"mean": 0, "std": 255, "fit": "pad", "format": "rgb"}
_DETECTOR_INPUT = 1, 3, 384, 640


class Shader(NamedTuple):
    """`program` names its entry point or schedule, and `user` the first pipeline or case that needed it."""

    source: str
    program: str
    user: str
    built_in: bool


def _with_more_rows(rows, prototypes=False):
    """A YOLOv8 with three classes and `rows` more values for each anchor, which are mask coefficients or points."""
    model = models.yolo(classes=3 + rows, shape=_DETECTOR_INPUT)
    if prototypes:
        # The second convolution has 32 channels at a quarter of the size, as prototypes do.
        made = [each.output[0] for each in model.graph.node if each.op_type == "Mul"][1]
        model.graph.node.append(onnx.helper.make_node("Identity", [made], ["prototypes"]))
        shape = 1, 32, *(side // 4 for side in _DETECTOR_INPUT[2:])
        model.graph.output.append(
            onnx.helper.make_tensor_value_info("prototypes", onnx.TensorProto.FLOAT, shape)
        )
    return model


_NAMES = {"names": "{0: 'person', 1: 'car', 2: 'dog'}"}
_MODELS = {
    "yolov8": (partial(models.yolo, shape=_DETECTOR_INPUT), {}),
    "yolov5": (models.yolov5, {}),
    "segmenter": (partial(_with_more_rows, 32, prototypes=True), _NAMES | {"task": "segment"}),
    "poser": (partial(_with_more_rows, 17 * 3), _NAMES | {"task": "pose", "kpt_shape": "[17, 3]"}),
    "mobilenet": (partial(models.mobilenet_v2, ("batch", 3, 224, 224)), {}),
    "resnet": (partial(models.resnet18, shape=("batch", 3, 224, 224)), {}),
}


@cache
def _model(folder, name):
    build, metadata = _MODELS[name]
    model = build()
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, path := folder / f"{name}.onnx")
    return path


def _embed_boxes(frames, model, **options):
    return pipelines.embed(frames, model, boxes=pipelines.motion(frames)["boxes"], **options)


# Each is a function of the frames, and the name of the model that it takes, if any.
PIPELINES = {
    "flow": (pipelines.flow, None),
    "stabilize": (pipelines.stabilize, None),
    "edges": (pipelines.edges, None),
    "motion": (pipelines.motion, None),
    "motion, with options": (partial(pipelines.motion, ignore=_SHAPES["zones"]["yard"], shadows=False), None),
    "count, by motion": (partial(pipelines.count, model="motion", **_SHAPES), None),
    "count": (partial(pipelines.count, layout="yolov8", **_SHAPES), "yolov8"),
    "detect": (partial(pipelines.detect, layout="yolov8"), "yolov8"),
    "detect, in float16": (partial(pipelines.detect, layout="yolov8", float16=True), "yolov8"),
    "detect, with YOLOv5": (partial(pipelines.detect, layout="yolov5"), "yolov5"),
    "segment": (partial(pipelines.segment, layout="yolov8"), "segmenter"),
    "pose": (partial(pipelines.pose, layout="yolov8"), "poser"),
    "classify": (partial(pipelines.classify, fit="crop", antialias=True), "mobilenet"),
    "classify, with ResNet": (pipelines.classify, "resnet"),
    "embed": (partial(pipelines.embed, output="logits", normalize=True), "mobilenet"),
    "embed, of boxes": (partial(_embed_boxes, output="logits", fit="stretch"), "mobilenet"),
}


def _run_pipeline(name, size, format, folder, device):
    function, model = PIPELINES[name]
    if model:
        scaling = {
            key: value for key, value in _SCALING.items() if key not in getattr(function, "keywords", ())
        }
        function = partial(function, model=_model(folder, model), **scaling)
    frames = n.frames([np.zeros((size[1] * 3 // 2, size[0]), np.uint8)] * 2, format)
    finish_in_batches(Graph(**function(frames)), device, strict=True)


def _run_case(name, device):
    with as_if_large():
        outcome(CASES[name], device, strict=True)


def _gather_and_scatter(device):
    backend = catalog.resolve(device)
    for step in batched_steps(backend.target):
        backend.configure(step)


def users(folder):
    """Returns by name the pipelines, and then the kernel cases, as functions that run one on a device.

    Models are saved in `folder`.
    """
    built_in = {
        f"{name}, {size[0]}x{size[1]} {format}": partial(_run_pipeline, name, size, format, folder)
        for name in PIPELINES
        for size in SIZES
        for format in FORMATS
    }
    built_in["a batch of frames"] = _gather_and_scatter
    return built_in, {f"case {name}": partial(_run_case, name) for name in CASES}


def collect(target, built_in, others):
    """Returns the distinct shaders of some of `users`. It raises if one of them does not fit the target's limits."""
    backend, shaders = paper(target), {}
    with naming_programs() as programs, warnings.catch_warnings(action="ignore"):
        for user, run in (built_in | others).items():
            backend.sources.clear()
            try:
                run(backend.name)
            except Error as error:
                error.add_note(f"{user} does not run with {target.max_buffers} buffers")
                raise
            for source in sorted(backend.sources):
                shaders.setdefault(source, Shader(source, programs[source], user, user in built_in))
    return list(shaders.values())
