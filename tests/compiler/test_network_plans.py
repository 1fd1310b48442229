"""What the plans of networks say, compile and hold on to."""

import gc
import json
import time
from pathlib import Path

import numpy as np
import pytest

from aclflow import DETECTION, Graph, Param
from aclflow import nodes as n
from aclflow.compiler.choices import Chooser
from aclflow.compiler.network.program import Net
from aclflow.compiler.render.step import render
from aclflow.devices.dispatching import ProgramCache
from aclflow.graph.spec import plain_spec
from aclflow.importer import onnx_runtime
from aclflow.ir.routine import Target
from aclflow.runtime import memory as run_memory
from tests.support import finish, noise, same
from tests.support.onnx_support import saved

MEANS = "m (float[1, 3, 4, 4] x) => (float[1, 3] y) { p = GlobalAveragePool(x) y = Flatten(p) }"
THREADS = Path("/proc/self/task")
TENSOR = np.arange(48, dtype="f4").reshape(1, 3, 4, 4)


def steps(result, stream, shape, target, frames=1):
    """Those of the network from `stream` to `result`, which is a chain."""
    nodes = [result._port.node]
    while (earlier := nodes[0].streams[0]._port) != stream._port:
        nodes.insert(0, earlier.node)
    net = Net(nodes, {stream._port: plain_spec(shape, "f4")}, [result._port])
    return net.lower(target, frames, lambda ways: ways.make(Chooser())).steps


@pytest.mark.parametrize("method", ["direct", "gemm", "winograd"])
def test_the_plan_names_a_convolutions_method(method):
    x = n.input("x")
    result = n.nn.relu(n.nn.convolution(x, np.ones((4, 3, 3, 3)), method=method))
    assert [step.name for step in steps(result, x, (1, 3, 8, 8), Target("glsl"))] == [
        f"{method} convolution+relu"
    ]


@pytest.mark.parametrize("target", [Target("opencl", "strips"), Target("opencl", cores=132, max_group=256)])
def test_the_methods_after_crops_do_not_depend_on_the_number_of_boxes(target):
    cut = n.crops(n.input("image"), n.input("boxes"), width=16, height=16)
    x = n.nn.convolution(n.nn.convolution(cut, np.ones((64, 3, 3, 3))), np.ones((64, 64, 3, 3)))
    result = n.nn.fully_connected(x, np.ones((40, 64 * 12 * 12)))
    sources = [
        [
            each.source
            for step in steps(result, cut, (rows, 3, 16, 16), target)
            for each in render(step, target)
        ]
        for rows in (1, 4, 32, 256)
    ]
    assert sources == sources[:1] * 4


def test_a_network_after_crops_compiles_nothing_after_its_first_frame(driver, monkeypatch):
    sources, look_up = set(), ProgramCache.__getitem__
    monkeypatch.setattr(
        ProgramCache, "__getitem__", lambda cache, key: sources.add(key) or look_up(cache, key)
    )
    cut = n.crops(n.input("image"), n.input("boxes"), width=2, height=2)
    # For one row alone, the concatenation needs no kernel.
    graph, image, counts = (
        Graph(out=n.nn.concatenate([n.nn.relu(cut), n.nn.relu(cut)], axis=1)),
        noise((9, 9, 3)),
        [],
    )
    with graph.run(driver, strict=True) as run:
        for count in (1, 5, 0, 2):
            boxes = np.array([(3, 4, 2, 2, 0, 1, -1)] * count, DETECTION)
            expected = np.tile(image[4:6, 3:5].transpose(2, 0, 1).astype("f4"), (count, 2, 1, 1))
            same(run.submit(image=image, boxes=boxes)["out"], expected, 0.01)
            counts.append(len(sources))
    assert counts == counts[:1] * 4


@pytest.mark.parametrize("where", ["cpu", "auto"])
def test_scores_are_not_taken_for_a_picture(where, tmp_path):
    scores = n.onnx(saved(MEANS, tmp_path), n.frames([TENSOR]))[0]
    sink = n.write_jsonl(tmp_path / "out.jsonl", {"scores": scores}, images=False)
    [frame], _ = finish(Graph(sink, whole=n.cast(scores, "int16", device="cpu")), where)[:2]
    assert json.loads((tmp_path / "out.jsonl").read_text())["scores"] == [[7.5, 23.5, 39.5]]
    assert frame["whole"].tolist() == [[8, 24, 40]]


def suppressing(folder):
    return saved(
        """m (float[1, 3, 4] boxes, float[1, 1, 3] scores) => (int64[M, 3] kept)
        <int64[1] most = {9}, float[1] overlap = {0.5}, float[1] least = {0.3}>
        { kept = NonMaxSuppression(boxes, scores, most, overlap, least) }""",
        folder,
    )


def test_a_model_with_its_own_suppression_gives_any_number_of_boxes(tmp_path):
    boxes = np.float32([[[0, 0, 4, 4], [0, 0, 4, 5], [8, 8, 9, 9]]])
    scores = n.frames(np.float32([[each]]) for each in ([0.5, 0.9, 0.4], [0, 0, 0], [0.6, 0, 0]))
    frames = finish(Graph(**n.onnx(suppressing(tmp_path), boxes, scores)), "cpu")[0]
    assert [frame["kept"][:, 2].tolist() for frame in frames] == [[1, 2], [], [0]]


def test_onnx_runtimes_threads_end_with_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_runtime, "usable_cores", lambda: 12)
    scores = n.frames([np.ones((1, 1, 3), "f4")])
    graph = Graph(
        **n.onnx(suppressing(tmp_path), np.ones((1, 3, 4), "f4"), scores, providers="CPUExecutionProvider")
    )
    with graph.run("cpu", depth=2) as run:
        next(iter(run))
        during = set(THREADS.iterdir())
    give_up = time.monotonic() + 20
    while len(during - set(THREADS.iterdir())) < 10:
        assert time.monotonic() < give_up
        time.sleep(0.01)


@pytest.mark.parametrize("where", ["cpu", "auto"])
def test_same_pooling_of_one_element_subsamples(where, tmp_path):
    model = """m (float[1, 3, 4, 4] x) => (float[1, 3, 2, 2] y)
        { y = MaxPool <kernel_shape = [1, 1], strides = [2, 2], auto_pad = "SAME_UPPER"> (x) }"""
    graph = Graph(**n.onnx(saved(model, tmp_path), n.input("x")))
    same(graph.apply(x=TENSOR, device=where)["y"], TENSOR[..., ::2, ::2])


def test_weights_are_freed_with_their_graph():
    gc.collect()
    before = set(run_memory.uploaded_weights)
    graph = Graph(y=n.nn.convolution(n.input("x"), np.ones((2, 3, 3, 3))))
    graph.apply(x=TENSOR, device="cpu")
    assert set(run_memory.uploaded_weights) > before
    del graph
    gc.collect()
    assert set(run_memory.uploaded_weights) == before


@pytest.mark.parametrize("where", ["cpu", "auto"])
def test_params_change_a_networks_numbers_between_frames(where, tmp_path):
    gain, shift, weights = Param(2), Param(1), Param(np.ones((1, 3, 1, 1)))
    model = saved("m (float[1, 3, 4, 4] x, float k) => (float[1, 3, 4, 4] y) { y = Mul(x, k) }", tmp_path)
    scaled = n.onnx(model, n.input("x"), gain)["y"]
    graph = Graph(y=n.nn.add(n.nn.convolution(scaled, weights, device="cpu"), shift, device="cpu"))
    with graph.run(where) as run:
        same(run.submit(x=TENSOR)["y"], 2 * TENSOR.sum(1, keepdims=True) + 1)
        run.set({gain: 0.5, shift: -3, weights: np.eye(3)[1].reshape(1, 3, 1, 1)})
        same(run.submit(x=TENSOR)["y"], TENSOR[:, 1:2] / 2 - 3)
