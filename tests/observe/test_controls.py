"""The controls that a run offers for its params, and the values that it takes through them."""

import inspect
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

from aclflow import Graph, GraphError, Param, pipelines
from aclflow import nodes as n
from aclflow.cli.pipeline import arguments_of
from aclflow.config.pipeline import parameters_of, takes_param, with_params
from tests.config.test_site_reload import TRIANGLE, camera, watching
from tests.pipelines.test_instance_pipelines import poser, segmenter
from tests.pipelines.test_model_pipelines import tiny_yolo
from tests.support import footage

CORNERS = [[0, 0], [1, 0], [0, 1]]


def frames():
    return n.frames([np.zeros((48, 64, 3), np.uint8)])


def executor_of(*streams, **named):
    return Graph(**{f"s{at}": s for at, s in enumerate(streams)}, **named).run(device="cpu")._executor


def of_pipeline(pipeline, **arguments):
    return executor_of(**pipeline(frames(), **with_params(pipeline, arguments)))


def controls(executor, source=None):
    return {each.name: each for each in executor.controls(source)}


def sent(executor, name, value):
    """The value that a function is given after the page has sent `value`."""
    executor.adjust({name: value}, None)
    return executor.parameters.snapshot(None)[executor._controls.param(name)]


def own(
    frames,
    step: int | Param = 2,
    level: float | Param = 200,
    on: bool | Param = True,
    bare: Param = 3,
    gain: Param = 0.5,
    sizes: list[int] | Param = (1, 2),
):
    return {"seen": n.map(lambda *values: values[1:], frames, step, level, on, bare, gain, sizes)}


def test_text_and_a_numpy_array_get_controls_if_their_annotations_say_so():
    weights = np.ones(2)

    def pipeline(frames, label: str | Param = "gate", gains: Param = weights, size: int | Param = "auto"):
        assert size == "auto"
        return {"seen": n.map(lambda *values: values[1:], frames, label, gains)}

    executor = of_pipeline(pipeline)
    assert {name: each.kind for name, each in controls(executor).items()} == {
        "label": "text",
        "gains": "array",
    }
    assert sent(executor, "label", "yard") == "yard"


def test_the_annotation_or_the_value_decides_the_kind():
    found = controls(of_pipeline(own, gain=1))
    kinds = {"step": "integer", "level": "number", "on": "switch", "bare": "integer", "gain": "number"}
    assert {name: each.kind for name, each in found.items()} == kinds | {"sizes": "array"}
    assert (found["step"].step, found["level"].step) == (1, None)


@pytest.mark.parametrize(
    ("name", "value", "held"),
    [
        ("step", 3.0, 3),
        ("bare", 4.0, 4),
        ("level", 1, 1.0),
        ("level", 0.5, 0.5),
        ("gain", 1, 1.0),
        ("on", 0, False),
    ],
)
def test_a_value_takes_the_type_of_its_param(name, value, held):
    got = sent(of_pipeline(own), name, value)
    assert (got, type(got)) == (held, type(held))


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("step", 2.01, "step=2.01 is not valid; use a whole number"),
        ("step", 1e30, "a whole number"),
        ("step", float("inf"), "a whole number"),
        ("step", True, "a whole number"),
        ("step", "3", "holds a number"),
        ("level", False, "a number"),
        ("on", 2, "true or false"),
        ("sizes", [1, 2.5], "whole numbers"),
    ],
)
def test_a_value_that_the_type_cannot_hold_changes_nothing(name, value, advice):
    executor = of_pipeline(own)
    before = controls(executor)
    with pytest.raises(GraphError, match=advice):
        executor.adjust({"gain": 0.25, name: value}, None)
    assert controls(executor) == before


def test_an_array_keeps_the_type_of_its_elements():
    table, weights = (
        Param(np.zeros(2, np.uint8), name="table"),
        Param(np.zeros(2, np.float32), name="weights"),
    )
    executor = executor_of(n.map(print, frames(), table, weights))
    assert sent(executor, "table", [1.0, 255]).dtype == np.uint8
    assert sent(executor, "weights", [1, 2]).dtype == np.float32
    with pytest.raises(GraphError, match="whole numbers from 0 to 255"):
        sent(executor, "table", [0, 256])


def test_the_nodes_decide_the_kind_and_the_range_together():
    level, size, both = Param(100, name="level"), Param(2.0, name="size"), Param(1, name="both")
    matrix = Param([[1, 0, 0], [0, 1, 0]], name="matrix")
    gray = n.convert(frames(), "gray")
    executor = executor_of(
        n.threshold(gray, level, true_value=both),
        n.warp_affine(gray, matrix),
        n.draw_text(gray, Param("a", name="label"), size=size),
        n.canny(gray, both, 200),
        n.every(gray, both),
    )
    found = controls(executor)
    assert [found[name].kind for name in ("level", "size", "label")] == ["number", "integer", "text"]
    assert (found["both"].kind, found["both"].low, found["both"].high) == ("integer", 1, 255)
    assert sent(executor, "level", 99.5) == 99.5
    assert sent(executor, "matrix", [[1, 0, 0.5], [0, 1, 0]])[0, 2] == 0.5


def test_a_program_may_still_give_a_fraction_to_a_param_that_began_whole():
    value = Param(2, name="value")
    run = Graph(seen=n.map(lambda _, each: each, frames(), value)).run(device="cpu")
    value.value = 2.5
    run.set({value: 3.5})
    assert controls(run._executor)["value"].kind == "number"
    with run:
        assert [frame["seen"] for frame in run] == [3.5]


def test_set_keeps_to_an_annotation_of_int():
    arguments = arguments_of(own, ["step=4.0", "level=2.5", "bare=2.5"], [], watched=False)
    assert [repr(each) for each in arguments.values()] == ["4", "2.5", "2.5"]
    with pytest.raises(GraphError, match=r"step=2\.5 is not valid; use a whole number"):
        arguments_of(own, ["step=2.5"], [], watched=True)


MODELS = {
    "detect": tiny_yolo,
    "count": tiny_yolo,
    "segment": segmenter,
    "pose": partial(poser, kpt_shape="[17, 3]"),
}
TUNABLE = [
    name
    for name in pipelines.__all__
    if any(map(takes_param, parameters_of(getattr(pipelines, name)).values()))
]


@pytest.mark.parametrize(
    ("name", "model"), [*((name, MODELS.get(name)) for name in TUNABLE), ("count", "motion")]
)
def test_each_slider_of_a_built_in_pipeline_ends_where_the_valid_values_do(tmp_path, name, model):
    pipeline = getattr(pipelines, name)
    executor = of_pipeline(
        pipeline, **({"model": model(tmp_path) if callable(model) else model} if model else {})
    )
    sliders = [each for each in executor.controls(None) if each.kind in ("integer", "number")]
    assert sliders
    for each in sliders:
        annotation = inspect.signature(pipeline).parameters[each.name].annotation
        assert each.kind == ("integer" if annotation.startswith("int") else "number")
        assert each.low is not None
        if "overlap" in each.name or (callable(model) and each.name.endswith("threshold")):
            assert (each.low, each.high) == (0, 1)
        for end, way in ((each.low, -1), (each.high, 1)):
            if end is not None:
                assert sent(executor, each.name, end) == end
                with pytest.raises(GraphError, match="is not valid"):
                    sent(executor, each.name, end + way * (each.step or 1e-6))


def test_the_nodes_say_what_points_are():
    picture = frames()
    boxes = n.track(n.blobs(n.convert(picture, "gray")))
    line, zone = Param([(0, 0), (1, 1)], name="line"), Param([(0, 0), (9, 0), (0, 9)], name="zone")
    executor = executor_of(
        n.draw_polygon(picture, line, frame=picture),
        n.crossings(boxes, line, frame=picture),
        n.dwell(boxes, zone),
        n.filter_boxes(boxes, inside=zone, outside=Param([(0, 0), (9, 0), (0, 9)], name="one")),
        n.foreground(picture, ignore=Param([], name="ignore"), frame=picture),
        n.draw_polygon(picture, Param({}, name="drawn")),
    )
    found = controls(executor)
    assert {name: (each.kind, each.in_fractions) for name, each in found.items()} == {
        "line": ("line", True),
        "zone": ("polygon", False),
        "one": ("polygons", False),
        "ignore": ("polygons", True),
        "drawn": ("zones", False),
    }
    assert (found["one"].value, found["ignore"].value) == ([[[0, 0], [9, 0], [0, 9]]], [])
    assert sent(executor, "one", [[[0, 0], [9.5, 0], [0, 9]]]).shape == (3, 2)
    for polygons in ([CORNERS], [CORNERS, [*CORNERS, [0, 0.5]]], []):
        sent(executor, "ignore", polygons)
        assert controls(executor)["ignore"].value == polygons


def test_count_offers_empty_lines_and_zones_unless_it_has_a_single_one():
    executor = of_pipeline(pipelines.count, model="motion")
    found = controls(executor)
    assert [(found[k].kind, found[k].value, found[k].in_fractions) for k in ("lines", "zones")] == [
        ("lines", {}, True),
        ("zones", {}, True),
    ]
    assert list(sent(executor, "zones", {"yard": CORNERS})) == ["yard"]
    found = controls(of_pipeline(pipelines.count, model="motion", line=[(0, 0), (1, 1)]))
    assert (found["line"].kind, "lines" in found, found["zones"].kind) == ("line", False, "zones")


def test_a_sites_zones_are_zones_whatever_reads_them(tmp_path):
    with watching(tmp_path, camera("a")) as site:
        executor = site.run._executor
        assert controls(executor)["zones"][4:7] == ("zones", None, True)
        for wrong in (
            {"": CORNERS},
            {"a": CORNERS[:2]},
            {"a": [[0, 0], [2, 0], [0, 1]]},
            {"\ud800": CORNERS},
            3,
        ):
            with pytest.raises(GraphError, match="is not valid"):
                executor.adjust({"zones": wrong}, "a")
        executor.adjust({"zones": {"yard": CORNERS}}, "a")
        site.until("a", zones=["yard"])


@contextmanager
def two_cameras(folder, **options):
    footage.make(file := folder / "in.mp4", [0] * 50, size=(48, 64), rate=50)
    merged = n.merge({name: n.video(file, pace=True, reconnect=True) for name in "ab"})
    with Graph(level=n.map(lambda _, level: level, merged, Param(1, name="level"))).run(
        device="cpu", **options
    ) as run:
        history = {"a": [], "b": []}

        def until(**wanted):
            for _, frame in zip(range(3000), run, strict=False):
                if history[frame.source][-1:] != [frame["level"]]:
                    history[frame.source].append(frame["level"])
                if all(history[name][-1:] == [level] for name, level in wanted.items()):
                    return history
            raise AssertionError(f"{history} never came to {wanted}")

        until(a=1, b=1)
        yield run, until


@pytest.mark.parametrize("options", [{}, {"processes": 1}], ids=["one process", "workers"])
def test_a_camera_keeps_its_own_value_until_it_gives_it_up(tmp_path, options):
    with two_cameras(tmp_path, **options) as (run, until):
        executor = run._executor

        def differing():
            return list(controls(executor)["level"].differing)

        executor.adjust({"level": 2}, "a")
        until(a=2)
        executor.adjust({"level": 3}, None, keeps_own=True)
        until(b=3)
        assert (differing(), controls(executor, "a")["level"].value) == (["a"], 2)
        executor.share(["level"], "a")
        until(a=3)
        executor.adjust({"level": 4}, None, keeps_own=True)
        assert (until(a=4, b=4), differing()) == ({"a": [1, 2, 3, 4], "b": [1, 3, 4]}, [])

        executor.adjust({"level": 5}, "a")
        run.set({"level": 6})
        executor.adjust({"level": 7}, None, keeps_own=True)
        until(a=7, b=7)
        for name in "ab":
            executor.adjust({"level": 8}, name)
        run.remove_source("b")
        assert differing() == ["a"]
        executor.share(["level"], None)
        assert differing() == []
        for names, source in ((["nothing"], None), (["level"], "b")):
            with pytest.raises(GraphError, match="named"):
                executor.share(names, source)


def test_a_camera_differs_for_as_long_as_the_file_says_so(tmp_path):
    with watching(tmp_path, camera("a", f"params.level = 3\nzones.own = {TRIANGLE}") + camera("b")) as site:
        executor = site.run._executor
        executor.adjust({"level": 4}, "b")
        site.reload("params.level = 5\n" + camera("a", "params.level = 3") + camera("b"))
        found = controls(executor)
        assert (found["level"].differing, found["zones"].differing) == (("a", "b"), ())
        assert [controls(executor, name)["level"].value for name in (None, "a", "b")] == [5, 3, 4]
        site.reload("params.level = 5\n" + camera("a"))
        assert controls(executor)["level"].differing == ()
