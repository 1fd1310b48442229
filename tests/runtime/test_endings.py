"""Each kind of stage fails, and the process is signalled, exits or forks. One error is seen, and nothing is left."""

import asyncio
import itertools
import json
import signal
import subprocess
import sys
from dataclasses import replace

import av
import numpy as np
import pytest
import trio

from aclflow import DeviceError, Error, Graph, GraphError, NodeError, SinkError, SourceError
from aclflow import nodes as n
from aclflow.ir.operations import Fallback
from tests.support.cameras import wait_until
from tests.support.faults import flaky_devices, nothing_leaked
from tests.support.footage import make

IMAGE = np.ones((130, 140), "uint8")


def raising_on(count, function=lambda value: value):
    calls = itertools.count()

    def call(*values):
        if next(calls) >= count:
            raise OSError("the third time")
        return function(*values)

    return call


def with_operation(stream, **changes):
    node = getattr(stream, "_port", [stream])[0]
    node.operation = replace(node.operation, **changes)
    return stream


def failing_sink(sink):
    """The sink's own writer, which fails on its third frame."""

    def open_writer(*file, real=sink.operation.factory):
        writer = real(*file)
        writer.write = raising_on(2, writer.write)
        return writer

    return with_operation(sink, factory=open_writer)


def failing_graph(kind, folder, device):
    source = n.frames(map(raising_on(2 if kind == "source" else 99), [IMAGE] * 30))
    brighter, fail = n.add(source, 1), raising_on(2)
    tensor = n.nn.relu(n.to_tensor(source))

    async def fail_later(image):
        return fail(image)

    match kind:
        case "source":
            return Graph(out=brighter)
        case "map" | "async map":
            return Graph(out=n.add(n.map(fail if kind == "map" else fail_later, brighter), 1))
        case "stateful":
            return Graph(out=n.stateful(lambda: fail, brighter))
        case "decision":
            wrong = iter([True, True, *[IMAGE] * 28])
            return Graph(out=n.when(n.map(lambda _: next(wrong), source), brighter))
        case "device":
            device.break_at("run", 2)
            return Graph(out=brighter)
        case "network":
            device.break_at("run", 2)
            return Graph(out=n.nn.relu(n.frames([np.ones((1, 2, 4, 4), "float32")] * 30)))
        case "fallback":
            other = Fallback("another", lambda _: lambda array: [fail(array)], lambda: None, missing=["it"])
            return Graph(out=with_operation(tensor, fallback=other))
        case "write_clips":
            video = n.video(make(folder / "source.mp4"))
            sink = n.write_clips(video, n.source(video), folder / "a.mkv")
        case "write_video":
            sink = n.write_video(brighter, folder / "a.mp4")
        case "send":
            sink = n.send(f"unix://{folder}/s", {"a": brighter}, listen=True, on_full="drop")
        case _:
            sink = getattr(n, kind)(folder / "a", {"a": n.count_nonzero(brighter)})
    return Graph(failing_sink(sink))


@pytest.mark.parametrize("library", [None, trio, asyncio])
@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("source", SourceError),
        *((kind, NodeError) for kind in ("map", "async map", "stateful")),
        *((kind, GraphError) for kind in ("decision", "fallback")),
        *((kind, DeviceError) for kind in ("device", "network")),
        *((kind, SinkError) for kind in ("write_video", "write_clips", "write_jsonl", "record", "send")),
    ],
)
def test_an_error_in_each_kind_of_stage(tmp_path_factory, caplog, kind, expected, library):
    indices = []

    async def consume(run):
        async with run:
            async for frame in run:
                indices.append(frame.index)

    def failure(device):
        run = failing_graph(kind, tmp_path_factory.mktemp("e"), device).run(
            "flaky", depth=1 + 3 * (kind != "network")
        )
        try:
            if library is None:
                with run:
                    indices.extend(frame.index for frame in run)
            else:
                trio.run(consume, run) if library is trio else asyncio.run(consume(run))
        except Error as error:
            return type(error), str(error)

    with flaky_devices("flaky") as [device], nothing_leaked(device):
        found, message = failure(device)
    unexpected = [message for message in caplog.messages if "runs on another and not on" not in message]
    assert (found, indices, unexpected) == (expected, [0, 1], [])
    assert "test_endings.py:" in message


def test_a_run_that_cannot_start_closes_what_it_has_opened(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("e"), n.add(n.frames([IMAGE]), 1)
    sinks = [n.send(f"unix://{folder}/{name}", {"a": source}, listen=True) for name in ("s", "absent/s")]
    with flaky_devices("flaky") as [device], nothing_leaked(device), pytest.raises(SinkError, match="absent"):
        Graph(*sinks).run().__enter__()


def test_a_run_that_ends_compiles_no_further_kernel():
    source = n.frames([IMAGE])
    with flaky_devices("flaky") as [device]:
        configure, run = device.configure, Graph(out=n.equalize(n.equalize(source))).run()

        def stop_first(step):
            run.stop()
            wait_until(lambda: run._executor.tuner._stopping)
            return configure(step)

        device.configure = stop_first
        with run:
            assert list(run) == []
    assert device.calls["configure"] == 1


PHASES = ("initialize", "configure", "run", "finish")
# The status with which each ends. Python's own way with SIGTERM is to die at once, as after `kill -9`.
SIGNALS = {
    "script SIGINT": -signal.SIGINT,
    "script SIGTERM": -signal.SIGTERM,
    "handler SIGTERM": 3,
    "command SIGINT": 130,
    "command SIGTERM": 0,
}


def play(folder, *scenes):
    command = [
        sys.executable,
        "-Wignore:This process",
        "-m",
        "tests.support.processes",
        folder,
        *scenes,
    ]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=600, check=True)
    return dict(map(json.loads, ended.stdout.splitlines()))


def finished_frames(path):
    with av.open(path) as container:
        assert container.streams.video[0].frames == len(list(container.decode(video=0)))
        return container.streams.video[0].frames


def test_signals_during_start_compile_run_and_close(tmp_path):
    make(tmp_path / "source.mp4", range(60))
    outcomes = play(tmp_path, *(f"signalled {way} {phase}" for way in SIGNALS for phase in PHASES))
    for way, phase in itertools.product(SIGNALS, PHASES):
        status, errors = outcomes[scene := f"signalled {way} {phase}"]
        assert status == SIGNALS[way], (scene, errors)
        if way == "script SIGINT":
            assert (errors.count("Traceback"), errors.splitlines()[-1]) == (1, "KeyboardInterrupt"), scene
        else:
            assert errors == "", scene
        if way != "script SIGTERM" and phase in ("run", "finish"):
            assert finished_frames(tmp_path / f"{scene}.mp4") >= (30 if phase == "finish" else 1), scene


def test_exiting_with_an_open_run_and_forking_within_one(tmp_path):
    assert play(tmp_path, "never_closed", "forked") == {"never_closed": [0, ""], "forked": [0, ""]}
    assert min(finished_frames(tmp_path / f"{scene}.mp4") for scene in ("never_closed", "forked")) >= 30
