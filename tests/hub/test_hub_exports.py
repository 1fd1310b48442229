"""Real exports, compared with PyTorch on photographs. They need the `export` extra, and take a minute each."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import skimage.data

from aclflow import Graph, GraphError
from aclflow import nodes as n
from aclflow.hub import model_file
from aclflow.hub.exporter.comparing import difference

pytestmark = pytest.mark.heavy
BOXES = ["logits", "pred_boxes"]


@pytest.fixture
def makers():
    # transformers would take the project's folder of that name for a package that it knows.
    sys.modules["kernels"] = None
    for name in ("torch", "transformers", "timm", "onnxscript"):
        pytest.importorskip(name)
    from tests.hub import architectures

    return architectures


def published(hub, folder):
    hub.publish("a/b", {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()})
    return "hf://a/b"


def check(path, pixels, expected):
    """Checks that aclflow's own layers give PyTorch's outputs."""
    graph = Graph(**n.onnx(path, n.frames([pixels.numpy()])))
    with graph.run("cpu", strict=True) as run:
        [frame] = run
    assert [each.name for each in onnx.load(path).graph.output] == list(expected)
    assert not difference(
        {name: frame[name] for name in expected}, {k: v.numpy() for k, v in expected.items()}
    )


@pytest.mark.parametrize(
    ("name", "outputs", "side"),
    [
        ("DetrForObjectDetection", BOXES, None),
        ("ConditionalDetrForObjectDetection", BOXES, None),
        ("DeformableDetrForObjectDetection", BOXES, None),
        ("YolosForObjectDetection", BOXES, None),
        ("RTDetrForObjectDetection", BOXES, 128),
        ("RTDetrV2ForObjectDetection", BOXES, 128),
        ("DFineForObjectDetection", BOXES, 128),
        ("RfDetrForObjectDetection", BOXES, 224),
        ("ConvNextForImageClassification", ["logits"], 96),
        ("SwinForImageClassification", ["logits"], 224),
        ("Dinov2Model", ["last_hidden_state", "pooler_output"], 224),
        ("DepthAnythingForDepthEstimation", ["predicted_depth"], None),
        ("SegformerForSemanticSegmentation", ["logits"], 128),
    ],
)
def test_models_of_transformers(hub, makers, tmp_path, name, outputs, side):
    model, processor = makers.save_transformers(name, tmp_path)
    path = model_file(published(hub, tmp_path))
    [given] = onnx.load(path).graph.input
    sides = [each.dim_param or each.dim_value for each in given.type.tensor_type.shape.dim]
    assert (given.name, sides) == ("pixel_values", ["batch", 3, side or "height", side or "width"])
    pictures = [skimage.data.astronaut()[top : top + 300] for top in (0, 100, 200)]
    pixels = processor(images=pictures, return_tensors="pt")["pixel_values"]
    expected = model(pixels)
    check(path, pixels, {name: expected[name] for name in outputs})


@pytest.mark.parametrize(
    ("name", "classes", "output"), [("resnet10t", 7, "logits"), ("test_vit", 0, "pooler_output")]
)
def test_models_of_timm(hub, makers, tmp_path, name, classes, output):
    model = makers.save_timm(name, tmp_path, num_classes=classes)
    pixels = makers.torch.randn(3, *model.pretrained_cfg["input_size"])
    check(model_file(published(hub, tmp_path)), pixels, {output: model(pixels)})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"model_type": "own", "auto_map": {"AutoModel": "own.Model"}},
            "no model of the type 'own'.* never runs",
        ),
        (
            {"model_type": "bert", "architectures": ["BertModel"]},
            "it is a 'BertModel', and aclflow exports image",
        ),
        ({"num_hidden_layers": 3}, "its checkpoint lacks 18 of the model's weights"),
    ],
)
def test_refusals(hub, makers, tmp_path, changes, message):
    makers.save_transformers("Dinov2Model", tmp_path)
    config = tmp_path / "config.json"
    stated = json.loads(config.read_text())
    config.write_text(json.dumps({k: v for k, v in stated.items() if not k.startswith("out_")} | changes))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(GraphError, match=message):
        model_file(published(hub, tmp_path))
    assert not (tmp_path / "ran").exists()


def test_real_weights_find_the_cat_and_torch_stays_out_of_the_process(makers, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    script = """
import sys, skimage.data
from aclflow import nodes as n, pipelines
graph = pipelines.classify(n.frames([skimage.data.chelsea()]), model="hf://timm/resnet18.a1_in1k")
with graph.run("cpu") as run:
    print(next(iter(run))["classes"].ravel()[0], "torch" in sys.modules)"""
    found, has_torch = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert int(found) in np.arange(281, 286)  # ImageNet's domestic cats
    assert has_torch == "False"
