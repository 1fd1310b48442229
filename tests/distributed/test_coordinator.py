"""Which worker gets which source, and who is blamed for a loss. The tests play the workers."""

import time
from types import SimpleNamespace

import pytest

from aclflow.distributed import records
from aclflow.distributed.coordinator import Coordinator
from aclflow.distributed.messages import Ending, Opened, Report, Result
from aclflow.graph.operations import Read
from aclflow.graph.values import FrameInfo
from aclflow.observe.stats import StageStats, Stats, latency_of
from aclflow.runtime.parameters import Parameters
from aclflow.runtime.results import Frame
from aclflow.system.waking import Notifier

CAMERA, FILE = Read(None, "camera", live=True), Read(None, "file", files=list, never_waits=True)


def coordinating(sources, *, keeps_places=False):
    coordinator = Coordinator(Parameters([]), [], Notifier(), keeps_places=keeps_places, least_backlog=2)
    for name, read in sources.items():
        coordinator.add_source(name, read, b"", lambda _: None, {})
    return coordinator


def join(coordinator, place):
    return coordinator.join(place, Opened(Report(), "cpu", cores=1), lambda: None)


def result_of(start):
    return Result(
        start.serial,
        Frame(
            {}, FrameInfo(start.name, start.resume_at.done if start.resume_at else 0, 0.0, None, 0, False), {}
        ),
        [],
        0,
        True,
    )


def test_files_wait_for_whichever_worker_is_free_and_cameras_do_not():
    coordinator = coordinating(
        {f"file {number}": FILE for number in range(600)} | dict.fromkeys("abcd", CAMERA)
    )
    slow, quick = join(coordinator, "slow"), join(coordinator, "quick")
    coordinator.begin()
    states = [each.state for each in coordinator.stats(0).sources.values()]
    assert (states.count("waiting"), len(coordinator.commands(slow).start)) == (596, 4)
    read = []
    while files := [each for each in coordinator.commands(quick).start if each.name.startswith("file")]:
        assert len(files) <= 2
        read += files
        coordinator.receive(quick, Report(endings=[Ending(each.serial, None, False) for each in files]))
    assert len(read) == 598 and not coordinator.commands(slow).start


def test_a_new_worker_takes_its_share_of_live_cameras_and_no_file():
    coordinator = coordinating({"file": FILE} | dict.fromkeys("abc", CAMERA))
    first = join(coordinator, "first")
    coordinator.begin()
    given = {each.serial: each.name for each in coordinator.commands(first).start}
    second = join(coordinator, "second")
    assert sorted(given[serial] for serial in coordinator.commands(first).stop) == ["a", "b"]
    assert [(each.name, each.resume_at.done) for each in coordinator.commands(second).start] == [
        ("a", 0),
        ("b", 0),
    ]


@pytest.mark.parametrize("names", [["poison", "a", "b"], ["a", "b", "poison"]])
def test_a_source_that_keeps_killing_workers_fails_alone(names):
    """The worker dies before any source that runs beside the bad one can give a result."""
    coordinator = coordinating(dict.fromkeys(names, CAMERA), keeps_places=True)
    worker, losses = join(coordinator, "only"), 0
    coordinator.begin()
    while started := coordinator.commands(worker).start:
        if any(each.name == "poison" for each in started):
            coordinator.lose(worker, "has died")
            worker, losses = join(coordinator, "only"), losses + 1
        else:
            coordinator.receive(worker, Report(results=list(map(result_of, started))))
    assert (losses, coordinator.placement()) == (5, {"a": "only/cpu", "b": "only/cpu"})
    assert "'poison' gave no result while 5 workers were lost" in str(coordinator.outcomes.error())


def crash_after_results(coordinator, workers, name, *, spares):
    """Has each worker give results and the one with this camera crash. Returns the sources that were with it."""
    places = []

    def add_spare():
        places.append(f"spare {len(workers)}")
        return places[0]

    for worker in workers.values():
        coordinator.receive(worker, Report(results=list(map(result_of, coordinator.commands(worker).start))))
    worker = workers[coordinator.placement()[name].partition("/")[0]]
    names = {each.name for each in worker.sources.values()}
    coordinator.lose(worker, "has died", add_spare if len(workers) <= spares else lambda: None)
    workers |= {place: join(coordinator, place) for place in (worker.place, *places)}
    return names


@pytest.mark.parametrize("bad", "afp")
@pytest.mark.parametrize(("spares", "sizes"), [(9, [16, 16, 8, 4, 2, 1, 1, 1]), (1, [16, 16] + [8] * 6)])
def test_a_camera_that_gives_results_before_each_crash_ends_up_alone(bad, spares, sizes):
    coordinator = coordinating(dict.fromkeys("abcdefghijklmnop", CAMERA), keeps_places=True)
    workers = {"first": join(coordinator, "first")}
    coordinator.begin()
    assert [len(crash_after_results(coordinator, workers, bad, spares=spares)) for _ in sizes] == sizes
    assert (
        len(workers) == 1 + min(spares, 4)
        and len(placed := coordinator.placement()) == 16
        and all(placed.values())
    )
    for name, read in ("camera", CAMERA), ("file", FILE):
        coordinator.add_source(name, read, b"", lambda _: None, {})
        assert coordinator.placement()[name] == "first/cpu"


def test_crashes_that_are_far_apart_start_no_spare_worker(monkeypatch):
    monkeypatch.setattr(records, "_HARMLESS_SECONDS", -1.0)
    coordinator = coordinating(dict.fromkeys("ab", CAMERA), keeps_places=True)
    workers = {"first": join(coordinator, "first")}
    coordinator.begin()
    assert all(crash_after_results(coordinator, workers, "a", spares=9) == {"a", "b"} for _ in range(5))


@pytest.mark.parametrize(("seconds", "is_running"), [(5, False), (7 * 24 * 3600, True)])
def test_a_camera_that_is_down_is_not_blamed_for_workers_lost_weeks_apart(monkeypatch, seconds, is_running):
    clock = SimpleNamespace(
        now=0.0, monotonic=lambda: clock.now, time=time.time, perf_counter=time.perf_counter
    )
    monkeypatch.setattr(records, "time", clock)
    coordinator = coordinating({"camera": CAMERA})
    coordinator.begin()
    for _ in range(6):
        worker = join(coordinator, "node")
        clock.now += seconds
        coordinator.lose(worker, "has died")
    assert bool(coordinator.placement()) == is_running


def test_no_total_falls_or_leaps_when_workers_come_and_go():
    coordinator = coordinating(dict.fromkeys("ab", CAMERA))
    old = join(coordinator, "old")
    coordinator.begin()

    def report(worker, seconds, busy):
        stages = {"stage": StageStats("cpu", seconds, busy, seconds - busy)}
        coordinator.receive(
            worker, Report(stats=Stats(seconds, seconds, seconds, latency_of([]), {}, stages, {}))
        )
        total = coordinator.stats(0)
        return total.dropped, total.stages["stage"].frames, total.stages["stage"].busy

    assert report(old, 1000, 100) == (1000, 1000, 100)
    new = join(coordinator, "new")
    assert report(new, 2, 2) == (1002, 1002, 101)
    coordinator.lose(old, "has died")
    assert report(new, 3, 3) == (1003, 1003, 102)
