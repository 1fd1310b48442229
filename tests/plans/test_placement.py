"""With `auto`, a stage runs where it is measured to cost least."""

import cv2
import numpy as np
import pytest

from aclflow import Graph
from aclflow import nodes as n
from aclflow.devices import caches, catalog
from aclflow.plans import placement
from tests.pipelines.test_model_pipelines import saved
from tests.support import device_stats, finish, noise, same

PICTURE = noise((24, 32))


@pytest.fixture
def costs(monkeypatch, tmp_path, every_device):
    """Real trials run, and are then said to have taken these seconds on NumPy and on the first device."""
    said, measure = {"trials": 0}, placement._frame_seconds

    def frame_seconds(segment):
        assert min(measure(segment)) >= 0
        said["trials"] += 1
        return said["cpu" if segment.backend.name == "cpu" else "first"], 0

    monkeypatch.setattr(caches, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(placement, "_frame_seconds", frame_seconds)
    return said


def home(device="auto", pin=None):
    frames, stats, plan = finish(Graph(blurred=n.box(n.frames([PICTURE] * 3), size=3, device=pin)), device)
    same(frames[-1]["blurred"], cv2.blur(PICTURE, (3, 3)))
    [name] = [name for name, each in stats.devices.items() if each.launches]
    return name, plan


def test_small_work_moves_to_where_it_is_cheaper_and_the_verdict_is_kept(costs):
    costs.update(cpu=1e-5, first=1e-3)
    for _ in range(2):
        name, plan = home()
        assert name == "cpu"
        assert "costs 10 us there and 1,000 us on" in plan
    assert costs["trials"] == 2


def test_a_slight_gain_moves_nothing(costs):
    costs.update(cpu=0.95e-3, first=1e-3)
    assert home()[0] == catalog.resolve("auto").name


def test_a_named_device_is_obeyed(costs):
    costs.update(cpu=1e-5, first=1e-3)
    assert home("cl")[0] == home(pin="cl")[0] == catalog.resolve("cl").name
    assert costs["trials"] == 0


def test_a_damaged_verdict_is_measured_again(costs, tmp_path):
    costs.update(cpu=1e-5, first=1e-3)
    home()
    [verdict] = tmp_path.glob("placement/*")
    verdict.write_text('["tpu:9"')
    assert (home()[0], costs["trials"]) == ("cpu", 4)


def test_state_works_on_the_device_that_a_stage_moved_to(costs):
    costs.update(cpu=1e-5, first=1e-3)
    pictures = [noise((24, 32), seed=seed) for seed in range(4)]
    source = n.frames(pictures)
    frames, stats, _ = finish(Graph(change=n.absdiff(source, n.previous(source))), "auto")
    same(frames[3]["change"], cv2.absdiff(pictures[3], pictures[2]))
    assert device_stats(stats, "cpu").launches > 0


@pytest.mark.parametrize(
    ("run", "pin", "count"), [("cpu", None, 1), ("auto", "cpu", 1), ("auto", None, 0), ("cpu", "auto", 0)]
)
def test_a_model_that_leaves_a_named_device_for_onnx_runtime_warns_once(tmp_path, caplog, run, pin, count):
    model = saved(tmp_path, "g (float[2, 2] x) => (float y) { y = Det(x) }")
    graph = Graph(y=n.onnx(model, n.input("x"), device=pin)["y"])
    for _ in range(2):
        assert graph.apply(x=np.float32([[2, 1], [1, 3]]), device=run)["y"] == pytest.approx(5)
    assert len(caplog.messages) == count
    assert all(
        "runs on ONNX Runtime and not on cpu, as aclflow lacks Det" in each for each in caplog.messages
    )


def test_a_model_that_leaves_a_named_device_for_another_warns_once(driver, tmp_path, caplog):
    model = saved(tmp_path, "g (int64[N] x) => (int64[N] y) { y = Mul(x, x) }")
    graph = Graph(y=n.onnx(model, n.input("x"))["y"])
    for count in (1, 2, 2):
        assert graph.apply(x=np.full(count, 1 << 20), device=driver)["y"].tolist() == [1 << 40] * count
    [message] = caplog.messages
    assert f"runs on cpu and not on {driver}, as " in message
