"""A few random graphs, and proof that their oracle can fail. `many_graphs.py` runs any number."""

import threading

import pytest
from random_graphs import functions, oracle
from random_graphs.drawing import numbered
from random_graphs.recipe import Recipe, Shot, Step


@pytest.mark.parametrize("number", range(20))
def test_a_random_graph_agrees_with_its_unfused_numpy_run(number, every_device):
    recipe = numbered(number)
    print(recipe)
    oracle.check(recipe)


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


def test_the_watchdog_ends_a_run_that_hangs(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(functions, "stall", lambda _: released.wait(), raising=False)
    monkeypatch.setattr(oracle, "HANG_SECONDS", 0.1)
    try:
        with pytest.raises(AssertionError, match="it hung"):
            oracle.check(on_black_and_white(Step(("v1",), "n.map(stall, v0)")))
    finally:
        released.set()
