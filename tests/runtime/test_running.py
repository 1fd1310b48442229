"""The front ends, results and stopping."""

import asyncio
import gc
import itertools
import signal
import subprocess
import sys
import threading

import av
import numpy as np
import pytest
import trio

import aclflow
from aclflow import Graph, Item
from aclflow import nodes as n
from tests.support import finish, noise, same

SHAPE = (130, 140)  # large enough to be lent from the pool


def numbered(count=None, shape=SHAPE):
    for index in itertools.islice(itertools.count(), count):
        yield np.full(shape, index % 250, "uint8")


def plus_one(source):
    return Graph(image=n.add(source, 1))


async def collect(graph, device="cpu"):
    async with graph.run(device) as run:
        return [frame async for frame in run]


@pytest.mark.parametrize("front", ["blocking", "trio", "asyncio"])
def test_every_front_end_gives_every_frame_in_order(device, front, run_threads):
    graph = plus_one(n.frames(numbered(40)))
    if front == "blocking":
        frames = finish(graph, device)[0]
    else:
        frames = trio.run(collect, graph, device) if front == "trio" else asyncio.run(collect(graph, device))
    assert [(frame.index, frame["image"].min(), frame["image"].max()) for frame in frames] == [
        (index, index + 1, index + 1) for index in range(40)
    ]
    assert run_threads() == []


def test_a_frame_carries_its_time_and_tag():
    items = [Item(noise((2, 2)), time=1.5, tag={"id": 7}), noise((2, 2))]
    first, second = finish(plus_one(n.frames(items, fps=10)))[0]
    assert (first.time, first.tag, first.source, first.discontinuity) == (1.5, {"id": 7}, "frames", False)
    assert (second.time, second.tag, list(second)) == (0.1, None, ["image"])
    with pytest.raises(KeyError, match=r"'mask'.*\['image'\]"):
        first["mask"]


async def test_a_graph_runs_again_and_several_times_at_once(device):
    graph = Graph(change=n.absdiff(s := n.frames(lambda: numbered(20)), n.previous(s)))
    outcomes = []

    async def one():
        outcomes.append([frame["change"].max() for frame in await collect(graph, device)])

    await one()
    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(one)
    assert outcomes == [[0] + [1] * 19] * 4


def test_a_used_generator_is_an_error_and_not_an_empty_run():
    graph = plus_one(n.frames(numbered(2)))
    finish(graph)
    with pytest.raises(aclflow.SourceError, match="used up its iterator"):
        finish(graph)


def test_a_result_never_waits_for_the_next_input(device):
    seen = threading.Semaphore(0)

    def lockstep():
        for image in numbered(5):
            yield image
            assert seen.acquire(timeout=60)

    with plus_one(n.frames(lockstep())).run(device) as run:
        assert [(frame.index, seen.release())[0] for frame in run] == [0, 1, 2, 3, 4]


def test_kept_results_and_slices_never_change(device):
    with plus_one(n.frames(numbered(60))).run(device, depth=2) as run:
        kept = [frame["image"] if frame.index % 2 else frame["image"][5:7, ::3] for frame in run]
    finish(plus_one(n.frames(numbered(20))), device)
    gc.collect()
    assert [(each.min(), each.max()) for each in kept] == [(index + 1, index + 1) for index in range(60)]
    assert all(each.flags.writeable for each in kept)
    assert kept[1].flags.c_contiguous


def test_writing_to_a_result_disturbs_nothing(device):
    source = n.frames(numbered(12))
    bright = n.add(source, 1)
    graph = Graph(a=bright, b=bright, before=n.previous(bright), held=n.hold(n.every(bright, 3)), raw=source)
    with graph.run(device, depth=1) as run:
        for frame in run:
            index = frame.index
            for name, value in {
                "a": index + 1,
                "b": index + 1,
                "before": max(index, 1),
                "held": index // 3 * 3 + 1,
                "raw": index,
            }.items():
                assert (frame[name] == value).all(), name
                frame[name][:] = 255


def test_a_producer_may_reuse_its_array(device):
    def reusing():
        buffer = np.empty(SHAPE, "uint8")
        for buffer[:] in range(30):
            yield buffer

    assert [frame["image"][0, 0] for frame in finish(plus_one(n.frames(reusing())), device)[0]] == list(
        range(1, 31)
    )


@pytest.mark.parametrize("pinned", [True, False])
def test_frames_that_are_not_copied(device, pinned):
    batch = aclflow.empty((6, *SHAPE), "uint8", device=device) if pinned else np.empty((6, *SHAPE), "uint8")
    batch[:] = noise(batch.shape)
    batch.flags.writeable = False
    source = n.frames(batch, copy=False)
    for frame in finish(Graph(image=n.subtract(source, 1), raw=source), device)[0]:
        same(frame["image"], np.maximum(batch[frame.index], 1) - 1)
        assert frame["raw"].flags.writeable


@pytest.mark.parametrize("library", [trio, asyncio])
def test_async_sources_and_functions_run_on_the_callers_loop(library):
    threads = set()

    async def source():
        for image in numbered(6):
            await library.sleep(0)
            threads.add(threading.current_thread())
            yield image

    async def corner(image):
        await library.sleep(0)
        threads.add(threading.current_thread())
        return int(image[0, 0])

    graph = Graph(value=n.map(corner, n.frames(source()), workers=3))
    frames = trio.run(collect, graph) if library is trio else asyncio.run(collect(graph))
    assert [frame["value"] for frame in frames] == list(range(6))
    assert threads == {threading.current_thread()}


def test_async_parts_work_in_a_blocking_run():
    async def source():
        for image in numbered(3):
            await trio.sleep(0)
            yield image

    async def corner(image):
        return int(image[0, 0])

    assert [frame["value"] for frame in finish(Graph(value=n.map(corner, n.frames(source()))))[0]] == [
        0,
        1,
        2,
    ]


async def test_wait_drains_sinks(tmp_path):
    graph = Graph(
        n.write_jsonl(tmp_path / "out.jsonl", {"lit": n.count_nonzero(n.frames(lambda: numbered(30)))})
    )
    async with graph.run("cpu") as run:
        await run.wait()
        assert len((tmp_path / "out.jsonl").read_text().splitlines()) == run.stats().frames == 30
    with graph.run("cpu") as run:
        run.wait()
    assert run.stats().frames == 30


def test_leaving_early_finishes_files_and_closes_the_generator(tmp_path, device, run_threads):
    closed = []

    def endless():
        try:
            yield from numbered()
        finally:
            closed.append(True)

    with Graph(n.write_video(n.frames(endless()), tmp_path / "out.mp4")).run(device) as run:
        for _ in range(10):
            next(run)
    with av.open(tmp_path / "out.mp4") as container:
        assert len(list(container.decode(video=0))) >= 10
    assert (closed, run_threads()) == ([True], [])


@pytest.fixture
def silent():
    """A source that gives one frame and then blocks until the test is over."""
    over, earlier = threading.Event(), set(threading.enumerate())

    def camera():
        yield noise(SHAPE)
        over.wait()

    yield plus_one(n.frames(camera()))
    over.set()
    for thread in set(threading.enumerate()) - earlier:
        if thread.name == "aclflow frames":
            thread.join()


async def test_trio_cancels_a_run_on_a_silent_source(silent, run_threads):
    with trio.CancelScope() as scope:
        async with silent.run("cpu") as run:
            async for _ in run:
                scope.cancel()
    assert scope.cancelled_caught
    assert run_threads() == ["aclflow frames"]


def test_asyncio_cancels_a_run_on_a_silent_source(silent, run_threads):
    async def main():
        async with silent.run("cpu") as run:
            async for _ in run:
                asyncio.current_task().cancel()

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    assert run_threads() == ["aclflow frames"]


async def test_leaving_cancels_async_sources_and_functions(run_threads):
    unwound, entered = set(), trio.Event()

    async def forever(name):
        try:
            await trio.sleep_forever()
        finally:
            unwound.add(name)

    async def source():
        yield noise(SHAPE)
        yield noise(SHAPE)
        entered.set()
        await forever("source")

    async with Graph(value=n.map(lambda _: forever("function"), n.frames(source()))).run("cpu"):
        await entered.wait()
        while "aclflow map" not in run_threads():
            await trio.lowlevel.checkpoint()
    assert "source" in unwound
    assert run_threads() == []


@pytest.mark.parametrize("receiver", ["process", "thread"])
@pytest.mark.parametrize("front", ["blocking", "trio", "asyncio"])
def test_ctrl_c_ends_a_run_and_finishes_its_file(tmp_path, front, receiver, every_device):
    """The system may give the signal to any thread, and that does not wake the main one."""
    script = """
import asyncio, os, signal, sys, threading, time, numpy as np, trio
from aclflow import Graph, nodes as n
def camera():
    yield from [np.zeros((48, 64), "uint8")] * 5
    if os.read(0, 1):
        time.sleep(0.1)  # The main thread goes to sleep.
        signal.raise_signal(signal.SIGINT)
    threading.Event().wait()
graph = Graph(n.write_video(n.frames(camera()), sys.argv[1]))
async def main():
    async with graph.run("cl") as run:
        async for frame in run:
            print(frame.index, flush=True)
if sys.argv[2] == "blocking":
    with graph.run("cl") as run:
        for frame in run:
            print(frame.index, flush=True)
trio.run(main) if sys.argv[2] == "trio" else asyncio.run(main())
"""
    command = [sys.executable, "-c", script, tmp_path / "out.mp4", front]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, **pipes, text=True) as process:
        try:
            assert [process.stdout.readline() for _ in range(5)][-1] == "4\n"
            if receiver == "process":
                process.send_signal(signal.SIGINT)
            errors = process.communicate("\n" if receiver == "thread" else "", timeout=60)[1]
        finally:
            process.kill()  # Otherwise a run that misses the signal would hang the whole suite.
    assert errors.splitlines()[-1] == "KeyboardInterrupt"
    with av.open(tmp_path / "out.mp4") as container:
        assert len(list(container.decode(video=0))) == 5


def test_apply_reuses_plans_and_shares_no_state(device, monkeypatch):
    image = n.input("image")
    graph = Graph(change=n.absdiff(image, n.previous(image)))
    graph.apply(image=noise(SHAPE), device=device)
    monkeypatch.setattr("aclflow.plans.segments.lower", None)
    assert not graph.apply(image=noise(SHAPE, seed=1), device=device)["change"].any()


def test_apply_works_inside_a_running_loop():
    async def notebook_cell():
        return plus_one(n.input("image")).apply(image=np.zeros((2, 2), "uint8"), device="cpu")

    assert asyncio.run(notebook_cell())["image"].tolist() == [[1, 1], [1, 1]]


async def test_many_tasks_submit_and_a_failure_reaches_only_its_own(device):
    def picky(image):
        if image[0, 0] == 7:
            raise ValueError("seven")
        return image

    outcomes = {}

    async def client(run, value):
        image = "no image" if value == 3 else np.full((20 + value % 2, 40), value, "uint8")
        try:
            outcomes[value] = (await run.submit(image=Item(image, tag=value)))["image"].max()
        except aclflow.Error as error:
            outcomes[value] = type(error)

    async with (
        plus_one(n.map(picky, n.add(n.input("image"), 0))).run(device) as run,
        trio.open_nursery() as nursery,
    ):
        for value in range(30):
            nursery.start_soon(client, run, value)
    assert outcomes == {value: value + 1 for value in range(30)} | {
        3: aclflow.GraphError,
        7: aclflow.NodeError,
    }


async def test_a_cancelled_submit_leaves_the_run_working():
    graph = Graph(total=n.add(n.input("a"), n.input("b")))
    async with graph.run("cpu", depth=1) as run:
        for _ in range(5):
            with trio.CancelScope() as scope:
                scope.cancel()
                await run.submit(a=noise(SHAPE), b=1)
        assert (await run.submit(a=np.ones((1, 1), "uint8"), b=2))["total"].item() == 3
    with pytest.raises(aclflow.GraphError, match="has closed"):
        await run.submit(a=1, b=2)


def test_statistics_are_a_frozen_record(device):
    source = n.frames(list(numbered(9)))
    _, stats, plan = finish(Graph(mean=n.map(np.mean, n.every(n.add(source, 1), 3))), device)
    assert (stats.frames, stats.dropped, stats.sources["frames"].expected) == (9, 0, 9)
    assert 0 < stats.latency.p50 <= stats.latency.p90 <= stats.latency.p99 <= stats.latency.max
    assert sorted((name.partition(" ")[2], stage.frames) for name, stage in stats.stages.items()) == [
        ("add", 9),
        ("every", 9),
        ("map(mean)", 3),
    ]
    assert all(stage.busy > 0 and stage.waiting > 0 for stage in stats.stages.values())
    assert "map(mean), on the host" in plan
    with pytest.raises(AttributeError):
        stats.frames = 0
