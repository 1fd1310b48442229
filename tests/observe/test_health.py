"""A run's statistics show work in progress, silence and recent latency, and its condition follows from them."""

import itertools
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import onnxruntime
import pytest
import trio

import aclflow
from aclflow import Graph
from aclflow import nodes as n
from aclflow.distributed.totals import Totals, aged, aged_source
from aclflow.graph.cadence import Cadence
from aclflow.graph.protocols import DecoderUse
from aclflow.observe.latencies import Latencies, percentiles
from aclflow.observe.page.health import health, run_condition, source_condition
from aclflow.observe.stats import RecordingStats, SourceStats, StageStats, Stats, latency_of
from aclflow.plans.planner import Planner
from aclflow.runtime import records
from aclflow.runtime.stages.device import DeviceStage
from tests.support.onnx_support import saved

IMAGE = np.zeros((8, 8, 3), np.uint8)
RED = 'stroke="#ef4444"'
CAMERA = SourceStats(10, 0, None, "running", None, 0, 0, 10.0, live=True)


@pytest.fixture
def skip(monkeypatch):
    """Gives a function that moves the performance counter forward."""
    real, skipped = time.perf_counter, []
    monkeypatch.setattr(time, "perf_counter", lambda: real() + sum(skipped))
    return skipped.append


def stats_when(run, is_wanted):
    deadline = time.monotonic() + 60
    while not is_wanted(stats := run.stats()):
        assert time.monotonic() < deadline, stats
        time.sleep(0.005)
    return stats


def record(sources=(CAMERA,), **stages):
    return Stats(10, 0, 5.0, latency_of([]), dict(zip("abcd", sources, strict=False)), stages, {})


def state_of(stats, name=None):
    return source_condition(stats.sources[name or next(iter(stats.sources))], stats).state


def camera(is_on=lambda: True):
    def frames():
        while True:
            time.sleep(0.005)
            if is_on():
                yield IMAGE
            else:
                return

    return n.frames(frames(), live=True)


class Gate:
    """A function that blocks until it is let through."""

    def __init__(self):
        self.entered, self.permits, self.is_open = threading.Semaphore(0), threading.Semaphore(0), False

    def __call__(self, value, *_):
        if not self.is_open:
            self.entered.release()
            self.permits.acquire()
        return value

    write = __call__

    def wait(self):
        assert self.entered.acquire(timeout=60)

    def open(self):
        self.is_open = True
        self.permits.release(100)


@contextmanager
def consumed(graph, gate, device="cpu", **options):
    with graph.run(device, **options) as run:
        consumer = threading.Thread(target=lambda: [None for _ in run])
        consumer.start()
        try:
            yield run
        finally:
            gate.open()
            run.stop()
            consumer.join()


def awaited(gate):
    async def call(image):
        return await trio.to_thread.run_sync(gate, image)

    return call


STAGES = {
    "plain": lambda gate, s: Graph(out=n.map(gate, s)),
    "workers": lambda gate, s: Graph(out=n.map(gate, s, workers=3)),
    "batch": lambda gate, s: Graph(out=n.map(gate, s, batch=4)),
    "async": lambda gate, s: Graph(out=n.map(awaited(gate), s)),
    "sink": lambda gate, s: Graph(n.write(lambda: gate, s)),
}


@pytest.mark.parametrize("kind", STAGES)
def test_a_call_that_hangs_is_busy_then_slow_and_fails_the_check_after_30_s(kind, skip):
    gate = Gate()
    with consumed(STAGES[kind](gate, camera()), gate) as run:
        gate.wait()
        before = run.stats()
        [name] = before.stages
        skip(5)
        slow = stats_when(run, lambda stats: not stats.unresponsive and state_of(stats) == "slow")
        skip(30)
        stuck = stats_when(run, lambda stats: not stats.unresponsive)
        drawing = run.plan().svg(slow, since=before)
        gate.open()
        after = stats_when(run, lambda stats: run_condition(stats).state == "live")
    assert slow.stages[name].running >= 5 and slow.stages[name].busy - before.stages[name].busy >= 5
    assert "busy 100%" in drawing and RED in drawing and aclflow.bottleneck(slow, before).stage == name
    [source] = slow.sources.values()
    assert source.held >= 5 and name in source_condition(source, slow).words
    assert (health(slow)[0], health(slow)[1]["status"]) == (200, "ok")
    assert (health(stuck)[0], health(stuck)[1]["status"]) == (503, "stalled" if kind == "sink" else "stuck")
    assert state_of(stuck) == "stuck" and name not in str(health(stuck))
    assert after.stages[name].busy >= stuck.stages[name].busy


@pytest.mark.parametrize("kind", ["plain", "sink"])
def test_a_camera_stays_slow_between_slow_frames(kind, skip):
    gate = Gate()
    with consumed(STAGES[kind](gate, camera()), gate, depth=1) as run:
        gate.wait()
        for frames in range(1, 4):
            skip(5)
            gate.permits.release()
            gate.wait()
            stats = stats_when(
                run, lambda s, k=frames: s.frames >= k and not s.unresponsive and state_of(s) != "silent"
            )
            assert (state_of(stats), health(stats)[0]) == ("slow", 200)


def test_cameras_that_cannot_enter_a_full_graph_are_stuck_too(skip):
    gate = Gate()
    with consumed(Graph(out=n.map(gate, n.merge({name: camera() for name in "abc"}))), gate, depth=1) as run:
        gate.wait()
        stats_when(run, lambda stats: all(each.dropped for each in stats.sources.values()))
        skip(31)
        stats = stats_when(run, lambda stats: not stats.unresponsive)
    assert [state_of(stats, name) for name in "abc"] == ["stuck"] * 3


def test_a_caller_that_takes_no_results_is_named(skip):
    with Graph(out=n.map(np.copy, camera())).run("cpu", depth=1) as run:
        stats_when(run, lambda stats: stats.dropped and stats.latency.frames)
        skip(1000)
        stats = stats_when(run, lambda stats: not stats.unresponsive and state_of(stats) == "slow")
    assert "the program" in run_condition(stats).words and health(stats)[0] == 200


def test_a_blocked_scheduler_shows_and_is_not_taken_for_a_silent_camera(skip):
    async def blocks(image):  # With no loop of the caller's, it runs on the scheduler's.
        return gate(image)

    gate = Gate()
    with consumed(Graph(out=n.map(blocks, camera())), gate) as run:
        gate.wait()
        skip(5)
        slow = run.stats()
        skip(26)
        stats = stats_when(run, lambda stats: not any(each.silent for each in stats.sources.values()))
    assert (state_of(slow), health(slow)[0]) == ("slow", 200) and "map(blocks)" in run_condition(stats).words
    assert stats.unresponsive >= 30 and max(each.running for each in stats.stages.values()) >= 31
    assert (state_of(stats), health(stats)[0]) == ("stuck", 503)


def test_compiling_is_not_a_call_and_stays_healthy(skip, monkeypatch):
    gate, pixels = Gate(), Planner.pixels
    monkeypatch.setattr(Planner, "pixels", lambda self, specs: pixels(self, gate(specs)))
    with consumed(Graph(out=n.add(camera(), 1)), gate) as run:
        gate.wait()
        skip(100)
        stats = stats_when(run, lambda stats: not stats.unresponsive and state_of(stats) != "silent")
        drawing = run.plan().svg(stats)
        gate.open()
        after = stats_when(run, lambda stats: stats.frames and run_condition(stats).state == "live")
    [stage], [compiled] = stats.stages.values(), after.stages.values()
    assert (stage.compiling, stage.running, compiled.compiling) == (True, 0, False)
    assert (state_of(stats), run_condition(stats).state, health(stats)[0]) == ("compiling", "compiling", 200)
    assert RED not in drawing and "compiling" in aclflow.bottleneck(stats).words


def test_the_wait_for_the_compiler_is_not_blamed_on_the_next_stage(skip, monkeypatch):
    compiler, gate, pixels = Gate(), Gate(), Planner.pixels
    monkeypatch.setattr(Planner, "pixels", lambda self, specs: pixels(self, compiler(specs)))
    with consumed(Graph(out=n.map(gate, n.add(camera(), 1))), gate) as run:
        compiler.wait()
        skip(1000)
        compiler.open()
        gate.wait()
        stats = stats_when(run, lambda stats: not any(each.compiling for each in stats.stages.values()))
    [source] = stats.sources.values()
    assert 0 < source.held < 1000


def test_a_model_that_hangs_in_onnx_runtime_fails_the_check(skip, monkeypatch, tmp_path):
    gate, call = Gate(), onnxruntime.InferenceSession.run
    model = saved("same (uint8[8, 8, 3] x) => (uint8[8, 8, 3] y) { y = Identity(x) }", tmp_path)
    graph = Graph(out=n.onnx(model, camera(), providers="CPUExecutionProvider")[0])
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda self, *args: call(gate(self), *args))
    with consumed(graph, gate) as run:
        gate.wait()
        skip(31)
        stats = stats_when(run, lambda stats: not stats.unresponsive)
    assert (state_of(stats), health(stats)[0]) == ("stuck", 503) and "onnx" in run_condition(stats).words


def test_a_device_call_that_hangs_is_running(skip, monkeypatch):
    held, wait_for = [], DeviceStage._wait_for
    monkeypatch.setattr(DeviceStage, "_wait_for", lambda self, submission: held.append((self, submission)))
    with consumed(Graph(out=n.add(camera(), 1)), Gate()) as run:
        stats_when(run, lambda _: held)
        skip(31)
        stats = stats_when(run, lambda stats: not stats.unresponsive)
        monkeypatch.setattr(DeviceStage, "_wait_for", wait_for)
    assert (state_of(stats), health(stats)[0]) == ("stuck", 503)


def test_a_camera_that_stops_is_silent_and_has_no_rate(skip):
    gate, count = Gate(), itertools.count()
    with consumed(Graph(out=camera(lambda: next(count) < 5 or gate(False))), gate) as run:
        gate.wait()
        skip(run.stats().sources.popitem()[1].patience + 0.1)
        stats = stats_when(run, lambda stats: state_of(stats) == "silent" and not stats.unresponsive)
        drawing = run.plan().svg(stats, since=stats)
    [source] = stats.sources.values()
    assert (source.state, source.rate, run_condition(stats).state) == ("running", 0, "silent")
    assert RED in drawing


def test_a_source_that_is_held_back_and_an_idle_submit_are_not_silent(skip):
    held_back, served = Graph(out=n.frames(itertools.repeat(IMAGE))), Graph(out=n.add(n.input("image"), 1))
    with held_back.run("cpu") as first, served.run("cpu") as second:
        stats_when(second, lambda stats: run_condition(stats).state == "live")
        second.submit(image=IMAGE)
        stats_when(first, lambda stats: stats.latency.frames)
        skip(1000)
        for run in first, second:
            stats = stats_when(run, lambda s: not (s.unresponsive or s.sources.popitem()[1].silent))
            assert health(stats)[0] == 200
        assert run_condition(second.stats()).state == "live"


def source_with(arrivals):
    queue = records.SourceQueue(records.ReadCredit(), True, None)
    source = records.SourceState("a", records.SourceEntry(None), records.SourceStatus(), queue, None, None)
    source.status.report("running")
    for each in arrivals:
        source.arrivals.append(each)
        source.cadence.mark(each)
    return source


def stats_at(source, now):
    return source.stats(now, records.Wait(0.0, 0.0, None), 0.0)


def is_silent(source, now):
    return state_of(record([stats_at(source, now)])) == "silent"


@pytest.mark.parametrize("interval", [0.04, 1, 2, 5, 10])
def test_a_camera_is_silent_only_once_its_next_frame_is_overdue(interval):
    for frames in range(1, 6):
        times = [100 + interval * k for k in range(frames)]
        assert not is_silent(source_with(times), times[-1] + 1.1 * interval)
    assert stats_at(source_with(times), times[-1] + interval / 100).rate == pytest.approx(
        1 / interval, rel=0.02
    )
    assert is_silent(source_with(times), times[-1] + max(2, 1.8 * interval))


def test_one_outage_does_not_make_long_silences_usual():
    times = [*np.arange(100, 110, 0.1), *np.arange(130, 131, 0.1)]
    assert is_silent(source_with(times), 133)


def test_a_camera_that_leaves_frames_out_is_judged_by_its_packets():
    source, packets = source_with([100, 110, 120]), Cadence()
    source.status.decoder = DecoderUse("unused", longest_gap=30, packets=packets)
    for each in np.arange(100, 123, 0.1):
        packets.mark(each)
    assert not is_silent(source, 124) and is_silent(source, 125)
    for each in np.arange(123, 160, 0.1):
        packets.mark(each)
    assert not is_silent(source, 149) and is_silent(source, 151)


def test_a_camera_is_down_since_its_last_frame_however_often_it_is_tried(monkeypatch):
    source, now = source_with([99.9, 100]), 110
    monkeypatch.setattr(time, "perf_counter", lambda: now)
    monkeypatch.setattr(time, "time", lambda: 5000 + now)
    for now, state in (110, "reconnecting"), (120, "reconnecting"), (130, "failed"):
        source.status.report(state, "refused")
        assert (stats_at(source, now).since, stats_at(source, now).rate) == (5100, 0)


def test_a_live_run_that_keeps_up_has_no_ring_and_a_file_no_red_one():
    with Graph(out=n.map(np.copy, n.frames([IMAGE]))).run("cpu") as run:
        run.wait()
        plan, [name] = run.plan(), run.stats().stages
    for busy in 1.0, 4.9:
        live = record(**{name: StageStats("host", 10, busy, 5 - busy)})
        assert "keeps up" in aclflow.bottleneck(live).words and "box bottleneck" not in plan.svg(live)
        drawing = plan.svg(replace(live, sources={"a": replace(CAMERA, live=False)}))
        assert "box bottleneck" in drawing and RED not in drawing
    assert RED in plan.svg(replace(live, dropped=10))
    compiling = replace(record(**{name: StageStats("host", 0, 0, 0, compiling=True)}), frames=0, elapsed=0)
    assert RED not in plan.svg(replace(live, dropped=10), since=compiling)
    assert RED in plan.svg(replace(live, sources={"a": replace(CAMERA, state="reconnecting")}))


def test_conditions_of_runs_with_several_sources():
    down, waiting = replace(CAMERA, state="reconnecting", error="refused"), replace(CAMERA, state="waiting")
    paused = replace(CAMERA, recordings={"clips": RecordingStats("paused", "the disk is full", 0, 1)})
    cases = [
        ([CAMERA, waiting], "live", "good", 200),
        ([CAMERA, down], "degraded", "warning", 200),
        ([paused], "degraded", "warning", 200),
        ([down, replace(CAMERA, state="failed")], "down", "bad", 503),
        ([replace(CAMERA, state="connecting")], "connecting", "idle", 200),
        ([replace(CAMERA, state="ended")], "ended", "idle", 200),
        ([], "idle", "idle", 200),
    ]
    for sources, *expected in cases:
        assert [*run_condition(record(sources))[:2], health(record(sources))[0]] == expected
    assert source_condition(paused, record([paused]))[1:] == (
        "warning",
        "Its recording is paused: the disk is full.",
    )


def test_a_stage_is_named_by_its_function():
    class Finder:
        def __call__(self, image):
            return image

        def write(self, *_):
            pass

    def find_faces(image, key=None):
        return image

    functions = find_faces, partial(find_faces, key="secret"), lambda image: image, Finder(), Finder().write
    frames = n.frames([IMAGE])
    results = {f"r{k}": n.map(each, frames) for k, each in enumerate(functions)}
    with Graph(n.write(Finder, frames), kept=n.stateful(Finder, frames), **results).run("cpu") as run:
        names = [name.partition(": ")[2] for name in run.stats().stages]
        assert len(set(run.stats().stages)) == 7 and "map(find_faces)" in run.plan().svg()
    maps = [f"map({each})" for each in ("find_faces", "find_faces", "lambda", "Finder", "Finder.write")]
    assert sorted(names) == sorted([*maps, "write(Finder)", "stateful(Finder)"])


def test_latency_covers_the_last_minute_in_bounded_memory():
    latencies, rng = Latencies(0.0), np.random.default_rng(0)
    quick, slow = rng.uniform(0.02, 0.04, (100, 500)), rng.uniform(0.5, 0.9, (65, 20))
    for second, values in enumerate([*quick, *slow]):
        latencies.tick(float(second))
        for each in values.tolist():
            latencies.add(each)
    recent, histogram = latencies.read(165.0)
    found = percentiles([recent])
    assert (found.frames, found.max, histogram.frames) == (1200, slow[5:].max(), quick.size + slow.size)
    assert [found.p50, found.p90, found.p99] == pytest.approx(np.percentile(slow[5:], [50, 90, 99]), rel=0.01)
    assert histogram.seconds == pytest.approx(quick.sum() + slow.sum())
    assert len(latencies._state.slices) <= 61 and len(recent) < 100
    assert percentiles([latencies.read(230.0)[0]]) == latency_of([]) and latencies.read(230.0)[1] == histogram


def test_the_latency_of_a_run_that_has_ended_stays(skip):
    with Graph(out=n.frames([IMAGE] * 3)).run("cpu") as run:
        run.wait()
    skip(1000)
    assert run.stats().latency.frames == 3 and run.stats().latency.p50 > 0


def worker_stats(seconds, **stages):
    latencies = Latencies(0.0)
    for each in seconds:
        latencies.add(each)
    recent, histogram = latencies.read(0.0)
    return replace(record([], **stages), latency_histogram=histogram, _recent_latencies=recent)


def test_the_latencies_of_workers_are_merged_and_outlast_a_lost_one():
    totals, workers = Totals(), {"0/cpu": worker_stats([0.01] * 95), "1/cpu": worker_stats([2.0] * 5)}
    for each in workers.values():
        totals.add(None, each, 2)
    latency = totals.stats(workers, 100, 1.0, {}, {}).latency
    assert (latency.p50, latency.p90, latency.p99, latency.frames) == (0.01, 0.01, 2.0, 100)
    assert totals.stats({}, 100, 1.0, {}, {}).latency_histogram.frames == 100


def test_the_report_of_a_frozen_worker_grows_old():
    totals, report = Totals(), worker_stats([0.01], f=StageStats("host", 1, 1.0, 1.0))
    totals.add(None, report, 1)
    found = []
    for age in 0.3, 2, 31, 61:
        stats = totals.stats({"0/cpu": aged(report, age)}, 1, 9.0, {"a": aged_source(CAMERA, age)}, {})
        found.append((state_of(stats), health(stats)[0], stats.sources["a"].rate, stats.latency.frames))
    assert found == [
        ("running", 200, 10, 1),
        ("silent", 200, 0, 1),
        ("stuck", 503, 0, 1),
        ("stuck", 503, 0, 0),
    ]
