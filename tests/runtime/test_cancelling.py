"""A run is cut short at every point in turn, and a consumer walks away. Files are finished and nothing is left."""

import asyncio
import gc
import itertools
import sys
import threading
from contextlib import suppress
from pathlib import Path

import av
import numpy as np
import pytest
import trio

import aclflow
from aclflow import Graph
from aclflow import nodes as n
from tests.support.faults import flaky_devices, nothing_leaked

IMAGE = np.zeros((130, 140), "uint8")
PACKAGE = str(Path(aclflow.__file__).parent)


@pytest.fixture
def device():
    with flaky_devices("flaky") as [device], nothing_leaked(device):
        yield device


def graph_of(source, path, function=np.copy):
    brighter = n.add(n.map(function, source), 1)
    return Graph(n.write_jsonl(path, {"lit": n.count_nonzero(brighter)}), out=brighter)


class Steps:
    """Drives a coroutine, and calls `strike` as it reaches each of the checkpoints numbered `at`."""

    def __init__(self, coroutine, at, strike):
        self._coroutine, self._at, self._strike, self.count = coroutine, at, strike, 0

    def __await__(self):
        resume, value = self._coroutine.send, None
        while True:
            try:
                request = resume(value)
            except StopIteration:
                return
            if self.count in self._at:
                self._strike()
            self.count += 1
            try:
                resume, value = self._coroutine.send, (yield request)
            except BaseException as error:
                resume, value = self._coroutine.throw, error


def under_trio(coroutine, at):
    async def main():
        with trio.CancelScope() as scope:
            await (steps := Steps(coroutine, at, scope.cancel))
        return steps.count

    return trio.run(main)


def under_asyncio(coroutine, at):
    async def main():
        steps = Steps(coroutine, at, asyncio.current_task().cancel)
        try:
            await steps
        except asyncio.CancelledError:
            assert steps.count > at[0]
        else:
            assert steps.count <= at[0], "the cancellation was swallowed"
        return steps.count

    return asyncio.run(main())


def uses(library, path):
    """Each way to use a run. All note in `taken` the frames that they were given."""
    busy = []

    async def slow(image):
        busy.append(True)
        try:
            await library.sleep(0)
            return image
        finally:
            busy.pop()

    async def camera():
        for _ in range(3):
            yield await slow(IMAGE)

    streamed, asked = graph_of(n.frames(camera), path, slow), graph_of(n.input("image"), path, slow)
    merged = graph_of(n.merge({"a": n.frames(camera)}), path)

    async def iterate(taken):
        async with streamed.run() as run:
            async for frame in run:
                taken.append(frame)

    async def wait(_):
        async with streamed.run() as run:
            await run.wait()

    async def submit(taken):
        async with asked.run() as run:
            for _ in range(3):
                taken.append(await run.submit(image=IMAGE))

    async def add_source(taken):
        async with merged.run() as run:
            await run.add_source("b", n.frames(camera))
            taken.append(await anext(run))
            await run.remove_source("a")

    return busy, {use.__name__: use for use in (iterate, wait, submit, add_source)}


def check_file(path, taken):
    assert len(path.read_text().splitlines() if path.exists() else ()) >= len(taken)
    path.unlink(missing_ok=True)


@pytest.mark.parametrize("use", ["iterate", "wait", "submit", "add_source"])
@pytest.mark.parametrize(("library", "times"), [(trio, 1), (asyncio, 1), (asyncio, 2), (asyncio, 3)])
def test_cancelling_at_every_checkpoint(device, tmp_path, library, times, use):
    busy, ways = uses(library, tmp_path / "out")
    for first in itertools.count():
        taken = []
        count = (under_trio if library is trio else under_asyncio)(
            ways[use](taken), range(first, first + times)
        )
        assert (busy, device.contexts) == ([], set())
        check_file(tmp_path / "out", taken)
        if count <= first:
            break
    assert first >= 2


class Interrupter:
    """Raises KeyboardInterrupt at one of the points in aclflow where Python would run a signal's handler."""

    def __init__(self, at):
        self._at, self.count = at, 0

    def __call__(self, frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(PACKAGE):
            self.count += 1
            if self.count - 1 == self._at:
                raise KeyboardInterrupt


@pytest.mark.parametrize("use", ["iterate", "wait", "submit", "add_source"])
@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.heavy)])
def test_ctrl_c_at_every_point_of_the_blocking_front_end(device, tmp_path, monkeypatch, use, stride):
    ignored = []  # Python ignores what a finalizer raises
    monkeypatch.setattr(sys, "unraisablehook", lambda _: ignored.append(True))
    path, late = tmp_path / "out", n.frames([IMAGE] * 9)
    source = {"submit": n.input("image"), "add_source": n.merge({"a": n.frames([IMAGE] * 9)})}
    graph = graph_of(source.get(use, n.frames([IMAGE] * 9)), path)

    def attempt(interrupter, taken):
        run = graph.run(depth=2)
        sys.setprofile(interrupter)
        try:
            with run:
                if use == "wait":
                    run.wait()
                elif use == "submit":
                    taken.append(run.submit(image=IMAGE))
                else:
                    use == "add_source" and run.add_source("b", late)
                    taken.extend(itertools.islice(run, 2))
        finally:
            sys.setprofile(None)

    for at in itertools.count(step=stride):
        with nothing_leaked(device):
            interrupter, taken = Interrupter(at), []
            with suppress(KeyboardInterrupt):
                attempt(interrupter, taken)
                assert interrupter.count <= at or ignored.pop(), "the interrupt was swallowed"
            count = len(taken)
            del taken
        check_file(path, range(count))
        if interrupter.count <= at:
            break
    assert at > 30


def test_a_run_that_was_left_early_holds_no_buffer_though_it_is_kept(device):
    source = n.frames(lambda: itertools.repeat(IMAGE))
    graph = Graph(out=n.add(n.map(np.copy, n.previous(source)), source), net=n.nn.relu(n.to_tensor(source)))
    for count in range(6):
        with nothing_leaked(device), graph.run() as run:
            assert sum(1 for _ in itertools.islice(run, count)) == count
        assert run.stats().frames == count


def test_requests_that_were_given_up_do_not_pile_up(device):
    gate = threading.Event()

    async def main():
        async with Graph(out=n.map(lambda _: gate.wait(), n.input("image"))).run(depth=1) as run:
            for _ in range(200):
                with trio.move_on_after(0):
                    await run.submit(image=1)
            gate.set()
            await run.submit(image=1)
            assert run.stats().frames < 10

    trio.run(main)


def endless_video(path):
    return Graph(n.write_video(n.frames(itertools.repeat(IMAGE[:16, :16])), path))


def frames_in(path):
    with av.open(path) as container:
        assert container.streams.video[0].frames, "it was not finished"
        return len(list(container.decode(video=0)))


def test_a_run_that_is_dropped_ends_and_finishes_its_file(device, tmp_path):
    with nothing_leaked(device):
        run = endless_video(tmp_path / "a.mp4").run().__enter__()
        assert next(itertools.islice(run, 4, None)).index == 4
        del run
    assert frames_in(tmp_path / "a.mp4") >= 5


def test_the_collector_may_close_a_run_on_its_own_thread(device, monkeypatch):
    monkeypatch.setattr("aclflow.runtime.run._COLLECTED_SECONDS", 0.01)
    dropped = threading.Event()

    def camera():
        yield IMAGE
        dropped.wait()
        gc.collect()

    def frames():
        with Graph(out=n.add(n.frames(camera), 1)).run() as run:
            yield from run

    with nothing_leaked(device):
        cycle = [frames()]
        cycle.append(cycle)
        assert next(cycle[0]).index == 0
        del cycle
        dropped.set()


@pytest.mark.parametrize("closed", [True, False])
def test_a_run_outlives_the_event_loop_of_its_async_parts_and_still_ends(device, closed):
    loop, waiting = asyncio.new_event_loop(), asyncio.Semaphore(0)

    async def forever(_=None):
        waiting.release()
        await asyncio.Event().wait()

    async def camera():
        yield IMAGE
        await forever()

    async def start(run):
        await run.__aenter__()
        for _ in range(2):
            await waiting.acquire()

    with nothing_leaked(device):
        run = Graph(out=n.map(forever, n.frames(camera))).run()
        loop.run_until_complete(start(run))
        assert len(asyncio.all_tasks(loop)) == 2
        loop.close() if closed else None
        with pytest.raises(StopIteration):  # as when the task that held it is destroyed
            run.__aexit__(GeneratorExit).send(None)
        del run
        while not closed and (tasks := asyncio.all_tasks(loop)):
            loop.run_until_complete(asyncio.wait(tasks))
        loop.close()
