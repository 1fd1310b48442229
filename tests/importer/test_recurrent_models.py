"""`state=`, compared with a plain loop on ONNX Runtime."""

import time
from collections import defaultdict

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from aclflow import Graph, GraphError, Item, Model
from aclflow import nodes as n
from aclflow.runtime.stages.feedback import Feedback
from aclflow.runtime.stages.network import BatchScratch
from tests.support import device_stats, finish, finish_in_batches, same
from tests.support.environment import KINDS, require
from tests.support.faults import flaky_devices
from tests.support.onnx_support import saved

HEADER = '<ir_version: 10, opset_import: ["": 21]>'
CELL = """m (float[batch, 6] h, float[batch, 6] x) => (float[batch, 6] y, float[batch, 6] next) {
    mixed = MatMul(h, w)
    sum = Add(mixed, x)
    next = Tanh(sum)
    y = Sub(next, h)
}"""
# As in Robust Video Matting, the state starts as (1, 1, 1, 1) and then has the size of the frames.
MATTING = """m (float[1, 2, h, w] x, float[a, b, c, d] r) => (float[1, 2, h, w] y, float[1, 2, h, w] next) {
    half = Constant <value = float {0.5}> ()
    faded = Mul(r, half)
    next = Add(faded, x)
    y = Neg(next)
}"""
STATE = {"h": "next"}


def arrays(count, shape=(1, 6), seed=0):
    return list(np.random.default_rng(seed).normal(size=(count, *shape)).astype("f4"))


def looped(model, inputs, state, first):
    """The outputs of a plain loop over `inputs`, in which `state` starts as `first`."""
    session, carried, results = onnxruntime.InferenceSession(model.path), dict(first), []
    for x in inputs:
        names = [each.name for each in model.outputs]
        results.append(dict(zip(names, session.run(None, {"x": x, **carried}), strict=True)))
        carried = {name: results[-1][output] for name, output in state.items()}
    return results


def check(frames, expected, tolerance=1e-4):
    for frame, wanted in zip(frames, expected, strict=True):
        for name in frame:
            same(np.asarray(frame[name]), wanted[name], tolerance)


def check_cell(frames, cell, inputs, tolerance=1e-4):
    check(frames, looped(cell, inputs, STATE, {"h": np.zeros((1, 6), "f4")}), tolerance)


def by_source(frames):
    found = defaultdict(list)
    for frame in frames:
        found[frame.source].append(frame)
    return found


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    proto = onnx.parser.parse_model(HEADER + CELL)
    proto.graph.initializer.append(numpy_helper.from_array(arrays(1, (6, 6))[0] / 3, "w"))
    return Model(saved(proto, tmp_path_factory.mktemp("cell")))


@pytest.fixture(scope="module")
def matting(tmp_path_factory):
    return Model(saved(MATTING, tmp_path_factory.mktemp("matting")))


class Engine:
    """Where a model runs: strictly on a device, or on ONNX Runtime."""

    def __init__(self, name):
        self.providers = "CPUExecutionProvider" if name == "onnxruntime" else None
        self.device = "cpu" if self.providers else require(name)

    def graph(self, model, x, state=STATE, **options):
        return Graph(**n.onnx(model, x, state=state, providers=self.providers, **options))

    def run(self, graph, **options):
        return graph.run(self.device, strict=True, **options)

    def frames(self, graph, **options):
        return finish(graph, self.device, strict=True, **options)[0]


@pytest.fixture(params=[*KINDS, "onnxruntime"])
def engine(request):
    return Engine(request.param)


@pytest.mark.parametrize("depth", [1, 3, None])
def test_each_source_has_its_own_state_at_any_depth(cell, engine, depth):
    inputs = {str(k): arrays(12 - 2 * k, seed=k) for k in range(4)}
    graph = engine.graph(cell, n.merge({name: n.frames(each) for name, each in inputs.items()}))
    for _ in range(2):  # A second run starts afresh.
        results = by_source(engine.frames(graph, depth=depth))
        for name, each in inputs.items():
            check_cell(results[name], cell, each)


def test_cameras_share_batches(cell, device, monkeypatch):
    batches, load = [], BatchScratch.load

    def recording(scratch, segment, code, slots):
        batches.append([slot.frame.source for slot in slots])
        return load(scratch, segment, code, slots)

    monkeypatch.setattr(BatchScratch, "load", recording)
    inputs = {str(k): arrays(20, seed=k) for k in range(7)}
    cameras = n.merge({name: n.frames(each) for name, each in inputs.items()})
    frames = finish_in_batches(Graph(**n.onnx(cell, cameras, state=STATE)), device, strict=True, depth=16)[0]
    for name, each in by_source(frames).items():
        check_cell(each, cell, inputs[name])
    assert len(frames) == 140 and max(map(len, batches)) > 1
    assert all(len(set(each)) == len(each) for each in batches)


def test_state_stays_on_the_device(cell, driver, copying):
    inputs, twin = arrays(10), copying(driver)
    graph = Graph(y=n.onnx(cell, n.frames(inputs), state=STATE)["y"])
    frames, stats, _ = finish(graph, twin, strict=True)
    check_cell(frames, cell, inputs)
    assert (device_stats(stats, twin).uploads, device_stats(stats, twin).downloads) == (11, 10)


def test_between_other_layers_and_in_float16(cell, engine):
    inputs = arrays(6)
    x = n.nn.multiply(n.frames(inputs), 2)
    y = n.onnx(cell, x, state=STATE, float16=True, providers=engine.providers)["y"]
    frames = engine.frames(Graph(y=n.nn.add(y, 0)))
    check_cell(frames, cell, [2 * each for each in inputs], 0.02)


def test_a_skipped_frame_leaves_it_alone(cell, engine):
    inputs = arrays(12)
    x = n.frames(inputs)
    frames = engine.frames(engine.graph(cell, n.when(n.map(lambda each: bool(each[0, 0] > 0), x), x)))
    kept = [each for each in inputs if each[0, 0] > 0]
    assert 2 < len(kept) < 10
    check_cell([each for each in frames if each["y"] is not None], cell, kept)


def test_submit_carries_it_past_bad_frames_and_apply_starts_afresh(cell, engine):
    inputs, graph, frames = arrays(4), engine.graph(cell, n.input("x")), []
    with engine.run(graph) as run:
        for x in inputs:
            frames.append(run.submit(x=x))
            for bad in x[:, :5], x[0], x.astype("i4"):
                with pytest.raises(GraphError, match="input 'x' must be"):
                    run.submit(x=bad)
    check_cell(frames, cell, inputs)
    assert not any(frame.discontinuity for frame in frames)
    for x in inputs[:2]:
        check_cell([graph.apply(x=x, device=engine.device)], cell, [x])


def test_changing_a_result_does_not_change_the_state(cell, engine):
    inputs = arrays(3)
    with engine.run(engine.graph(cell, n.input("x"))) as run:
        for x in inputs[:2]:
            run.submit(x=x)["next"][:] = 9
        last = run.submit(x=inputs[2])
    check([last], looped(cell, inputs, STATE, {"h": np.zeros((1, 6), "f4")})[2:])


def test_a_frame_that_overflows_leaves_it_alone(matting, device):
    inputs = arrays(2, (1, 2, 3, 4))
    with Graph(**n.onnx(matting, n.input("x"), state={"r": "next"}, float16=True)).run(device) as run:
        frames = [run.submit(x=inputs[0])]
        with pytest.raises(GraphError, match="float16"):
            run.submit(x=inputs[0] * 1e6)
        frames.append(run.submit(x=inputs[1]))
    check(frames, looped(matting, inputs, {"r": "next"}, {"r": np.zeros((1, 1, 1, 1), "f4")}), 0.01)


def test_it_takes_the_shape_of_its_output_and_restarts_when_it_no_longer_fits(matting, engine):
    runs = arrays(4, (1, 2, 3, 4)), arrays(3, (1, 2, 5, 6)), arrays(2, (1, 2, 3, 4), seed=1)
    frames = engine.frames(engine.graph(matting, n.frames([x for each in runs for x in each]), {"r": "next"}))
    first = {"r": np.zeros((1, 1, 1, 1), "f4")}
    check(frames, [result for each in runs for result in looped(matting, each, {"r": "next"}, first)])


def test_it_goes_on_if_it_still_fits_and_may_grow(tmp_path, engine):
    text = "m (float[a] x, float[b] past) => (float[c] all) { all = Concat <axis = 0> (past, x) }"
    inputs = [np.float32(each) for each in ([1, 2], [3], [4], [5, 6])]
    frames = engine.frames(engine.graph(saved(text, tmp_path), n.frames(inputs), {"past": "all"}))
    assert frames[-1]["all"].tolist() == [0, 1, 2, 3, 4, 5, 6]


def test_an_empty_first_state_runs_on_onnx_runtime(tmp_path):
    text = "m (float[a] x, float[b] past) => (float[c] all) { all = Concat <axis = 0> (past, x) }"
    x = n.frames([np.float32([1]), np.float32([2])])
    made = n.onnx(saved(text, tmp_path), x, state={"past": "all"}, initial_state={"past": np.zeros(0)})
    frames, _, plan = finish(Graph(**made))
    assert frames[-1]["all"].tolist() == [1, 2] and "ONNX Runtime" in plan


def test_it_restarts_at_a_discontinuity(cell, engine):
    inputs = arrays(5)
    pictures = n.frames([Item(np.zeros((8, 8 + (k > 2)), "u1"), tag=k) for k in range(5)])
    order = iter(inputs)
    frames = engine.frames(engine.graph(cell, n.map(lambda _: next(order), pictures)))
    assert [frame.discontinuity for frame in frames] == [False, False, False, True, False]
    check_cell(frames[:3], cell, inputs[:3]), check_cell(frames[3:], cell, inputs[3:])


def test_initial_values(cell, engine):
    inputs, [first] = arrays(4, (3, 6)), arrays(1, (3, 6), seed=5)
    frames = engine.frames(engine.graph(cell, n.frames(inputs), initial_state={"h": first.tolist()}))
    check(frames, looped(cell, inputs, STATE, {"h": first}))


def test_states_of_several_types_and_single_numbers(tmp_path, engine):
    text = """m (float[2] x, int64 step, int64[2] counts, float total, bool[2] seen, float[2] kept)
        => (float[2] y, int64 step2, int64[2] counts2, float total2, bool[2] seen2, float[2] kept2) {
        one = Constant <value = int64 {1}> ()
        step2 = Add(step, one)
        counts2 = Add(counts, one)
        sum = ReduceSum <keepdims = 0> (x)
        total2 = Add(total, sum)
        positive = Greater(x, kept)
        seen2 = Xor(seen, positive)
        kept2 = Identity(kept)
        scale = Cast <to = 1> (step)
        y = Mul(x, scale)
    }"""
    model, inputs = Model(saved(text, tmp_path)), arrays(200, (2,))
    state = {each.name: f"{each.name}2" for each in model.inputs[1:]}
    first = {each.name: np.zeros(each.shape, each.dtype) for each in model.inputs[1:]}
    frames = engine.frames(engine.graph(model, n.frames(inputs), state))
    for frame, wanted in zip(frames, looped(model, inputs, state, first), strict=True):
        for name, array in wanted.items():
            np.testing.assert_allclose(np.asarray(frame[name], float), array, atol=1e-4)


def test_it_is_freed_when_its_source_ends(cell, engine, monkeypatch):
    stages, begin = set(), Feedback.begin_turn
    monkeypatch.setattr(Feedback, "begin_turn", lambda self, frame: stages.add(self) or begin(self, frame))
    held = []
    with engine.run(engine.graph(cell, n.merge({"0": n.frames(arrays(3))})), depth=1) as run:
        for number, frame in enumerate(run):
            if frame.index == 2 and number < 20:
                run.add_source(str(number), n.frames(arrays(3)))
                give_up = time.monotonic() + 20
                while any(source.name == frame.source for source in list(next(iter(stages))._records)):
                    assert time.monotonic() < give_up
                    time.sleep(0.001)
            if frame.index == 1:
                held.append(sum(each.bytes_held for each in run.stats().devices.values()))
    assert len(held) == 7 and held[-1] <= max(held[:3])


def test_within_a_memory_limit(matting, device):
    inputs = {str(k): arrays(4, (1, 2, 32, 32), seed=k) for k in range(3)}
    cameras = n.merge({name: n.frames(each) for name, each in inputs.items()})
    graph = Graph(y=n.onnx(matting, cameras, state={"r": "next"})["y"])
    frames, stats, _ = finish(graph, device, strict=True, memory_limit=130_000)
    assert len(frames) == 12 and 6 * 8192 < device_stats(stats, device).peak_bytes <= 130_000
    for name, each in by_source(frames).items():
        check(each, looped(matting, inputs[name], {"r": "next"}, {"r": np.zeros((1, 1, 1, 1), "f4")}))


def test_in_worker_processes(cell):
    inputs = {str(k): arrays(6, seed=k) for k in range(3)}
    cameras = n.merge({name: n.frames(each) for name, each in inputs.items()})
    own = n.onnx(cell, cameras, state=STATE)["y"]
    other = n.onnx(cell, cameras, state=STATE, providers="CPUExecutionProvider")["next"]
    results = by_source(finish(Graph(y=own, next=other), "cpu", processes=2)[0])
    for name, each in inputs.items():
        check_cell(results[name], cell, each)


def test_it_restarts_when_its_device_fails(cell, monkeypatch):
    inputs = arrays(12)
    with flaky_devices("flaky") as [flaky]:
        monkeypatch.setattr(type(flaky), "is_gpu", True, raising=False)
        flaky.break_at("submit", after=6)
        frames = finish(Graph(**n.onnx(cell, n.frames(inputs), state=STATE)), "auto")[0]
    [broke] = [frame.index for frame in frames if frame.discontinuity]
    assert broke > 0
    check_cell(frames[:broke], cell, inputs[:broke]), check_cell(frames[broke:], cell, inputs[broke:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": ["h"]}, "must map names of inputs to names of outputs"),
        ({"state": {"g": "next"}}, "the input 'g', which must be 'h' or 'x'"),
        ({"state": {"next": "h"}}, "its keys are the inputs"),
        ({"state": {"h": "z"}}, "the output 'z', which must be 'y' or 'next'"),
        ({"state": {"h": "next", "x": "y"}}, "takes 0 inputs besides those in state, not 1"),
        (
            {"state": STATE, "initial_state": {"h": np.zeros((1, 5))}},
            r"must be float32 of shape \(batch, 6\)",
        ),
        ({"state": STATE, "initial_state": {"x": np.zeros((1, 6))}}, "not one of the inputs in state"),
        ({"initial_state": {"h": np.zeros((1, 6))}}, "not one of the inputs in state"),
        ({"state": STATE, "initial_state": np.zeros((1, 6))}, "must map names of inputs to arrays"),
    ],
)
def test_wrong_arguments_are_refused(cell, options, message):
    with pytest.raises(GraphError, match=message):
        n.onnx(cell, n.input("x"), **options)


@pytest.mark.parametrize(
    ("ends", "message"),
    [
        ("(float[2] x, float[3] h) => (float[2] next)", r"output is float32 of shape \(2,\) and the input"),
        ("(float[2] x, int32[2] h) => (float[2] next)", "must be int32"),
        ("(float[2] x, float[] h) => (float[2] next)", "declares no shape"),
    ],
)
def test_an_output_that_cannot_be_fed_back_is_refused(tmp_path, ends, message):
    with pytest.raises(GraphError, match=message):
        n.onnx(saved(f"m {ends} {{ next = Neg(x) }}", tmp_path), n.input("x"), state=STATE)


def test_a_result_that_does_not_fit_fails_its_own_frame(tmp_path, engine):
    path = saved("m (float[a] x, float[3] h) => (float[a] next) { next = Neg(x) }", tmp_path)
    with pytest.raises(GraphError, match=r"the output is float32 of shape \(2,\) and the input must be"):
        engine.graph(path, n.input("x")).apply(x=np.ones(2, "f4"), device=engine.device)


def test_crops_are_refused(matting):
    frames = n.pattern(count=1)
    crops = n.crops(frames, n.blobs(n.foreground(frames)), width=8, height=8)
    with pytest.raises(GraphError, match="state belongs to a source"):
        n.onnx(matting, crops, state={"r": "next"})
