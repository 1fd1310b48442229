"""The plan as data and as drawings, the bottleneck, `aclflow explain`, and pictures in Jupyter."""

import base64
import itertools
import pickle
import re
import time
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

import aclflow
from aclflow import Graph
from aclflow import nodes as n
from aclflow.cli import app
from tests.support import noise, same
from tests.support.environment import require

IMAGE = noise((24, 32))
SVG = "{http://www.w3.org/2000/svg}"
ODD = '<script>"&\\\x01'


def branching():
    frames = n.merge({ODD: n.frames([IMAGE] * 2), "rtsp://me:secret@yard": n.frames([IMAGE])})
    mask = n.threshold(n.add(frames, 1), 100)
    some = n.map(np.copy, n.every(mask, 2))
    return Graph(both=n.add(some, mask), mask=mask)


@pytest.fixture(scope="module")
def ran():
    with branching().run("cpu") as run:
        run.wait()
    return run.plan(), run.stats()


def test_the_plan_is_plain_data(ran):
    plan, stats = ran
    assert pickle.loads(pickle.dumps(plan)) == plan
    assert [stage.name for stage in plan.stages] == list(stats.stages)
    stages = {stage.nodes: stage for stage in plan.stages}
    fused, every, copy, add = (stages[key] for key in [("add", "threshold"), ("every",), ("map",), ("add",)])
    assert [(kernel.nodes, kernel.device) for kernel in fused.kernels] == [(("add", "threshold"), "cpu")]
    assert (copy.device, copy.gated, fused.gated) == ("host", True, False)
    path = {("source", fused.name), (fused.name, copy.name), (copy.name, add.name), (add.name, "results")}
    assert {*path, (fused.name, add.name), ("source", every.name), (every.name, copy.name)} <= set(plan.edges)
    assert "secret" not in repr(plan)


@pytest.mark.parametrize("across", [False, True])
def test_the_drawing_keeps_boxes_apart_and_text_as_text(ran, across):
    plan, stats = ran
    root = ElementTree.fromstring(plan.svg(stats, across=across))
    boxes = {}
    for box in root.iterfind(f"{SVG}g[@data-name]"):
        corner = np.array(re.findall(r"-?\d+", box.get("transform")), int)
        card = box.find(f"{SVG}rect[@class='card']")
        boxes[box.get("data-name")] = corner, corner + np.array([card.get("width"), card.get("height")], int)
    assert list(boxes) == ["source", *stats.stages, "results"]
    for (low, high), (other_low, other_high) in itertools.combinations(boxes.values(), 2):
        assert (high <= other_low).any() or (other_high <= low).any()
    axis = 0 if across else 1
    assert all(boxes[start][1][axis] < boxes[end][0][axis] for start, end in plan.edges)
    assert len(root.findall(f".//{SVG}path[@class='edge']")) == len(plan.edges)
    assert len(root.findall(f".//{SVG}rect[@class='busy']")) == len(plan.stages)
    assert {'<script>"&\\\\x01', "add + threshold"} <= {text.text for text in root.iter(f"{SVG}text")}


def test_dot_has_every_edge_and_labels_that_parse(ran):
    dot = ran[0].dot()
    labels = [ElementTree.fromstring(label) for label in re.findall(r"label=<(.*)>\];", dot)]
    assert (len(labels), dot.count(" -> ")) == (len(ran[0].stages) + 2, len(ran[0].edges))
    assert "<script>" in "".join(labels[0].itertext())


@pytest.mark.parametrize("slow", ["source", "stage", "consumer"])
def test_the_bottleneck_is_whatever_holds_the_run_up(slow):
    def step(who, value):
        """It is held until the run has spent many times longer on it than on everything else."""
        nonlocal paused
        if who == slow and next(calls) >= 1:
            began = time.perf_counter()
            time.sleep(max(0.02, began - started - paused))
            paused += time.perf_counter() - began
        return value

    calls, started, paused = itertools.count(), time.perf_counter(), 0.0
    frames = n.frames(step("source", IMAGE) for _ in range(15))
    with Graph(out=n.map(lambda image: step("stage", image), frames)).run("cpu") as run:
        before = run.stats()
        for frame in run:
            step("consumer", frame)
        after = run.stats()
    found = aclflow.bottleneck(before, after)
    assert found == aclflow.bottleneck(after, since=before)
    assert (found.kind, found.stage) == (slow, "1: map(lambda)" if slow == "stage" else None)
    assert slow in str(found).lower()
    marked = ElementTree.fromstring(run.plan().svg(after)).find(f"{SVG}g[@class='box bottleneck']")
    assert (
        marked.get("data-name")
        == {"source": "source", "stage": "1: map(lambda)", "consumer": "results"}[slow]
    )
    assert aclflow.bottleneck(after, after).kind is None


def test_explain_prints_draws_and_shows_kernels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    cv2.imwrite("in.png", IMAGE)
    (tmp_path / "mine.py").write_text("from aclflow import nodes as n\nf = lambda s, by: {'o': n.add(s, by)}")
    words = f"explain mine.py:f in.png --set by=1 --device {require('cl')} --svg p.svg --dot p.dot --kernels"
    ended = CliRunner().invoke(app, words, catch_exceptions=False)
    assert ended.exit_code == 0
    assert re.search(r"add: 1 launch on cl.*// stage 1, on cl.*__kernel", ended.stdout, re.DOTALL)
    assert "add" in ElementTree.parse("p.svg").getroot().itertext()
    assert (tmp_path / "p.dot").read_text().startswith("digraph")
    with pytest.raises(aclflow.GraphError, match=r"--svg would replace 'in.png'"):
        CliRunner().invoke(app, "explain edges in.png --svg in.png", catch_exceptions=False)


def test_a_graph_draws_itself_without_opening_anything():
    graph = Graph(out=n.gaussian(n.frames(lambda: 1 / 0), device="cl:99"))
    assert {"gaussian", "cl:99", "out"} <= set(ElementTree.fromstring(graph._repr_svg_()).itertext())


def test_a_frame_shows_its_images_in_their_true_colours():
    rgb = np.kron(noise((4, 4, 3)), np.ones((4, 4, 1), np.uint8))
    image = n.input("image")
    gray = n.convert(image, "gray")
    streams = {name: n.convert(image, name) for name in ("bgr", "nv12")}
    graph = Graph(lit=n.count_nonzero(gray), **streams, **{ODD: n.cast(gray, "float32")})
    frame = graph.apply(image=rgb, device="cpu")
    page = frame._repr_html_()
    files = [base64.b64decode(text) for text in re.findall(r'base64,([^"]*)', page)]
    bgr, nv12, stretched = (cv2.imdecode(np.frombuffer(f, np.uint8), cv2.IMREAD_UNCHANGED) for f in files)
    same(bgr, rgb[..., ::-1])
    same(nv12, rgb[..., ::-1], 3)
    same(stretched, cv2.normalize(frame[ODD], None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U), 1)
    assert frame._repr_png_() == files[0]
    assert f"lit: {frame['lit']}" in page
    assert "<script>" not in page
    assert Graph(lit=n.count_nonzero(gray)).apply(image=rgb, device="cpu")._repr_png_() is None


@pytest.mark.parametrize(
    ("format", "code"),
    [("hsv", cv2.COLOR_HSV2BGR), ("bayer_rggb", cv2.COLOR_BayerRGGB2BGR), ("yuyv", cv2.COLOR_YUV2BGR_YUYV)],
)
def test_a_frame_shows_other_formats_as_opencv_converts_them(format, code):
    rgb = cv2.resize(noise((3, 3, 3)), (64, 48))
    frame = Graph(out=n.convert(n.input("image"), format)).apply(image=rgb, device="cpu")
    shown = cv2.imdecode(np.frombuffer(frame._repr_png_(), np.uint8), cv2.IMREAD_UNCHANGED)
    same(shown[2:-2, 2:-2], cv2.cvtColor(frame["out"], code)[2:-2, 2:-2], 3)
