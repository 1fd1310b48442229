"""Python nodes, skipping, state, params and flow control."""

import itertools
import logging
import threading
import time

import cv2
import numpy as np
import pytest

import aclflow
from aclflow import Graph, Item, Param
from aclflow import nodes as n
from tests.support import device_stats, finish, noise, same, stream
from tests.support.cameras import wait_until


def flat(*values, shape=(4, 40)):
    return [np.full(shape, value, "uint8") for value in values]


def corners(results):
    return [None if each is None else int(each[0, 0]) for each in results]


def test_map_runs_on_several_threads_and_keeps_order():
    together = threading.Barrier(4, timeout=60)

    def meet(image):
        together.wait()
        return image[0, 0]

    assert stream(lambda s: n.map(meet, s, workers=4), flat(*range(12))) == list(range(12))


def test_map_inputs_are_read_only_and_its_result_may_be_reused(device):
    buffer = np.empty((200, 200), "uint8")

    def reuse(image):
        assert not image.flags.writeable
        buffer[:] = image[0, 0]
        return buffer

    assert corners(stream(lambda s: n.map(reuse, n.add(s, 1)), flat(1, 2, 3), device=device)) == [2, 3, 4]


def test_a_path_through_the_host_and_one_round_it_meet(device):
    def build(s):
        a = n.add(s, 1)
        return n.add(a, n.map(lambda image: image * 2, a))

    assert corners(stream(build, flat(*range(9)), device=device, depth=1)) == [3 * (v + 1) for v in range(9)]


def test_map_keeps_the_format_of_its_input():
    image = noise((4, 4, 3))
    [result] = stream(lambda s: n.convert(n.map(np.copy, s), "gray"), [image], format="bgr")
    same(result, cv2.cvtColor(image, cv2.COLOR_BGR2GRAY))


def test_map_may_skip_failures(caplog):
    def build(s):
        return n.add(n.map(lambda image: image + 1 // int(image[0, 0]), s, on_error="skip"), 1)

    with caplog.at_level(logging.WARNING, "aclflow"):
        assert corners(stream(build, flat(1, 0, 5))) == [3, None, 6]
    assert "skipped frame 1: ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(("restart", "expected"), [(False, [0, 1, 2, 3]), (True, [0, 1, 0, 1])])
def test_stateful_makes_one_callable_for_a_run(restart, expected):
    def counter():
        count = itertools.count()
        return lambda _: next(count)

    graph = Graph(seen=n.stateful(counter, n.frames(flat(1, 1) + flat(1, 1, shape=(2, 2))), restart=restart))
    assert [[frame["seen"] for frame in finish(graph)[0]] for _ in range(2)] == [expected, expected]


def test_when_skips_the_work_behind_it(device):
    source = n.frames(flat(0, 5, 0, 0, 9))
    bright = n.add(n.when(n.count_nonzero(source), source), 1)
    graph = Graph(
        gap=bright,
        held=n.hold(bright),
        filled=n.otherwise(bright, source),
        zero=n.otherwise(n.time(bright), 0),
    )
    frames, stats, _ = finish(graph, device)
    assert corners(frame["gap"] for frame in frames) == [None, 6, None, None, 10]
    assert corners(frame["held"] for frame in frames) == [None, 6, 6, 6, 10]
    assert corners(frame["filled"] for frame in frames) == [0, 6, 0, 0, 10]
    assert [frame["zero"] for frame in frames] == [0, 1 / 30, 0, 0, 4 / 30]
    assert [stage.frames for name, stage in stats.stages.items() if name.endswith("add")] == [2]


def test_a_held_value_feeds_a_device_node(device):
    results = stream(
        lambda s: n.subtract(s, n.hold(n.add(n.every(s, 3), 0))), flat(*range(10, 17)), device=device
    )
    assert corners(results) == [0, 1, 2, 0, 1, 2, 0]


def test_records_are_a_condition(device):
    assert stream(lambda s: n.source(n.when(n.blobs(s), s)), flat(0, 1), device=device) == [None, "frames"]


def test_every_counts_the_values_that_reach_it():
    results = stream(lambda s: n.every(n.every(s, 2), 2), flat(*range(9)))
    assert corners(results) == [0, None, None, None, 4, None, None, None, 8]


@pytest.mark.parametrize("depth", [1, 5])
def test_state_passes_over_skipped_frames(device, depth):
    results = stream(
        lambda s: n.previous(n.every(n.add(s, 0), 2)), flat(*range(1, 8)), device=device, depth=depth
    )
    assert corners(results) == [1, None, 1, None, 3, None, 5]


@pytest.mark.parametrize("shape", [(9, 64), (9, 53), (9, 64, 3)])
def test_state_is_right_whether_or_not_it_is_updated_in_place(device, shape):
    images = [noise(shape, seed=seed) for seed in range(9)]
    source = n.frames(images)
    graph = Graph(before=n.previous(source), sum=n.accumulate(source), wide=n.dilate(n.previous(source)))
    for frame in finish(graph, device)[0]:
        same(frame["before"], images[max(frame.index - 1, 0)])
        same(frame["sum"], np.sum(images[: frame.index + 1], axis=0, dtype="float32"))
        same(frame["wide"], cv2.dilate(frame["before"], None))


def test_previous_takes_any_python_value():
    assert stream(lambda s: n.previous(n.map(lambda image: f"#{image[0, 0]}", s)), flat(1, 2, 3)) == [
        "#1",
        "#1",
        "#2",
    ]


def test_a_change_of_size_starts_state_afresh(device):
    source = n.frames(flat(1, 2) + flat(3, 4, shape=(6, 44)) + flat(5, 6))
    graph = Graph(before=n.previous(source), small=n.previous(n.resize(source, width=32, height=2)))
    frames = finish(graph, device)[0]
    assert corners(f["before"] for f in frames) == corners(f["small"] for f in frames) == [1, 1, 3, 3, 5, 5]
    assert [frame.discontinuity for frame in frames] == [False, False, True, False, True, False]
    assert [frame["before"].shape[0] for frame in frames] == [4, 4, 6, 6, 4, 4]


def test_format_and_type_may_change_in_mid_stream(device):
    images = [noise((20, 40)), noise((20, 40, 3)), noise((20, 40), "float32")]
    for result, image in zip(stream(n.dilate, images, device=device), images, strict=True):
        same(result, cv2.dilate(image, None))


def test_a_param_changes_between_frames_with_no_compile(device, monkeypatch):
    step, offsets = Param(1), Param(np.zeros((4, 40)))
    source = n.input("image")
    graph = Graph(image=n.add(n.add(source, step), offsets), seen=n.map(lambda _, value: value, source, step))
    with graph.run(device, depth=2) as run:
        results = [run.submit(image=flat(10)[0])]
        monkeypatch.setattr("aclflow.plans.segments.lower", None)
        for change in (
            lambda: setattr(step, "value", 2.0),
            lambda: run.set({step: 3, offsets: np.full((4, 40), 100)}),
            lambda: run.set({step: 4}, source="input"),
            lambda: setattr(step, "value", 5),
        ):
            change()
            results.append(run.submit(image=flat(10)[0]))
    assert corners(each["image"] for each in results) == [11, 12, 113, 114, 115]
    assert [each["seen"] for each in results] == [1, 2, 3, 4, 5]


def test_params_set_together_are_never_seen_apart(device):
    up, down = Param(0), Param(0)
    source = n.frames(flat(100) * 200)
    with Graph(image=n.subtract(n.map(np.copy, n.add(source, up)), down)).run(device) as run:
        for frame in run:
            assert (frame["image"] == 100).all()
            run.set({up: frame.index % 50, down: frame.index % 50})


def test_a_bad_value_for_a_param_is_refused_and_changes_nothing():
    alpha, other = Param(0.5), Param(1)
    with Graph(image=n.add(n.running_average(n.input("image"), alpha), other)).run("cpu") as run:
        for values, message in (
            ({other: 9, alpha: 2}, "from 0 to 1"),
            ({other: 9, alpha: [1, 2]}, "one number"),
            ({other: "nine"}, "a number or an array"),
            ({Param(1): 1}, "not a Param of this graph"),
        ):
            with pytest.raises(aclflow.GraphError, match=message):
                run.set(values)
        assert run.submit(image=flat(1)[0])["image"][0, 0] == 2


def test_a_param_is_a_switch():
    enabled = Param(False)
    graph = Graph(image=n.when(enabled, n.input("image")))
    assert [graph.apply(image=1, device="cpu")["image"] for enabled.value in (False, True)] == [None, 1]


def test_a_slow_consumer_slows_the_source():
    made = itertools.count()
    lead = []

    def source():
        for index in range(100):
            lead.append(next(made) - run.stats().frames if index > 20 else 0)
            yield flat(1)[0]

    run = Graph(image=n.add(n.frames(source()), 1)).run("cpu", depth=3)
    with run:
        assert [frame.index for frame in run if np.sort(noise((200, 200))).any()] == list(range(100))
    assert max(lead) <= 3
    assert run.stats().dropped == 0


def test_a_live_source_keeps_the_newest_frame_and_counts_the_rest(device):
    ended = threading.Event()

    def camera():
        yield from flat(*range(50))
        ended.set()

    with Graph(image=n.add(n.frames(camera(), live=True), 0)).run(device, depth=2) as run:
        assert ended.wait(60)
        frames = list(run)
    assert [frame.index for frame in frames] == corners(frame["image"] for frame in frames)
    assert frames[-1].index == 49
    assert len(frames) <= 3
    assert run.stats().dropped == run.stats().sources["frames"].dropped == 50 - len(frames)
    assert frames[0].time > 1e9


def test_frames_older_than_max_age_are_dropped(monkeypatch):
    real, ahead = time.perf_counter, [0]
    monkeypatch.setattr(time, "perf_counter", lambda: real() + ahead[0])
    with Graph(value=n.frames(range(4), max_age=1000)).run("cpu", depth=1) as run:
        wait_until(lambda: run._executor.has_results() and run._executor._context.admission.ready)
        ahead[0] = 2000  # while the second frame waits for the first to be taken
        assert ([frame["value"] for frame in run], run.stats().dropped) == ([0, 2, 3], 1)


def test_dropping_every_frame_does_not_stall_a_file():
    frames, stats, _ = finish(Graph(image=n.frames([Item(each) for each in flat(*range(30))], max_age=1e-9)))
    assert (frames, stats.dropped) == ([], 30)


def test_a_value_crosses_to_a_device_once(driver, copying):
    source = n.frames(flat(*range(6)))
    graph = Graph(a=n.add(source, 1), b=n.add(n.every(source, 1), 2), c=n.add(source, 3))
    frames, stats, _ = finish(graph, copying(driver), fuse=False)
    assert [corners(frame.values()) for frame in frames] == [[v + 1, v + 2, v + 3] for v in range(6)]
    counts = device_stats(stats, copying(driver))
    assert (counts.uploads, counts.downloads) == (6, 18)


def test_a_default_takes_the_format_of_what_it_stands_for():
    blue = np.full((2, 2, 3), (255, 0, 0), "uint8")
    results = stream(lambda s: n.convert(n.otherwise(n.every(s, 2), blue), "gray"), [blue] * 4, format="bgr")
    assert corners(results) == [29] * 4


def test_dates_keep_their_precision():
    items = [Item(0, time=1.8e9 + step / 2) for step in range(3)]
    assert stream(lambda s: n.subtract(n.time(s), n.previous(n.time(s))), items) == [0, 0.5, 0.5]


def test_containers_that_their_maker_reuses_are_copied():
    def source():
        buffer, seen = np.zeros(1), []
        for buffer[0] in range(3):
            seen.append(0)
            yield buffer, {"seen": seen}

    assert [(a[0], len(b["seen"])) for a, b in stream(lambda s: s, source())] == [(0, 1), (1, 2), (2, 3)]


def test_a_refused_request_leaves_state_alone():
    with Graph(before=n.previous(n.input("image"))).run("cpu") as run:
        run.submit(image=flat(1)[0])
        with pytest.raises(aclflow.GraphError):
            run.submit(image=None)
        assert run.submit(image=flat(2)[0])["before"][0, 0] == 1
