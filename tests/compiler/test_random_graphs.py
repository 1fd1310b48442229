"""A few random graphs, and proof that their oracle can fail. `many_graphs.py` runs any number."""

import inspect
import re
import threading
from contextlib import nullcontext

import pytest

from aclflow import nodes as n
from tests.support.random_graphs import functions, oracle
from tests.support.random_graphs.drawing import numbered
from tests.support.random_graphs.grammar import OPERANDS, PHRASES
from tests.support.random_graphs.operators import FAMILIES
from tests.support.random_graphs.recipe import Recipe, Shot, Step


@pytest.mark.parametrize("number", range(16))
def test_a_random_graph_agrees_with_its_unfused_numpy_run(number, every_device):
    recipe = numbered(number)
    print(recipe)
    oracle.check(recipe)


def test_the_graphs_are_not_empty():
    assert sum(len(numbered(number).steps) for number in range(16)) > 40


def test_every_node_that_takes_a_device_is_drawn():
    drawn = set()
    for start, endings in re.findall(r"\b(nn?\.\w*)(?:<([\w|]+)>)?", f"{FAMILIES} {PHRASES} {OPERANDS}"):
        drawn.update(start + ending for ending in endings.split("|"))
    public = {
        f"{prefix}.{name}"
        for prefix, module in (("n", n), ("nn", n.nn))
        for name in module.__all__
        if callable(node := getattr(module, name)) and "device" in inspect.signature(node).parameters
    }
    assert len(public) > 100
    assert public - drawn == {"n.draw_masks"}  # its operands' sizes depend on the data


def on_black_and_white(*steps):
    return Recipe("gray", ((Shot(2, 5, 7, "float32", "extremes"),),), steps, steps[-1].names)


@pytest.mark.parametrize(
    ("error", "share", "passes"),
    [(0, None, True), (1e-4, None, False), (1e-4, 1e-5, True), (0.1, 1e-5, False)],
)
def test_only_a_rounded_step_may_differ_and_a_threshold_after_it_is_exact(error, share, passes, monkeypatch):
    """The device's run is built first, so only it gets the error, which lifts its white above the level."""
    monkeypatch.setattr(functions, "errors", iter([error, 0]), raising=False)
    recipe = on_black_and_white(
        Step(("v1",), "n.add(v0, next(errors))", share=share), Step(("v2",), "n.threshold(v1, 300)")
    )
    if passes:
        assert oracle.check(recipe) == ["cpu"]
    else:
        with pytest.raises(AssertionError, match=r"v\d in frame"):
            oracle.check(recipe)


ANGLES = "n.cast(n.threshold(v0, 0, true_value=1), 'float32', scale=next(values))"
BOXES = "n.map(lambda _, fields=next(values): np.array([fields], aclflow.DETECTION), v0)"


@pytest.mark.parametrize(
    ("text", "period", "values", "passes"),
    [
        (ANGLES, 360, (359.999, 0.001), True),
        (ANGLES, 360, (359.9, 0.001), False),
        (ANGLES, 360, (720, 0), False),
        (BOXES, None, ((9, 9, 9, 9, 1, 1.00001, 1), (9, 9, 9, 9, 1, 1, 1)), True),
        (BOXES, None, ((9, 9, 9, 9, 1, 1.001, 1), (9, 9, 9, 9, 1, 1, 1)), False),
        (BOXES, None, ((1e9, 9, 9, 9, 2, 1, 1), (1e9, 9, 9, 9, 1, 1, 1)), False),
    ],
)
def test_rounded_angles_meet_round_the_circle_and_whole_fields_are_exact(
    text, period, values, passes, monkeypatch
):
    monkeypatch.setattr(functions, "values", iter(values), raising=False)
    with nullcontext() if passes else pytest.raises(AssertionError, match="v1 in frame"):
        oracle.check(on_black_and_white(Step(("v1",), text, share=1e-5, period=period)))


def test_the_watchdog_ends_a_run_that_hangs(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(functions, "stall", lambda _: released.wait(), raising=False)
    monkeypatch.setattr(oracle, "HANG_SECONDS", 0.1)
    try:
        with pytest.raises(AssertionError, match="it hung"):
            oracle.check(on_black_and_white(Step(("v1",), "n.map(stall, v0)")))
    finally:
        released.set()
