"""Networks in the stream: fusion, shared memory and batches."""

import numpy as np
import pytest
import trio
import trio.testing
from scipy.special import softmax

from aclflow import Graph, GraphError
from aclflow import nodes as n
from aclflow.devices import catalog
from aclflow.ir.network import constant
from aclflow.layers import formulas
from aclflow.layers.shapes import Reshape
from aclflow.nodes.build.network import network
from tests.support import device_stats, finish, finish_in_batches, noise, same

SCALE = noise((3, 1, 1), np.float32, seed=99)


def scaled(s):
    def define(x):
        flat = Reshape((x.size,))(formulas.relu(formulas.multiply(x, constant(SCALE))))
        return formulas.add(flat, constant(1, np.float32))

    return network(define, s, device=None)


def expected(array):
    return np.maximum(array * SCALE, 0).reshape(-1) + 1


def test_waiting_frames_run_as_batches_in_order(device):
    shapes = [(1, 3, 5, 7), (1, 3, 5, 7), (1, 3, 70, 70)]
    arrays = [noise(shapes[seed % 3], np.float32, seed) for seed in range(60)]
    frames, _, plan = finish_in_batches(Graph(y=scaled(n.frames(arrays))), device, depth=12, strict=True)
    for frame, array in zip(frames, arrays, strict=True):
        same(frame["y"], expected(array), 0.01)
    assert "planned for batches of 1, " in plan
    assert "multiply+relu: 1 launch" in plan


def two_layers(s):
    return n.nn.softmax(n.nn.multiply(s, SCALE / 1000), axis=1)


def two_layers_expected(array):
    return softmax(array * (SCALE / 1000), axis=1)


@pytest.mark.parametrize("copies", [False, True])
def test_cameras_share_batches_and_one_upload_of_the_weights(driver, copying, copies):
    arrays = {
        name: [noise((1, 3, 40, 40), np.float32, 20 * k + i) for i in range(20)]
        for k, name in enumerate("abc")
    }
    source = n.merge({name: n.frames(each) for name, each in arrays.items()})
    graph = Graph(
        y=two_layers(n.when(n.map(lambda t: round(t * 30) % 5, n.time(source)), source)), sum=n.add(source, 1)
    )
    device = copying(driver) if copies else driver
    frames, stats, plan = finish_in_batches(graph, device, depth=16, strict=True)
    assert len(frames) == 60
    for frame in frames:
        array = arrays[frame.source][frame.index]
        same(frame["sum"], array + 1)
        if frame.index % 5:
            same(frame["y"], two_layers_expected(array), 1e-5)
        else:
            assert frame["y"] is None
    assert "planned for batches of 1, " in plan
    assert device_stats(stats, device).uploads == 60 * (
        copies or not catalog.resolve(device).allocator().shares_memory
    )


async def test_no_frame_is_held_back_and_a_bad_one_fails_alone(device):
    arrays = [noise((1, 3, 4, 4), np.float32, seed) for seed in range(9)]
    async with Graph(y=two_layers(n.input("x"))).run(device, depth=8, strict=True) as run:

        async def good(array):
            same((await run.submit(x=array))["y"], two_layers_expected(array), 1e-5)

        async def bad():
            with pytest.raises(GraphError, match="do not broadcast"):
                await run.submit(x=np.zeros((1, 2, 4, 4), np.float32))

        await good(arrays[0])
        async with trio.open_nursery() as nursery:
            for array in arrays:
                nursery.start_soon(good, array)
                nursery.start_soon(bad)


def test_a_batch_that_is_planned_for_more_frames_than_it_holds(device, monkeypatch):
    monkeypatch.setattr("aclflow.runtime.stages.network.BATCH_SIZES", (1, 12))
    monkeypatch.setattr("aclflow.runtime.stages.network._MOST_ON_CPU", 12)
    arrays = [noise((1, 3, 3), np.uint8, seed) for seed in range(40)]
    frames, _, plan = finish_in_batches(
        Graph(y=n.nn.flatten(n.nn.relu(n.frames(arrays)))), device, depth=12, strict=True
    )
    for frame, array in zip(frames, arrays, strict=True):
        same(frame["y"], array.reshape(1, -1))
    assert "batches of 1, 12" in plan


def test_a_merged_frame_is_uploaded_once_whichever_stage_reads_it_first(driver, copying):
    source = n.merge({name: n.frames([noise((1, 3, 40, 40), np.float32)] * 3) for name in "ab"})
    first = two_layers(n.when(n.map(lambda _: True, n.time(source)), source))
    second = n.add(n.when(n.map(lambda _: True, first), source), 1)
    stats = finish(Graph(sum=second), device := copying(driver), strict=True)[1]
    assert device_stats(stats, device).uploads == 6


def test_a_memory_limit_makes_batches_smaller_and_is_kept(device):
    arrays = [noise((1, 3, 100, 100), np.float32, seed) for seed in range(16)]
    limit = 8 * arrays[0].nbytes
    frames, stats, _ = finish_in_batches(
        Graph(y=two_layers(n.frames(arrays))), device, depth=8, memory_limit=limit
    )
    same(frames[-1]["y"], two_layers_expected(arrays[-1]), 1e-5)
    assert device_stats(stats, device).peak_bytes <= limit


def test_runs_of_one_graph_share_its_weights(driver):
    graph, allocations = Graph(y=two_layers(n.frames([noise((1, 3, 4, 4), np.float32)]))), []
    for _ in range(2):
        allocations.append(device_stats(finish(graph, driver)[1], driver).allocations)
    assert allocations[1] == allocations[0] - 1
