"""A sink that blocks holds back only the sources that feed it, is reported, and cannot keep a run from ending."""

import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest

import aclflow
from aclflow import Graph
from aclflow import nodes as n
from aclflow.runtime.stages import sink as sink_stage
from tests.support import footage, noise
from tests.support.faults import nothing_leaked
from tests.support.feeds import PATIENCE, until


@pytest.fixture
def quick_to_report(monkeypatch):
    monkeypatch.setattr(sink_stage, "_STALL_SECONDS", 0.05)
    monkeypatch.setattr(sink_stage, "_WARNING_SECONDS", 0.05)


@pytest.fixture
def fifo(tmp_path):
    def make(name):
        os.mkfifo(tmp_path / name)
        return tmp_path / name

    return make


class Gated(aclflow.Sink):
    """A sink that blocks in one of its calls until `gate` is set."""

    def __init__(self, blocks_in, free_writes=0):
        self.blocks_in, self.free_writes, self.written = blocks_in, free_writes, []
        self.gate, self.blocked, self.closed = threading.Event(), threading.Event(), threading.Event()

    def _reach(self, call):
        if call == self.blocks_in and len(self.written) >= self.free_writes:
            self.blocked.set()
            self.gate.wait()

    def factory(self):
        self._reach("factory")
        return self

    def write(self, frame, *values):
        self._reach("write")
        self.written.append((frame.source, frame.index))

    def finish(self):
        self._reach("finish")

    def close(self):
        self._reach("close")
        self.closed.set()


def camera():
    for number in itertools.count():
        yield number
        time.sleep(0.002)


def in_background(function):
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return thread


def ends(thread):
    thread.join(PATIENCE)
    return not thread.is_alive()


def get(run, path):
    try:
        with build_opener(ProxyHandler({})).open(run.preview_url.rstrip("/") + path) as reply:
            return reply.status, reply.read().decode()
    except HTTPError as error:
        with error:
            return error.code, error.read().decode()


def test_only_the_sources_that_feed_a_blocked_sink_are_held_and_nothing_is_lost():
    sink, delivered = Gated("write"), []
    source = n.merge(
        {"file": n.frames(range(500)), "camera": n.frames(camera, live=True), "other": n.frames(range(2000))}
    )
    feeds = n.map(lambda name: name != "other", n.source(source))
    with Graph(n.write(sink.factory, n.when(feeds, source)), number=source).run("cpu") as run:
        loop = in_background(lambda: delivered.extend((frame.source, frame.index) for frame in run))
        until(lambda: run.stats().sources["other"].frames == 2000)
        until(lambda: run.stats().sources["camera"].dropped > 20)
        stats = run.stats()
        assert (stats.sources["file"].frames, stats.sources["file"].dropped) == (0, 0)
        assert 0 < max(stage.queued for stage in stats.stages.values()) < 64
        sink.gate.set()
        until(lambda: run.stats().sources["file"].frames == 500)
        until(lambda: run.stats().sources["camera"].frames > stats.sources["camera"].frames + 5)
    assert ends(loop)
    assert [index for name, index in sink.written if name == "file"] == list(range(500))
    assert {each for each in delivered if each[0] != "other"} <= set(sink.written)


def test_a_camera_drops_frames_once_the_queue_of_a_sink_that_was_quick_is_full():
    sink = Gated("write", free_writes=5)
    with Graph(n.write(sink.factory, n.frames(camera, live=True))).run("cpu") as run:
        in_background(run.wait)
        assert sink.blocked.wait(PATIENCE)
        dropped = run.stats().dropped
        until(lambda: run.stats().dropped > dropped + 100)
        [stage] = run.stats().stages.values()
        assert 0 < stage.queued <= 66
        sink.gate.set()
    assert len(sink.written) >= run.stats().frames > 5


@pytest.mark.parametrize("limit", [None, 20 << 20])
def test_the_queue_of_a_sink_is_counted_and_keeps_within_the_memory_limit(limit):
    sink, picture = Gated("write", free_writes=50), np.zeros((1024, 1024), np.uint8)
    pictures = n.frames(lambda: (picture for _ in camera()), live=True)
    with Graph(n.write(sink.factory, pictures)).run("cpu", memory_limit=limit) as run:
        in_background(run.wait)
        assert sink.blocked.wait(PATIENCE)
        dropped = run.stats().dropped
        until(lambda: run.stats().dropped > dropped + 100)
        [stage], [device] = run.stats().stages.values(), run.stats().devices.values()
        sink.gate.set()
    assert stage.queued * picture.nbytes <= device.bytes_held <= (limit or 80 << 20)
    assert stage.queued > 4


def test_a_stall_shows_in_the_log_the_statistics_and_the_page_until_it_is_over(quick_to_report, caplog):
    sink = Gated("write")
    with Graph(n.write(sink.factory, n.frames(camera, live=True))).run("cpu", preview=0) as run:
        in_background(run.wait)
        until(lambda: "is stalled" in caplog.text)
        [(name, stage)] = run.stats().stages.items()
        assert stage.stalled > 0 and stage.queued > 0
        found = aclflow.bottleneck(run.stats())
        assert (found.kind, found.stage) == ("stage", name) and "stalled" in found.words
        assert json.loads(get(run, "/healthz")[1])["stalled_sinks"] == 1
        metrics = dict(line.rsplit(" ", 1) for line in get(run, "/metrics")[1].splitlines())
        assert float(metrics[f'aclflow_stage_stalled_seconds{{stage="{name}"}}']) > 0
        assert float(metrics[f'aclflow_stage_queued_frames{{stage="{name}"}}']) > 0
        assert "stalled" in json.loads(get(run, "/state")[1])["bottleneck"]["words"]
        sink.gate.set()
        until(lambda: "stalled_sinks" not in json.loads(get(run, "/healthz")[1]))
        assert "stalled" not in aclflow.bottleneck(run.stats()).words


@pytest.mark.parametrize("call", ["factory", "write", "finish", "close"])
def test_stop_ends_a_run_whose_sink_is_blocked_and_the_sink_is_still_closed_later(
    call, quick_to_report, caplog
):
    def use():
        with run:
            run.wait()

    with nothing_leaked():
        sink = Gated(call)
        run = Graph(n.write(sink.factory, n.frames(range(3)))).run("cpu")
        thread = in_background(use)
        until(lambda: "is stalled" in caplog.text)
        assert thread.is_alive()
        run.stop()
        assert ends(thread) and "left unfinished" in caplog.text
        sink.gate.set()
        assert sink.closed.wait(PATIENCE)


def test_a_blocked_sink_does_not_keep_another_from_finishing_its_file(tmp_path):
    sink, source = Gated("write", free_writes=2), n.frames(camera, live=True)
    graph = Graph(n.write(sink.factory, source), n.write_jsonl(tmp_path / "out.jsonl", {"number": source}))
    with graph.run("cpu") as run:
        delivered = [frame.index for frame in itertools.islice(run, 2)]
    sink.gate.set()
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert [json.loads(line)["index"] for line in lines][:2] == delivered


def test_a_slow_sink_writes_every_live_frame_that_was_delivered(monkeypatch):
    """The run's time for its sinks is over from the start, so only their progress keeps it waiting."""
    monkeypatch.setattr("aclflow.runtime.local._SINK_SECONDS", 0)
    monkeypatch.setattr(sink_stage, "_PATIENCE_SECONDS", PATIENCE)

    class Slow(Gated):
        def write(self, frame, *values):
            super().write(frame, *values)
            time.sleep(0.1 * self.gate.is_set())

    sink = Slow("write", free_writes=2)
    with Graph(n.write(sink.factory, n.frames(camera, live=True))).run("cpu") as run:
        delivered = [(frame.source, frame.index) for frame in itertools.islice(run, 4)]
        sink.gate.set()
    assert sink.written[:4] == delivered and sink.closed.is_set()


def test_no_live_frame_is_delivered_ahead_of_a_sink_that_has_yet_to_write_one():
    sink = Gated("write")
    with Graph(n.write(sink.factory, n.frames(camera, live=True))).run("cpu") as run:
        in_background(run.wait)
        until(lambda: run.stats().dropped > 20)
        assert run.stats().frames == 0
        sink.gate.set()
        until(lambda: run.stats().frames > 0)


SINKS = {
    "out.jsonl": lambda path, s: n.write_jsonl(path, {"picture": s}),
    "out.msgpack": lambda path, s: n.record(path, {"picture": s}),
    "out.mkv": lambda path, s: n.write_video(s, path),
}


@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize("name", SINKS)
def test_leaving_the_block_ends_a_run_that_writes_to_a_pipe_that_nobody_reads(
    name, is_open, fifo, quick_to_report, caplog
):
    def use():
        source = n.frames(noise((64, 96, 3), seed=seed) for seed in itertools.count())
        with Graph(SINKS[name](path, source)).run("cpu") as run:
            in_background(lambda: list(run))
            until(lambda: max(stage.stalled for stage in run.stats().stages.values()) > 0.3)

    with nothing_leaked():
        path = fifo(name)
        reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK) if is_open else None
        assert ends(in_background(use)) and "left unfinished" in caplog.text
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK) if reader is None else reader)


def test_a_pipe_gets_every_line_when_its_reader_comes_late(fifo, quick_to_report, caplog):
    path = fifo("out.jsonl")
    source = n.frames([np.full(100, number) for number in range(400)])
    with Graph(n.write_jsonl(path, {"numbers": source})).run("cpu") as run:
        loop = in_background(run.wait)
        until(lambda: "is stalled" in caplog.text)
        lines = path.read_text().splitlines()
        assert ends(loop)
    assert [json.loads(line)["numbers"] for line in lines] == [[number] * 100 for number in range(400)]


@pytest.mark.parametrize("is_read", [False, True])
def test_a_trace_waits_for_its_pipe_only_until_the_run_is_stopped(is_read, fifo, caplog):
    def use():
        with run:
            run.wait()

    path = fifo("trace.json")
    run = Graph(number=n.frames(range(3))).run("cpu", trace=path)
    thread = in_background(use)
    until(lambda: "trace= is stalled" in caplog.text)
    if is_read:
        assert json.loads(path.read_text())["traceEvents"]
    run.stop()
    assert ends(thread)
    os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))


SCRIPT = """
import logging, signal, sys
from aclflow import Graph, nodes as n
logging.basicConfig()
with Graph(n.write_jsonl("/dev/stdout", {"picture": n.pattern(width=64, height=48)})).run("cpu") as run:
    signal.signal(signal.SIGTERM, lambda *_: run.stop())
    run.wait()
"""


@pytest.mark.parametrize(
    ("front", "name", "status"),
    [
        ("script", "SIGTERM", 0),
        ("script", "SIGINT", -2),
        ("command", "SIGTERM", 0),
        ("command", "SIGINT", 130),
    ],
)
def test_one_signal_ends_a_process_whose_output_is_blocked(front, name, status, fifo, tmp_path):
    arguments = ["-c", SCRIPT]
    if front == "command":
        video = footage.make(tmp_path / "in.mp4")
        arguments = [
            "-m",
            "aclflow",
            "run",
            "motion",
            video,
            "--device",
            "cpu",
            "--results",
            fifo("out.jsonl"),
        ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *arguments], **pipes) as child:
        try:
            assert "is stalled" in child.stderr.readline()
            child.send_signal(signal.Signals[name])
            assert child.wait(PATIENCE) == status
        finally:
            child.kill()
