"""The tuner: every candidate is right, only a clear winner is kept, and later runs use it."""

import itertools
import json
import sys
import threading
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import cv2
import numpy as np
import pytest

from aclflow import Graph, GraphError
from aclflow import nodes as n
from aclflow.compiler.choices import Tunable
from aclflow.devices import catalog
from aclflow.devices.stopwatch import Stopwatch
from aclflow.devices.tuning import file as tuning_file
from aclflow.devices.tuning import tuner
from aclflow.devices.tuning.search import MODES, Search, every_way
from aclflow.nodes import nn
from tests.cli.test_command import aclflow
from tests.layers.test_nn_convolution import close, normal, reference
from tests.support import noise, rotation, same
from tests.support.environment import require
from tests.support.twins import twin

IMAGE = noise((75, 101))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tuning.json"


def graph_of(build, format=None):
    return Graph(out=build(n.input("image", format)))


def outcome(graph, image, device, **options):
    with graph.run(device, strict=True, **options) as run:
        return run.submit(image=image)["out"], run.explain()


def tunables(graph, image, device):
    with mock.patch.object(tuner.Tuner, "search", return_value=False) as search:
        outcome(graph, image, device)
    [(backend, found)] = [call.args for call in search.call_args_list]
    return {tuner._key(backend, each): each for each in found}


def store(path, key, choice):
    assert tuning_file.add(path, {key: tuning_file.Entry("", "rapid", choice, 1, 1)}) is None


def candidates(graph, image, device, path, wanted=lambda choice: True):
    """The choice and the result of each candidate, forced through the file."""
    for key, tunable in tunables(graph, image, device).items():
        for chooser, _ in every_way(tunable):
            if not wanted(chooser.choice):
                continue
            store(path, key, chooser.choice)
            result, plan = outcome(graph, image, device, tuning_file=path)
            assert f"tuned (rapid): {tuner.spell(chooser.choice)}" in plan
            yield chooser.choice, result


def lighten(s):
    return n.add(s, 40)


def edges(s):
    return n.threshold(n.magnitude(*n.sobel(n.gaussian(s, size=5)), norm="l1"), 90)


def heavy(*values):
    return pytest.param(*values, marks=pytest.mark.heavy)


KERNELS = {
    "point": (IMAGE, None, lighten),
    "stencil": (IMAGE, None, lambda s: n.erode(lighten(s), size=3)),
    "edges": (IMAGE, None, edges),
    "video": (noise((72, 70)), "nv12", lambda s: n.convert(s, "rgb")),
    "resize": (noise((75, 101, 3)), None, lambda s: n.resize(s, width=45, height=50)),
    "colour": (noise((37, 21, 3)), None, lambda s: n.box(s, size=3, border="constant", value=9)),
    "large": (noise((480, 560)), None, lambda s: n.gaussian(s, size=3)),
}


@pytest.mark.parametrize(
    ("kernel", "kind"),
    [
        case if case in {("edges", "cl"), ("video", "cl"), ("point", "gles")} else heavy(*case)
        for case in itertools.product(KERNELS, ("cl", "gles"))
    ],
)
def test_every_candidate_equals_numpy(kernel, kind, path):
    image, format, build = KERNELS[kernel]
    graph = graph_of(build, format)
    expected, _ = outcome(graph, image, "cpu")
    tried = list(candidates(graph, image, require(kind), path))
    assert len(tried) > 5
    for _, result in tried:
        same(result, expected)


def test_tiles_with_levels_equal_numpy(path):
    """A sample of what the heavy tests try in full."""
    image, _, build = KERNELS["stencil"]
    graph, turns = graph_of(build), itertools.count()
    tried = list(
        candidates(graph, image, require("gles"), path, lambda _: next(turns) % 7 == rotation.seed() % 7)
    )
    assert len(tried) > 2
    for _, result in tried:
        same(result, outcome(graph, image, "cpu")[0])


@pytest.mark.parametrize("shapes", [{"1x8", "8x64"}, heavy(None)], ids=["some", "all"])
def test_blocks_and_tiles_of_a_large_image_equal_numpy(shapes, path):
    def wanted(choice):
        return shapes is None or (
            choice.get("block", choice.get("tile")) in shapes and choice["group"] == "16x4"
        )

    image = noise((480, 560))
    tried = list(candidates(graph_of(lighten), image, twin(require("cl"), gpu=True), path, wanted))
    assert {choice["schedule"] for choice, _ in tried} == {"blocks", "tiles"}
    for _, result in tried:
        same(result, np.minimum(image, 215) + 40)


@pytest.mark.parametrize(("kind", "skipped"), [("cl", {"64", "128"}), heavy("cl", ()), heavy("gles", ())])
def test_every_method_of_an_integer_convolution_is_exact(kind, skipped, path):
    x, weights = noise((1, 2, 9, 12), np.int8), noise((3, 2, 3, 3), np.int8)
    graph = graph_of(lambda s: nn.convolution(s, weights, padding=1))
    tried = list(candidates(graph, x, require(kind), path, lambda choice: choice.get("group") not in skipped))
    assert {choice["method"] for choice, _ in tried} == {"direct", "gemm"}
    for _, result in tried:
        same(result, reference(x, weights, padding=1).astype(np.int32))


@pytest.mark.parametrize("layer", [nn.global_average_pool, heavy(nn.softmax), heavy(nn.argmax)])
def test_no_group_changes_a_reduction_of_long_lines(layer, path):
    x, graph = normal(1, 3, 2, 300), graph_of(layer)
    results = [result for _, result in candidates(graph, x, require("gles"), path)]
    assert len(results) > 1
    same(results[0], outcome(graph, x, "cpu")[0], 1e-6)
    for result in results[1:]:
        same(result, results[0])


def test_a_reduction_keeps_to_a_device_with_small_groups(monkeypatch):
    backend, x = catalog.resolve(require("gles")), normal(1, 3, 2, 300)
    monkeypatch.setattr(backend, "target", replace(backend.target, max_group=64))
    same(outcome(graph_of(nn.global_average_pool), x, "gles")[0], x.mean((2, 3), keepdims=True), 1e-6)


@pytest.mark.heavy
def test_every_method_of_a_float_convolution_is_close(driver, path):
    x, weights = normal(1, 16, 20, 20), normal(16, 16, 3, 3)
    tried = list(candidates(graph_of(lambda s: nn.convolution(s, weights)), x, driver, path))
    assert {"gemm", "winograd"} <= {choice["method"] for choice, _ in tried}
    for _, result in tried:
        close(result, reference(x, weights), 1e-4)


def test_floats_that_become_integers_keep_their_method():
    x, weights = normal(1, 16, 20, 20), normal(16, 16, 3, 3)

    def knobs(after):
        found = tunables(graph_of(lambda s: after(nn.convolution(s, weights))), x, require("cl"))
        return {knob for each in found.values() for knob in next(every_way(each))[0].choice}

    assert "method" in knobs(lambda s: s)
    assert not {"method", "block"} & knobs(lambda s: nn.argmax(s, axis=1))


def searched(mode, seconds):
    """The choice and the candidates timed, where `seconds(a, b)` stands for the device."""
    timed = set()

    def time(_, functions, **options):
        timed.add(functions[0].options)
        return seconds(*functions[0].options)

    backend = mock.Mock(
        validate=lambda _: None, configure=lambda step: SimpleNamespace(options=step, storages=())
    )
    tunable = Tunable("", tuple, lambda choose: (choose("a", range(10)), choose("b", range(4))))
    with mock.patch.object(Stopwatch, "seconds", time):
        (search := Search(backend, tunable, MODES[mode], lambda: None)).run(lambda _: None)
    return search.choice, len(timed)


@pytest.mark.parametrize(
    ("mode", "a", "b", "count"), [("rapid", 2, 2, 5), ("normal", 7, 3, 11), ("exhaustive", 9, 3, 40)]
)
def test_modes_search_further(mode, a, b, count):
    assert searched(mode, lambda a, b: 0.9 ** (a + b)) == ({"a": str(a), "b": str(b)}, count)


def test_only_a_clear_and_repeated_win_replaces_the_default():
    assert searched("normal", lambda a, b: 0.97 if a else 1)[0] == {}
    lucky = iter([0.5])
    assert searched("normal", lambda a, b: next(lucky, 1) if a else 1)[0] == {}
    disturbed = iter([2] * 5)  # for as long as the first contest lasts
    assert searched("normal", lambda a, b: 1 if a or b else next(disturbed, 1))[0] == {}


def test_a_candidate_that_fails_is_passed_over():
    assert searched("rapid", lambda a, b: 1 / [1, 0, 2][a])[0] == {"a": "2", "b": "0"}


@contextmanager
def later_is_faster(on_timing=lambda stopwatch, functions, number: None):
    numbers = {}

    def seconds(stopwatch, functions, **options):
        on_timing(stopwatch, functions, number := numbers.setdefault(functions[0], len(numbers)))
        return 0.5**number

    with mock.patch.object(Stopwatch, "seconds", seconds):
        yield numbers


def test_later_runs_use_what_was_found(path, capsys):
    device, graph = require("cl"), graph_of(lighten)
    expected, plan = outcome(graph, IMAGE, device, tuning_file=path)
    assert "tuned" not in plan and not path.exists()
    with later_is_faster() as timed:
        same(graph.apply(image=IMAGE, device=device, tune="rapid", tuning_file=str(path))["out"], expected)
        [entry] = json.loads(path.read_text())["entries"]
        assert entry["driver"] == catalog.resolve(device).driver != "" and entry["choice"]
        timed.clear()
        for again, options in ((graph, {}), (graph_of(lambda s: n.add(s, 41)), {"tune": "rapid"})):
            plan = outcome(again, IMAGE, device, tuning_file=path, **options)[1]
            assert f"tuned (rapid): {tuner.spell(entry['choice'])}" in plan and not timed
        assert "tuned" not in outcome(graph, IMAGE[1:], device, tuning_file=path)[1]
        assert "tuned (normal)" in outcome(graph, IMAGE, device, tuning_file=path, tune=True)[1]
    assert capsys.readouterr() == ("", "")


def test_each_size_of_batch_is_tuned_apart(path):
    x, weights = noise((1, 2, 9, 12), np.int8), noise((3, 2, 3, 3), np.int8)
    graph = Graph(out=nn.convolution(n.frames([x] * 12), weights, padding=1))
    with later_is_faster(), graph.run(require("cl"), depth=4, tune="rapid", tuning_file=path) as run:
        for frame in run:
            same(frame["out"], reference(x, weights, padding=1).astype(np.int32))
        plan = run.explain()
    sizes = plan.partition("planned for batches of ")[2].splitlines()[0].split(", ")
    assert sorted(entry["name"].split()[-1] for entry in json.loads(path.read_text())["entries"]) == sizes
    assert "tuned (rapid): method" in plan


def test_a_stored_choice_that_does_not_apply_is_ignored(path, caplog):
    device, graph = require("cl"), graph_of(lighten)
    [(key, tunable)] = tunables(graph, IMAGE, device).items()
    valid = list(every_way(tunable))[1][0].choice
    knob = next(iter(valid))
    for at, choice in [
        (key._replace(driver="older"), valid),
        (key, {**valid, knob: "4096"}),
        (key, {**valid, knob: "1); }"}),
        (key, {**valid, "unknown": "1"}),
    ]:
        store(path, at, choice)
        result, plan = outcome(graph, IMAGE, device, tuning_file=path)
        same(result, np.minimum(IMAGE, 215) + 40)
        assert "tuned" not in plan
    assert caplog.text.count("it has nothing for") == 1
    with later_is_faster():
        assert "tuned (rapid)" in outcome(graph, IMAGE, device, tuning_file=path, tune="rapid")[1]


def test_a_quick_search_does_not_replace_a_longer_one_that_ended_meanwhile(path):
    graph = graph_of(lighten)
    [key] = tunables(graph, IMAGE, require("cl"))
    theirs = {key: tuning_file.Entry("", "exhaustive", {}, 1, 1)}
    with later_is_faster(lambda *_: path.exists() or tuning_file.add(path, theirs)):
        assert "tuned (exhaustive)" in outcome(graph, IMAGE, "cl", tuning_file=path, tune="rapid")[1]
    assert tuning_file.load(path, tuning_file.stamp(path)) == theirs


def test_a_run_that_cannot_save_still_uses_its_results(path, caplog):
    path.write_text("my notes")
    with later_is_faster():
        plan = outcome(graph_of(lighten), IMAGE, require("cl"), tuning_file=path, tune="rapid")[1]
    assert "tuned (rapid)" in plan and path.read_text() == "my notes"
    assert "is ignoring" in caplog.text and "cannot save" in caplog.text


def test_leaving_a_run_stops_the_search_and_keeps_its_best(path):
    searching, really_time = threading.Event(), Stopwatch.seconds

    def endless(stopwatch, functions, number):
        for _ in range(20_000 * (number == 2)):
            searching.set()
            really_time(stopwatch, functions)

    graph = Graph(out=lighten(n.frames([IMAGE])))
    with later_is_faster(endless), graph.run(require("cl"), tune="exhaustive", tuning_file=path):
        assert searching.wait(120)
        with graph.run("cl", tune="rapid", tuning_file=path):  # it waits behind the first, and can leave too
            pass
    [entry] = json.loads(path.read_text())["entries"]
    assert entry["mode"] == "interrupted" and entry["choice"]
    with graph.run("cl", tuning_file=path) as run:
        run.wait()
        assert "tuned (interrupted)" in run.explain()


def test_a_terminal_shows_progress(path, capsys, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with later_is_faster():
        outcome(graph_of(lighten), IMAGE, require("cl"), tuning_file=path, tune="rapid")
    shown = capsys.readouterr().err
    assert "tuning on cl:" in shown and "add, 101x75" in shown


def test_bad_arguments_and_numpy(path):
    graph = graph_of(lighten)
    with pytest.raises(GraphError, match=r"tune='fast'.*rapid.*normal.*exhaustive"):
        graph.run(tune="fast")
    with pytest.raises(GraphError, match="path of a file"):
        graph.run(tuning_file=3)
    assert "tuned" not in outcome(graph, IMAGE, "cpu", tune="rapid", tuning_file=path)[1]
    assert not path.exists()


def test_the_command_tunes_for_another_process(tmp_path, path):
    cv2.imwrite(tmp_path / "image.png", IMAGE)
    (tmp_path / "mine.py").write_text(
        "from aclflow import nodes as n\n\n"
        "def lit(frames):\n"
        "    return {'shape': n.map(lambda image: image.shape, n.add(n.convert(frames, 'gray'), 40))}\n"
    )
    words = "tune", "mine.py:lit", "image.png", "--device", require("cl"), "--mode", "rapid"
    ended = aclflow(*words, cwd=tmp_path, ACLFLOW_TUNING_FILE=path.name, PYTHONHASHSEED="1")
    assert (ended.returncode, ended.stderr) == (0, "")
    assert "101x75" in ended.stdout and str(path) in ended.stdout
    graph = Graph(out=lighten(n.convert(n.images(tmp_path / "image.png"), "gray")))
    with graph.run("cl", tuning_file=path) as run:
        run.wait()
        assert "tuned (rapid)" in run.explain()
