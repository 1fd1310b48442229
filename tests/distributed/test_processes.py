"""`processes=`, with real worker processes.

Starting one takes about a second, so each test checks several things. The graphs' functions are closures, since a
worker would import this module to find one at its top level.
"""

import asyncio
import atexit
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import urllib.request
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import onnx
import pytest

import aclflow
from aclflow import Graph, GraphError, Item, NodeError, Param, SinkError, SourceError, pipelines
from aclflow import nodes as n
from aclflow.runtime.stages import sink as sink_stage
from aclflow.system.cores import usable_cores
from tests.cli.test_command import aclflow as command
from tests.cli.test_command import lines_of
from tests.support import footage
from tests.support.cameras import wait_until
from tests.support.onnx_support import saved


def tiny(**options):
    return n.pattern(width=16, height=16, **options)


def camera():
    return tiny(live=True, pace=True, fps=100)


def pid_of(s):
    return n.map(lambda _: os.getpid(), s)


def is_running(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def by_source(frames):
    found = defaultdict(list)
    for frame in frames:
        found[frame.source].append(frame)
    return found


def until(run, condition):
    """Returns the frames up to the first that meets the condition."""
    frames = [next(run)]
    while not condition(frames[-1]):
        frames.append(next(run))
    return frames


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    def held():
        children, sockets = [], []
        for task in Path("/proc/self/task").iterdir():
            with suppress(OSError):  # The thread may have ended meanwhile.
                children += (task / "children").read_text().split()
        for each in Path("/proc/self/fd").iterdir():
            with suppress(OSError):
                sockets += [name] if (name := str(each.readlink())).startswith(("socket", "/memfd")) else []
        return {*children, *sockets, *(t for t in threading.enumerate() if "worker" in t.name)}

    before = held()
    yield
    assert held() <= before


def test_results_and_files_equal_those_of_one_process(tmp_path):
    class Box:  # It exists only in this process.
        def __init__(self, value):
            self.value = value

    @aclflow.kernel
    def inverted(pixel):
        return 255 - pixel

    videos = [footage.make(tmp_path / f"{name}.mp4", range(9 * name, 9 * name + 12)) for name in range(5)]
    items = [Item(footage.numbered(number, 160, 200), tag={"n": number}) for number in range(12)]
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[2] x) => (float[2] y) <float[2] w = {2, 3}> { y = Mul(x, w) }'
    )

    def run(folder, **options):
        folder.mkdir()
        made, written, lock = [], [], threading.Lock()

        class Own(aclflow.Sink):
            def __init__(self):
                made.append(os.getpid())

            def write(self, frame, picture):
                with lock:  # A lock cannot be pickled, and need not be.
                    written.append(
                        (frame.source, frame.index, None if picture is None else picture.tobytes())
                    )

            def close(self):
                made.append("closed")

        s = n.merge({path.name: n.video(path) for path in videos} | {"items": n.frames(items)})
        motion = pipelines.motion(s, min_area=4)
        sparse = n.every(inverted(s), 3)
        graph = Graph(
            n.write_jsonl(folder / "all.jsonl", {"boxes": motion["boxes"], "picture": s}, images=False),
            n.record(folder / "all.msgpack", {"sparse": sparse}),
            n.write_video(s, folder / "{source}.mkv"),
            n.write(Own, sparse),
            **motion,
            sparse=sparse,
            tracks=n.track(motion["boxes"]),
            net=n.onnx(saved(model, folder), n.map(lambda picture: picture[0, :2, 0].astype("f4"), s))[0],
            box=n.map(lambda picture: Box(int(picture.sum())), n.every(s, 12)),
        )
        with graph.run("cpu", **options) as running:
            frames = []
            for frame in running:
                assert frame["sparse"] is None or (frame.source, frame.index) in [
                    each[:2] for each in written
                ]
                frames.append(frame)
        assert made == [os.getpid(), "closed"]
        assert all(frame["video"].flags.writeable for frame in frames)
        with Graph(sparse=n.replay(folder / "all.msgpack")["sparse"]).run("cpu") as replayed:
            recorded = sorted((f.source, f.index, f["sparse"].tobytes()) for f in replayed)
        for frame in frames:
            assert frame["box"] is None or type(frame["box"]) is Box
            frame._results["box"] = frame["box"] and frame["box"].value
        results = {
            name: [(f.to_dict(images=False), f.tag, f["video"].tobytes()) for f in each]
            for name, each in by_source(frames).items()
        }
        lines = sorted(lines_of(folder / "all.jsonl"), key=lambda line: line["source"])
        encoded = {path.name: footage.numbers_in(path) for path in folder.glob("*.mkv")}
        stats = running.stats()
        counts = {name: (each.frames, each.state) for name, each in stats.sources.items()}
        return results, lines, recorded, sorted(written), encoded, counts, list(stats.stages), stats.frames

    expected = run(tmp_path / "one")
    assert len(expected[1]) == 72 and len(expected[4]) == 6
    assert run(tmp_path / "two", processes=2) == expected


def test_params_sources_and_observers(tmp_path, caplog):
    level, trace = Param(1, name="level"), tmp_path / "trace.json"
    s = n.merge({"a": camera()})

    def describe(_, value):
        logging.getLogger("mine").info("level %s", value)
        return value, level.value, usable_cores()

    graph = Graph(seen=n.map(describe, s, level), video=n.add(s, level))
    caplog.set_level(logging.INFO, "mine")
    run = graph.run("cpu", processes=2, trace=trace, preview=0, memory_limit=1 << 24)
    run.set({level: 2})
    with run:
        assert next(run)["seen"] == (2, 1, usable_cores()) and run.placement() == {"a": "worker 1/cpu"}
        run.add_source("rtsp://user:secret@gate/b", camera())
        run.set({"level": 3}, "rtsp://user:secret@gate/b")
        first = until(run, lambda frame: frame.source != "a")[-1]
        assert first["seen"] == (3, 1, -(-usable_cores() // 2)) and "secret" not in first.source
        assert run.placement() == {"a": "worker 1/cpu", first.source: "worker 2/cpu"}
        level.value = 4
        for name in "a", first.source:
            until(run, lambda frame, name=name: frame.source == name and frame["seen"][:2] == (4, 4))
        with pytest.raises(GraphError, match="no source is named 'c'"):
            run.set({level: 5}, "c")
        assert run.plan().sources == ("a", first.source) and run.plan().results == ("seen", "video")
        assert "launch" in run.explain() and "no generated source" in run.explain(kernels=True)
        assert list(run.stats().devices) == ["worker 1/cpu", "worker 2/cpu"]
        with urllib.request.urlopen(run.preview_url + "metrics") as page:
            assert "worker 2/cpu" in page.read().decode()
        while not (found := run._executor.pictures({"a": None}, 16)):
            next(run)
        assert found["a"].jpeg[:2] == b"\xff\xd8"
        run.remove_source("a")
        assert list(run.stats().sources) == [first.source]
        threading.Thread(target=run.stop).start()
        run.wait()
    assert ("mine", logging.INFO, "level 3") in caplog.record_tuples
    events = json.loads(trace.read_text())["traceEvents"]
    groups = {event["args"]["name"] for event in events if event["name"] == "process_name"}
    assert {"worker 1: host", "worker 2: host"} <= groups


def test_a_crashed_workers_sources_go_on(tmp_path, caplog):
    footage.make(tmp_path / "long.mp4", range(150))
    sources = {"file": n.video(tmp_path / "long.mp4"), "other": camera(), "camera": camera()}
    s = n.merge(sources)
    number = n.map(
        lambda picture: sum(int(picture[12, 8 * b + 4, 1] > 128) << b for b in range(picture.shape[1] // 8)),
        s,
    )
    graph = Graph(n.write_jsonl(tmp_path / "r.jsonl", {"number": number}), number=number, pid=pid_of(s))
    with graph.run("cpu", processes=2) as run:
        assert run.placement() == {"file": "worker 1/cpu", "other": "worker 2/cpu", "camera": "worker 1/cpu"}
        frames = until(run, lambda frame: frame.source == "camera")
        os.kill(frames[-1]["pid"], signal.SIGKILL)
        frames += until(run, lambda frame: frame.source == "camera" and frame.discontinuity)
        while run.stats().sources["file"].frames < 150:
            frames.append(next(run))
    found = by_source(frames)
    assert [(f.index, f["number"]) for f in found["file"]] == [(index, index) for index in range(150)]
    assert [line["number"] for line in lines_of(tmp_path / "r.jsonl") if line["source"] == "file"] == [
        *range(150)
    ]
    assert {name: sum(f.discontinuity for f in each) for name, each in found.items()} == {
        "file": 1,
        "camera": 1,
        "other": 0,
    }
    assert [f.index for f in found["camera"]] == sorted({f.index for f in found["camera"]})
    assert len({f["pid"] for f in found["other"]}) == 1 and run.stats().sources["camera"].reconnects == 1
    assert "worker 1/cpu was killed by SIGKILL" in caplog.text
    assert not any(is_running(frame["pid"]) for frame in frames)


def test_a_source_that_keeps_killing_its_worker_fails_alone(monkeypatch):
    monkeypatch.setattr("aclflow.distributed.coordinator._MOST_LOSSES", 3)
    s = n.merge({"bad": n.frames([0, -1]), "good": n.frames(range(100))})
    frames = []
    graph = Graph(value=n.map(lambda value: os._exit(3) if value < 0 else value, s))
    with (
        pytest.raises(SourceError, match="'bad' gave no result while 3"),
        graph.run("cpu", processes=1) as run,
    ):
        frames += run
    assert [frame["value"] for frame in by_source(frames)["good"]] == list(range(100))


def test_a_camera_that_keeps_crashing_its_worker_is_separated_from_its_neighbour(caplog):
    graph = Graph(pid=pid_of(n.merge({"bad": camera(), "good": camera()})))
    with graph.run("cpu", processes=1) as run:
        crashed, pids = [], {}
        for _ in range(3):
            while len(pids) < 2 or set(pids.values()) & set(crashed):
                frame = next(run)
                pids[frame.source] = frame["pid"]
            crashed.append(pids["bad"])
            os.kill(pids["bad"], signal.SIGUSR1)  # This is fatal as SIGSEGV is, but leaves no core file.
        until(run, lambda frame: frame.source == "bad" and frame["pid"] not in crashed)
        assert run.placement() == {"bad": "worker 2/cpu", "good": "worker 1/cpu"}
        assert [run.stats().sources[name].reconnects for name in ("bad", "good")] == [3, 2]
    assert caplog.messages[-1] == "worker 2/cpu was killed by SIGUSR1; sources to resume: 'bad'"


@pytest.mark.parametrize("leaves_a_thread", [False, True])
def test_a_worker_exits_as_a_program_does_unless_a_thread_prevents_it(tmp_path, monkeypatch, leaves_a_thread):
    monkeypatch.setattr("aclflow.distributed.processes._EXIT_SECONDS", 0.1 if leaves_a_thread else 60.0)

    def note(_):
        sys.kept_open = (tmp_path / "notes.txt").open("w")
        sys.kept_open.write("buffered")
        atexit.register((tmp_path / "exited").touch)
        if leaves_a_thread:
            threading.Thread(target=threading.Event().wait, daemon=False).start()

    with Graph(value=n.map(note, n.merge({"a": n.frames([0])}))).run("cpu", processes=1) as run:
        run.wait()
    if not leaves_a_thread:
        assert (tmp_path / "notes.txt").read_text() == "buffered" and (tmp_path / "exited").exists()


def test_a_worker_that_holds_pythons_lock_is_not_replaced_and_does_not_delay_the_end(tmp_path, caplog):
    def hold(value):
        if value:
            import ctypes

            (tmp_path / "holding").touch()
            ctypes.PyDLL(None).pause()
        return os.getpid()

    s = n.merge({"busy": n.frames([0, 1]), "other": n.frames([0] * 1000, fps=200, pace=True)})
    with Graph(pid=n.map(hold, s)).run("cpu", processes=2) as run:
        wait_until((tmp_path / "holding").exists)
        until(run, lambda frame: frame.index == 100)
    assert not caplog.messages and run.stats().sources["busy"].reconnects == 0


def test_errors_reach_the_caller_as_in_one_process(tmp_path):
    class Refused(Exception):
        pass

    def fail(value):
        if value == 3:
            raise Refused(value)
        return value

    values = []
    graph = Graph(value=n.map(fail, n.merge({"a": n.frames(range(9))})))
    with (
        pytest.raises(
            NodeError, match=r"map \(.*test_processes.py:\d+\).*Refused.*for the source 'a'"
        ) as raised,
        graph.run("cpu", processes=2) as run,
    ):
        values += (frame["value"] for frame in run)
    assert values == [0, 1, 2] and isinstance(raised.value.__cause__, Refused)
    assert "raise Refused(value)" in raised.value.__cause__.__notes__[0]

    class Failing:
        def write(self, _, value):
            fail(value)

    values.clear()
    s = n.merge({"a": n.frames(range(9))})
    with (
        pytest.raises(SinkError, match="Refused"),
        Graph(n.write(Failing, s), value=s).run("cpu", processes=2) as run,
    ):
        values += (frame["value"] for frame in run)
    assert values == [0, 1, 2]


@pytest.mark.parametrize(
    ("source", "device", "kind", "words"),
    [
        (
            lambda: n.map(lambda _: threading.Lock(), n.merge({"a": tiny()})),
            "cpu",
            NodeError,
            "cannot be sent to the caller",
        ),
        (lambda: n.merge({"a": tiny()}), "cpu:7", aclflow.DeviceError, "there is no device 'cpu:7'"),
    ],
)
def test_what_only_a_worker_can_find_is_an_error(source, device, kind, words):
    with pytest.raises(kind, match=words), Graph(value=source()).run(device, processes=2) as run:
        next(run)


def test_a_blocked_sink_holds_back_only_its_sources_and_is_left_behind(monkeypatch, caplog):
    for name in "_STALL_SECONDS", "_WARNING_SECONDS":
        monkeypatch.setattr(sink_stage, name, 0.05)
    released = threading.Event()

    class Blocked:
        def write(self, *_):
            released.wait()

    s = n.merge({"feeds": n.frames([1] * 10_000), "free": n.frames([0] * 10_000)})
    try:
        with Graph(n.write(Blocked, n.when(s, s)), value=s).run("cpu", processes=1) as run:
            assert {frame.source for frame in until(run, lambda frame: frame.index == 1000)} == {"free"}
            wait_until(lambda: "is stalled" in caplog.text)
            [stage] = [each for each in run.stats().stages.values() if each.stalled]
            assert 0 < stage.queued < 200
    finally:
        released.set()
    assert "left unfinished" in caplog.text


async def test_synced_files_and_a_missing_one_under_trio(tmp_path):
    def pair(name):
        return n.sync(*(n.video(footage.make(tmp_path / f"{name}{k}.mp4", range(k, k + 8))) for k in (0, 50)))

    gone = n.sync(n.video(tmp_path / "gone.mp4"), tiny(count=1))
    left, right = n.merge({"a": pair("a"), "gone": gone, "b": pair("b")})
    frames = []
    with pytest.raises(SourceError, match=r"gone\.mp4"):
        async with Graph(left=left, right=right).run("cpu", processes=2) as run:
            frames += [await anext(run) for _ in range(16)]
            await run.wait()
    for each in by_source(frames).values():
        assert [(footage.number_of(f["left"]), footage.number_of(f["right"])) for f in each] == [
            (k, k + 50) for k in range(8)
        ]
    stats = run.stats().sources
    assert (stats["a"].frames, stats["a/a50.mp4"].frames, stats["gone"].state) == (8, 8, "failed")


def test_async_functions_run_on_asyncio_if_the_caller_does():
    async def double(value):
        await asyncio.sleep(0)
        return 2 * value

    async def main():
        graph = Graph(value=n.map(double, n.merge({"a": n.frames(range(4))})))
        async with graph.run("cpu", processes=4) as run:
            return [frame["value"] async for frame in run], list(run.stats().devices)

    assert asyncio.run(main()) == ([0, 2, 4, 6], ["worker 1/cpu"])


def test_a_run_that_is_stopped_before_it_is_entered_ends_with_no_frame():
    run = Graph(value=n.merge({"a": tiny()})).run("cpu", processes=2)
    run.stop()
    with run:
        assert (list(run), run.stats().frames) == ([], 0)


def test_a_graph_without_a_merge_runs_in_this_process():
    with Graph(pid=pid_of(n.frames(each for each in [1]))).run("cpu", processes=4) as run:
        assert [frame["pid"] for frame in run] == [os.getpid()]


def locking(s):
    lock = threading.Lock()
    return n.map(lambda value: lock and value, s)


@pytest.mark.parametrize(
    ("build", "count", "words"),
    [
        (lambda: n.merge({"a": tiny()}), 0, "processes=0 is not valid"),
        (lambda: n.merge({"a": tiny()}), 257, "processes=257 is not valid"),
        (lambda: n.merge({"a": tiny()}), True, "processes=True is not valid"),
        (lambda: n.merge({"a": n.frames(each for each in [])}), 2, "the source 'a' cannot be sent"),
        (lambda: n.merge({"a": n.video("-")}), 2, "standard input belongs to this process"),
        (
            lambda: n.merge({"a": n.receive("tcp://127.0.0.1:0", listen=True)["a"]}),
            2,
            "belongs to this process",
        ),
        (
            lambda: n.add(locking(n.merge({"a": tiny()})), 1),
            2,
            r"^map \(.*test_processes.py:\d+\) cannot be sent.*lock",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_any_process_starts(build, count, words):
    with pytest.raises(GraphError, match=words):
        Graph(value=build()).run("cpu", processes=count)


SCRIPT = """
import os, sys, time, numpy as np, aclflow, beside
from aclflow import Graph, backend, nodes as n
from aclflow.devices.cpu import NumpyBackend

print("main", flush=True)

class Own(NumpyBackend):
    name = "own"

backend.add_backend(Own())

@aclflow.register("add", "own")
def add(call):
    return lambda *_: np.full(call.outputs[0].shape, beside.VALUE, "uint8")

def describe(picture):
    return os.getpid(), int(picture.max())

s = n.merge({name: n.pattern(width=200, height=200, live=True, pace=True) for name in "ab"})
graph = Graph(n.write_video(s, "{source}.mp4"), seen=n.map(describe, n.add(s, 1)), video=s)
with graph.run("own", processes=2) as run:
    seen = set()
    while len(seen) < 2:
        seen.add(next(run)["seen"])
    print(*sum(seen, ()), flush=True)
    run.wait()
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_script_needs_no_guard_and_its_workers_end_with_it(tmp_path, ending):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/beside.py").write_text("VALUE = 42")
    (tmp_path / "code/script.py").write_text(SCRIPT)
    options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "code/script.py"], start_new_session=True, **options) as script:
        try:
            assert script.stdout.readline() == "main\n"
            first, value, second, _ = map(int, script.stdout.readline().split() or [script.stderr.read()])
        finally:
            os.killpg(script.pid, ending)  # A terminal signals the whole group.
        printed, errors = script.communicate()
    assert (value, printed, errors.count("Traceback")) == (42, "", ending == signal.SIGINT)
    wait_until(lambda: not (is_running(first) or is_running(second)))
    if ending == signal.SIGINT:
        assert all(footage.played(tmp_path / f"{name}.mp4") for name in "ab")


def test_the_command_shares_many_files_among_processes(tmp_path):
    content = footage.make(tmp_path / "0.mp4", range(3)).read_bytes()
    for number in range(1, 120):
        (tmp_path / f"{number}.mp4").write_bytes(content)
    words = ["run", "motion", *(f"{number}.mp4" for number in range(120)), "--device", "cpu"]
    ended = command(*words, "--processes", 2, "--results", "r.jsonl", cwd=tmp_path)
    assert (ended.returncode, ended.stderr) == (0, "")
    assert "360 frames in" in ended.stdout and "worker 1/cpu, worker 2/cpu" in ended.stdout
    lines = sorted((line["source"], line["index"]) for line in lines_of(tmp_path / "r.jsonl"))
    assert lines == sorted((f"{number}.mp4", index) for number in range(120) for index in range(3))
