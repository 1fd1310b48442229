"""GPUs that share the host's memory: frames and results are used in place, by the rules of mapping."""

import numpy as np
import pyopencl as cl
import pytest

import aclflow
from aclflow import Graph
from aclflow import nodes as n
from aclflow.devices import catalog
from aclflow.devices.opencl import backend as opencl
from aclflow.devices.opencl import queues
from aclflow.devices.opencl.mapping import MappedAllocator
from aclflow.nodes import nn
from aclflow.runtime import host_pools
from tests.support import noise, rotation, same
from tests.support.environment import require
from tests.support.map_checker import checking_maps, mappings
from tests.support.random_graphs import oracle
from tests.support.random_graphs.drawing import numbered
from tests.support.twins import twin

FRAMES = [np.roll(noise((130, 160)), number) for number in range(40)]


@pytest.fixture(params=["checked", "the driver's own"])
def mapping(request):
    """A device that maps memory, either under the checker or with the driver's real calls."""
    with checking_maps():
        yield twin(require("cl"), **{"checked" if request.param == "checked" else "mapping": True})


def outcome(graph, device, **options):
    with graph.run(device, strict=True, **options) as run:
        frames = [dict(frame) for frame in run]
        stats = run.stats().devices[device]
    return frames, (stats.uploads, stats.downloads)


def agree(graph, device, **options):
    """Fails unless the results are NumPy's, and returns the numbers of copies to and from the device."""
    (frames, copies), (expected, _) = outcome(graph, device, **options), outcome(graph, "cpu")
    assert len(frames) == len(expected) > 0
    for ours, theirs in zip(frames, expected, strict=True):
        for name, value in theirs.items():
            same(ours[name], value)
    return copies


def inverse(frames):
    return n.bitwise_xor(frames, 255)


@pytest.mark.parametrize("traced", [False, True])
def test_frames_and_results_are_not_copied(mapping, traced, tmp_path):
    graph = Graph(out=inverse(n.frames(FRAMES)))
    assert agree(graph, mapping, depth=3, trace=tmp_path / "trace.json" if traced else None) == (0, 0)


def test_a_video_is_decoded_into_memory_that_kernels_read(mapping, tmp_path):
    scene = n.pattern(width=192, height=128, count=20)
    outcome(Graph(n.write_video(scene, tmp_path / "a.mp4")), "cpu")
    assert agree(Graph(out=n.convert(n.video(tmp_path / "a.mp4"), "gray")), mapping)[0] == 0


def test_the_host_reads_a_frame_while_kernels_do_and_the_caller_may_change_every_result(mapping):
    frames = n.frames(FRAMES)
    graph = Graph(frame=frames, out=inverse(frames), total=n.map(lambda image: int(image.sum()), frames))
    with graph.run(mapping, depth=3) as run:
        for frame, image in zip(run, FRAMES, strict=True):
            same(frame["frame"], image)
            same(frame["out"], 255 - image)
            assert frame["total"] == image.sum()
            frame["frame"][:] = frame["out"][:] = 7


def test_a_result_that_a_later_stage_reads_is_copied_to_the_host(mapping):
    first = inverse(n.frames(FRAMES))
    second = n.bitwise_xor(first, n.map(np.flipud, first))
    assert agree(Graph(first=first, second=second), mapping) == (0, len(FRAMES))


def test_the_callers_own_arrays_stay_mapped_and_are_copied(mapping):
    image = aclflow.empty(FRAMES[0].shape, device=mapping)
    image[:] = FRAMES[0]
    assert agree(Graph(out=inverse(n.frames([image] * 5, copy=False))), mapping) == (5, 0)
    results = [frame["out"] for frame in outcome(Graph(out=inverse(n.frames(FRAMES))), mapping)[0]]
    assert agree(Graph(out=inverse(n.frames(results, copy=False))), mapping) == (len(FRAMES), 0)


def test_merged_sources_and_networks(mapping):
    cameras = n.merge({name: n.frames([np.float32(each) for each in FRAMES[:9]]) for name in "abc"})
    with Graph(out=nn.relu(nn.subtract(cameras, np.float32(100)))).run(mapping, strict=True) as run:
        frames = list(run)
    assert len(frames) == 27
    for frame in frames:
        same(frame["out"], np.maximum(np.float32(FRAMES[frame.index]) - 100, 0))


@pytest.mark.parametrize(
    "number",
    [
        pytest.param(each, marks=[pytest.mark.heavy] * (each not in rotation.share(range(24), 8)))
        for each in range(24)
    ],
)
def test_random_graphs_keep_the_rules(number):
    require("cl")
    oracle.check(numbered(number)._replace(device="checked_cl"))


def test_a_block_that_is_freed_is_unmapped_without_waiting_for_another_run():
    flushed = []

    class Queue(cl.CommandQueue):
        def flush(self):
            flushed.append(True)

    context = catalog.resolve(require("cl"))._context
    allocator, queue = MappedAllocator(context, 1 << 20), Queue(context)
    block = allocator._pinned(4096)
    allocator.unmap(queue, block)
    allocator.map(queue, block, cl.map_flags.READ).wait()
    buffer, view = block.handle.buffer, block.memory[8:]
    del block
    assert (buffer.map_count, flushed) == (1, [])
    del view
    queue.finish()
    assert (buffer.map_count, flushed) == (0, [True])


def test_a_gpu_maps_memory_only_if_it_shares_the_hosts(monkeypatch):
    real = catalog.resolve(require("cl"))
    kinds = {}
    for is_cpu in (False, True):
        monkeypatch.setattr(opencl, "_is_cpu", lambda _, is_cpu=is_cpu: is_cpu)
        for shares in (False, True):
            monkeypatch.setattr(real, "_shares_memory", shares)
            allocator = real._make_allocator()
            kinds[is_cpu, shares] = isinstance(allocator, MappedAllocator), allocator.shares_memory
    neither = False, False
    assert list(kinds.values()) == [neither, (True, False), neither, (False, True)]


def test_frames_are_copied_if_the_driver_refuses_to_unmap_them(monkeypatch):
    device = twin(require("cl"), mapping=True)

    def refuse(*_, **__):
        raise aclflow.DeviceError("it refuses")

    monkeypatch.setattr(MappedAllocator, "remap", refuse)
    assert agree(Graph(out=inverse(n.frames(FRAMES))), device) == (len(FRAMES), 0)


def use_host_ptr(monkeypatch):
    def create_tensor(self, nbytes):
        return self._adopt(np.zeros(nbytes, np.uint8), 0, False)

    monkeypatch.setattr(MappedAllocator, "create_tensor", create_tensor)


def share_while_writable(monkeypatch):
    monkeypatch.setattr(host_pools, "made_read_only", lambda _: None)
    monkeypatch.setattr(MappedAllocator, "share", lambda _, view: view.block.handle)


def leave_results_mapped(monkeypatch):
    monkeypatch.setattr(queues, "unmap_results", lambda *_: None)


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (use_host_ptr, "USE_HOST_PTR"),
        (share_while_writable, "mapped for writing"),
        (leave_results_mapped, "mapped twice"),
    ],
)
def test_the_checker_finds_a_broken_rule(fault, complaint, monkeypatch):
    device, frames = twin(require("cl"), checked=True), n.frames(FRAMES[:3])
    fault(monkeypatch)
    with pytest.raises(AssertionError, match=complaint), checking_maps():
        outcome(
            Graph(out=inverse(frames), counts=n.histogram(inverse(frames)), top=n.mean_stddev(frames)[0]),
            device,
        )
    assert mappings
