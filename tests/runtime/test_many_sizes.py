"""Pictures of ever new sizes leave a run's memory bounded, and `bytes_held` says what it holds."""

import gc
import threading

import cv2
import numpy as np
import pytest

from aclflow import Graph
from aclflow import nodes as n
from aclflow.plans import cache
from aclflow.runtime import host_pools, memory
from tests.support import device_stats, noise, same
from tests.support.faults import flaky_devices, nothing_leaked
from tests.support.feeds import PATIENCE

LIMIT = 1 << 20


def photos(count):
    return (noise((150 + place % 7, 160 + place // 7, 3), seed=place) // 2 for place in range(count))


def allocated(device):
    gc.collect()
    return sum(buffer.nbytes for buffer in list(device.buffers.values()))


@pytest.fixture
def small_caches(monkeypatch):
    monkeypatch.setattr(memory, "IDLE_BYTES", LIMIT // 2)
    monkeypatch.setattr(host_pools, "_RECENT_BYTES", LIMIT // 4)


def brightened(s):
    return n.add(n.box(n.flip(s), 1), 1)


@pytest.mark.parametrize("build", [brightened, lambda s: n.nn.relu(n.to_tensor(s))])
@pytest.mark.parametrize("is_limited", [False, True])
def test_submitted_photos_of_many_sizes_are_counted_and_bounded(build, is_limited, request):
    """The test device's own count of its buffers is the independent measure."""
    limit = 2 * LIMIT
    if not is_limited:
        request.getfixturevalue("small_caches")
    with flaky_devices("flaky") as [device], nothing_leaked(device):
        graph = Graph(out=build(n.input("image")))
        with graph.run("flaky", memory_limit=limit if is_limited else None) as run:
            for place, photo in enumerate(photos(60)):
                run.submit(image=photo)
                if place % 10 == 9:
                    truth, held = allocated(device), device_stats(run.stats(), "flaky").bytes_held
                    assert truth <= limit + photo.nbytes
                    assert abs(held - truth) <= 0.1 * truth + photo.nbytes
        del run, graph


def test_a_size_that_returns_just_as_its_idle_plan_expires_keeps_that_plan(monkeypatch):
    monkeypatch.setattr(memory, "IDLE_SECONDS", 0.0)
    with Graph(out=n.add(n.input("image"), 1)).run("cpu") as run:
        for photo in [*photos(2)] * 10:
            same(run.submit(image=photo)["out"], photo + 1)


def test_a_pool_that_another_worker_has_just_closed_reserves_no_memory(monkeypatch):
    monkeypatch.setattr(host_pools, "_RECENT_BYTES", 8)  # A function then keeps the pool of one size.
    first, second = photos(2)
    has_joined, is_closed, usual = threading.Event(), threading.Event(), host_pools.HostPools.grow_and_lease

    def overtaken(pools, shared):
        if shared.size[0] == first.shape:
            has_joined.set()
            assert is_closed.wait(PATIENCE)
        else:
            is_closed.set()
        return usual(pools, shared)

    def picture(number):
        return second if number and has_joined.wait(PATIENCE) else first

    monkeypatch.setattr(host_pools.HostPools, "grow_and_lease", overtaken)
    with Graph(out=n.map(picture, n.frames(range(2)), workers=2)).run("cpu") as run:
        for frame, expected in zip(run, [first, second], strict=True):
            same(frame["out"], expected)
    assert device_stats(run.stats(), "cpu").bytes_held == 0


def test_calls_of_apply_keep_no_buffers_and_a_bounded_number_of_plans(monkeypatch):
    monkeypatch.setattr(cache, "CACHE_BYTES", 1 << 17)
    with flaky_devices("flaky") as [device], nothing_leaked(device):
        graph, functions = Graph(out=brightened(n.input("image"))), []
        for photo in photos(40):
            graph.apply(image=photo, device="flaky")
        assert allocated(device) == 0
        functions = [each for each in gc.get_objects() if getattr(type(each), "__name__", "") == "_Function"]
        assert 0 < len(functions) < device.calls["configure"] / 2


@pytest.mark.parametrize("copies", [False, True])
def test_a_folder_of_photos_of_many_sizes_stays_within_the_limit(driver, copying, copies, tmp_path):
    for place, photo in enumerate(photos(21)):
        cv2.imwrite(str(tmp_path / f"{place:02}.png"), photo[..., ::-1])
    graph = Graph(out=n.add(n.images(tmp_path), 1))
    with graph.run(copying(driver) if copies else driver, memory_limit=LIMIT, strict=True) as run:
        for frame, photo in zip(run, photos(21), strict=True):
            same(frame["out"], photo + np.uint8(1))
        [stats] = run.stats().devices.values()
    assert 0 < stats.peak_bytes <= LIMIT
