"""Helpers that the tests of ONNX models share."""

import warnings
from collections import defaultdict

import cv2
import numpy as np
import onnx
import onnxruntime
import skimage.data
from onnx import helper, numpy_helper
from onnxruntime import quantization

from aclflow import Graph
from aclflow import nodes as n

MEAN, STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)


def saved(model, folder, name="model.onnx", **options):
    """`model` is a `ModelProto`, or a graph in ONNX's text form."""
    if isinstance(model, str):
        header = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1, "local": 1]>'
        model = onnx.parser.parse_model(model if model.startswith("<") else f"{header} {model}")
    onnx.save(model, folder / name, **options)
    return folder / name


def photo(name="chelsea", height=224, width=224):
    """A photograph as a classifier wants it."""
    pixels = cv2.resize(getattr(skimage.data, name)(), (width, height), interpolation=cv2.INTER_AREA)
    return ((pixels - MEAN) / STD).astype(np.float32).transpose(2, 0, 1)[None].copy()


def by_onnx_runtime(path, *arrays, optimize=True):
    """The outputs, by name, for each of `arrays`."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(path, options)
    names = [each.name for each in session.get_outputs()]
    feeds = ({session.get_inputs()[0].name: array} for array in arrays)
    return [dict(zip(names, session.run(None, feed), strict=True)) for feed in feeds]


def by_operator(name, *arrays, outputs=1, **attributes):
    """What ONNX Runtime gives for one operator."""
    feed = {f"in{k}": np.asarray(each) for k, each in enumerate(arrays)}
    inputs = [
        helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(each.dtype), each.shape)
        for key, each in feed.items()
    ]
    names = [f"out{k}" for k in range(outputs)]
    node = helper.make_node(name, list(feed), names, **attributes)
    graph = helper.make_graph([node], name, inputs, list(map(helper.make_empty_tensor_value_info, names)))
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def by_aclflow(path, *arrays, device, strict=True, **options):
    """The same, and the plan."""
    with Graph(**n.onnx(path, n.frames(arrays), **options)).run(device, strict=strict) as run:
        return [dict(frame) for frame in run], run.explain()


def agree(ours, theirs, tolerance=1e-4):
    """`tolerance` is a share of each output's largest magnitude."""
    for mine, other in zip(ours, theirs, strict=True):
        assert list(mine) == list(other)
        for name, expected in other.items():
            assert (mine[name].shape, mine[name].dtype) == (expected.shape, expected.dtype)
            np.testing.assert_allclose(mine[name], expected, rtol=0, atol=tolerance * np.abs(expected).max())


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, arrays):
        self.feeds = iter({"image": each} for each in arrays)

    def get_next(self):
        return next(self.feeds, None)


def quantized(source, folder, arrays, form, activations="QUInt8", per_channel=False):
    path = folder / "quantized.onnx"
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, weight_type=quantization.QuantType.QUInt8)
    else:
        kinds = {
            "quant_format": quantization.QuantFormat[form],
            "activation_type": quantization.QuantType[activations],
        }
        kinds["reduce_range"] = True  # or ONNX Runtime's own sums saturate on AVX2
        quantization.quantize_static(source, path, Calibration(arrays), per_channel=per_channel, **kinds)
    return path


def backend_cases():
    """Each case as its name, model, inputs, outputs and tolerances, by its operator. `expanded` have several."""
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        found = load_model_tests(kind="node")
    groups = defaultdict(list)
    for case in found:
        graph = case.model.graph
        if all(each.type.HasField("tensor_type") for each in (*graph.input, *graph.output)):
            inputs, outputs = ([as_array(each) for each in side] for side in case.data_sets[0])
            single = len(graph.node) == 1 and "_expanded" not in case.name
            entry = case.name, case.model.SerializeToString(), inputs, outputs, case.rtol, case.atol
            groups[graph.node[0].op_type if single else "expanded"].append(entry)
    return groups


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
