"""Frames that are waiting travel together, and a frame never waits for company."""

import math
import threading

import numpy as np
import pytest

from aclflow import Graph, GraphError, NodeError, Param, SourceError
from aclflow import nodes as n
from aclflow.backend import DeviceArray
from aclflow.runtime import admission
from tests.support import device_stats, faults, finish, noise, same
from tests.support.faults import flaky_devices, nothing_leaked
from tests.support.feeds import PATIENCE, until


@pytest.fixture
def batches(monkeypatch):
    """The number of jobs in each call of a test device's `submit_batch`."""
    sizes, submit_batch = [], faults._Context.submit_batch

    def counting(context, queue, jobs):
        sizes.append(len(jobs))
        return submit_batch(context, queue, jobs)

    monkeypatch.setattr(faults._Context, "submit_batch", counting)
    return sizes


def test_waiting_frames_of_several_sources_share_a_submission_and_state_keeps_their_order(batches):
    pictures = {name: [noise((8, 8), seed=100 * k + i) for i in range(30)] for k, name in enumerate("abcd")}
    source = n.merge({name: n.frames(each) for name, each in pictures.items()})
    with flaky_devices("flaky"):
        frames, _, _ = finish(Graph(change=n.absdiff(source, n.previous(source))), "flaky", depth=16)
    assert 1 < max(batches) <= len(pictures)
    for name, own in pictures.items():
        changes = [frame["change"] for frame in frames if frame.source == name]
        same(np.stack(changes[1:]), np.abs(np.diff(np.stack(own).astype(int), axis=0)).astype(np.uint8))


def test_a_lone_frame_does_not_wait_for_a_batch(batches):
    sizes = []
    added = n.add(n.input("image"), 1)
    graph = Graph(out=n.map(lambda pictures: sizes.append(len(pictures)) or pictures, added, batch=8))
    with flaky_devices("flaky"), graph.run("flaky", depth=16) as run:
        for number in range(3):
            assert run.submit(image=np.full((4, 4), number, np.uint8))["out"].max() == number + 1
    assert sizes == batches == [1, 1, 1]


def test_frames_that_skip_a_stage_do_not_let_it_queue_a_whole_window_on_the_device(batches, monkeypatch):
    """A run that is stopped has to wait for all that is on the device."""
    skipped, gate, run_on_host = 200, threading.Event(), faults.run_on_host
    monkeypatch.setattr(faults, "run_on_host", lambda job: gate.wait(PATIENCE) and run_on_host(job))
    pictures = n.frames([noise((8, 8))] * (skipped + 30), fps=1)
    seen = []
    is_wanted = n.map(lambda time: seen.append(time) or time >= skipped, n.time(pictures))
    graph = Graph(out=n.add(n.when(is_wanted, pictures), 1))
    monkeypatch.setattr(admission, "_SLOW_ON_CPU", math.inf)
    with flaky_devices("flaky"), graph.run("flaky") as run:
        for _ in range(skipped):
            next(run)
        until(lambda: len(seen) >= skipped + 8 and sum(batches) >= 4)
        run.set({}, source="frames")  # This returns once the scheduler has had a turn.
        queued = sum(batches)
        gate.set()
        assert (queued, len(list(run))) == (4, 30)


def gathered(function, streams, count, **options):
    """Runs a batched function whose first call lasts until `count` frames have been read."""
    calls, gate = [], threading.Event()

    def recording(*lists):
        gate.wait(PATIENCE)
        calls.append(lists)
        return function(*lists)

    made = n.map(recording, *streams, **options)
    results = dict(zip("ab", made, strict=True)) if isinstance(made, tuple) else {"a": made}
    with Graph(**results).run("cpu", depth=count) as run:
        until(lambda: all(source.state == "ended" for source in run.stats().sources.values()))
        gate.set()
        return list(run), calls


def test_a_function_gets_the_waiting_frames_of_all_sources_as_lists():
    source = n.merge({"x": n.frames(range(10)), "y": n.frames(range(100, 110))})
    frames, calls = gathered(
        lambda numbers, names, step: [
            (number + step, name) for number, name in zip(numbers, names, strict=True)
        ],
        [source, n.source(source), Param(5)],
        64,
        batch=8,
        outputs=2,
    )
    assert max(len(numbers) for numbers, _, _ in calls) == 8
    assert any(set(names) == {"x", "y"} for _, names, _ in calls)
    for name, first in (("x", 5), ("y", 105)):
        assert [frame["a"] for frame in frames if frame["b"] == name] == list(range(first, first + 10))


def test_a_failure_in_a_batch_reaches_only_its_own_frame():
    def inverses(numbers):
        return [12 // number for number in numbers]

    frames, _ = gathered(inverses, [n.frames([1, 2, 0, 3, 4])], 8, batch=8, on_error="skip")
    assert [frame["a"] for frame in frames] == [12, 6, None, 4, 3]
    with pytest.raises(NodeError, match="on frame 2"):
        gathered(inverses, [n.frames([1, 2, 0, 3, 4])], 8, batch=8)


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [(lambda _: [], {"batch": 4}, "one for each frame"), (lambda _: 1, {"outputs": 2}, "tuple of 2")],
)
def test_a_result_of_the_wrong_length_is_explained(function, options, words):
    with pytest.raises(GraphError, match=words):
        gathered(function, [n.frames([1])], 4, **options)


def on_device(device, pictures):
    for picture in pictures:
        tensor = device.create_tensor(picture.nbytes)
        tensor[...] = picture.reshape(-1)
        yield DeviceArray(device, tensor, picture.shape)


PICTURES = [noise((40, 50), seed=seed) // 2 for seed in range(12)]


@pytest.mark.parametrize(
    ("build", "downloads"),
    [
        (lambda s: {"out": n.add(s, 1)}, 1),
        (lambda s: {"out": n.add(s, 1), "same": s}, 2),
        (lambda s: {"out": n.add(s, 1), "same": n.map(np.copy, s), "again": n.map(np.copy, s)}, 2),
        (lambda s: {"out": n.add(s, 1, device="cpu")}, 1),
    ],
)
def test_a_frame_on_a_device_is_downloaded_only_if_the_host_reads_it(build, downloads):
    with flaky_devices("flaky") as [device], nothing_leaked(device):
        frames, stats, _ = finish(Graph(**build(n.frames(on_device(device, PICTURES)))), "flaky")
        for frame, picture in zip(frames, PICTURES, strict=True):
            for name in frame:
                same(frame[name], picture + (name == "out"))
        counts = device_stats(stats, "flaky")
        assert (counts.uploads, counts.downloads) == (0, downloads * len(PICTURES))
        del frames, frame


def test_frames_on_a_healthy_device_survive_the_hand_over_of_another():
    with flaky_devices("first", "second") as [first, second]:
        first.break_at("run", 4)
        frames, _, _ = finish(Graph(out=n.add(n.frames(on_device(second, PICTURES)), 1)), "auto")
    assert first.broken
    same(np.stack([frame["out"] for frame in frames]), np.stack(PICTURES) + 1)


def test_frames_that_are_lost_with_their_device_are_an_error_of_their_source():
    with flaky_devices("flaky") as [device]:
        frames = list(on_device(device, PICTURES))
        device.break_at("run", 4)
        with pytest.raises(SourceError, match="cannot be read from its device"):
            finish(Graph(out=n.add(n.frames(frames), 1)), "auto")
