"""Planning by lifetime, pools and `memory_limit`."""

import gc
import itertools
import re
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import aclflow
from aclflow import Graph
from aclflow import nodes as n
from aclflow.compiler.memory import Lifetime, MemoryManager
from aclflow.devices.backend import PAGE, page_aligned
from aclflow.graph.spec import plain_spec
from aclflow.ir.tensor import Plane, Storage, serials
from aclflow.observe.latencies import Latencies
from tests.support import device_stats, finish, noise

IMAGE = noise((200, 300))
BUFFERS = st.lists(
    st.tuples(st.integers(1, 5000), st.integers(0, 9), st.integers(0, 4)), min_size=8, max_size=40
)


@pytest.mark.parametrize(
    "manager", [MemoryManager("offset"), MemoryManager("buffer"), MemoryManager("offset", 256, 8192)]
)
@given(BUFFERS)
def test_buffers_that_are_alive_together_never_overlap(manager, buffers):
    spans = {
        Storage(plain_spec((size,), "uint8")): Lifetime(first, first + steps)
        for size, first, steps in buffers
    }
    plan = manager.plan(spans)
    for storage, (block, offset) in plan.places.items():
        assert offset % 256 == 0
        assert offset + storage.spec.nbytes <= plan.blocks[block] <= manager.max_block
    for a, b in itertools.combinations(spans, 2):
        (block, start), (other_block, other_start) = plan.places[a], plan.places[b]
        if block == other_block and spans[a].first <= spans[b].last and spans[b].first <= spans[a].last:
            assert start + a.spec.nbytes <= other_start or other_start + b.spec.nbytes <= start


def chain(source, length):
    for _ in range(length):
        source = n.equalize(source)
    return Graph(out=source)


def test_a_long_chain_holds_no_more_than_a_short_one(device):
    short, long = (
        device_stats(finish(chain(n.frames([IMAGE]), k), device)[1], device).bytes_held for k in (3, 12)
    )
    assert long == short


def test_a_steady_stream_allocates_nothing(device):
    source = n.frames(itertools.repeat(IMAGE, 300))
    graph = Graph(
        out=n.add(n.map(np.copy, n.gaussian(source)), n.previous(source)), counts=n.histogram(source)
    )
    with graph.run(device, depth=4) as run:
        seen = [device_stats(run.stats(), device) for frame in run if frame.index in (8, 299)]
    # A thread that is preempted just before it lets go of an array makes a pool take a spare one.
    assert 0 < seen[0].allocations <= seen[1].allocations <= seen[0].allocations + 2
    assert seen[0].bytes_held > 0
    assert abs(seen[0].bytes_held - seen[1].bytes_held) <= 2 * IMAGE.nbytes
    assert device_stats(run.stats(), device).bytes_held == 0


def test_the_runtime_keeps_nothing_for_each_frame(monkeypatch):
    class Discarded(Latencies):
        """The real class keeps each latency for up to a second, which could be the whole of this test."""

        def __init__(self, now):
            super().__init__(now)
            self.add = lambda seconds: None

        def tick(self, now):
            pass

    monkeypatch.setattr("aclflow.runtime.scheduler.Latencies", Discarded)
    with Graph(out=n.add(n.frames(itertools.repeat(IMAGE[:4, :4])), 1)).run("cpu") as run:
        list(itertools.islice(run, 500))
        tracemalloc.start()
        sizes = [
            tracemalloc.get_traced_memory()[0]
            for frame in itertools.islice(run, 4200)
            if frame.index % 700 == 0
        ]
        tracemalloc.stop()
    # A leak shows in every interval. The whole process is counted, so one interval may hold a table's resizing.
    assert np.diff(sizes).min() < 700 * 4


def test_large_blocks_lie_outside_the_heap():
    """In the heap, their huge pages would outlive them and make resident memory creep."""
    tracemalloc.start()
    block = page_aligned((8 << 20) + 1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    block[-1] = 1
    assert (peak < 1 << 20, block.ctypes.data % PAGE, block.size) == (True, 0, (8 << 20) + PAGE)
    with pytest.raises(MemoryError):
        page_aligned(1 << 60)


def test_kept_results_grow_the_pool_and_return_to_it(device):
    with Graph(out=n.add(n.frames(itertools.repeat(IMAGE)), 1)).run(device, depth=2) as run:
        counts = []
        for batch in (1, 40, 30, 30):
            kept = [frame["out"][0] for frame in itertools.islice(run, batch)]
            counts.append(device_stats(run.stats(), device).allocations)
            del kept
    assert counts[0] + 30 < counts[1] <= counts[2] == counts[3] <= counts[1] + 2


def test_memory_limit_lowers_the_number_in_flight(device):
    images = [IMAGE] * 20 + [noise((300, 300))] * 20 + [IMAGE] * 20
    graph = chain(n.frames(images), 3)
    expected, free, _ = finish(graph, device, depth=8)
    frames, limited, _ = finish(graph, device, depth=8, memory_limit=700_000)
    assert all(np.array_equal(a["out"], b["out"]) for a, b in zip(frames, expected, strict=True))
    assert (
        350_000 < device_stats(limited, device).peak_bytes <= 700_000 < device_stats(free, device).peak_bytes
    )


def test_a_limit_under_one_frame_is_an_error(device):
    with pytest.raises(aclflow.DeviceError, match=r"needs at least [\d,]+ bytes.*memory_limit=50,000"):
        finish(chain(n.frames([IMAGE]), 3), device, memory_limit=50_000)


def test_memory_limit_holds_when_a_python_node_or_a_tensor_grows(device):
    grown = n.map(lambda index: noise((64, 64) if index < 10 else (300, 300)), n.frames(range(30)))
    tensors = n.frames([noise((1, 3, side, side), "float32") for side in [16] * 10 + [80] * 20])
    for source in (grown, tensors):
        frames, stats, _ = finish(Graph(out=n.add(source, 1)), device, memory_limit=300_000)
        assert len(frames) == 30
        assert device_stats(stats, device).peak_bytes <= 300_000


def test_a_steady_stream_under_a_limit_allocates_nothing():
    with Graph(out=n.add(n.frames([IMAGE] * 600), 1)).run("cpu", memory_limit=200_000) as run:
        early, late = (run.stats().devices["cpu"].allocations for frame in run if frame.index in (20, 599))
    assert early == late


def test_large_arrays_are_copied_whole_by_several_threads(monkeypatch):
    monkeypatch.setattr("aclflow.runtime.host_pools.usable_cores", lambda: 6)
    arrays = [noise((1801, 5003), seed=seed)[::-1] for seed in range(3)]
    with Graph(result=n.frames(arrays)).run("cpu") as run:
        for frame, array in zip(run, arrays, strict=True):
            assert np.array_equal(frame["result"], array)


def test_fewer_large_frames_are_in_flight_than_small_ones():
    def in_flight(side):
        with Graph(result=n.threshold(n.frames([noise((side, side))] * 6), 9)).run("cpu") as run:
            next(run)
            return int(re.search(r"up to (\d+) frames in flight", run.explain())[1])

    assert (in_flight(256), in_flight(4096)) == (32, 4)


def test_slow_frames_keep_few_in_flight_and_quick_ones_many(monkeypatch):
    monkeypatch.setattr("aclflow.devices.cpu.NumpyBackend.is_gpu", True)

    def most_in_flight(slow_seconds):
        monkeypatch.setattr("aclflow.runtime.admission._SLOW_ON_GPU", slow_seconds)
        with Graph(result=n.threshold(n.frames([noise((8, 8))] * 80), 9)).run("cpu") as run:
            return max(run._executor._context.window.size for _ in run)

    assert most_in_flight(-1) == 4
    assert most_in_flight(1e9) == 64


def test_sizes_that_are_no_longer_used_give_their_memory_back(monkeypatch):
    monkeypatch.setattr("aclflow.runtime.memory.IDLE_SECONDS", 0)
    monkeypatch.setattr("aclflow.plans.cache.CACHE_BYTES", 1 << 20)
    graph = Graph(out=n.add(n.input("image"), 1))
    with graph.run("cpu", depth=1) as run:
        for less in range(100):
            image = IMAGE[: len(IMAGE) - less]
            assert np.array_equal(run.submit(image=image)["out"], np.minimum(image, 254) + 1)
        assert run.stats().devices["cpu"].bytes_held < 8 * IMAGE.nbytes
    assert len(graph._checked.plans._plans) <= 8


def test_a_graph_with_state_leaves_nothing_behind():
    source = n.frames([IMAGE] * 2)
    graph = Graph(out=n.absdiff(source, n.previous(n.foreground(source))))
    first = next(serials)
    finish(graph)
    last = next(serials)
    del graph, source
    gc.collect()
    assert not [each for each in gc.get_objects() if type(each) is Plane and first < each.serial < last]


def test_under_a_limit_each_of_many_sources_reads_only_one_frame_ahead():
    image, read = np.zeros((1024, 1024), np.uint8), []

    def images():
        for _ in range(10):
            read.append(None)
            yield image

    graph = Graph(out=n.add(n.merge({str(k): n.frames(images) for k in range(24)}), 1))
    with graph.run("cpu", memory_limit=34 << 20) as run:
        ahead = [len(read) - taken for taken, _ in enumerate(run, 1)]
    assert len(ahead) == 240
    assert 20 < max(ahead) <= 24 + 4


@pytest.mark.parametrize("depth", [1, None])
@pytest.mark.parametrize("has_times", [False, True])
@pytest.mark.parametrize("fps", [10, 90])
def test_synced_sources_that_share_a_limit_are_matched_as_without_one(depth, has_times, fps):
    def second_of(fps):
        images = [np.full((200, 200), index, np.uint8) for index in range(fps)]
        timed = [aclflow.Item(image, index / fps) for index, image in enumerate(images)]
        return n.frames(timed if has_times else images, fps=fps)

    def matched(**options):
        _, follower = n.merge({name: n.sync(second_of(30), second_of(fps)) for name in "abcde"})
        frames, _, _ = finish(Graph(index=n.map(lambda image: image[0, 0], follower)), depth=depth, **options)
        return {(frame.source, frame.index): frame["index"] for frame in frames}

    assert matched(memory_limit=400_000) == matched()
