"""Hundreds of sources take few threads, and only as many files are open as can be kept busy."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter

import pytest

from aclflow import Graph
from aclflow import nodes as n
from aclflow.runtime.sources import threads
from aclflow.system.workers import Workers
from tests.runtime.test_blocked_sinks import get
from tests.support import footage
from tests.support.faults import nothing_leaked
from tests.support.feeds import PATIENCE, until


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(threads, "usable_cores", lambda: 2)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return footage.make(tmp_path_factory.mktemp("clip") / "clip.mp4", range(6))


def descriptors():
    return len(os.listdir("/proc/self/fd"))  # noqa: PTH208


def states(run):
    return Counter(source.state for source in run.stats().sources.values())


def test_two_hundred_files_share_a_few_threads_and_descriptors(clip, run_threads):
    source = n.merge({f"file{number}": n.video(clip) for number in range(200)})
    with nothing_leaked():
        before, most_open, most_threads, numbers = descriptors(), 0, 0, {}
        with Graph(picture=source).run("cpu") as run:
            for frame in run:
                numbers.setdefault(frame.source, []).append(footage.number_of(frame["picture"]))
                most_open = max(most_open, descriptors())
                most_threads = max(most_threads, len(run_threads()))
    assert list(numbers.values()) == [list(range(6))] * 200
    assert most_open - before < 32 and 0 < most_threads < 10


def test_paced_files_are_all_open_at_once_and_share_the_pool(clip, run_threads):
    source = n.merge({f"file{number}": n.video(clip, pace=True) for number in range(100)})
    with Graph(time=n.time(source)).run("cpu") as run:
        # No result is taken yet, so few files can end, and one that waited for its turn would wait for ever.
        until(lambda: (now := states(run))["running"] > 50 and now["running"] + now["ended"] == 100)
        assert 0 < len(run_threads()) < 10
        assert len(list(run)) == 600


def test_live_sources_are_all_open_at_once_with_one_thread_each(run_threads):
    everyone, over = threading.Barrier(201), threading.Event()

    def camera():
        everyone.wait(PATIENCE)
        yield 1
        over.wait(PATIENCE)

    source = n.merge({f"camera{number}": n.frames(camera, live=True) for number in range(200)})
    with nothing_leaked(), Graph(number=source).run("cpu") as run:
        everyone.wait(PATIENCE)
        assert len({frame.source for frame in itertools.islice(run, 200)}) == 200
        assert 200 <= len(run_threads()) < 210
        over.set()


def test_synced_files_are_all_open_at_once(clip):
    streams = n.sync(*(n.video(clip) for _ in range(20)))
    numbers = n.map(lambda *pictures: set(map(footage.number_of, pictures)), *streams)
    with Graph(numbers=numbers).run("cpu") as run:
        assert [frame["numbers"] for frame in run] == [{number} for number in range(6)]


def test_a_waiting_file_is_healthy_and_can_be_removed_without_being_opened(clip, tmp_path):
    members = {f"file{number}": n.video(clip) for number in range(40)}
    doomed = shutil.copy(clip, tmp_path / "doomed.mp4")
    graph = Graph(picture=n.merge(members | {"doomed": n.video(doomed)}))
    with graph.run("cpu", preview=0) as run:
        assert run.stats().sources["doomed"].state == "waiting"
        assert run.placement()["doomed"] is None and "cpu" in run.placement().values()
        status, body = get(run, "/healthz")
        assert status == 200 and json.loads(body)["sources"]["waiting"] > 0
        assert 'aclflow_source_waiting{source="doomed"} 1.0' in get(run, "/metrics")[1]
        doomed.unlink()
        run.remove_source("doomed")
        assert Counter(frame.source for frame in run) == dict.fromkeys(members, 6)
        assert states(run) == {"ended": 40}


@pytest.fixture
def endless_and_files(clip):
    endless = {f"endless{number}": n.pattern(width=64, height=48) for number in range(20)}
    return endless, {f"file{number}": n.video(clip) for number in range(30)}


def test_every_file_ends_beside_endless_sources(endless_and_files):
    """With the default threads and turns, the number of frames that this takes depends on the machine."""
    endless, files = endless_and_files
    counts, deadline = Counter(), time.monotonic() + PATIENCE
    with Graph(picture=n.merge(endless | files)).run("cpu") as run:
        while not (all(counts[name] == 6 for name in files) and all(counts[name] for name in endless)):
            assert time.monotonic() < deadline, counts
            counts[next(run).source] += 1


def test_endless_sources_starve_no_file(endless_and_files, monkeypatch):
    """Readers share one thread, a frame to a turn, so that the count does not depend on the machine's pauses."""
    monkeypatch.setattr(threads, "Workers", lambda name, count=1: Workers(name))
    for turn in "_SHORT_TURN", "_LONG_TURN":
        monkeypatch.setattr(f"aclflow.runtime.sources.reader.{turn}", 0)
    endless, files = endless_and_files
    with Graph(picture=n.merge(endless | files)).run("cpu") as run:
        counts = Counter(frame.source for frame in itertools.islice(run, 1500))
    assert all(counts[name] == 6 for name in files) and all(counts[name] for name in endless)


@pytest.mark.parametrize("writes_videos", [False, True])
def test_the_command_takes_more_files_than_it_may_open(writes_videos, clip, tmp_path):
    files = [shutil.copy(clip, tmp_path / f"in{number}.mp4") for number in range(150)]
    limited = ["sh", "-c", 'ulimit -n 100 && exec "$@"', "sh", sys.executable, "-m", "aclflow", "run"]
    output = ["--output", "out/{source}.mp4"] if writes_videos else ["--results", "out.jsonl"]
    (tmp_path / "out").mkdir()
    command = [*limited, "motion", *files, "--device", "cpu", *output]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    if writes_videos:
        assert [len(footage.played(path)) for path in (tmp_path / "out").iterdir()] == [6] * 150
    else:
        assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 900
