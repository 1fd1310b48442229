"""Matching the frames of several sources by their times."""

import itertools
import threading

import numpy as np
import pytest

from aclflow import Graph, Item, SourceError
from aclflow import nodes as n
from aclflow.graph.operations import Read
from aclflow.graph.protocols import GeneratorSource
from aclflow.graph.values import Capture, Datum
from aclflow.nodes.build.construction import add_node, named_output
from aclflow.runtime.admission import AdmissionQueue
from aclflow.runtime.records import (
    InFlightFrame,
    ReadCredit,
    SourceEntry,
    SourceQueue,
    SourceState,
    SourceStatus,
)
from tests.runtime.test_many import by_source, dying, flat, until
from tests.support import finish, same


def timed(times, **options):
    return n.frames([Item(number, time) for number, time in enumerate(times)], **options)


def matches(leader, *followers, tolerance, **options):
    streams = n.sync(leader, *followers, tolerance=tolerance)
    frames = finish(Graph(**{str(k): s for k, s in enumerate(streams)}), **options)[0]
    return [tuple(frame.values()) for frame in frames]


@pytest.mark.parametrize(("depth", "tolerance"), [(1, 3), (4, 0), (8, 1000)])
def test_files_give_the_nearest_frame_as_a_search_does(depth, tolerance):
    random = np.random.default_rng(depth)
    lead, *others = (np.sort(random.choice(400, size, replace=False)) for size in (80, 25, 300))

    def nearest(times, time):
        gaps = abs(times - time)
        return gaps.argmin() if gaps.min() <= tolerance else None

    expected = [(k, *(nearest(times, time) for times in others)) for k, time in enumerate(lead)]
    assert matches(timed(lead), *map(timed, others), tolerance=tolerance, depth=depth) == expected


def test_a_frame_that_serves_twice_is_not_shared_and_a_gap_skips_work(device):
    left, right = n.sync(n.frames(flat(*range(7)), fps=4), n.frames(flat(10, 20), fps=1), tolerance=0.25)
    with Graph(total=n.add(left, right), right=right).run(device, depth=1) as run:
        seen = []
        for frame in run:
            seen.append(None if frame["total"] is None else (frame["total"][0, 0], frame["right"][0, 0]))
            if frame["right"] is not None:
                frame["right"][:] = 99
    assert seen == [(10, 10), (11, 10), None, (23, 20), (24, 20), (25, 20), None]
    assert (run.stats().dropped, [each.frames for each in run.stats().sources.values()]) == (0, [7, 2])


def test_video_is_rgb_on_both_sides(tmp_path):
    with Graph(n.write_video(n.pattern(width=64, height=48, count=3), tmp_path / "v.mp4")).run("cpu") as run:
        run.wait()
    pairs = matches(n.video(tmp_path / "v.mp4"), n.video(tmp_path / "v.mp4"), tolerance=0)
    assert [left.shape for left, _ in pairs] == [(48, 64, 3)] * 3
    for left, right in pairs:
        same(left, right)


def test_a_stalled_live_follower_is_skipped_and_used_again():
    resume = threading.Event()

    def follower():
        resume.wait(60)
        yield Item("back", 3)

    def leader():
        yield from (Item(k, k) for k in range(3))
        until(lambda: run.stats().sources["frames#2"].state == "ended")
        yield Item(3, 3)

    run = Graph(f=n.sync(n.frames(leader()), n.frames(follower(), live=True), tolerance=0.01)[1]).run("cpu")
    with run:
        assert [frame["f"] for frame in itertools.islice(run, 3)] == [None] * 3
        resume.set()
        assert [frame["f"] for frame in run] == ["back"]


def test_live_sources_meet_on_one_clock_and_the_leader_ends_the_run():
    follower = n.frames(itertools.count(), live=True, pace=True, fps=200)
    leader, other = n.sync(n.frames(range(20), live=True, pace=True, fps=100), follower, tolerance=60)
    frames, stats, _ = finish(Graph(leader=leader, other=other))
    found = [frame["other"] for frame in frames if frame["other"] is not None]
    assert found == sorted(found) != []
    assert all(frame["leader"] == frame.index for frame in frames)
    assert stats.frames + stats.dropped == 20


@pytest.mark.parametrize(
    ("lead", "follow", "expected"),
    [
        (range(8), [0, 1, 2, -1e6, 4, 5, 6, 7], [0, 1, 2, None, 4, 5, 6, 7]),
        (range(20, 26), [20, 21, *range(12)], [0, 1, None, None, None, None]),
        ([20, 21, 22, *range(9)], [20, 21, *range(9)], [0, 1, None, *range(2, 11)]),
    ],
)
def test_a_clock_that_goes_back_holds_nothing_up(lead, follow, expected):
    assert [found for _, found in matches(timed(lead), timed(follow), tolerance=0.1)] == expected


def test_a_following_file_that_fails_is_an_error_and_a_camera_is_not():
    frames = []
    _, follower = n.sync(n.frames(range(9)), n.frames(dying(3)), tolerance=0)
    with pytest.raises(SourceError, match="unplugged"), Graph(f=follower).run("cpu") as run:
        frames.extend(run)
    assert [frame["f"] for frame in frames] == [0, 1, 2]
    assert matches(n.frames(range(2)), n.frames(dying(0), live=True), tolerance=0) == [(0, None), (1, None)]


def test_named_outputs_and_a_followers_reconnect():
    def read(_):
        for k in range(3):
            yield Capture({"x": Datum(k)} | ({"y": Datum(-k)} if k != 1 else {}), discontinuity=k == 2)

    node = add_node(Read(GeneratorSource.factory(read), "feed"))
    _, x, y = n.sync(n.frames(range(3)), named_output(node, "x"), named_output(node, "y"), tolerance=0)
    frames = finish(Graph(x=x, y=y))[0]
    assert [(f["x"], f["y"], f.discontinuity) for f in frames] == [
        (0, 0, False),
        (1, None, False),
        (2, -2, True),
    ]


def test_rigs_of_synchronized_cameras_merge():
    def rig(base):
        return n.sync(n.frames(flat(1, 2, 3)), n.frames(flat(base, base + 1)), tolerance=0)

    left, right = n.merge({"a": rig(10), "b": n.sync(n.frames(itertools.repeat(flat(0)[0])), n.frames([]))})
    with Graph(total=n.add(left, right)).run("cpu") as run:
        run.remove_source("b")
        run.add_source("b", rig(20))
        seen = by_source(run, lambda f: f["total"] is not None and f["total"][0, 0])
    assert (seen["a"], seen["b"][-3:]) == ([11, 13, False], [21, 23, False])
    assert sorted(run.stats().sources) == ["a", "a/frames", "b", "b/frames"]


def found(lead, follow, tolerance=None, **options):
    return [each for _, each in matches(timed(lead), timed(follow), tolerance=tolerance, **options)]


TIMES = 100 + np.arange(30) / 10


@pytest.mark.parametrize("jitter", [0, 0.15])
@pytest.mark.parametrize("rates", [(10, 10), (0.1, 0.1), (1000, 1000), (30, 10), (10, 30)])
def test_by_default_cameras_half_a_period_apart_match_every_frame(rates, jitter):
    random = np.random.default_rng(0)
    counts = [20 * round(rate / min(rates)) for rate in rates]
    lead, follow = (
        (np.arange(c) + random.uniform(-jitter, jitter, c)) / r for c, r in zip(counts, rates, strict=True)
    )
    follow += 0.5 / rates[1]
    expected = [abs(follow - time).round(9).argmin() for time in lead]
    assert found(lead, follow, depth=1) == expected


def test_a_lost_frame_is_skipped_and_an_explicit_tolerance_is_kept():
    kept = [k for k in range(30) if k not in (7, 20, 21, 29)]
    assert found(TIMES, TIMES[kept]) == [kept.index(k) if k in kept else None for k in range(30)]
    assert found(TIMES, TIMES + 0.05, tolerance=0.02) == [None] * 30


@pytest.mark.parametrize("place", [0, 1, 12])
@pytest.mark.parametrize("shift", [1e9, 1e4, -1e4, 1.55])
@pytest.mark.parametrize("side", [0, 1])
def test_a_stray_time_in_a_file_costs_its_own_frame_alone(side, shift, place):
    sides = [TIMES.copy(), TIMES + 0.001]
    sides[side][place] += shift
    assert found(*sides, depth=1) == [None if k == place else k for k in range(30)]


@pytest.mark.parametrize("shift", [-101, -1, 1.7e9])
@pytest.mark.parametrize("starts", [(10, 30), (30, 10), (10, 10), (10, 20), (20, 10)])
def test_files_go_on_matching_when_their_clocks_reset(starts, shift):
    lead, follow = (TIMES + shift * (np.arange(30) >= start) for start in starts)
    assert found(lead, follow + 0.03, depth=1) == list(range(30))


def test_frames_a_little_out_of_order_hold_nothing_up():
    follow = TIMES[[0, 1, 2, 3, 4, 5, 9, 6, 7, 8, *range(10, 30)]]
    assert found(TIMES + 0.01, follow, depth=1)[10:] == list(range(10, 30))


def test_a_live_leader_loses_no_frames_that_are_released_together():
    admission, queue = AdmissionQueue(window=None), SourceQueue(ReadCredit(), is_live=True, max_age=None)
    source = SourceState("leader", SourceEntry(None), SourceStatus(), queue, None, None)

    def release(number, at):
        frame = InFlightFrame(source, number, 0, None, None, {}, [], arrived=number / 10, breaks=0)
        frame.held = at - frame.arrived
        admission.put(frame)
        return [each.index for each in queue.waiting]

    assert [release(number, 1.0) for number in range(3)][-1] == [0, 1, 2]
    assert (release(20, 2.0), release(21, 2.1), source.dropped) == ([20], [21], 4)
