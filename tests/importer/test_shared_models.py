"""`aclflow.Model`, which many graphs share."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from aclflow import Graph, GraphError, Model
from aclflow import nodes as n
from aclflow.ir.network import Layer
from aclflow.nodes.detection.onnx import open_model
from aclflow.runtime.memory import uploaded_weights
from tests.support.onnx_support import saved

WEIGHTS = np.random.default_rng(0).normal(size=(8, 8)).astype("f4")
X = np.random.default_rng(1).normal(size=(1, 8)).astype("f4")
TEXT = """<ir_version: 10, opset_import: ["": 21]>
m (float[batch, 8] x, float[8, 8] gain) => (float[batch, 8] y) {
    doubled = Add(w, w)
    first = MatMul(x, doubled)
    scaled = Mul(w, gain)
    y = MatMul(first, scaled)
}"""


@pytest.fixture
def path(tmp_path):
    proto = onnx.parser.parse_model(TEXT)
    proto.graph.initializer.append(numpy_helper.from_array(WEIGHTS, "w"))
    return saved(proto, tmp_path)


@pytest.fixture
def model(path):
    """Its file is gone, so that nothing can read it again."""
    loaded = Model(path)
    path.unlink()
    return loaded


def graph_of(model, gain, source=None, **options):
    x = n.input("x") if source is None else source
    return Graph(**n.onnx(model, x, np.full((8, 8), gain), **options))


def check(result, gain, tolerance=1e-5):
    expected = X @ (2 * WEIGHTS) @ (gain * WEIGHTS)
    np.testing.assert_allclose(result["y"], expected, atol=tolerance * np.abs(expected).max())


def test_it_shows_its_inputs_and_outputs(model, path):
    assert model.path == path
    assert model.inputs == (("x", ("batch", 8), np.float32), ("gain", (8, 8), np.float32))
    assert [(each.name, each.shape, each.dtype) for each in model.outputs] == [
        ("y", ("batch", 8), np.float32)
    ]
    assert repr(model) == (
        "<Model 'model.onnx' (x: float32[batch, 8], gain: float32[8, 8]) -> (y: float32[batch, 8])>"
    )


def test_each_use_has_its_own_constants_and_precision(model, device):
    graphs = [graph_of(model, 1), graph_of(model, 2, float16=True), graph_of(model, 3)]
    results = [each.apply(x=X, device=device, strict=True) for each in graphs]
    check(results[0], 1), check(results[1], 2, 5e-3), check(results[2], 3)
    assert len(model.inputs) == 2


def test_weights_are_folded_and_uploaded_once_and_a_uses_own_are_freed_with_it(model, monkeypatch):
    folded, evaluate = [], Layer.evaluate

    def counting(layer, inputs):
        folded.append(len(inputs) == 2 and all(np.array_equal(each, WEIGHTS) for each in inputs))
        return evaluate(layer, inputs)

    monkeypatch.setattr(Layer, "evaluate", counting)
    gc.collect(), gc.collect()
    before, kept = set(uploaded_weights), []
    for gain in range(1, 4):
        check(graph_of(model, gain).apply(x=X, device="cpu"), gain)
        gc.collect(), gc.collect()  # The first frees the node, whose weak entry holds its constants.
        kept.append(set(uploaded_weights) - before)
    assert sum(folded) == 1
    assert len(kept[0]) == 1 and kept[0] == kept[1] == kept[2]


def test_graphs_share_a_session(model, monkeypatch):
    made, create = [], onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *a, **k: made.append(1) or create(*a, **k))
    monkeypatch.setattr("aclflow.importer.onnx_runtime.usable_cores", lambda: 4)
    for gain in range(1, 4):
        with graph_of(model, gain, n.frames([X]), providers="CPUExecutionProvider").run(
            "cpu", depth=2
        ) as run:
            check(next(iter(run)), gain)
    assert made == [1]


def test_threads_build_and_run_graphs_at_once(model, device):
    def use(gain):
        providers = "CPUExecutionProvider" if gain % 3 == 0 else None
        check(graph_of(model, gain, providers=providers).apply(x=X, device=device, strict=True), gain)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(use, range(1, 13)))


def test_it_is_pickled_without_what_its_uses_made(model):
    fresh = pickle.dumps(model)
    graph_of(model, 1).apply(x=X, device="cpu")
    assert len(pickle.dumps(model)) == len(fresh)
    check(graph_of(pickle.loads(fresh), 2).apply(x=X, device="cpu"), 2)


def test_worker_processes_need_no_file(model):
    cameras = n.merge({name: n.frames([X, X]) for name in "ab"})
    with graph_of(model, 2, cameras).run("cpu", processes=2) as run:
        assert len([check(frame, 2) for frame in run]) == 4


def test_an_opened_model_is_not_loaded_again_or_changed(path):
    opened = open_model(path)
    path.unlink()
    check(graph_of(opened, 2).apply(x=X, device="cpu"), 2)
    assert (opened.path, len(opened.inputs)) == (path, 2)


def test_a_bad_path_is_refused(tmp_path):
    with pytest.raises(GraphError, match="there is no file"):
        Model(tmp_path / "absent.onnx")
    with pytest.raises(GraphError, match="expected the path of a file"):
        Model(3)


def test_an_address_is_fetched(path, monkeypatch):
    with pytest.raises(GraphError, match="is not a model's address"):
        Model("hf://owner")
    monkeypatch.setattr("aclflow.nodes.detection.model.model_file", {"hf://owner/name": path}.get)
    assert Model("hf://owner/name").path == path
    check(graph_of("hf://owner/name", 2).apply(x=X, device="cpu"), 2)
