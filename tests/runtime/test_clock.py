"""Live times when the system clock is set, and the times of files whose stamps stray."""

import itertools
import queue
import time
from types import SimpleNamespace

import numpy as np
import pytest

from aclflow import Graph, Item
from aclflow import nodes as n
from aclflow.graph.operations import Read
from aclflow.graph.protocols import GeneratorSource
from aclflow.graph.values import Capture, Datum
from aclflow.io.video.timing import FrameClock, PacketClock, without_strays
from aclflow.nodes.build.construction import add_node, named_output
from aclflow.runtime.sources import clock as clock_module
from aclflow.runtime.sources.clock import LiveClock, Pacer, with_strays_flagged
from aclflow.runtime.sources.sync import Follower
from tests.support import finish
from tests.support.feeds import Client, loopback
from tests.support.footage import make, number_of, played

DAY = 86400


@pytest.fixture
def machine(monkeypatch):
    """Both of the live clock's own clocks, which move only when the test moves them."""
    fake = SimpleNamespace(counter=5.0, offset=1e9)
    fake.perf_counter, fake.time = lambda: fake.counter, lambda: fake.counter + fake.offset
    monkeypatch.setattr(clock_module, "time", fake)
    return fake


@pytest.fixture
def system(monkeypatch):
    """The system clock, `ahead` of the real one."""
    real, fake = time.time, SimpleNamespace(ahead=0.0)
    monkeypatch.setattr(time, "time", lambda: real() + fake.ahead)
    return fake


@pytest.mark.parametrize("step", [1, -1, 400 * DAY, -400 * DAY])
def test_a_step_is_followed_and_counted_once(machine, step):
    clock = LiveClock()
    machine.offset += step
    assert [clock.read(), clock.read()] == [(1e9 + 5 + step, 5, 1)] * 2
    assert clock.steady() == 1e9 + 5


@pytest.mark.parametrize("rate", [5e-4, -5e-4, 0.08, -0.08])
def test_slewing_is_followed_with_no_step(machine, rate):
    clock = LiveClock()
    for _ in range(2000):
        machine.counter += 1
        machine.offset += rate
        assert clock.read() == (pytest.approx(machine.time(), abs=1e-5), machine.counter, 0)


def test_a_small_correction_never_takes_time_back(machine):
    clock, readings = LiveClock(), []
    for number in range(30):
        machine.counter += 0.04
        machine.offset -= 0.3 * (number == 3)
        readings.append(clock.read())
    assert np.diff([each.time for each in readings]).min() > 0
    assert readings[-1] == (pytest.approx(machine.time(), abs=1e-5), machine.counter, 0)


def test_an_interrupted_reading_is_no_step(machine):
    def slowly():
        machine.counter += 3
        return machine.counter - 1 + machine.offset

    clock = LiveClock()
    machine.time = slowly
    assert clock.read() == (1e9 + 8, 8, 0)


def pushed(make=lambda item: item, **options):
    """A live source, and the function that gives it a frame."""
    items = queue.SimpleQueue()
    return n.frames(map(make, iter(items.get, None)), live=True, **options), items.put


def anchored():
    """A source that dates its frames by its context's clock, as a camera does."""
    items = queue.SimpleQueue()

    def read(context):
        for item in iter(items.get, None):
            yield Capture({"x": Datum(item)}, context.now())

    return named_output(add_node(Read(GeneratorSource.factory(read), "camera", live=True)), "x"), items.put


@pytest.mark.parametrize("step", [DAY, -DAY])
def test_each_live_source_follows_the_system_clock_and_marks_one_frame(system, step):
    sources = {
        "arrival": pushed(max_age=600),
        "camera": anchored(),
        "system": pushed(lambda k: Item(k, time.time()), pace=True),
        "own": pushed(lambda k: Item(k, k)),
    }
    with Graph(v=n.merge({name: s for name, (s, _) in sources.items()})).run("cpu") as run:
        for number in range(4):
            system.ahead = step * (number >= 2)
            for name, (_, push) in sources.items():
                before = time.time()
                push(number)
                frame = next(run)
                assert (frame.source, frame.discontinuity) == (name, number == 2 and name != "own")
                assert (
                    frame.time == number if name == "own" else before - 0.5 < frame.time < time.time() + 0.5
                )
        stats = run.stats()
        for _, push in sources.values():
            push(None)
    assert (stats.dropped, 0 <= stats.latency.max < DAY / 2, 0 < stats.elapsed < DAY / 2) == (0, True, True)


def test_clients_and_submitted_frames_follow_it_too(system):
    with (
        loopback() as server,
        Graph(v=n.receive(server, listen=True)["v"]).run("cpu") as served,
        Graph(v=n.input("v")).run("cpu") as asked,
        Client(server) as client,
    ):
        for ahead, marked in [(0, False), (DAY, True), (DAY, False), (0, True)]:
            system.ahead = ahead
            before = time.time()
            client.send(v=1)
            for frame in (next(served), asked.submit(v=1)):
                assert (before - 0.5 < frame.time < time.time() + 0.5, frame.discontinuity) == (True, marked)


@pytest.mark.parametrize("step", [DAY, -DAY])
@pytest.mark.parametrize("follower", [pushed, anchored])
def test_sync_matches_across_a_step_and_marks_one_frame(system, step, follower, monkeypatch):
    (leading, lead), (following, follow) = pushed(), follower()
    put, arrived = Follower._receive, queue.SimpleQueue()
    monkeypatch.setattr(Follower, "_receive", lambda *given: put(*given) or arrived.put(None))
    with Graph(v=n.sync(leading, following, tolerance=600)[1]).run("cpu") as run:
        frames = []
        for number in range(4):
            follow(number)
            arrived.get(timeout=60)
            system.ahead = step * (number >= 2)  # between the follower's frame and the leader's
            lead(number)
            frames.append(next(run))
        lead(None), follow(None)
    assert [(f["v"], f.discontinuity) for f in frames] == [(k, k == 2) for k in range(4)]


@pytest.mark.parametrize("shift", [1e6, -1e6, 60, -60])
def test_a_stray_time_does_not_hold_up_a_paced_source(shift):
    pacer, now, released = Pacer(), 0.0, []
    captures = [Capture({}, 100 + k / 10 + shift * (k == 5)) for k in range(10)]
    for capture, is_stray in with_strays_flagged(captures):
        now += 0 if is_stray else pacer.wait(capture.time, now, afresh=False)
        released.append(now)
    assert released == pytest.approx(np.arange(10) / 10, abs=0.21)
    items = [Item(k, k / 1000 + 50 * shift * (k == 2)) for k in range(5)]
    with Graph(v=n.frames(items, pace=True)).run("cpu") as run:
        assert [frame.time for frame in run] == [item.time for item in items]


def test_a_paced_source_keeps_its_pauses():
    pacer, flagged = Pacer(), with_strays_flagged(Capture({}, each) for each in (5, 6, 66, 67))
    assert [(pacer.wait(each.time, 0, afresh=False), stray) for each, stray in flagged] == [
        (wait, False) for wait in (0, 1, 61, 62)
    ]


def mended(stamps, period=0.1):
    clock = FrameClock()
    return [clock.time(stamp, period) for _, stamp in without_strays(stamps, lambda each: each, period)]


@pytest.mark.parametrize("start", [0, 1000])
@pytest.mark.parametrize(
    ("place", "shift"), [*itertools.product([1, 2, 9], [1e6, -1e6, 0.7, -0.7]), (0, 1e6)]
)
def test_one_stray_stamp_moves_no_frame(place, shift, start):
    times = start + np.arange(20) / 10
    assert mended(times + shift * (np.arange(20) == place)) == pytest.approx(times)


@pytest.mark.parametrize("suffix", ["mkv", "ts"])
@pytest.mark.parametrize("place", [0, 12])
def test_one_stray_stamp_in_a_file_moves_neither_frames_nor_clips(tmp_path, suffix, place):
    def stray(packets):
        packets[place].pts += round(5000 / packets[place].time_base)
        return packets

    video = n.video(make(tmp_path / f"a.{suffix}", edit=stray))
    trigger = n.map(lambda picture: number_of(picture) == 15, video)
    frames = finish(
        Graph(n.write_clips(video, trigger, clip := tmp_path / "b.mp4", before=9, after=9), t=trigger)
    )[0]
    assert np.diff([frame.time for frame in frames]) == pytest.approx([0.1] * 29, abs=1e-3)
    numbers, shown, _ = zip(*played(clip), strict=True)
    assert (list(numbers), shown) == (list(range(30)), pytest.approx(np.arange(30) / 10, abs=1e-3))


def test_a_pause_is_kept_and_a_reset_is_bridged():
    assert mended([0, 0.1, 50, 50.1, 99]) == pytest.approx([0, 0.1, 50, 50.1, 99])
    assert mended([7, 7.1, 7.2, 0, 0.1]) == pytest.approx([7, 7.1, 7.2, 7.3, 7.4])


def test_only_a_leap_is_held_and_a_failure_does_not_lose_it():
    def stamps():
        for stamp in (0, 0.1, 50):
            read.append(stamp)
            yield stamp
        raise OSError

    read, items = [], without_strays(stamps(), lambda each: each, 0.1)
    assert [(next(items)[1], len(read)) for _ in range(3)] == [(0, 1), (0.1, 2), (50, 3)]
    with pytest.raises(OSError):
        next(items)


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("shift", [1e6, -1e6])
@pytest.mark.parametrize("place", [4, 5, 6])
def test_one_stray_stamp_moves_no_other_packet(place, shift, live):
    times = np.array([0, 3, 1, 2, 6, 4, 5, 9, 7, 8, 12, 10, 11]) / 10
    stamps, clock = list(500 + times + shift * (np.arange(13) == place)), PacketClock(0.1)
    if not live:
        stamps = [stamp for _, stamp in without_strays(stamps, lambda each: each, 0.1, reordered=True)]
    shown = [clock.time(stamp, k == 0, k / 10 if live else None) for k, stamp in enumerate(stamps)]
    assert np.delete(shown, place) == pytest.approx(np.delete(times, place))
    assert shown[place] == pytest.approx(times[place], abs=0.35)
