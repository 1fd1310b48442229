"""Everything round an export, with a stand-in for the program that needs PyTorch."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import constants

from aclflow import GraphError
from aclflow.devices import cache_limit
from aclflow.hub import exporting, model_file, resolving
from aclflow.hub.exporter.comparing import difference

CONFIG = {"model_type": "vit"}
FILES = {"config.json": CONFIG, "preprocessor_config.json": {"size": 8}, "model.safetensors": b"weights"}
INDEX = "model.safetensors.index.json"


@pytest.fixture
def exports(hub, tmp_path, monkeypatch):
    """Gives a function that lists the exporter's runs so far."""
    (log := tmp_path / "exports").touch()
    monkeypatch.setenv("EXPORTS", str(log))
    monkeypatch.setattr(exporting, "_PROGRAM", "tests.hub.stand_in_exporter")
    monkeypatch.setattr(exporting, "_NEEDED", ())
    return lambda: log.read_text().split()


def remove_the_extra(monkeypatch):
    monkeypatch.setattr(exporting, "_NEEDED", ("numpy", "absent_torch"))


def test_a_model_is_exported_once_for_each_commit_and_exporter(hub, exports, monkeypatch):
    commit = hub.publish("a/b", FILES)
    first = model_file("hf://a/b")
    assert {file.name for file in first.parent.iterdir()} == {
        "b.onnx",
        "config.json",
        "preprocessor_config.json",
    }
    assert model_file("hf://a/b") == model_file(f"hf://a/b@{commit}") == first
    assert len(exports()) == 1
    hub.publish("a/b", FILES | {"model.safetensors": b"better weights"})
    second = model_file("hf://a/b")
    for module in (exporting, resolving):
        monkeypatch.setattr(module, "VERSION", module.VERSION + 1)
    assert len({first, second, model_file("hf://a/b")}) == len(exports()) == 3


def test_concurrent_callers_share_one_export(hub, exports):
    hub.publish("a/b", FILES | {"config.json": CONFIG | {"seconds": 0.3}})
    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(model_file, ["hf://a/b"] * 3))) == 1
    assert exports() == ["export"]


def test_an_export_that_is_killed_leaves_no_model(hub, exports, monkeypatch, tmp_path):
    hub.publish("a/b", FILES)
    monkeypatch.setenv("CRASH", "1")
    with pytest.raises(GraphError, match="cannot export hf://a/b: the exporter was ended by signal 9"):
        model_file("hf://a/b")
    assert not list((tmp_path / "cache").rglob("*.onnx"))
    monkeypatch.delenv("CRASH")
    folder = model_file("hf://a/b").parent
    # This is what remains if the caller is killed too.
    (folder.rename(folder.with_suffix(".draft")) / "b.onnx").write_text("half a model")
    assert json.loads(model_file("hf://a/b").read_text())["config"] == CONFIG
    assert not folder.with_suffix(".draft").exists()


def test_a_cached_export_needs_neither_the_hub_nor_the_extra(hub, exports, disconnect, monkeypatch):
    hub.publish("a/b", FILES)
    path = model_file("hf://a/b")
    remove_the_extra(monkeypatch)
    disconnect()
    shutil.rmtree(constants.HF_HUB_CACHE)
    assert model_file("hf://a/b") == path


def test_weights_in_the_clients_cache_are_exported_offline(hub, exports, disconnect, tmp_path):
    hub.publish("a/b", FILES)
    model_file("hf://a/b")
    shutil.rmtree(tmp_path / "cache")
    disconnect()
    assert model_file("hf://a/b").is_file()
    assert len(exports()) == 2
    shutil.rmtree(tmp_path / "cache")
    next(tmp_path.rglob("preprocessor_config.json")).unlink()
    with pytest.raises(GraphError, match="is not in the cache"):
        model_file("hf://a/b")


def test_without_the_extra_an_update_is_put_off_and_a_new_model_says_what_to_install(
    hub, exports, monkeypatch, caplog
):
    hub.publish("a/b", FILES)
    path = model_file("hf://a/b")
    remove_the_extra(monkeypatch)
    hub.downloads.clear()
    for name in ("a/b", "a/new"):
        hub.publish(name, FILES | {"model.safetensors": b"better weights"})
    assert model_file("hf://a/b") == path
    assert "using the cached copy of hf://a/b" in caplog.text
    with pytest.raises(GraphError, match=r'needs absent_torch; .* `pip install "\.\[export\]"`'):
        model_file("hf://a/new")
    assert "model.safetensors" not in hub.downloads


def test_the_exporter_is_given_no_code_no_pickle_no_token_and_no_hub(hub, exports, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_not_a_real_token")
    references = {"auto_map": {"AutoModel": "own.Model"}, "transformers_weights": "adapter_model.bin"}
    nested = {"_attn_implementation_internal": "a/kernel", "checkpoint_path": "x.pt", "kernel_size": 3}
    config = CONFIG | references | {"backbone_config": nested}
    others = dict.fromkeys(["own.py", "adapter_model.bin", "adapter_config.json", "pytorch_model.bin"], b"")
    hub.publish("a/b", FILES | others | {"config.json": config})
    path = model_file("hf://a/b")
    given = json.loads(path.read_text())
    assert given["config"] == CONFIG | {"backbone_config": {"kernel_size": 3}}
    assert given["files"] == sorted(hub.downloads) == sorted(FILES)
    assert given["variables"].keys() == {"HF_HUB_OFFLINE", "HF_HOME"}
    assert json.loads(path.with_name("config.json").read_text()) == config


def test_weights_in_several_files(hub, exports):
    shards = {
        "1.safetensors": b"1",
        "2.safetensors": b"2",
        INDEX: {"weight_map": {"x": "1.safetensors", "y": "2.safetensors"}},
    }
    files = {name: data for name, data in FILES.items() if name != "model.safetensors"} | shards
    hub.publish("a/b", files)
    assert json.loads(model_file("hf://a/b").read_text())["files"] == sorted(files)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"model.safetensors": None, "pytorch_model.bin": b""},
            r"only pickled weights \('pytorch_model.bin'\)",
        ),
        ({"model.safetensors": None}, "has no model"),
        (
            {"model.safetensors": None, INDEX: {"weight_map": {"x": "x.bin"}}, "x.bin": b""},
            "only safetensors",
        ),
        ({"config.json": None}, "no config.json"),
        ({"config.json": b"[" * 10**5}, "'config.json' of hf://a/b does not hold a JSON object"),
        ({"config.json": {"auto_map": {}}}, "not a model of transformers or timm. .* code of its own"),
        (
            {"config.json": CONFIG | {"auto_map": {}, "status": 1, "says": "unknown"}},
            "unknown. .* never runs",
        ),
        (
            {"config.json": CONFIG | {"backbone": "local-dir:/"}},
            "backbone must be the name of an architecture",
        ),
        (
            {"config.json": CONFIG | {"status": 1, "says": "a\x1b[2J"}, "preprocessor_config.json": None},
            r"a\\x1b",
        ),
    ],
)
def test_what_cannot_be_exported_is_refused_before_its_weights_are_fetched(hub, exports, changes, message):
    hub.publish("a/b", {name: data for name, data in (FILES | changes).items() if data is not None})
    with pytest.raises(GraphError, match=message):
        model_file("hf://a/b")
    assert all(name.endswith(".json") for name in hub.downloads)


def test_a_cache_that_cannot_be_written_is_an_error(hub, exports, tmp_path):
    hub.publish("a/b", FILES)
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(GraphError, match=r"cannot store the model in .* set XDG_CACHE_HOME"):
        model_file("hf://a/b")


def test_an_export_must_agree_with_pytorch_but_for_the_order_of_queries():
    random = np.random.default_rng(0)
    logits, boxes = random.normal(size=(2, 30, 5)), random.random((2, 30, 4))
    detector = {"logits": logits, "pred_boxes": boxes}
    assert not difference({"logits": logits + 1e-4}, {"logits": logits})
    assert "has the shape (1, 30, 5)" in difference({"logits": logits[:1]}, {"logits": logits})
    for wrong in (logits * 1.01, logits[:, ::-1], logits * np.nan):
        assert "logits differs" in difference({"logits": wrong}, {"logits": logits})
    assert not difference({name: values[:, ::-1] for name, values in detector.items()}, detector)
    for wrong in (boxes[:, ::-1], boxes[::-1], boxes + 0.02):
        assert "pred_boxes differs" in difference(detector | {"pred_boxes": wrong}, detector)


def test_an_export_makes_room_by_removing_old_ones_that_nobody_uses(hub, exports, monkeypatch):
    monkeypatch.setenv(cache_limit.VARIABLE, "0")
    monkeypatch.setattr(cache_limit, "_FRESH_SECONDS", -1e6)
    for name in ("a/old", "a/used", "a/new"):
        hub.publish(name, FILES)
    old, used = model_file("hf://a/old"), model_file("hf://a/used")
    downloaded = sorted(Path(constants.HF_HUB_CACHE).rglob("*"))
    cache_limit._held.pop(old.parent).release()  # as the end of its process would
    new = model_file("hf://a/new")
    assert [each.exists() for each in (old, used, new)] == [False, True, True]
    assert all(each.exists() for each in downloaded)
    assert model_file("hf://a/old").exists() and len(exports()) == 4
