"""Runs on a cluster. Most of it needs no Ray: actors run in this process, and the test makes their calls."""

import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
from local_cluster import NAMESPACE, isolated

from aclflow import DETECTION, GraphError, Item, Param, SourceError, cluster, pipelines
from aclflow import nodes as n
from aclflow.distributed.serialization import pack_report
from aclflow.distributed.worker import Worker
from aclflow.io.video import connection, seeking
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
    """Stands in for a pool. Its workers run in this process, and it carries their messages only when told to."""

    def __init__(self, run, count):
        self.run, self.coordinator, self.workers = run, run._executor.coordinator, {}
        for number in range(count):
            opened = (worker := Worker()).open(run._executor._job)
            assert opened.report.error is None
            self.workers[self.coordinator.join(str(number), opened, lambda: None)] = worker
        self.coordinator.begin()

    def report(self, handle):
        self.workers[handle].apply(self.coordinator.commands(handle))
        return pickle.loads(pack_report(self.workers[handle].report(0.01)))

    def exchange(self):
        for handle in self.coordinator.workers:
            self.coordinator.receive(handle, self.report(handle))

    def lose_worker_of(self, name):
        [handle] = [each for each in self.workers if each.name == self.run.placement()[name]]
        self.coordinator.lose(handle, "has died")

    def stats(self, name):
        return self.coordinator.stats(0).sources[name]

    def __iter__(self):
        while True:
            if (frame := self.coordinator.take()) is not None:
                yield frame
            elif self.coordinator.is_over():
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
            worker.close(has_completed=False)
    assert threading.active_count() <= threads


def changes(frames):
    number = n.map(footage.number_of, frames)
    return {"video": frames, "number": number, "before": n.map(footage.number_of, n.previous(frames))}


def test_a_file_resumes_after_the_last_result_that_arrived(fleet, tmp_path):
    footage.make(tmp_path / "a.mp4", range(200), bf="2")
    running = fleet(changes, [tmp_path / "a.mp4"])
    coordinator, (first, _) = running.coordinator, running.workers
    while not coordinator.ready:
        running.exchange()
    arrived = len(coordinator.ready)
    while not running.report(first).results:  # these are lost on the way
        pass
    coordinator.lose(first, "has died")
    frames = list(running)
    assert [(f.source, f.index, f["number"]) for f in frames] == [("a.mp4", i, i) for i in range(200)]
    assert [f.time for f in frames] == pytest.approx([i / 10 for i in range(200)])
    assert [f.index for f in frames if f.discontinuity] == [arrived]
    assert [f.index for f in frames if f["before"] == f["number"]] == [0, arrived]
    assert list(frames[0]) == ["number", "before"]
    stats = running.stats("a.mp4")
    assert (stats.frames, stats.state, stats.reconnects) == (200, "ended", 1)


def test_a_thinned_cut_resumes_by_seeking(fleet, tmp_path, monkeypatch):
    path, places = footage.make(tmp_path / "a.mp4", [k % 256 for k in range(1500)], bf="2"), []
    monkeypatch.setattr(connection, "seek", lambda *given: places.append(given[2]) or seeking.seek(*given))
    running = fleet(changes, {"a": n.video(path, start=2.05, fps=4)})
    while not running.coordinator.ready:
        running.exchange()
    arrived = len(running.coordinator.ready)
    running.coordinator.lose(next(iter(running.workers)), "has died")
    frames, numbers = list(running), [21 + (5 * k + 1) // 2 for k in range(592)]
    assert [(f.index, f["number"]) for f in frames] == [(i, k % 256) for i, k in enumerate(numbers)]
    assert places == [2.05, frames[arrived - 1].time]


def test_a_caller_that_takes_nothing_stops_the_source(fleet):
    running = fleet(lambda frames: {"time": n.time(frames)}, {"a": n.pattern(width=16, height=16)}, actors=1)
    ((handle, worker),) = running.workers.items()
    while len(running.coordinator.ready) < handle.backlog:
        running.exchange()
    for _ in range(20):
        running.exchange()
    ((source,),) = (entry.sources for entry in worker._entries.values())
    assert len(running.coordinator.ready) == handle.backlog == 128
    assert source.queue.credit.read <= handle.backlog + 48  # A source reads one and a half windows ahead.


def test_params_follow_their_camera_and_pictures_travel_if_asked(fleet):
    level = Param(1, name="level")
    items = [Item(footage.numbered(7), tag="own")] * 300

    def pipeline(frames):
        return {"video": frames, "level": n.map(lambda _, value: value, frames, level)}

    running = fleet(pipeline, {"a": n.frames(items), "b": n.frames(items)}, results=["video", "level"])
    level.value = 2
    running.run.set({"level": 3}, "a")
    running.exchange()
    running.lose_worker_of("a")
    frames = list(running)
    assert {(f.source, f["level"], f.tag) for f in frames} == {("a", 3, "own"), ("b", 2, "own")}
    assert (frames[-1]["video"] == footage.numbered(7)).all() and frames[-1]["video"].flags.writeable


def test_a_name_that_is_used_again_starts_afresh(fleet):
    running = fleet(lambda frames: {"time": n.time(frames)}, {"a": n.pattern(width=16, height=16)}, actors=1)
    next(iter(running))
    running.run.remove_source("a")
    running.run.add_source("a", n.pattern(width=16, height=16, count=3))
    while running.coordinator.ready:
        running.coordinator.take()
    assert [frame.index for frame in running] == [0, 1, 2]
    with pytest.raises(GraphError, match="the run has ended"):
        running.run.add_source("b", n.pattern())


def new_boxes(frames):
    """Gives each frame a box that does not overlap the last one, so that each takes a new id."""
    boxes = n.map(
        lambda time: np.array([(round(time * 30) % 2 * 9, 0, 5, 5, 0, 1, -1)], DETECTION), n.time(frames)
    )
    return {"boxes": n.track(boxes, patience=0, min_hits=1, min_overlap=0.1)}


def test_ids_go_on_when_a_camera_moves_or_is_added_again(fleet):
    running = fleet(new_boxes, {"a": n.pattern(width=16, height=16)}, actors=3)
    frames = iter(running)
    seen = [next(frames)]
    running.lose_worker_of("a")
    while not seen[-1].discontinuity:
        seen.append(next(frames))
    running.lose_worker_of("a")
    running.run.remove_source("a")
    running.run.add_source("a", n.pattern(width=16, height=16, count=3))
    seen += frames
    assert [frame.index for frame in seen[-3:]] == [0, 1, 2]
    ids = [frame["boxes"]["track_id"].item() for frame in seen]
    assert ids == sorted(set(ids))


def test_a_missing_file_leaves_the_others_running(fleet, tmp_path):
    running = fleet(changes, {"gone": tmp_path / "gone.mp4", "b": n.frames([footage.numbered(5)] * 3)})
    assert [frame["number"] for frame in running] == [5, 5, 5]
    assert isinstance(error := running.coordinator.outcomes.error(), SourceError)
    assert "gone.mp4" in str(error) and "as the source 'gone'" in str(error)
    assert running.stats("gone").state == "failed"


def test_a_source_that_does_not_suit_the_graph_is_an_error_as_in_a_local_run(fleet):
    def corner(frames):
        return {"corner": n.crop(frames, x=0, y=0, width=32, height=32)}

    sources = {side: n.pattern(width=int(side), height=int(side), count=3) for side in ("16", "64")}
    running = fleet(corner, sources, actors=1)
    assert [frame.source for frame in running] == ["64"] * 3
    assert isinstance(
        error := running.coordinator.outcomes.error(), GraphError
    ) and "for the source '16'" in str(error)


def test_the_page_gets_each_actors_pictures(fleet):
    sources = {name: n.pattern(width=64, height=48) for name in "ab"}
    running, found = fleet(pipelines.motion, sources, preview=0), {}
    for _ in running:
        if len(found := running.coordinator.pictures({"a": None, "b": None}, 64)) == 2:
            break
    assert [picture.jpeg[:2] for picture in found.values()] == [b"\xff\xd8"] * 2


def test_sources_and_params_can_be_changed_before_the_run_is_entered():
    level = Param(1, name="level")
    sources = {name: n.pattern(width=16, height=16, count=1) for name in "ab"}
    run = cluster.run(lambda s: {"level": n.map(lambda _, value: value, s, level)}, sources, device="cpu")
    run.remove_source("a")
    run.add_source("c", sources["a"])
    run.set({"level": 2}, "c")
    assert run.placement() == {"b": None, "c": None}
    running = Fleet(run, 1)
    try:
        assert {frame.source: frame["level"] for frame in running} == {"b": 1, "c": 2}
    finally:
        for worker in running.workers.values():
            worker.close(has_completed=True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"address": "local"}, "HOST:PORT"),
        ({"timeout": 0}, "timeout=0"),
        ({"results": ["box"]}, "no result 'box'; use 'video' or 'boxes'"),
        ({"sources": ["-"]}, "standard input belongs to one machine"),
        ({"sources": [n.receive("tcp://127.0.0.1:9")["image"]]}, "belongs to one machine"),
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
