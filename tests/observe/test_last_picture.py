"""The picture that the live page has of a source that nobody has been watching."""

import os
import signal
import time
from types import SimpleNamespace

import numpy as np
import pytest

from aclflow import DETECTION, Graph, Param, Preview
from aclflow import nodes as n
from aclflow.devices import catalog
from aclflow.observe.page import pictures
from tests.support import footage
from tests.support.watching import Cameras, decoded, eventually

BOX = np.array([(8, 8, 40, 30, 0, 1, -1)], DETECTION)
WHOLE = [(0, 0), (64, 0), (64, 48), (0, 48)]


def gray(level):
    return np.full((48, 64, 3), level, np.uint8)


def boxed(s, **options):
    return n.draw_boxes(s, n.map(lambda _: BOX, n.time(s)), **{"thickness": 6} | options)


def shown(executor, name="a"):
    return decoded(executor.pictures({name: None}, 64)[name].jpeg)


def level(picture):
    return pytest.approx(picture[24, 28].mean(), abs=4)


def has_box(picture):
    return picture[10, 28, 1] - picture[10, 28, 0] > 150


@pytest.fixture
def clock(monkeypatch):
    made = SimpleNamespace(monotonic=lambda: made.now, time=time.time, time_ns=time.time_ns, now=100.0)
    monkeypatch.setattr(pictures, "time", made)
    return made


def watching(draw, *names):
    cameras = Cameras(*names or "a")
    return cameras, cameras.running(
        Graph(time=n.time(cameras.frames)), Preview(0, picture=draw(cameras.frames))
    )


@pytest.mark.parametrize("draw", [boxed, lambda s: n.draw_polygon(boxed(n.gaussian(s)), [(0, 0), (5, 5)])])
def test_the_first_look_is_at_the_last_frame_and_drawings_then_do_not_flicker(clock, draw):
    cameras, running = watching(draw)
    with running as executor:
        for each in (10, 50, 90):
            before = time.time()
            cameras.step("a", gray(each))
        first = executor.pictures({"a": None}, 32)["a"]
        assert first.size == (64, 48) and before <= first.time <= time.time()
        assert decoded(first.jpeg).shape == (24, 32, 3) and level(shown(executor)) == 90
        for each in (130, 170):
            cameras.step("a", gray(each))
        assert level(shown(executor)) == 130 and has_box(shown(executor))
        clock.now += 4  # It has died, and nothing more will be drawn.
        assert level(shown(executor)) == 170


@pytest.mark.parametrize(
    "hide",
    [
        lambda s: n.draw_polygon(s, WHOLE, color=(0, 0, 0), opacity=1),
        lambda s: n.draw_polygon(s, WHOLE, color=(0, 0, 0), opacity=Param(1.0)),
        lambda s: boxed(n.draw_mask(s, n.convert(s, "gray"), color=(0, 0, 0), opacity=1)),
        lambda s: boxed(s, color=(0, 0, 0), thickness=100),
        lambda s: boxed(n.multiply(s, 0)),
    ],
)
def test_what_a_picture_hides_is_never_shown(clock, hide):
    cameras, running = watching(hide)
    with running as executor:
        for _ in range(3):
            cameras.step("a", gray(200))
        assert level(shown(executor)) == 0


def test_a_frame_on_which_the_picture_is_skipped_is_not_shown():
    cameras, running = watching(lambda s: n.when(n.map(lambda each: each.max() < 100, s), boxed(s)))
    with running as executor:
        for each in (10, 50, 200):
            cameras.step("a", gray(each))
        assert level(shown(executor)) == 50


@pytest.mark.parametrize("on_gpu", [False, True])
def test_where_the_last_frame_cannot_be_kept_one_is_drawn_each_second(clock, monkeypatch, on_gpu):
    if on_gpu:
        monkeypatch.setattr(type(catalog.resolve("cpu")), "is_gpu", True)
    draw = (lambda s: boxed(n.gaussian(s))) if on_gpu else lambda s: boxed(s, thickness=Param(6))
    cameras, running = watching(draw)
    with running as executor:
        for each, seconds in [(10, 0), (50, 0.5), (90, 0.6), (130, 0.5)]:
            clock.now += seconds
            cameras.step("a", gray(each))
        assert level(shown(executor)) == 90 and has_box(shown(executor))


def test_each_of_many_cameras_has_its_last_frame_and_those_that_are_over_have_a_budget(clock, monkeypatch):
    monkeypatch.setattr(pictures, "_ENDED_BYTES", 3 * gray(0).nbytes)
    names = list(map(str, range(70)))
    cameras, running = watching(boxed, *names)
    with running as executor:
        for name in names:
            cameras.step(name, gray(0))
            cameras.step(name, gray(3 * int(name)))
        assert [3 * int(name) for name in names] == [level(shown(executor, name)) for name in names]
        cameras.end("0", OSError("lost"))
        for name in names[1:10]:
            cameras.end(name)

        def left():
            clock.now += 10
            cameras.step("69", gray(0))
            return list(executor.pictures(dict.fromkeys(names), 16))

        eventually(lambda: left() == ["0", *names[8:]])


def test_the_caller_has_the_last_pictures_of_its_workers(tmp_path):
    footage.make(tmp_path / "a.mp4", range(20))
    camera = n.pattern(width=64, height=48, fps=20, live=True, pace=True)
    s = n.merge({"file": n.video(tmp_path / "a.mp4"), "camera": camera})
    graph = Graph(pid=n.map(lambda _: os.getpid(), n.time(s)))
    with graph.run("cpu", processes=1, preview=Preview(0, picture=boxed(s, thickness=1))) as run:
        executor, pid = run._executor, next(run)["pid"]
        eventually(lambda: next(run) and run.stats().sources["file"].state == "ended")
        assert footage.number_of(shown(executor, "file")) == 19
        assert decoded(executor.pictures({"file": None}, 32)["file"].jpeg).shape == (24, 32, 3)

        page = executor.coordinator._page
        unasked = eventually(lambda: next(run) and page._pictures.get("camera"))
        os.kill(pid, signal.SIGSTOP)
        assert executor.pictures({"camera": None}, 64) == {}  # It may be old, and the worker may yet answer.
        [worker] = executor.coordinator.workers
        executor.coordinator._assigner.has_begun = False  # so that no other worker takes the camera
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: worker not in executor.coordinator.workers)
        assert executor.pictures({"camera": None}, 64)["camera"].time >= unasked.time
