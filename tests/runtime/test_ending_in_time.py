"""A run ends within a second, whatever holds it up. The second is on a clock that these tests drive."""

import itertools
import os
import signal
import socket
import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
import trio

import aclflow
from aclflow import Graph
from aclflow import nodes as n
from aclflow.io.video import reader
from aclflow.observe.page import server
from aclflow.runtime.local import LocalExecutor
from aclflow.system import deadlines
from aclflow.system.workers import settle
from tests.support.faults import flaky_devices
from tests.support.feeds import PATIENCE, until

IMAGE = np.zeros((130, 140), "uint8")
FOR_EVER = 100 * PATIENCE


class DrivenClock(deadlines.Clock):
    """Its time passes only in a wait while `is_stuck()`, and then jumps to that wait's deadline.

    Any other wait lasts until what it waits for has happened, and takes no time, however slow the machine is.
    """

    def __init__(self):
        self.began = self.time = time.monotonic()
        self.is_stuck = lambda: False

    def now(self):
        return self.time

    def _pass_time(self, has_happened, deadline):
        until(lambda: has_happened() or self.is_stuck())
        if not has_happened():
            self.time = max(self.time, deadline)

    def wait(self, event, deadline):
        self._pass_time(event.is_set, deadline)
        return event.is_set()

    def join(self, thread, deadline):
        self._pass_time(lambda: not thread.is_alive(), deadline)


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(deadlines, "clock", driven := DrivenClock())
    return driven


class Trap:
    """Blocks whatever calls it until the test is over, and counts those calls."""

    def __init__(self):
        self.gate, self.caught = threading.Event(), []

    def __call__(self, value=None, *_):
        self.caught.append(True)
        self.gate.wait()
        return value

    def frames(self):
        self()
        yield IMAGE


@pytest.fixture
def trap():
    yield (trap := Trap())
    trap.gate.set()


def in_background(function, *args):
    threading.Thread(target=settle, args=(future := Future(), function, *args), daemon=True).start()
    return future


def leave(run, is_ready):
    with run:
        until(is_ready)


def stop(run, is_ready):
    with run:
        in_background(lambda: (until(is_ready), run.stop()))
        run.wait()


def interrupt(run, is_ready):
    with suppress(KeyboardInterrupt), run:
        until(is_ready)
        raise KeyboardInterrupt


def cancel(run, is_ready):
    async def main():
        with trio.CancelScope() as scope:
            async with run:
                while not is_ready():
                    await trio.sleep(0.005)
                scope.cancel()
                await trio.sleep_forever()

    trio.run(main)


every_ending = pytest.mark.parametrize("end", [leave, stop, interrupt, cancel])


def seconds_to(end, run, is_ready):
    """Ends a run once it `is_ready`. A wait for something blocked that bypasses the clock fails the test."""
    in_background(end, run, is_ready).result(3 * PATIENCE)
    return deadlines.clock.time - deadlines.clock.began


class Stuck(aclflow.Sink):
    def __init__(self, trap, call):
        setattr(self, call, trap)

    def write(self, frame, *values):
        pass


class StuckThoughInterrupted(Stuck):
    def interrupt(self, seconds):
        pass


def test_a_run_that_nothing_holds_up_waits_for_no_deadline(clock, tmp_path):
    source = n.frames(lambda: itertools.repeat(IMAGE))
    graph = Graph(n.write_jsonl(tmp_path / "out", {"lit": n.count_nonzero(n.map(np.copy, source))}))
    assert seconds_to(leave, graph.run("cpu"), lambda: True) == 0


@every_ending
@pytest.mark.parametrize("live", [False, True])
def test_blocked_sources(clock, trap, end, live):
    clock.is_stuck = lambda: len(trap.caught) == 3
    graph = Graph(out=n.merge({name: n.frames(trap.frames, live=live) for name in "abc"}))
    assert 0 < seconds_to(end, graph.run("cpu"), clock.is_stuck) < 1


@every_ending
def test_blocked_functions(clock, trap, end):
    clock.is_stuck, source = lambda: len(trap.caught) == 4, n.frames([IMAGE])
    graph = Graph(**{name: n.map(partial(trap, name), source) for name in "abcd"})
    assert 0 < seconds_to(end, graph.run("cpu"), clock.is_stuck) < 1


@every_ending
@pytest.mark.parametrize("kind", [Stuck, StuckThoughInterrupted])
@pytest.mark.parametrize("call", ["write", "close"])
def test_blocked_sinks(clock, trap, caplog, end, kind, call):
    """So many that the time for each must not add up. Those that block in `close` are given no frame."""
    count, source = 12, n.frames([IMAGE] if call == "write" else trap.frames)
    clock.is_stuck = lambda: len(trap.caught) == count + (call == "close")
    graph = Graph(*(n.write(lambda: kind(trap, call), source) for _ in range(count)))
    assert (
        0 < seconds_to(end, graph.run("cpu"), clock.is_stuck if call == "write" else lambda: trap.caught) < 1
    )
    assert caplog.text.count("is blocked, and was left unfinished") == count


@pytest.mark.parametrize("scheme", ["rtsp", "http", "tcp"])
def test_a_camera_that_is_connecting_needs_no_deadline(clock, scheme):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        mute.settimeout(PATIENCE)
        accepted = in_background(mute.accept)
        video = n.video(f"{scheme}://127.0.0.1:{mute.getsockname()[1]}/", timeout=FOR_EVER)
        assert seconds_to(leave, Graph(out=video).run("cpu"), accepted.done) == 0
        accepted.result()[0].close()


def test_a_camera_that_is_waiting_to_reconnect_needs_no_deadline(clock, monkeypatch):
    monkeypatch.setattr(reader, "FIRST_PAUSE", FOR_EVER)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        run = Graph(out=n.video(f"rtsp://127.0.0.1:{closed.getsockname()[1]}/")).run("cpu")
        states = lambda: [each.state for each in run.stats().sources.values()]  # noqa: E731
        assert seconds_to(leave, run, lambda: states() == ["reconnecting"]) == 0


def test_a_device_that_is_being_opened(clock, trap, monkeypatch):
    monkeypatch.setattr(LocalExecutor, "_open_devices", lambda _: trap())
    clock.is_stuck = lambda: bool(trap.caught)

    async def main():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(Graph(out=n.frames([IMAGE])).run("cpu").__aenter__)
            while not trap.caught:
                await trio.sleep(0.005)
            nursery.cancel_scope.cancel()

    in_background(trio.run, main).result(PATIENCE)
    assert 0 < clock.time - clock.began < 1


def test_only_the_compile_that_is_under_way_adds_to_the_second(clock, trap, monkeypatch):
    """Each kernel takes a minute, and a function is blocked as well."""
    source, compiling, compiled = n.frames([IMAGE]), threading.Event(), []
    stages = {f"stage{k}": n.erode(n.median(n.map(np.copy, n.add(source, k)), 3), 3) for k in range(2, 5)}
    with flaky_devices("slow") as [device]:
        run, configure = (
            Graph(blocked=n.map(trap, source), **stages).run("slow", fuse=False),
            device.configure,
        )

        def compile_slowly(step):
            compiling.set()
            until(lambda: run._executor._compiler._closed)
            compiled.append(step)
            clock.time += 60
            return configure(step)

        monkeypatch.setattr(device, "configure", compile_slowly)
        clock.is_stuck = lambda: bool(trap.caught)
        assert 60 < seconds_to(leave, run, lambda: compiling.is_set() and trap.caught) < 61
    assert len(compiled) == 1


@contextmanager
def asking(run, path):
    address = urlsplit(run.preview_url)
    with socket.create_connection((address.hostname, address.port)) as client:
        client.sendall(f"GET {path} HTTP/1.1\r\nHost: {address.netloc}\r\n\r\n".encode())
        yield


@pytest.mark.parametrize("end", [leave, cancel])
def test_a_page_with_a_blocked_request_beside_a_blocked_function(clock, trap, monkeypatch, end):
    monkeypatch.setattr(server, "exposition", trap)
    clock.is_stuck, asked = lambda: len(trap.caught) == 2, []
    run = Graph(out=n.map(trap, n.frames([IMAGE]))).run("cpu", preview=0)
    with ExitStack() as clients:

        def is_ready():
            asked[:] = asked or [clients.enter_context(asking(run, "/metrics"))]
            return clock.is_stuck()

        assert 0 < seconds_to(end, run, is_ready) < 1


@pytest.mark.parametrize(("path", "most"), [(None, 1), ("{source}.mp4", 31)], ids=["no files", "files"])
def test_worker_processes_that_do_not_answer(clock, tmp_path, path, most):
    def frames():
        (tmp_path / f"{os.getpid()}.pid").touch()
        time.sleep(FOR_EVER)
        yield IMAGE

    def are_frozen():
        if len(workers := [int(each.stem) for each in tmp_path.glob("*.pid")]) < 2:
            return False
        for worker in workers:
            os.kill(worker, signal.SIGSTOP)
        until(lambda: all(") T " in Path(f"/proc/{each}/stat").read_text() for each in workers))
        clock.is_stuck = lambda: True
        return True

    source = n.merge({name: n.frames(frames, live=True) for name in "ab"})
    sinks = [n.write_video(source, tmp_path / path)] if path else []
    assert most - 1 < seconds_to(leave, Graph(*sinks, out=source).run("cpu", processes=2), are_frozen) < most
    assert not any(Path(f"/proc/{each.stem}").exists() for each in tmp_path.glob("*.pid"))
