"""The `count` pipeline."""

import json
import time

import numpy as np
import onnx
import pytest

from aclflow import Graph, GraphError, Item, Param, pipelines
from aclflow import nodes as n
from tests.cli.test_command import python
from tests.pipelines.test_model_pipelines import saved
from tests.support import finish, on
from tests.support.browser import ask

ACROSS = [(0, 0.5), (1, 0.5)]
LOWER = [(0, 0.6), (1, 0.6), (1, 1), (0, 1)]


@pytest.fixture
def model(tmp_path):
    """A person on the left and a car on the right. Red is their score, and green how far down they are."""
    text = """yolo (float[1, 3, 64, 64] image) => (float[1, 6, 8] found) {
        colour = ReduceMean <axes = [2, 3], keepdims = 0> (image)
        flat = Gemm(colour, weights, boxes)
        found = Reshape(flat, shape)
    }"""
    weights, boxes = np.zeros((3, 6, 8), np.float32), np.zeros((6, 8), np.float32)
    boxes[0], boxes[1], boxes[2:4] = [16, 48] * 4, 10, 20
    weights[1, 1], weights[0, 4, 0], weights[0, 5, 1] = 255, 1, 1
    tensors = {"weights": weights.reshape(3, -1), "boxes": boxes.ravel(), "shape": [1, 6, 8]}
    return saved(tmp_path, text, "{0: 'person', 1: 'car'}", **tensors)


def picture(foot, score=0.9):
    """The picture in which `model` finds boxes whose lower edges are at `foot`."""
    return np.full((64, 64, 3), (round(255 * score), foot - 20, 0), np.uint8)


DOWN = [picture(foot) for foot in range(21, 45, 2)]


def counted(items, model, device="cpu", **settings):
    return finish(Graph(**pipelines.count(n.frames(items), model, **settings)), device, strict=True)[0]


@on("cpu", "cl")
def test_it_counts_the_named_class_and_draws_it(model, device):
    results = counted(DOWN, model, device, lines={"door": ACROSS}, zones={"hall": LOWER}, classes="Car")
    assert [each["crossings"] for each in results] == [
        [{"line": "door", "track_id": 1, "class": "car", "direction": 1}] if number == 6 else []
        for number in range(12)
    ]
    last = results[-1]
    assert last["inside"] == [
        {"zone": "hall", "track_id": 1, "class": "car", "seconds": pytest.approx(2 / 30)}
    ]
    assert last["counts"] == {"lines": {"door": {"in": 1, "out": 0}}, "zones": {"hall": 1}}
    assert results[0]["counts"] == {"lines": {"door": {"in": 0, "out": 0}}, "zones": {"hall": 0}}
    assert last["boxes"][["x", "track_id"]].tolist() == [(38, 1)]
    assert last["video"][33, 2].tolist() == [255, 220, 0]


@pytest.mark.parametrize(
    ("classes", "expected"),
    [(None, 2), ("person, car", 2), (0, 1), ("1", 1), (["car", 0], 2), (("person", "person"), 1)],
)
def test_classes_are_names_or_numbers(model, classes, expected):
    counts = counted(DOWN, model, line=ACROSS, zone=LOWER, classes=classes)[-1]["counts"]
    assert counts == {"lines": {"line": {"in": expected, "out": 0}}, "zones": {"zone": expected}}


def test_an_object_that_is_found_in_two_classes_is_counted_once(model):
    network = onnx.load(model)
    [boxes] = [each for each in network.graph.initializer if each.name == "boxes"]
    values = onnx.numpy_helper.to_array(boxes).copy()
    values[1] = values[0] + 1  # The car is now where the person is.
    boxes.CopyFrom(onnx.numpy_helper.from_array(values, "boxes"))
    onnx.save(network, model)
    for settings, expected in ({}, 1), ({"classes": "car"}, 1), ({"duplicate_overlap": 1}, 2):
        assert counted(DOWN, model, line=ACROSS, **settings)[-1]["counts"]["lines"]["line"]["in"] == expected


def test_weak_boxes_keep_an_id_and_are_not_counted(model):
    weak = [picture(foot, 0.3) for foot in range(21, 45, 2)]
    last = counted(weak, model, line=ACROSS, zone=LOWER)[-1]
    assert (len(last["boxes"]), last["inside"], last["counts"]["lines"]["line"]["in"]) == (0, [], 0)
    results = counted(DOWN[:4] + weak[4:-1] + DOWN[-1:], model, line=ACROSS, classes=0, patience=2)
    assert [len(each["boxes"]) for each in results[3:]] == [1] + [0] * 7 + [1]
    assert results[-1]["crossings"] == [{"line": "line", "track_id": 1, "class": "person", "direction": 1}]


def test_totals_outlast_a_reconnect_and_edits_of_the_lines(model):
    lines, zones = Param({"door": ACROSS}), Param({})
    graph = Graph(**pipelines.count(n.input("frames"), model, lines=lines, zones=zones, classes="person"))
    with graph.run("cpu") as run:

        def counts_after(pictures):
            return [run.submit(frames=each) for each in pictures][-1]["counts"]

        assert counts_after(DOWN) == {"lines": {"door": {"in": 1, "out": 0}}, "zones": {}}
        run.set({lines: {"gate": ACROSS[::-1], "door": ACROSS}, zones: {"hall": LOWER}})
        assert counts_after([Item(DOWN[0], discontinuity=True), *DOWN]) == {
            "lines": {"gate": {"in": 0, "out": 1}, "door": {"in": 2, "out": 0}},
            "zones": {"hall": 1},
        }
        with pytest.raises(GraphError, match=r"lines\['door'\].*look like pixels"):
            lines.value = {"door": [(0, 32), (64, 32)]}
        run.set({lines: {"door": [(0, 0.9), (1, 0.9)]}, zones: {}})
        assert counts_after(DOWN[-1:]) == {"lines": {"door": {"in": 2, "out": 0}}, "zones": {}}


def test_cameras_in_worker_processes_have_their_own_lines_which_the_page_edits(model):
    lines, ignored = Param({"door": ACROSS}, name="lines"), Param([], name="ignored")
    frames = n.merge({name: n.frames((DOWN + DOWN[::-1]) * 200, fps=200, pace=True) for name in "ab"})
    streams = pipelines.count(frames, model, lines=lines, classes="car")
    kept = n.filter_boxes(streams["boxes"], outside=ignored, frame=frames)
    with Graph(kept=kept, **streams).run("cpu", processes=2, preview=0) as run:
        polygons = [[[0, 0], [1, 0], [1, 1], [0, 1]], [[0, 0], [1, 0], [0, 1]]]
        edit = {"lines": {"Tür": [[1, 0.5], [0, 0.5]]}, "ignored": polygons}
        status, controls, _ = ask(run.preview_url, "/params?source=b", edit)
        assert (status, {each["name"]: each["value"] for each in controls}) == (200, edit)
        status, answer, _ = ask(run.preview_url, "/params", {"lines": {"door": [[0, 0]]}})
        assert status == 400 and "two different points" in answer["error"]
        seen, deadline = {}, time.monotonic() + 60
        while len(seen) < 2 and time.monotonic() < deadline:
            frame = next(run)
            for each in frame["crossings"]:
                if each["line"] == {"a": "door", "b": "Tür"}[frame.source]:
                    seen[frame.source] = list(frame["counts"]["lines"]), len(frame["kept"])
    assert seen == {"a": (["door"], 1), "b": (["Tür"], 0)}


def test_the_command_counts_the_four_cars_without_a_model(data, tmp_path):
    words = ["run", "count", data / "video" / "car-detection.mp4", "--results", "cars.jsonl"]
    settings = ["--set", "model=motion", "--set", 'lines={"road": [(0.05, 0.5), (0.95, 0.5)]}']
    ended = python("-m", "aclflow", *words, *settings, cwd=tmp_path)
    assert ended.returncode == 0, ended.stderr
    results = list(map(json.loads, (tmp_path / "cars.jsonl").read_text().splitlines()))
    assert [each["direction"] for result in results for each in result["crossings"]] == [-1, 1, -1, 1]
    assert results[-1]["counts"]["lines"] == {"road": {"in": 2, "out": 2}}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"model": None}, "--set model=motion"),
        ({"classes": "persons"}, "no class 'persons'; use 'person'"),
        ({"classes": 2}, "from 0 to 1"),
        ({"classes": []}, "nothing would be counted"),
        ({"model": "motion", "classes": "person"}, "use 'motion'"),
        ({"model": "motion", "width": 320}, "setting of a detector"),
        ({"lines": ACROSS}, "mapping from names to points"),
        ({"zones": {"hall": [(0, 0), (640, 0), (0, 480)]}}, "look like pixels"),
        ({"line": ACROSS, "lines": {"door": ACROSS}}, "not both"),
    ],
)
def test_wrong_settings_say_what_is_valid(model, settings, words):
    with pytest.raises(GraphError, match=words):
        pipelines.count(n.input("frames"), **{"model": model} | settings)
