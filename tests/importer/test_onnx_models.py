"""Whole networks against ONNX Runtime, and real weights on real pictures."""

import re

import models
import numpy as np
import onnx
import pytest
import skimage.data
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

from aclflow import Graph, pipelines
from aclflow import nodes as n
from tests.support import finish, on
from tests.support.environment import missing, require
from tests.support.onnx_support import MEAN, STD, agree, by_aclflow, by_onnx_runtime, photo, quantized, saved
from tests.support.twins import twin

LIGHT = {"squeezenet", "shufflenet", "inception_v1"}
PLAIN = {"bvlc_alexnet", "vgg19", "zfnet512"}  # their first layers hold most of their activations
FACE = 273, 95, 329, 168  # its corners in book.mkv, model-labelled
CATS = range(281, 286)  # ImageNet's tabby, tiger, Persian, Siamese and Egyptian cats


def check_memory(plan):
    found = re.findall(r"activations of ([\d,]+) bytes fit in ([\d,]+)", plan)
    assert found
    for activations, planned in found:
        assert 3 * int(planned.replace(",", "")) <= int(activations.replace(",", ""))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in LIGHT else pytest.mark.heavy) for name in models.CLASSIFIERS],
)
@on("cpu")
def test_the_classifiers_that_ship_with_onnx(name, device, tmp_path):
    path = saved(models.classifier(name), tmp_path)
    expected, other = by_onnx_runtime(path, photo(), photo("coffee"))
    results, plan = by_aclflow(path, photo(), device=device)
    path.unlink()
    logits = list(expected)[-1]
    assert np.abs(expected[logits] - other[logits]).max() > 0.003 * np.abs(expected[logits]).max()
    agree(results, [expected])
    if name not in PLAIN:
        check_memory(plan)


@pytest.mark.parametrize("make", [models.mobilenet_v2, models.yolo])
@pytest.mark.parametrize("side", [64, pytest.param(320, marks=pytest.mark.heavy)])
@on("cpu")
def test_networks_of_any_batch_and_size(make, side, device, tmp_path):
    path = saved(make(), tmp_path)
    pair = np.concatenate([photo(name, side - 32, side) for name in ("coffee", "astronaut")])
    arrays = photo("chelsea", side, side + 32), pair
    results, plan = by_aclflow(path, *arrays, device=device)
    expected = by_onnx_runtime(path, *arrays)
    agree(results, expected)
    if make is models.yolo:  # its scores are far smaller than its boxes
        agree(*([{"scores": each["boxes"][:, 4:]} for each in side] for side in (results, expected)))
    check_memory(plan)


@pytest.mark.parametrize("name", ["version-RFB-320", "version-slim-320_simplified"])
@on("cpu", "cl")
def test_ultraface_finds_the_face(name, device, data):
    path = data / "models" / f"{name}.onnx"
    frames = n.every(n.video(data / "video" / "book.mkv"), 60)
    tensor = n.to_tensor(n.resize(n.convert(frames, "rgb"), width=320, height=240), mean=127, std=128)
    seen, _, plan = finish(Graph(tensor=tensor, **n.onnx(path, tensor)), device, strict=True)
    seen = [frame for frame in seen if frame["tensor"] is not None]
    assert len(seen) == 2
    results = [{name: frame[name] for name in ("scores", "boxes")} for frame in seen]
    agree(results, by_onnx_runtime(path, *(frame["tensor"] for frame in seen)))
    for each in results:
        assert each["scores"][0, :, 1].max() > 0.95
        if "RFB" in name:
            box = each["boxes"][0, each["scores"][0, :, 1].argmax()] * (640, 480, 640, 480)
            assert np.abs(box - FACE).max() < 15
    check_memory(plan)


@pytest.fixture(scope="session")
def resnet(tmp_path_factory):
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    try:
        weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    except OSError as error:
        missing(f"cannot download timm/resnet18.a1_in1k: {error}")
    return saved(models.resnet18(weights), tmp_path_factory.mktemp("resnet"))


@on("cpu", "cl")
def test_resnet_knows_the_cat(resnet, device):
    tensor = n.to_tensor(n.resize(n.input("image"), width=224, height=160), mean=MEAN, std=STD)
    graph = Graph(tensor=tensor, logits=n.onnx(resnet, tensor)["logits"])
    with graph.run(device, strict=True) as run:
        frame = run.submit(image=skimage.data.chelsea())
        check_memory(run.explain())
    assert frame["logits"].argmax() in CATS
    agree([{"logits": frame["logits"]}], by_onnx_runtime(resnet, frame["tensor"]))


@pytest.mark.parametrize(
    "name", ["version-RFB-320", pytest.param("version-slim-320_simplified", marks=pytest.mark.heavy)]
)
@pytest.mark.rotated
def test_ultraface_gives_the_same_boxes_on_matrix_units(name, data):
    frames = n.every(n.video(data / "video" / "book.mkv"), 60)
    model = data / "models" / f"{name}.onnx"
    (usual, _, _), (found, _, plan) = (
        finish(
            Graph(boxes=pipelines.detect(frames, model, mean=127, std=128, float16=half)["boxes"]),
            device,
            strict=True,
        )
        for half, device in [(False, "cpu"), (True, twin(require("cl"), matrix_units=True))]
    )
    assert "on matrix units" in plan
    pairs = [(a["boxes"], b["boxes"]) for a, b in zip(found, usual, strict=True) if b["boxes"] is not None]
    assert [(len(ours), len(theirs)) for ours, theirs in pairs] == [(1, 1)] * 2
    for ours, theirs in pairs:
        for field, tolerance in {
            "x": 1,
            "y": 1,
            "width": 1,
            "height": 1,
            "score": 0.002,
            "idx_class": 0,
        }.items():
            np.testing.assert_allclose(ours[field], theirs[field], rtol=0, atol=tolerance)


@pytest.mark.rotated
def test_resnet_gives_the_same_classes_on_matrix_units(resnet):
    arrays = [photo(name, 128, 160) for name in ("chelsea", "coffee")]
    results, plan = by_aclflow(resnet, *arrays, device=twin(require("cl"), matrix_units=True), float16=True)
    assert plan.count("on matrix units") == 21
    agree(results, expected := by_onnx_runtime(resnet, *arrays), 0.005)
    for ours, theirs in zip(results, expected, strict=True):
        assert list(ours["logits"][0].argsort()[-3:]) == list(theirs["logits"][0].argsort()[-3:])
    assert results[0]["logits"].argmax() in CATS


def small_network():
    """One of each kind of layer that the quantiser rewrites."""
    net = models.Builder()
    x = net.MaxPool(net.Relu(net.conv("image", 8, 3, 2, norm=None)), kernel_shape=[2, 2], strides=[2, 2])
    y = net.conv(net.LeakyRelu(net.conv(x, 8, 3, groups=8, norm=None), alpha=0.1), 8, norm=None)
    x = net.Concat(net.Add(x, y), net.Mul(y, net.Sigmoid(y)), axis=1)
    x = net.AveragePool(x, kernel_shape=[3, 3], strides=[3, 3])  # an even window would make many ties
    mixed = net.MatMul(x, net.weight("", "kernel", 2, 4))
    logits = net.classify(mixed)
    return net.model((1, 3, 32, 32), features=mixed, logits=logits, chances=net.Softmax(net.Mul(logits, 4.0)))


SMALL = [photo(name, 32, 32) for name in ("chelsea", "coffee", "astronaut")]


def planned_bytes(plan):
    return [
        int(re.search(rf"([\d,]+) {words}", plan)[1].replace(",", "")) for words in ("bytes of w", "for each")
    ]


@on("cpu")
def test_float16_storage_halves_the_memory(device, tmp_path):
    net = models.Builder()
    x = net.Relu(net.conv("image", 16, 3))
    path = saved(net.model(logits=net.classify(net.Relu(net.Add(x, net.conv(x, 16))))), tmp_path)
    results, plan = by_aclflow(path, *SMALL, device=device, float16=True)
    agree(results, by_onnx_runtime(path, *SMALL), 3e-3)
    full = by_aclflow(path, SMALL[0], device=device)[1]
    assert all(a < 0.6 * b for a, b in zip(planned_bytes(plan), planned_bytes(full), strict=True))


@on("cpu")
def test_a_float16_model(device, tmp_path):
    path = saved(convert_float_to_float16(small_network()), tmp_path)
    arrays = [each.astype(np.float16) for each in SMALL]
    agree(
        by_aclflow(path, *arrays, device=device, float16=device == "cpu")[0],
        by_onnx_runtime(path, *arrays),
        1e-2,
    )


@pytest.mark.parametrize(
    ("form", "activations", "per_channel", "written"),
    [
        ("QDQ", "QInt8", True, {"QuantizeLinear", "DequantizeLinear"}),
        ("QOperator", "QUInt8", True, {"QLinearConv", "QLinearAdd", "QLinearGlobalAveragePool", "QGemm"}),
        ("dynamic", None, False, {"DynamicQuantizeLinear", "ConvInteger", "MatMulInteger"}),
        pytest.param("QDQ", "QUInt8", False, {"QuantizeLinear"}, marks=pytest.mark.heavy),
        pytest.param("QOperator", "QInt8", False, {"QLinearConv"}, marks=pytest.mark.heavy),
    ],
)
@on("cpu")
def test_quantised_models(form, activations, per_channel, written, device, tmp_path):
    path = quantized(saved(small_network(), tmp_path), tmp_path, SMALL, form, activations, per_channel)
    assert written <= {node.op_type for node in onnx.load(path).graph.node}
    results, expected = (
        by_aclflow(path, *SMALL, device=device)[0],
        by_onnx_runtime(path, *SMALL, optimize=False),
    )
    agree(results, expected, 0.02)  # a tie that rounds the other way moves a value by a step
    for ours, theirs in zip(results, expected, strict=True):
        assert np.isclose(ours["features"], theirs["features"], atol=1e-4).mean() > 0.9


@pytest.mark.heavy
@pytest.mark.parametrize("form", ["float16", "QDQ", "QOperator"])
def test_a_smaller_resnet_still_knows_the_cat(form, resnet, device, tmp_path):
    path = resnet
    if form != "float16":
        quantization.quant_pre_process(resnet, tmp_path / "folded.onnx", skip_symbolic_shape=True)
        path = quantized(
            tmp_path / "folded.onnx", tmp_path, [photo(), photo("coffee")], form, per_channel=True
        )
    results, _ = by_aclflow(path, photo(), device=device, float16=form == "float16")
    assert results[0]["logits"].argmax() in CATS
    agree(results, by_onnx_runtime(path, photo(), optimize=False), 0.05)
