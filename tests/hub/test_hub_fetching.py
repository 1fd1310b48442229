"""Repositories that have an ONNX file: addresses, the choice of a file, the cache, and what can go wrong."""

import json
import logging
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import constants
from PIL import Image

import aclflow.hub
from aclflow import Graph, GraphError
from aclflow import nodes as n
from aclflow.hub import model_file, resolving
from aclflow.hub.address import Address, parse_address
from aclflow.nodes.detection.model_files import ModelFiles

CONFIG = {"id2label": {"0": "red", "1": "green", "2": "blue"}}
PROCESSOR = {"do_rescale": True, "do_normalize": False, "size": {"height": 8, "width": 8}}
SETTINGS = {"config.json": CONFIG, "preprocessor_config.json": PROCESSOR}


def model(gain=1, weights=None):
    """A classifier whose logits are the mean colour times `gain`. That is in the file `weights`, if given."""
    made = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float[N, 3, 8, 8] pixel_values) => (float[N, 3] logits) {
            pooled = GlobalAveragePool(pixel_values)  means = Flatten(pooled)  logits = Mul(means, gain) }""")
    made.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([gain]), "gain"))
    if weights:
        onnx.external_data_helper.set_external_data(made.graph.initializer[0], weights)
        made.graph.initializer[0].ClearField("raw_data")
    return made.SerializeToString()


def gain_of(path):
    graph = Graph(**n.onnx(path, n.input("x")))
    return graph.apply(device="cpu", x=np.ones((1, 3, 8, 8), np.float32))["logits"][0, 0]


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("hf://a/b", ["a/b"]),
        ("hf://a/b/", ["a/b"]),
        ("hf://timm/resnet18.a1_in1k/onnx/m.onnx", ["timm/resnet18.a1_in1k", "main", "onnx/m.onnx"]),
        ("hf://a/b@v1.0", ["a/b", "v1.0"]),
        ("hf://a/b@refs/pr/12/m.onnx", ["a/b", "refs/pr/12", "m.onnx"]),
        ("hf://a/b@new%2Fhead/m@2.onnx", ["a/b", "new/head", "m@2.onnx"]),
    ],
)
def test_addresses(text, parts):
    address = Address(*parts)
    assert parse_address(text) == parse_address(str(Path(text))) == parse_address(str(address)) == address


@pytest.mark.parametrize(
    "rest",
    ["", "a", "a/..", "../b", "a--b/c", "a/b@", "a/b@..%2F..", "a/b/../m.onnx", "a/b/m.bin", "a/b/m\n.onnx"],
)
def test_an_invalid_address_says_what_is_valid(hub, rest):
    with pytest.raises(GraphError, match="write hf://owner/name"):
        model_file("hf://" + rest)
    assert not hub.requests


def test_a_path_is_returned_as_it_is_and_needs_no_extra():
    script = """
import sys, aclflow.hub
print(aclflow.hub.model_file("hf/a.onnx"), *{"huggingface_hub", "onnx", "torch", "filelock"} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "hf/a.onnx\n"


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(aclflow.hub, "find_spec", lambda name: name == "onnx")
    with pytest.raises(GraphError, match=r'needs huggingface_hub; .* `pip install "\.\[onnx\]"`'):
        model_file("hf://a/b")


@pytest.mark.parametrize(
    ("chosen", "others"),
    [
        ("model.onnx", ["another.onnx", "onnx/model.onnx"]),
        ("onnx/model.onnx", ["onnx/model_fp16.onnx", "onnx/a.onnx"]),
        ("yolo11n.onnx", ["yolo11n-int8.onnx", "yolo11n.fp16.onnx", "yolo11n_q4f16.onnx", "../x.onnx"]),
        ("only_quantized.onnx", []),
        ("deep/down/net.onnx", []),
    ],
)
def test_only_the_plain_model_and_its_settings_are_fetched(hub, chosen, others):
    unneeded = dict.fromkeys([*others, "model.safetensors", "pytorch_model.bin", "README.md"], b"unneeded")
    hub.publish("a/b", {chosen: model(3), **SETTINGS, **unneeded})
    path = model_file(Path("hf://a/b"))
    assert gain_of(path) == 3
    assert (ModelFiles(path).config, ModelFiles(path).preprocessor) == (CONFIG, PROCESSOR)
    assert model_file("hf://a/b") == path
    assert sorted(hub.downloads) == sorted([chosen, *SETTINGS])


def test_the_image_processor_may_be_within_a_processor(hub):
    nested = {"image_processor": PROCESSOR}
    hub.publish(
        "a/b", {"model.onnx": model(), "processor_config.json": nested, "preprocessor_config.json": {}}
    )
    hub.publish("a/c", {"model.onnx": model(), "processor_config.json": {"other": 1}, **SETTINGS})
    for name, file in (("b", "processor_config.json"), ("c", "preprocessor_config.json")):
        files = ModelFiles(model_file(f"hf://a/{name}"))
        assert (files.preprocessor, files.preprocessor_path.name) == (PROCESSOR, file)


def test_files_revisions_and_updates(hub):
    first = hub.publish("a/b", {"model.onnx": model(1), "other.onnx": model(2)})
    hub.publish("a/b", {"model.onnx": model(3)}, "refs/pr/1")
    addresses = ["hf://a/b", "hf://a/b/other.onnx", "hf://a/b@refs/pr/1", f"hf://a/b@{first}/model.onnx"]
    assert [gain_of(model_file(each)) for each in addresses] == [1, 2, 3, 1]
    hub.publish("a/b", {"model.onnx": model(4)})
    assert gain_of(model_file("hf://a/b")) == 4
    hub.requests.clear()
    assert gain_of(model_file(addresses[-1])) == 1
    assert not hub.requests  # a commit cannot change


@pytest.mark.parametrize("folder", ["", "onnx/", "large/"])
def test_external_weights_are_fetched(hub, folder):
    files = {
        "model.onnx": model(weights="data/w"),
        "data/w": np.float32(5).tobytes(),
        "model.onnx_data": b"no",
    }
    hub.publish("a/b", {folder + name: data for name, data in files.items()} | SETTINGS)
    assert gain_of(model_file("hf://a/b")) == 5
    assert sorted(hub.downloads) == sorted([folder + "model.onnx", folder + "data/w", *SETTINGS])


def test_weights_may_be_among_the_blobs_that_repositories_share_and_nowhere_else(hub, tmp_path):
    hub.publish("a/b", {"model.onnx": model(weights="w"), "w": np.float32(5).tobytes()})
    path = model_file("hf://a/b")
    blob, store = path.with_name("w").resolve(), Path(constants.HF_HUB_CACHE) / "blobs"
    (store / "0a").mkdir(parents=True)
    blob.symlink_to(blob.rename(store / "0a" / "0a1b"))
    assert gain_of(path) == 5
    store.symlink_to(store.rename(tmp_path / "private"))
    with pytest.raises(GraphError, match="outside the model's folder"):
        gain_of(path)


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("a/absent", "no repository hf://a/absent .* check the name, or if it is private, log in"),
        ("a/gated", "hf://a/gated is gated; ask for access .* HF_TOKEN"),
        ("a/two@v9", "hf://a/two has no revision 'v9'"),
        ("a/two/x.onnx", "has no file 'x.onnx'; it has 'l.onnx', 's.onnx'"),
        ("a/two", "several ONNX files: 'l.onnx', 's.onnx'. Name one, as in 'hf://a/two/l.onnx'"),
        ("a/faulty/text.onnx", "'text.onnx' of hf://a/faulty is not an ONNX model"),
        ("a/faulty/huge.onnx", "too large, with 3,000,000,000 bytes"),
        ("a/faulty/lost.onnx", "needs the external weights 'lost'"),
        ("a/faulty/sub/up.onnx", r"needs the external weights '\.\./w', which are not in its folder"),
    ],
)
def test_errors_say_what_to_do(hub, address, message):
    hub.publish("a/gated", {"model.onnx": model()})
    hub.publish("a/two", {"l.onnx": model(), "s.onnx": model()})
    faulty = {"text.onnx": b"some text", "huge.onnx": b"", "lost.onnx": model(weights="lost")}
    hub.publish("a/faulty", faulty | {"sub/up.onnx": model(weights="../w"), "w": bytes(4)})
    hub.gated.add("a/gated")
    hub.sizes["huge.onnx"] = 3 * 10**9
    with pytest.raises(GraphError, match=message):
        model_file("hf://" + address)
    assert not {"huge.onnx", "w"} & set(hub.downloads)


def test_without_the_hub_a_cached_model_works_and_another_is_an_error(hub, disconnect, tmp_path):
    hub.publish("a/b", {"onnx/model.onnx": model(2), **SETTINGS})
    hub.publish("a/c", {"model.onnx": model(), "model_int8.onnx": model(3)})
    path = model_file("hf://a/b")
    model_file("hf://a/c/model_int8.onnx")
    disconnect()
    assert model_file("hf://a/b") == model_file("hf://a/b/onnx/model.onnx") == path
    shutil.rmtree(tmp_path / "cache")  # the client's cache is enough
    assert model_file("hf://a/b") == path
    for address in ("hf://a/absent", "hf://a/c", "hf://a/c/model.onnx", "hf://a/b@v2"):
        with pytest.raises(
            GraphError, match=f"{address} is not in the cache, and .*; use it once while online"
        ):
            model_file(address)


def test_a_hub_that_never_answers_is_asked_once(hub, monkeypatch):
    hub.publish("a/b", {"model.onnx": model()})
    path = model_file("hf://a/b")
    monkeypatch.setattr(resolving, "_TIMEOUT_SECONDS_IF_CACHED", 0.2)
    hub.answering.clear()
    hub.requests.clear()
    assert model_file("hf://a/b") == path
    assert len(hub.requests) <= 1


def test_a_repository_that_has_gone_is_served_from_the_cache_with_a_warning(hub, caplog):
    hub.publish("a/b", {"model.onnx": model()})
    path = model_file("hf://a/b")
    hub.repositories.clear()
    with caplog.at_level(logging.WARNING, "aclflow"):
        assert model_file("hf://a/b") == path
    assert "using the cached copy of hf://a/b, since the hub has no repository" in caplog.text


def test_files_that_were_removed_from_the_cache_are_fetched_again(hub):
    hub.publish("a/b", {"model.onnx": model(2), **SETTINGS})
    model_file("hf://a/b").with_name("config.json").resolve().unlink()
    assert ModelFiles(model_file("hf://a/b")).config == CONFIG


def test_the_command_fetches_once_for_all_processes_and_shows_no_token(hub, tmp_path, monkeypatch):
    hub.publish("a/b", {"onnx/model.onnx": model(9), **SETTINGS}, "v1")
    monkeypatch.setenv("HF_TOKEN", token := "hf_not_a_real_token")
    for colour in ("red", "blue"):
        (tmp_path / colour).mkdir()
        Image.new("RGB", (16, 16), colour).save(tmp_path / colour / "1.png")
    command = "run classify red blue --set model=hf://a/b@v1 --processes 2 --device cpu --results r.jsonl"
    ended = subprocess.run(
        [sys.executable, "-m", "aclflow", *command.split()], cwd=tmp_path, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stderr
    lines = [json.loads(line) for line in (tmp_path / "r.jsonl").read_text().splitlines()]
    assert sorted((line["source"], line["labels"][0]) for line in lines) == [
        ("blue", "blue"),
        ("red", "red"),
    ]
    assert sorted(hub.downloads) == sorted(["onnx/model.onnx", *SETTINGS])
    assert f"Bearer {token}" in hub.authorizations
    assert token not in ended.stdout + ended.stderr


def test_a_real_repository():
    path = model_file("hf://Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx")
    assert [each.name for each in onnx.load(path).graph.output] == ["last_hidden_state"]
    assert json.loads(ModelFiles(path).config_path.read_text())["model_type"] == "bert"
