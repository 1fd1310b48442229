"""Sharing cameras out. Most of it needs no Ray: actors run in this process, and the test makes their calls."""

import subprocess
import sys
import threading

import numpy as np
import pytest
from local_cluster import NAMESPACE, isolated

from aclflow import DETECTION, GraphError, Item, Param, SourceError, cluster, pipelines
from aclflow import nodes as n
from aclflow.distributed.ledger import Ledger
from aclflow.distributed.messages import BACKLOG_FRAMES, Orders, Report
from aclflow.distributed.records import Post
from aclflow.distributed.worker import Worker
from aclflow.observe.stats import StageStats, Stats, latency_of
from tests.cli.test_command import aclflow as command
from tests.support import footage
from tests.support.environment import ROOT, missing


def test_on_a_real_cluster_of_three_nodes(tmp_path):
    if subprocess.run([*NAMESPACE, "true"], capture_output=True).returncode:
        missing("Ray may start only in a loopback-only network namespace, which needs `unshare -rn` and `ip`")
    with (tmp_path / "log").open("w") as log:
        words = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "-p",
            "no:cacheprovider",
            "tests/support/on_ray.py",
        ]
        status = isolated(words, 600, cwd=ROOT, stdout=log, stderr=log)
    said = (tmp_path / "log").read_text()
    assert status == 0 and " passed" in said and " skipped" not in said, said


class Fleet:
    def __init__(self, run, count):
        self.run, self.ledger, self.workers = run, run._ledger, {}
        for number in range(count):
            self.workers[post := Post(f"{number}/cpu")] = worker = Worker()
            assert worker.open(run._job, "cpu").error is None
            self.ledger.join(post)
        self.ledger.begin()

    def exchange(self):
        for post in list(self.ledger.posts):
            self.ledger.hear(post, self.workers[post].exchange(self.ledger.orders(post)))

    def __iter__(self):
        while True:
            if (frame := self.ledger.take()) is not None:
                yield frame
            elif self.ledger.sealed:
                return
            else:
                self.exchange()


@pytest.fixture
def fleet():
    made, threads = [], threading.active_count()

    def make(*args, actors=2, **options):
        made.append(Fleet(cluster.run(*args, device="cpu", **options), actors))
        return made[-1]

    yield make
    for each in made:
        for worker in each.workers.values():
            worker.close()
    assert threading.active_count() <= threads


def changes(frames):
    number = n.map(footage.number_of, frames)
    return {"video": frames, "number": number, "before": n.map(footage.number_of, n.previous(frames))}


def test_a_file_resumes_after_the_last_result_that_arrived(fleet, tmp_path):
    footage.make(tmp_path / "a.mp4", range(200), bf="2")
    running = fleet(changes, [tmp_path / "a.mp4"])
    ledger, (first, _) = running.ledger, running.workers
    while not ledger.ready:
        running.exchange()
    arrived = len(ledger.ready)
    while not running.workers[first].exchange(Orders()).frames:  # these are lost on the way
        pass
    ledger.lose(first, "has died")
    frames = list(running)
    assert [(f.source, f.index, f["number"]) for f in frames] == [("a.mp4", i, i) for i in range(200)]
    assert [f.time for f in frames] == pytest.approx([i / 10 for i in range(200)])
    assert [f.index for f in frames if f.discontinuity] == [arrived]
    assert [f.index for f in frames if f["before"] == f["number"]] == [0, arrived]
    assert list(frames[0]) == ["number", "before"]
    stats = ledger.cameras["a.mp4"].stats()
    assert (stats.frames, stats.state, stats.reconnects) == (200, "ended", 1)


def test_a_caller_that_takes_nothing_stops_the_source(fleet):
    running = fleet(lambda frames: {"time": n.time(frames)}, {"a": n.pattern(width=16, height=16)}, actors=1)
    ((post, worker),) = running.workers.items()
    while running.ledger.has_room(post) or len(worker._backlog) < BACKLOG_FRAMES:
        running.exchange()
    for _ in range(50):
        running.exchange()
    ((camera, _),) = worker._cameras.values()
    assert len(running.ledger.ready) < 2 * BACKLOG_FRAMES
    assert camera.read < 3 * BACKLOG_FRAMES + 10


def test_params_follow_their_camera_and_pictures_travel_if_asked(fleet):
    level = Param(1, name="level")
    items = [Item(footage.numbered(7), tag="own")] * 300

    def pipeline(frames):
        return {"video": frames, "level": n.map(lambda _, value: value, frames, level)}

    running = fleet(pipeline, {"a": n.frames(items), "b": n.frames(items)}, results=["video", "level"])
    level.value = 2
    running.run.set({"level": 3}, "a")
    running.exchange()
    running.ledger.lose(running.ledger.cameras["a"].post, "has died")
    frames = list(running)
    assert {(f.source, f["level"], f.tag) for f in frames} == {("a", 3, "own"), ("b", 2, "own")}
    assert (frames[-1]["video"] == footage.numbered(7)).all() and frames[-1]["video"].flags.writeable


def test_a_name_that_is_used_again_starts_afresh(fleet):
    running = fleet(lambda frames: {"time": n.time(frames)}, {"a": n.pattern(width=16, height=16)}, actors=1)
    next(iter(running))
    running.run.remove_source("a")
    running.run.add_source("a", n.pattern(width=16, height=16, count=3))
    running.ledger.ready.clear()
    running.ledger.posts[0].waiting = 0
    assert [frame.index for frame in running] == [0, 1, 2]
    with pytest.raises(GraphError, match="the run has ended"):
        running.run.add_source("b", n.pattern())


def new_boxes(frames):
    """Gives each frame a box that does not overlap the last one, so that each takes a new id."""
    boxes = n.map(
        lambda time: np.array([(round(time * 30) % 2 * 9, 0, 5, 5, 0, 1, -1)], DETECTION), n.time(frames)
    )
    return {"boxes": n.track(boxes, patience=0)}


def test_ids_go_on_when_a_camera_moves_or_is_added_again(fleet):
    running = fleet(new_boxes, {"a": n.pattern(width=16, height=16)}, actors=3)
    frames = iter(running)
    seen = [next(frames)]
    running.ledger.lose(running.ledger.cameras["a"].post, "has died")
    while not seen[-1].discontinuity:
        seen.append(next(frames))
    running.ledger.lose(running.ledger.cameras["a"].post, "has died")
    running.run.remove_source("a")
    running.run.add_source("a", n.pattern(width=16, height=16, count=3))
    seen += frames
    assert [frame.index for frame in seen[-3:]] == [0, 1, 2]
    ids = [frame["boxes"]["track_id"].item() for frame in seen]
    assert ids == sorted(set(ids))


def test_a_missing_file_leaves_the_others_running(fleet, tmp_path):
    running = fleet(changes, {"gone": tmp_path / "gone.mp4", "b": n.frames([footage.numbered(5)] * 3)})
    assert [frame["number"] for frame in running] == [5, 5, 5]
    assert isinstance(error := running.ledger.failure(), SourceError)
    assert "gone.mp4" in str(error) and "as the source 'gone'" in str(error)
    assert running.ledger.cameras["gone"].stats().state == "failed"


def test_a_source_that_does_not_suit_the_graph_is_an_error_as_in_a_local_run(fleet):
    def corner(frames):
        return {"corner": n.crop(frames, x=0, y=0, width=32, height=32)}

    sources = {side: n.pattern(width=int(side), height=int(side), count=3) for side in ("16", "64")}
    running = fleet(corner, sources, actors=1)
    assert [frame.source for frame in running] == ["64"] * 3
    assert isinstance(error := running.ledger.failure(), GraphError) and "for the source '16'" in str(error)


def test_no_total_falls_or_leaps_when_actors_come_and_go():
    ledger, old, new = Ledger([]), Post("old/cpu"), Post("new/cpu")
    for name in "ab":
        ledger.add(name, b"", live=True)
    ledger.join(old)
    ledger.begin()

    def hear(post, seconds, busy):
        stages = {"stage": StageStats("cpu", seconds, busy, seconds - busy)}
        ledger.hear(post, Report(stats=Stats(seconds, seconds, seconds, latency_of([]), {}, stages, {})))
        total = ledger.totals.stats({}, 0, 0, {})
        return total.dropped, total.stages["stage"].frames, total.stages["stage"].busy

    assert hear(old, 1000, 100) == (1000, 1000, 100)
    ledger.join(new)
    assert hear(new, 2, 2) == (1002, 1002, 101)
    ledger.lose(old, "has died")
    assert hear(new, 3, 3) == (1003, 1003, 102)


def test_the_page_gets_each_actors_pictures(fleet):
    sources = {name: n.pattern(width=64, height=48) for name in "ab"}
    running, found = fleet(pipelines.motion, sources, preview=0), {}
    for _ in running:
        if len(found := running.run._showing.pictures({"a": None, "b": None}, 64)) == 2:
            break
    assert [picture.jpeg[:2] for picture in found.values()] == [b"\xff\xd8"] * 2


def test_a_new_actor_takes_its_share_of_live_cameras_and_no_file():
    ledger, first, second = Ledger([]), Post("first"), Post("second")
    for name in ("file", "a", "b", "c"):
        ledger.add(name, b"", live=name != "file")
    ledger.join(first)
    ledger.begin()
    given = {each.serial: each.name for each in ledger.orders(first).start}
    ledger.join(second)
    assert sorted(given[serial] for serial in ledger.orders(first).stop) == ["a", "b"]
    assert [(each.name, each.moved) for each in ledger.orders(second).start] == [("a", True), ("b", True)]


def test_a_source_that_keeps_killing_actors_is_given_up():
    ledger = Ledger([])
    ledger.add("poison", b"", live=False)
    ledger.begin()
    while not ledger.is_spent:
        ledger.join(post := Post("node/cpu"))
        ledger.lose(post, "has died")
    assert "'poison' gave no result while 5 actors were lost" in str(ledger.failure())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"address": "local"}, "HOST:PORT"),
        ({"timeout": 0}, "timeout=0"),
        ({"results": ["box"]}, "no result 'box'; use 'video' or 'boxes'"),
        ({"sources": ["-"]}, "standard input belongs to one machine"),
        ({"sources": {"a": n.sync(n.pattern(), n.pattern())[0]}}, "cannot move"),
        ({"sources": {"a": n.frames(each for each in [])}}, "the source 'a' cannot be sent"),
        ({"sinks": lambda _, streams: n.write_video(streams["video"], "o.mp4")}, "put {source} in the path"),
    ],
)
def test_mistakes_are_refused_before_any_connection(options, words):
    with pytest.raises(GraphError) as raised:
        cluster.run(pipelines.motion, **options)
    assert words in str(raised.value)


def test_the_command_does_not_write_results_over_a_source(tmp_path):
    source = tmp_path / "a.mp4"
    source.write_bytes(b"precious")
    ended = command("run", "motion", source, "--results", source, "--cluster", "none")
    assert ended.returncode == 1 and "write to another file" in ended.stderr
    assert source.read_bytes() == b"precious"
