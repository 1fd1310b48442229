import threading
from unittest import mock

import av
import cv2
import numpy as np
import pytest

from aclflow import Graph, GraphError, Item
from aclflow import nodes as n
from aclflow.graph.values import FrameInfo
from aclflow.nodes.drawing import _mosaic_clock
from aclflow.nodes.drawing._mosaic_clock import MosaicClock
from aclflow.nodes.drawing._mosaic_sinks import _for_encoder as encode
from tests.support import apply, finish, noise, on, same

SIZE = {"width": 160, "height": 120}
PLACES = [(50, 40), (50, 120), (110, 40), (110, 120)]  # in each tile of four, clear of the text


def levels_at(rate, count, shape=(30, 40), first=40):
    """A file whose brightness tells the time: it rises by 40 a second."""
    return n.frames([Item(np.full(shape, first + 40 * k // rate, np.uint8), k / rate) for k in range(count)])


def decoded(path):
    with av.open(str(path)) as file:
        frames = list(file.decode(video=0))
    pictures = [each.to_ndarray(format="rgb24") for each in frames]
    return [each.time for each in frames], np.array(
        [[each[at][1] for at in PLACES] for each in pictures], int
    )


@on("cpu", "gles")
def test_streams_are_scaled_into_a_grid(device):
    wide, tall = noise((60, 160, 3)), noise((30, 10), "uint16")
    drawn = apply(lambda a, b: n.mosaic([a, b, a], **SIZE), wide, tall, device=device)
    expected = np.zeros((120, 160, 3), np.uint8)
    expected[15:45, :80] = expected[75:105, :80] = cv2.resize(wide, (80, 30), interpolation=cv2.INTER_AREA)
    expected[:60, 110:130] = cv2.resize(np.uint8(np.rint(tall / 257)), (20, 60))[..., None]
    same(drawn, expected, 1)


def test_a_skipped_stream_keeps_its_picture_and_is_marked():
    s = levels_at(2, 6)
    graph = Graph(grid=n.mosaic({"all": s, "few": n.every(s, 5)}, width=160, height=60, timeout=1))
    pictures = [frame["grid"] for frame in finish(graph)[0]]
    assert [each[55, 10, 1] for each in pictures] == [40, 60, 80, 100, 120, 140]
    assert [each[55, 90, 1] for each in pictures] == [40, 40, 40, 20, 20, 140]
    assert [(each == (200, 0, 0)).all(2).any() for each in pictures] == [False] * 3 + [True] * 2 + [False]
    assert pictures[0][:13, :20].max() > 150  # its name


@pytest.mark.parametrize("processes", [None, 2])
def test_files_are_written_in_step_and_go_on_when_the_first_ends(tmp_path, processes):
    files = {
        "short": levels_at(10, 5),
        "slow": levels_at(5, 15, (60, 80)),
        "fast": levels_at(20, 60, (33, 41)),
    }
    graph = Graph(n.write_video(n.mosaic(n.merge(files), **SIZE, fps=10, timeout=2), tmp_path / "wall.mp4"))
    with graph.run("cpu", processes=processes) as run:
        run.wait()
    times, levels = decoded(tmp_path / "wall.mp4")
    ticks = np.arange(30)
    np.testing.assert_allclose(times, ticks / 10, atol=1e-3)
    short = np.where(ticks > 24, 28, 40 + 4 * ticks.clip(max=4))
    expected = np.stack([short, 40 + 8 * (ticks // 2), 40 + 4 * ticks, 0 * ticks], 1)
    assert abs(levels - expected).max() <= 3


def test_a_mosaic_can_be_drawn_on_and_be_a_result(tmp_path):
    files = {"short": levels_at(5, 2), "long": levels_at(5, 10)}
    wall = n.draw_text(n.mosaic(files, **SIZE, fps=10), "site", position=(160, 0), size=8)
    frames, _, _ = finish(Graph(n.write_video(wall, tmp_path / "wall.mp4"), wall=wall))
    assert sum("wall" in frame and frame["wall"] is not None for frame in frames) == 10
    np.testing.assert_allclose(decoded(tmp_path / "wall.mp4")[0], np.arange(19) / 10, atol=1e-3)
    with pytest.raises(GraphError, match=r"mosaic.*straight to n\.write_video"):
        Graph(wall=wall).run("cpu", processes=2)


def test_a_live_mosaic_goes_on_while_every_camera_is_silent(tmp_path):
    silence_is_over, written = threading.Event(), []

    def camera(level):
        yield np.full((30, 40), level, np.uint8)
        silence_is_over.wait(20)

    def counting(picture):
        written.append(picture[PLACES[0]][1])
        if written[-8:] == [50] * 8:
            silence_is_over.set()
        return encode(picture)

    cameras = n.merge({name: n.frames(camera(level), live=True) for name, level in (("a", 100), ("b", 200))})
    graph = Graph(n.write_video(n.mosaic(cameras, **SIZE, fps=20, timeout=0.2), tmp_path / "wall.mp4"))
    with mock.patch("aclflow.nodes.drawing._mosaic_sinks._for_encoder", counting), graph.run("cpu") as run:
        run.wait()
    times, levels = decoded(tmp_path / "wall.mp4")
    assert silence_is_over.is_set()
    assert (np.diff(times) > 0).all()
    np.testing.assert_allclose(np.multiply(times, 20), np.rint(np.multiply(times, 20)), atol=0.03)
    assert abs(levels[-1, :2] - (50, 100)).max() <= 3


class Wall:
    """A `MosaicClock` of ten ticks a second, on a system clock that the test sets."""

    def __init__(self, monkeypatch, *names):
        self.now, self.clock = 0.0, MosaicClock(names, 10, 1, waits=True)
        monkeypatch.setattr(_mosaic_clock, "time", mock.Mock(monotonic=lambda: self.now))

    def add(self, name, time, live=False):
        self.clock.add(FrameInfo(name, 0, time, None, 0, False, live=live), np.zeros(100, np.uint8))
        return list(self.clock.due())


def test_sources_come_and_go(monkeypatch):
    wall = Wall(monkeypatch, "a", "b")

    def names_after(name):
        wall.now += 0.1
        [(_, tiles)] = wall.add(name, 1e9, live=True)
        return [each.name for each in tiles]

    assert names_after("b") == ["a", "b"]
    assert names_after("c") == ["a", "b", "c"]
    wall.clock.end("a")
    wall.clock.end("b")
    assert names_after("b") == ["a", "b", "c"]
    assert names_after("d") == ["d", "b", "c"]
    wall.now += 3600
    assert [tick for tick, _ in wall.clock.due()] == [36_003]


def test_a_file_that_is_blocked_or_far_behind_is_not_waited_for(monkeypatch):
    wall = Wall(monkeypatch, "a", "b")
    assert not wall.add("a", 0)
    assert len(wall.add("b", 5)) == 1
    assert not wall.add("b", 5.5)
    wall.now = 1.5
    assert [tick for tick, _ in wall.add("b", 6)] == list(range(1, 11))
    assert [tick for tick, _ in wall.add("b", 1e9)] == [11]  # a clock that was set
    wall = Wall(monkeypatch, "a", "b")
    monkeypatch.setattr(_mosaic_clock, "_QUEUE_BYTES", 500)
    assert [len(wall.add("a", k / 10)) for k in range(8)] == [0] * 5 + [1] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [({"width": 161}, "even"), ({"fps": 0}, "above 0"), ({"pictures": {}}, "a dict or")],
)
def test_a_wrong_mosaic_says_what_is_valid(options, message):
    with pytest.raises(GraphError, match=message):
        n.mosaic(**{"pictures": n.pattern(), **options})
