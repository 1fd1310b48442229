"""Random runs under every kind of pressure at once give the results of plain runs, one source at a time."""

import os
import random
import threading
import time
from collections import defaultdict

import numpy as np
import pytest

from aclflow import Graph, Item
from aclflow import nodes as n
from tests.support import finish, noise
from tests.support.faults import flaky_devices, nothing_leaked
from tests.support.feeds import PATIENCE, until

SHAPES = [(9, 11), (130, 140), (150, 131), (64, 64)]
SEEDS = range(int(os.environ.get("ACLFLOW_STRESS_SEEDS", "12")))


def scene(rng):
    items, shape = [], rng.choice(SHAPES)
    for _ in range(rng.randint(1, 25)):
        shape = rng.choice(SHAPES) if rng.random() < 0.15 else shape
        items.append(Item(noise(shape, seed=rng.getrandbits(30)), discontinuity=rng.random() < 0.05))
    return items


class Tally:
    def __init__(self):
        self.total = 0

    def __call__(self, picture):
        self.total += int(picture[0, 0])
        return self.total


def has_faults(seed):
    return seed % 3 > 0


def build(source, seed, *, is_slow=False):
    """Returns the streams of a random graph. With `is_slow`, its functions take a moment on some frames.

    A function is not called again after a hand-over, so where devices fail, none depends on state that restarts.
    """

    def invert(picture):
        time.sleep(0.003 * (is_slow and picture[0, 0] % 5 == 0))
        return 255 - picture

    rng, pictures, results = random.Random(seed), [source], {}
    steps = [
        lambda a, _: n.add(a, 3),
        lambda a, _: n.box(a, 3),
        n.absdiff,
        n.bitwise_xor,
        lambda a, _: n.absdiff(a, a if has_faults(seed) else n.previous(a)),
        lambda a, _: n.map(invert, a, workers=3),
        lambda a, _: n.map(lambda each: list(map(invert, each)), a, batch=4),
        lambda a, b: n.otherwise(n.add(n.when(n.map(lambda each: each[0, 0] % 2, b), a), 1), b),
    ]
    for _ in range(rng.randint(3, 8)):
        pictures.append(rng.choice(steps)(rng.choice(pictures), rng.choice(pictures)))
    for place, picture in enumerate([pictures[-1], *rng.sample(pictures, 2)]):
        results[f"picture{place}"] = picture
    results["change"] = n.absdiff(last := rng.choice(pictures), n.previous(last))
    return results | {"tally": n.stateful(Tally, rng.choice(pictures), restart=not has_faults(seed))}


def expected_of(items, frames, seed):
    """Runs one source plainly, with the restarts that hand-overs caused."""
    marked = [
        Item(item.array, discontinuity=frame.discontinuity)
        for item, frame in zip(items, frames, strict=False)
    ]
    return finish(Graph(**build(n.frames(marked), seed)), depth=1)[0]


class Indices:
    def __init__(self):
        self.written = defaultdict(list)

    def write(self, frame, _):
        self.written[frame.source].append(frame.index)


def stress(seed, devices, device):
    rng, sink, is_over = random.Random(seed), Indices(), threading.Event()
    scenes = {name: scene(rng) for name in "abcdef"}
    first, later, removed, got = list("abc"), list("def"), set(), defaultdict(list)

    def keeping_the_run_open():
        is_over.wait(PATIENCE)
        yield from ()

    members = {name: n.frames(rng.choice([list, iter])(scenes[name])) for name in first}
    source = n.merge(members | {"idle": n.frames(keeping_the_run_open)})
    streams = build(source, seed, is_slow=True)
    for each in devices if has_faults(seed) else ():
        each.break_at(rng.choice([None, "run", "submit", "create_tensor", "configure"]), rng.randrange(60))
    options = {
        "fuse": rng.random() < 0.4,
        "depth": rng.choice([None, None, 1, 3, 16]),
        "memory_limit": rng.choice([None, 1_500_000, 3_000_000]),
    }
    with Graph(n.write(lambda: sink, streams["tally"]), **streams).run(device, **options) as run:
        for frame in run:
            got[frame.source].append(frame)
            if rng.random() < 0.02 and (running := sorted(set(first) - removed - {frame.source})):
                removed.add(name := rng.choice(running))
                run.remove_source(name)
            is_done = all(len(got[name]) == len(scenes[name]) for name in set(first) - removed)
            if later and (is_done or rng.random() < 0.1):
                first.append(name := later.pop())
                run.add_source(name, n.frames(scenes[name]))
            elif is_done:
                is_over.set()
        peaks = [each.peak_bytes for each in run.stats().devices.values()]
    assert is_over.is_set() and max(peaks) <= (options["memory_limit"] or np.inf)
    for name, frames in got.items():
        items = scenes[name]
        count = len(frames) if name in removed else len(items)
        assert [frame.index for frame in frames] == sink.written[name] == list(range(count))
        breaks = [
            place > 0
            and (items[place].discontinuity or items[place].array.shape != items[place - 1].array.shape)
            for place in range(count)
        ]
        marks = [frame.discontinuity for frame in frames]
        assert all(mark for mark, is_due in zip(marks, breaks, strict=True) if is_due)
        assert sum(marks[1:]) <= sum(breaks) + sum(each.broken for each in devices)
        for frame, expected in zip(frames, expected_of(items, frames, seed), strict=True):
            for key in frame:
                assert np.array_equal(frame[key], expected[key]), (name, frame.index, key, marks, options)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_run_with_failing_devices_equals_plain_runs(seed):
    with flaky_devices("first", "second") as devices, nothing_leaked(*devices):
        stress(seed, devices, "auto")


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 6])
@pytest.mark.parametrize("copies", [False, True])
def test_a_random_run_on_a_driver_equals_plain_runs(seed, copies, driver, copying):
    stress(seed, [], copying(driver) if copies else driver)


def test_a_hand_over_restarts_host_state_that_has_already_passed_a_later_discontinuity():
    source = n.frames(
        [Item(np.full((4, 4), number, np.uint8), discontinuity=number == 2) for number in range(3)]
    )
    before, started = n.previous(n.map(np.copy, source)), threading.Event()
    with flaky_devices("flaky") as [device]:
        device.break_at("configure")
        gate = n.map(lambda picture: (started.wait(PATIENCE), picture)[1], source)
        with Graph(before=before, added=n.add(gate, 1)).run("auto", depth=4) as run:
            until(
                lambda: (
                    [each.frames for name, each in run.stats().stages.items() if "previous" in name] == [3]
                )
            )
            started.set()
            assert [(frame.discontinuity, frame["before"][0, 0]) for frame in run] == [
                (True, 0),
                (False, 0),
                (True, 2),
            ]
