"""Chrome traces, and ending a run from outside."""

import ast
import configparser
import itertools
import json
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict

import numpy as np
import pytest

import aclflow
from aclflow import Graph
from aclflow import nodes as n
from aclflow.backend import add_backend
from aclflow.devices import catalog
from aclflow.observe import trace
from tests.devices.test_backends import Outsider
from tests.support import device_stats, finish, noise, same
from tests.support.environment import ROOT, require

IMAGES = [noise((40, 64), seed=seed) for seed in range(6)]
SLACK = 50_000  # microseconds, for a reading of two clocks that a loaded machine interrupted


def spans_of(path):
    """Each span with the names of its group and lane, once it is checked that none overlap in a lane."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {(e["name"], e["pid"], e["tid"]): e["args"]["name"] for e in events if e["ph"] == "M"}
    groups = {pid: name for (kind, pid, _), name in names.items() if kind == "process_name"}
    spans, ends = sorted((e for e in events if e["ph"] == "X"), key=lambda e: e["ts"]), defaultdict(float)
    for span in spans:
        assert span["ts"] >= ends[span["tid"]]
        assert span["dur"] > 0
        span["end"] = ends[span["tid"]] = span["ts"] + span["dur"]
        span["group"], span["lane"] = groups[span["pid"]], names["thread_name", span["pid"], span["tid"]]
    return spans


def check_device(path, device, commands):
    frames, stats, _ = finish(Graph(out=n.add(n.frames(IMAGES), 1)), device, trace=path, depth=3)
    for frame, image in zip(frames, IMAGES, strict=True):
        same(frame["out"], np.minimum(image, 254) + 1)
    spans = spans_of(path)
    own = [span for span in spans if span["group"].startswith(next(iter(stats.devices)))]
    held = [span for span in spans if span["group"] == "stage 1: add"]
    held.sort(key=lambda span: span["args"]["frame"])
    assert [span["args"]["frame"] for span in held] == list(range(6))
    for stage in held:
        work = [span for span in own if span["args"] == stage["args"]]
        assert [span["name"] for span in work] == commands
        assert stage["ts"] - SLACK < work[0]["ts"] < work[-1]["end"] < stage["end"] + SLACK
    return own


def test_kernels_are_on_the_hosts_clock(device, tmp_path):
    shares = catalog.resolve(device).allocator().shares_memory
    check_device(tmp_path / "t.json", device, ["add"] if shares else ["upload", "add", "download"])


def test_transfers_are_in_their_queues_lane(driver, copying, tmp_path):
    own = check_device(tmp_path / "t.json", copying(driver), ["upload", "add", "download"])
    assert len({span["lane"] for span in own}) == {"cl": 3, "gles": 1}[driver]


def test_opengl_without_timers_says_that_it_used_fences(copying, monkeypatch, tmp_path):
    name = copying(require("gles"))
    monkeypatch.setattr(catalog.resolve(name), "_has_timer", False)
    assert "fences" in check_device(tmp_path / "t.json", name, ["upload", "add", "download"])[0]["group"]


def test_an_outside_device_needs_no_support_for_tracing(tmp_path):
    if "outsider" not in aclflow.available_devices():
        add_backend(Outsider())
    check_device(tmp_path / "t.json", "outsider", ["add"])


def test_tracing_changes_no_state_batch_or_allocation(tmp_path):
    frames = n.frames(IMAGES * 5)
    graph = Graph(moved=n.absdiff(frames, n.previous(frames)), net=n.nn.relu(n.to_tensor(frames)))
    plain, before, _ = finish(graph, depth=1)
    traced, after, _ = finish(graph, depth=1, trace=tmp_path / "t.json")
    batched = finish(graph, trace=tmp_path / "batched.json")[0]
    for one, *others in zip(plain, traced, batched, strict=True):
        for name, other in itertools.product(one, others):
            same(other[name], one[name])
    assert device_stats(after, "cpu").allocations == device_stats(before, "cpu").allocations
    kernels = Counter(s["name"] for s in spans_of(tmp_path / "t.json") if s["group"].startswith("cpu"))
    assert kernels.total() - kernels["upload"] == device_stats(after, "cpu").launches
    assert any("relu" in name for name in kernels)


def test_threads_that_work_at_once_overlap_in_lanes_of_their_own(tmp_path):
    both, name = threading.Barrier(2), 'a "b"\\ rtsp://me:secret@camera'
    met = n.map(lambda _: both.wait(60), n.merge({name: n.frames(IMAGES[:2])}), workers=2)
    finish(Graph(n.write_jsonl(tmp_path / "r.jsonl", {"met": met})), trace=tmp_path / "t.json")
    spans = [span for span in spans_of(tmp_path / "t.json") if span["group"] == "host"]
    first, second = (span for span in spans if span["name"] == "map" and "args" in span)
    assert first["lane"] != second["lane"]
    assert second["ts"] < first["end"]
    assert first["args"]["source"] == name.replace("secret", "***")
    assert sum(span["name"].startswith("read a") for span in spans) == 2
    assert sum(span["name"] == "write_jsonl" and "args" in span for span in spans) == 2
    assert "secret" not in (tmp_path / "t.json").read_text()


def test_only_the_latest_spans_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(trace, "KEPT_SPANS", 50)
    finish(Graph(size=n.map(len, n.frames(IMAGES * 20))), trace=tmp_path / "t.json")
    frames = [span.get("args", {}).get("frame", 100) for span in spans_of(tmp_path / "t.json")]
    assert (len(frames), max(frames)) == (50, 119)
    assert min(frames) >= 120 - 50  # if the reads ran far ahead, each frame has only its `map` among them


@pytest.mark.parametrize(("name", "why"), [("none/t.json", "there is no folder"), (".", "Is a directory")])
def test_a_trace_that_cannot_be_written_is_refused_before_the_run(tmp_path, name, why):
    with pytest.raises(aclflow.SinkError, match=why):
        Graph(a=n.frames(IMAGES)).run("cpu", trace=tmp_path / name).__enter__()


def test_an_interrupt_does_not_hide_a_file_that_was_not_finished(tmp_path, caplog):
    (path := tmp_path / "t.json").symlink_to("/dev/full")
    graph = Graph(a=n.frames(itertools.cycle(IMAGES)))
    with pytest.raises(SystemExit), graph.run("cpu", trace=path):
        sys.exit()
    assert "t.json" in caplog.text


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 0)])
def test_a_signal_finishes_the_trace_and_the_results(tmp_path, number, status):
    (tmp_path / "endless.py").write_text(
        "import itertools, numpy\nfrom aclflow import nodes as n\n"
        "def lit(_):\n    return {'lit': n.count_nonzero(_)}\n"
        "n.pattern = lambda **_: n.frames(itertools.repeat(numpy.eye(4, dtype='uint8')), pace=True, fps=300)"
    )
    words = "-m aclflow run endless.py:lit --device cpu --results r.jsonl --trace t.json"
    results, deadline = tmp_path / "r.jsonl", time.monotonic() + 120
    with subprocess.Popen(
        [sys.executable, *words.split()],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as process:
        while not (results.exists() and results.stat().st_size) and time.monotonic() < deadline:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
        process.send_signal(number)
        assert (process.communicate(timeout=120)[1], process.returncode) == (b"", status)
    assert {json.loads(line)["lit"] for line in results.read_text().splitlines()} == {4}
    assert "count_nonzero" in {span["name"] for span in spans_of(tmp_path / "t.json")}


async def test_stop_from_a_signal_handler_ends_the_loop_and_finishes_files(tmp_path):
    run = Graph(a=n.frames(itertools.cycle(IMAGES))).run("cpu", trace=tmp_path / "t.json")
    before = signal.signal(signal.SIGTERM, lambda *_: run.stop())
    try:
        async with run:
            async for frame in run:
                if frame.index == 3:
                    signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert frame.index >= 3
    assert spans_of(tmp_path / "t.json")


def test_stop_before_the_start_is_not_lost():
    run = Graph(a=n.frames(itertools.cycle(IMAGES))).run("cpu")
    run.stop()
    with run:
        assert len(list(itertools.islice(run, 100_000))) < 100_000


def test_the_systemd_unit_runs_a_command_that_exists():
    from typer.main import get_command

    from aclflow.cli import app

    unit = configparser.ConfigParser(interpolation=None)
    unit.read(ROOT / "examples" / "aclflow.service")
    _, name, *words = shlex.split(unit["Service"]["ExecStart"])
    assert get_command(app).commands[name].make_context(name, words).params["config"].name == "site.toml"


def test_the_library_speaks_only_through_logging():
    speakers = {
        path.relative_to(ROOT / "aclflow").as_posix()
        for path in (ROOT / "aclflow").rglob("*.py")
        if path.parent.name != "cli" and any(word in path.read_text() for word in (" print(", "warn("))
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("print", "warn", "warnings.warn")
    }
    assert speakers == {"devices/probe_process.py"}  # the answer of a child process
