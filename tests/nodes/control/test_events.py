"""`events`: when they start and end, what they carry, and how their ends reach the sinks."""

import base64
import errno
import itertools
import json
import os
import threading
from pathlib import Path

import cv2
import numpy as np
import pytest

import aclflow
from aclflow import Graph, GraphError, Item, Param
from aclflow import nodes as n
from aclflow.graph.values import Datum, FrameInfo
from aclflow.io.events.closing import EventClosingSink, Outstanding
from aclflow.nodes.sinks import events as events_module
from tests.distributed.test_cluster import fleet  # noqa: F401
from tests.support import finish, footage, stream
from tests.support.brokers import webhook
from tests.support.cameras import wait_until


def timed(triggers, step=0.5):
    return [Item(each, time=number * step) for number, each in enumerate(triggers)]


def short(value):
    return value and (value["state"], value["start"], value["end"])


def changes(items, quiet=2):
    """The values by the frame's number."""
    values = stream(lambda s: n.events(s, quiet), items)
    return {number: short(each) for number, each in enumerate(values) if each}


def collector(written):
    class Collector(aclflow.Sink):
        def write(self, frame, event, *others):
            written.append((frame.source, event, *others))

    return Collector


def test_an_event_lasts_until_it_has_been_quiet():
    items = timed([0, 1, 0, 0, 0, 2, 0, 0, 0, 0, 0, 1])
    assert changes(items) == {1: ("start", 0.5, None), 9: ("end", 0.5, 2.5), 11: ("start", 5.5, None)}
    assert changes(timed([1, 1, 0]), quiet=0) == {0: ("start", 0, None), 2: ("end", 0, 0.5)}


def test_a_skipped_or_empty_trigger_is_quiet():
    boxes = [np.zeros(count, [("x", "f4")]) for count in (0, 1, 0)]
    assert changes(timed(boxes), 0) == {1: ("start", 0.5, None), 2: ("end", 0.5, 0.5)}
    values = stream(lambda s: n.events(n.when(s, n.source(s)), 0), timed([1, 0]))
    assert list(map(short, values)) == [("start", 0, None), ("end", 0, 0)]


@pytest.mark.parametrize("after", [Item(1, 100), Item(1, -100), Item(1, 0.6, discontinuity=True)])
def test_a_break_ends_an_event_and_the_same_frame_may_start_another(after):
    items = [*timed([1, 1]), after, Item(0, after.time + 0.1)]
    assert changes(items) == {0: ("start", 0, None), 2: ("end", 0, 0.5), 3: ("start", after.time, None)}


@pytest.mark.parametrize("seed", range(5))
def test_every_trigger_lies_in_one_event_of_its_source(seed):
    random, written = np.random.default_rng(seed), []
    scenes = {
        name: [
            Item(bool(random.random() < 0.2 * (seed + 1)), time, discontinuity=bool(random.random() < 0.1))
            for time in np.cumsum(random.choice([0.25, 0.25, 1.5, 9], 80))
        ]
        for name in "abc"
    }
    events = n.events(n.merge({name: n.frames(items) for name, items in scenes.items()}), 1)
    finish(Graph(n.write(collector(written), events)))
    assert len({each["id"] for _, each in written}) * 2 == len(written)
    for name, items in scenes.items():
        values, times = (
            [each for source, each in written if source == name],
            [i.time for i in items if i.array],
        )
        for start, end in zip(values[::2], values[1::2], strict=True):
            assert start["state"] == "start" and end == start | {"state": "end", "end": end["end"]}
        spans = [(each["start"], each["end"]) for each in values[1::2]]
        assert [t for start, end in spans for t in times if start <= t <= end] == times
        assert {*itertools.chain(*spans)} <= {*times}


def test_sinks_get_the_end_when_the_source_ends(tmp_path):
    source, written = n.frames([*timed([0, 1, 1]), Item(1, 50)]), []
    events = n.events(source)
    sinks = n.write_jsonl(tmp_path / "e.jsonl", {"event": events}), n.write(collector(written), events)
    finish(Graph(*sinks))
    lines = [json.loads(each) for each in (tmp_path / "e.jsonl").read_text().splitlines()]
    assert [each["event"] for each in lines] == [each for _, each in written]
    assert [short(each) for _, each in written] == [
        ("start", 0.5, None),
        ("end", 0.5, 1),
        ("start", 50, None),
        ("end", 50, 50),
    ]


def test_sinks_get_the_end_when_a_source_is_removed_or_the_run_stops():
    written = []
    cameras = n.merge({name: n.frames(lambda: itertools.repeat(1)) for name in "ab"})
    events = n.events(cameras)
    with webhook() as (port, posted):
        sinks = (
            n.write(collector(written), events, Param(7)),
            n.publish(f"http://127.0.0.1:{port}", {"e": events}),
        )
        with Graph(*sinks).run("cpu") as run:
            wait_until(lambda: next(run) is None or len(posted) == 2)
            run.remove_source("a")
            wait_until(lambda: next(run) is None or len(posted) == 3)
    ends = [("a", "end"), ("b", "end")]
    assert [(source, event["state"]) for source, event, _ in written if event][2:] == ends
    assert {each[2] for each in written} == {7}
    assert [(each.line["source"], each.line["e"]["state"]) for each in posted][2:] == ends


def test_sinks_get_the_end_once_while_a_camera_is_disconnected(monkeypatch):
    monkeypatch.setattr(events_module, "_LEAST_GAP", 0.1)
    monkeypatch.setattr(events_module, "_LATE_SECONDS", 0)
    written, back = [], threading.Event()

    def camera():
        yield Item(1, 0)
        back.wait(60)
        yield Item(1, 30, discontinuity=True)

    events = n.events(n.frames(camera, live=True), 0)
    with Graph(n.write(collector(written), events), event=events).run("cpu") as run:
        wait_until(lambda: len(written) == 2)
        back.set()
        assert [short(frame["event"]) for frame in run] == [("start", 0, None), ("end", 0, 0)]
    expected = [("start", 0, None), ("end", 0, 0), ("start", 30, None), ("end", 30, 30)]
    assert [short(each) for _, each in written] == expected


def test_the_event_of_a_lost_worker_is_ended_by_the_next():
    written = []
    sink = EventClosingSink(collector(written)(), 1, [0], [])
    start, end = ({"id": "x", "state": state} for state in ("start", "end"))
    for values in (start, Outstanding([end], 9)), (None, Outstanding([], 9)):
        sink.write(FrameInfo("a", 0, 0, None, 0, False, inputs=[v and Datum(v) for v in values]), *values)
    assert written == [("a", start), ("a", end)]


def scene(levels):
    frames = n.frames(
        [Item(np.full((32, 48, 3), (v, 0, 200), np.uint8), 10.0 * t) for t, v in enumerate(levels)], "bgr"
    )
    return frames, n.map(lambda picture: int(picture[0, 0, 0]), frames)


def colour_of(content):
    picture = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR)
    assert content[:3] == b"\xff\xd8\xff" and picture.shape == (32, 48, 3)
    return pytest.approx(picture[16, 24].tolist(), abs=3)


def test_an_event_carries_its_first_frame(device, tmp_path):
    frames, level = scene([0, 100, 220, 0, 0])
    carried = n.events(level, snapshot=frames, include={"level": level})
    saved = n.events(level, snapshot=frames, snapshot_path=tmp_path / "new" / "{index}.jpg")
    results, _, _ = finish(Graph(carried=carried, saved=saved), device, strict=True)
    # The second start comes a frame late, and still has the picture of the frame that started it.
    for frame, (blue, index) in zip(results[1:], [(100, 1), (100, 1), (220, 2), (220, 2)], strict=True):
        content = frame["carried"]["snapshot"]
        assert colour_of(content) == [blue, 0, 200] and frame["carried"]["level"] == blue
        assert base64.b64decode(frame.to_dict()["carried"]["snapshot"]) == content
        assert frame["saved"]["snapshot"] == str(tmp_path / "new" / f"{index}.jpg")
        assert Path(frame["saved"]["snapshot"]).read_bytes() == content
    assert len(list((tmp_path / "new").iterdir())) == 2


def test_a_snapshot_is_drawn_and_downloaded_only_as_an_event_starts(copying):
    frames, _ = scene([50] * 20)
    drawn = n.draw_mask(n.bitwise_not(frames), n.convert(frames, "gray"))
    events = n.events(n.source(frames), 60, snapshot=drawn)
    results, stats, _ = finish(Graph(event=events), copying("cl"), strict=True)
    assert sum(each.downloads for each in stats.devices.values()) == 1
    assert [each.frames for name, each in stats.stages.items() if "draw_mask" in name] == [1]
    expected = finish(Graph(picture=n.convert(drawn, "bgr")))[0][0]["picture"]
    assert colour_of(results[0]["event"]["snapshot"]) == expected[16, 24].tolist()


def test_a_camera_prepares_its_snapshot_before_any_event(tmp_path):
    frames = n.pattern(width=16, height=16, count=5, live=True)
    events = n.events(n.map(lambda _: False, frames), snapshot=frames, snapshot_path=tmp_path / "a.jpg")
    _, stats, _ = finish(Graph(event=events))
    assert [each.frames for each in stats.stages.values() if each.device == "cpu"] == [1]
    assert not list(tmp_path.iterdir())


def test_a_full_disk_loses_no_event(tmp_path, monkeypatch, caplog):
    def write_bytes(path, content):
        path.write_text("half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    frames, level = scene([9, 0])
    results, _, _ = finish(Graph(e=n.events(level, snapshot=frames, snapshot_path=tmp_path / "{time}.jpg")))
    assert [(each["e"]["state"], each["e"]["snapshot"]) for each in results] == [
        ("start", None),
        ("end", None),
    ]
    assert "No space left" in results[0]["e"]["snapshot_error"] and "No space left" in caplog.text
    assert not list(tmp_path.iterdir())


def test_events_and_their_outputs_work_in_worker_processes(tmp_path):
    frames = n.merge({name: n.pattern(width=16, height=16, count=12) for name in "abc"})
    events = n.events(n.source(frames), snapshot=frames, snapshot_path=tmp_path / "{source}.jpg")
    keypoints = n.map(lambda _: np.ones((2, 17, 3), np.float32), frames)
    with webhook() as (port, posted):
        graph = Graph(
            n.publish(f"http://127.0.0.1:{port}/{{source}}", {"event": events}),
            n.write_images(n.when(events, frames), tmp_path / "{source}.png"),
            n.write_jsonl(tmp_path / "r.jsonl", {"k": keypoints}, images=False, rotate_bytes=4000),
        )
        finish(graph, processes=2)
    for name in "abc":
        start, end = (each.line["event"] for each in posted if each.target == f"/{name}")
        assert (short(start), short(end)) == (("start", 0, None), ("end", 0, 11 / 30))
        assert start["snapshot"] == str(tmp_path / f"{name}.jpg") and (tmp_path / f"{name}.png").exists()
    assert len({each.line["event"]["id"] for each in posted}) == 3
    files = list(tmp_path.glob("r*.jsonl"))
    lines = [json.loads(line) for each in files for line in each.read_text().splitlines()]
    assert len(files) > 2 and np.shape(lines[0]["k"]) == (2, 17, 3)
    assert sorted((each["source"], each["index"]) for each in lines) == [*itertools.product("abc", range(12))]


def test_the_actors_of_a_cluster_publish_their_own_events(fleet):  # noqa: F811
    with webhook() as (port, posted):
        running = fleet(
            lambda frames: {"event": n.events(n.source(frames), snapshot=frames)},
            {name: n.pattern(width=16, height=16, count=3) for name in "ab"},
            sinks=lambda _, streams: n.publish(f"http://127.0.0.1:{port}/{{source}}", streams),
        )
        assert len(list(running)) == 6
        wait_until(lambda: len(posted) == 4)
    seen = sorted((each.target, each.line["event"]["state"]) for each in posted)
    assert seen == [*itertools.product(["/a", "/b"], ["end", "start"])]


def test_an_event_names_its_clip(tmp_path):
    footage.make(tmp_path / "a.mp4", range(60), g="5")
    video = n.video(tmp_path / "a.mp4")
    trigger = n.map(lambda picture: footage.number_of(picture) in (10, 11, 45), video)
    clips = n.write_clips(video, trigger, tmp_path / "clip-{index}.mp4", before=0.2, after=0.2)
    results, _, _ = finish(Graph(event=n.events(trigger, 0.5, clips=clips)))
    paths = [each["event"]["clip"] for each in results if each["event"]]
    assert paths[::2] == paths[1::2] == sorted(map(str, tmp_path.glob("clip-*")))
    for path, number in zip(paths[::2], (10, 45), strict=True):
        held, _, _ = finish(Graph(number=n.map(footage.number_of, n.video(path))))
        assert number in [each["number"] for each in held]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"quiet": -1}, "0 or more"),
        ({"snapshot_path": "a.jpg"}, "snapshot="),
        ({"snapshot": "a.jpg"}, "must be a Stream"),
        ({"snapshot": n.pattern(), "snapshot_path": "a.png"}, r"end it in \.jpg"),
        ({"include": {"id": None}}, "cannot be a name"),
        ({"include": [1]}, "use a dict"),
    ],
)
def test_bad_arguments_are_refused(options, problem):
    with pytest.raises(GraphError, match=problem):
        n.events(n.frames([1]), **options)
