"""Plans are made ahead of the frames where they can be, and only the frames that need a plan wait for it."""

import itertools
import sys
import threading
import time
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from scipy.special import softmax

from aclflow import Graph, GraphError
from aclflow import nodes as n
from aclflow.compiler.network.program import Net
from aclflow.plans.networks import NetworkSegment
from aclflow.runtime.admission import Window
from aclflow.runtime.stages import network
from tests.support import finish, noise, same
from tests.support.faults import flaky_devices, nothing_leaked
from tests.support.feeds import PATIENCE, until

# A run that is stopped while it has jobs on a device must not end its loop with an error.
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
SMALL, LARGE = np.zeros((8, 8), np.uint8), np.zeros((9, 12), np.uint8)
TENSOR = np.ones((1, 3, 4, 4), np.float32)


class SlowCompiler:
    """Blocks a device's `configure` while it is `held`."""

    def __init__(self, device):
        self.is_compiling, self._gate, configure = threading.Event(), threading.Event(), device.configure
        self._gate.set()

        def gated(step):
            if not self._gate.is_set():
                self.is_compiling.set()
                self._gate.wait(2 * PATIENCE)
            return configure(step)

        device.configure = gated

    @contextmanager
    def held(self):
        self._gate.clear()
        try:
            yield
        finally:
            self._gate.set()


def camera(picture):
    while True:
        yield picture()
        time.sleep(0.002)


class Endless:
    def __iter__(self):
        return itertools.repeat(TENSOR)


def frames_of(run, name):
    return run.stats().sources[name].frames


def goes_on(run, name):
    before = frames_of(run, name)
    until(lambda: frames_of(run, name) > before + 50)


GRAPHS = {
    "pixels": lambda s: n.add(s, 1),
    "state": lambda s: n.absdiff(n.map(np.copy, n.add(s, 1)), n.previous(s)),
    "network": lambda s: n.nn.relu(n.to_tensor(s)),
}


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize("options", [{}, {"memory_limit": 1 << 20}, {"depth": 1}], ids=str)
@pytest.mark.parametrize("change", ["resizes", "joins"])
def test_planning_one_sources_new_size_holds_up_no_other(graph, live, options, change):
    picture = [SMALL]
    members = {
        "steady": n.frames(camera(lambda: SMALL), live=live),
        "changing": n.frames(camera(lambda: picture[0]), live=live),
    }
    with flaky_devices("flaky") as [device]:
        compiler = SlowCompiler(device)
        with Graph(out=GRAPHS[graph](n.merge(members))).run("flaky", **options) as run:
            sizes = set()
            loop = threading.Thread(target=lambda: sizes.update(frame["out"].size for frame in run))
            loop.start()
            goes_on(run, "changing")
            with compiler.held():
                if change == "joins":
                    run.add_source("new", n.frames(camera(lambda: LARGE), live=live))
                else:
                    picture[0] = LARGE
                assert compiler.is_compiling.wait(PATIENCE)
                goes_on(run, "steady")
                assert sizes == {SMALL.size}
            until(lambda: LARGE.size in sizes)
            assert live or run.stats().dropped == 0
        loop.join()


@pytest.mark.parametrize("live", [False, True])
def test_threads_switch_quickly_only_while_a_plan_is_made_beside_a_camera(live):
    usual = sys.getswitchinterval()
    with flaky_devices("flaky") as [device]:
        compiler = SlowCompiler(device)
        run = Graph(out=n.add(n.frames([SMALL], live=live), 1)).run("flaky")
        with ExitStack() as stack:
            with compiler.held():
                stack.enter_context(run)
                assert compiler.is_compiling.wait(PATIENCE)
                assert (sys.getswitchinterval() < usual) == live
            run.wait()
    assert sys.getswitchinterval() == pytest.approx(usual, rel=0.01)


@pytest.mark.parametrize("names", ["a", "abcd"])
def test_files_go_on_while_a_larger_batch_of_a_network_is_compiled(names):
    with flaky_devices("flaky") as [device]:
        compiler = SlowCompiler(device)
        graph = Graph(out=n.nn.relu(n.merge({name: n.frames(Endless()) for name in names})))
        with graph.run("flaky", depth=1) as run:  # This compiles the plan for single frames.
            next(run)
        with ExitStack() as stack, compiler.held():
            run = stack.enter_context(graph.run("flaky"))
            loop = threading.Thread(target=run.wait)
            loop.start()
            assert compiler.is_compiling.wait(PATIENCE)
            goes_on(run, "a")
        loop.join()


def test_a_new_sources_plan_does_not_wait_for_a_larger_batch(monkeypatch):
    is_compiling, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr(
        NetworkSegment, "compile_batch", lambda *_: is_compiling.set() or not may_end.wait(2 * PATIENCE)
    )
    source = n.merge({name: n.frames(itertools.repeat(TENSOR)) for name in "ab"})
    with Graph(out=n.nn.relu(source)).run("cpu") as run:
        loop = threading.Thread(target=run.wait)
        loop.start()
        assert is_compiling.wait(PATIENCE)
        run.add_source("new", n.frames(itertools.repeat(TENSOR[..., :2])))
        goes_on(run, "new")
        may_end.set()
    loop.join()


def test_frames_go_on_while_a_larger_batch_is_bound_to_larger_scratch_memory(monkeypatch):
    is_binding, may_end, sizes = threading.Event(), threading.Event(), []

    def job(scratch, code, weights, real=network._job):
        if len(code.members) > 1:
            is_binding.set()
            assert may_end.wait(2 * PATIENCE)
        return real(scratch, code, weights)

    def load(scratch, segment, code, slots, real=network.BatchScratch.load):
        sizes.append(len(code.members))
        return real(scratch, segment, code, slots)

    def check_next():
        frame = next(run)
        same(frame["y"], softmax(softmax(arrays[frame.index % 7], axis=1), axis=2), 1e-5)

    monkeypatch.setattr(network, "_job", job)
    monkeypatch.setattr(network.BatchScratch, "load", load)
    monkeypatch.setattr(network, "_SCRATCH_SETS", 1)
    arrays = [noise(TENSOR.shape, np.float32, seed) for seed in range(7)]
    graph = Graph(y=n.nn.softmax(n.nn.softmax(n.frames(arrays * 100_000), axis=1), axis=2))
    with flaky_devices("flaky"), graph.run("flaky", depth=4) as run:
        while not is_binding.is_set():
            check_next()
        for _ in range(50):
            check_next()
        assert set(sizes) == {1}
        may_end.set()
        while sizes.count(1) > len(sizes) - 10:
            check_next()


def test_many_sources_get_their_full_batch_first(monkeypatch):
    sizes, compile_batch = [], NetworkSegment.compile_batch
    monkeypatch.setattr(NetworkSegment, "compile_batch", lambda *a: sizes.append(a[1]) or compile_batch(*a))
    monkeypatch.setattr(Window, "observe", lambda *_: None)  # Only four frames are then in flight.
    may_end = threading.Event()
    silent = {str(number): n.frames(iter(may_end.wait, True)) for number in range(31)}
    source = n.merge({**silent, "busy": n.frames(Endless())})
    with flaky_devices("flaky"), Graph(out=n.nn.relu(source)).run("flaky") as run:
        while len(sizes) < 2:
            same(next(run)["out"], TENSOR)
        may_end.set()
    assert sizes[0] == 32 and sizes[1] <= 4


@pytest.mark.parametrize(("waiting", "expected"), [(2, 1), (3, 6), (5, 6), (15, 6), (16, 32), (50, 32)])
def test_a_larger_batch_serves_if_it_is_half_full(waiting, expected):
    assert network.substitute_size(waiting, [32, 1, 6]) == expected


def test_a_later_run_goes_on_with_a_batch_that_an_earlier_one_left(monkeypatch):
    lowered, lower = [], Net.lower
    monkeypatch.setattr(Net, "lower", lambda *a: lowered.append(a[2]) or lower(*a))
    graph = Graph(out=n.nn.relu(n.frames(Endless())))
    with flaky_devices("flaky") as [device]:
        with graph.run("flaky", depth=1) as run:
            next(run)
        device.precompile = lambda _: until(lambda: run._executor.tuner._stopping)
        with graph.run("flaky", depth=2) as run:
            while 2 not in lowered:
                next(run)
        assert "batches of 1, 2" not in run.explain()
        del device.precompile
        with graph.run("flaky", depth=2) as run:
            while "batches of 1, 2" not in run.explain():
                next(run)
    assert lowered == [1, 2]


def record_compiling(device):
    """Returns a list that gains the name of each call that compiles, with its step."""
    calls, configure = [], device.configure
    device.precompile = lambda steps: calls.extend(("precompile", step) for step in steps)
    device.configure = lambda step: calls.append(("configure", step)) or configure(step)
    return calls


def test_all_stages_start_to_compile_before_the_first_is_waited_for():
    heads = n.nn.reshape(n.nn.sigmoid(n.to_tensor(n.frames([np.zeros((6, 40), np.uint8)]))), (1, 6, 40))
    graph = Graph(tracks=n.track(n.detections(n.nn.multiply(heads, 9), layout="yolov8", threshold=99)))
    with flaky_devices("flaky") as [device]:
        calls = record_compiling(device)
        finish(graph, "flaky")
    names, steps = zip(*calls, strict=True)
    half = len(calls) // 2
    assert names == ("precompile",) * half + ("configure",) * half
    assert steps[:half] == steps[half:]


def test_a_stage_that_no_frame_reaches_is_not_compiled():
    tensor = n.to_tensor(n.frames([SMALL]))
    gated = n.nn.relu(n.when(n.map(lambda _: False, tensor), tensor))
    with flaky_devices("flaky") as [device]:
        calls = record_compiling(device)
        finish(Graph(out=gated), "flaky")
    assert [name for name, _ in calls] == ["precompile", "configure"]


def test_a_later_stages_fault_names_its_own_node():
    faulty = n.nn.reshape(n.to_tensor(n.frames([SMALL])), (7, 7))
    with pytest.raises(GraphError) as raised:
        finish(Graph(out=faulty))
    assert str(raised.value).startswith(str(faulty._port.node))


def test_a_run_that_is_ending_waits_for_one_build_only():
    stream, validated = n.frames([TENSOR]), []
    for _ in range(5):
        stream = n.nn.softmax(stream, axis=1)
    with flaky_devices("flaky") as [device], nothing_leaked():
        device.validate = lambda step: validated.append(step) or until(lambda: run._executor.tuner._stopping)
        run = Graph(out=stream).run("flaky")
        with run:
            until(lambda: validated)
    assert len(validated) == 1


def test_cameras_go_on_while_a_larger_batch_of_a_network_is_compiled():
    tensor = np.zeros((1, 3, 4, 4), np.float32)
    source = n.merge({"first": n.frames(camera(lambda: tensor), live=True)})
    with flaky_devices("flaky") as [device]:
        compiler = SlowCompiler(device)
        with Graph(out=n.nn.relu(source)).run("flaky") as run:
            next(run)
            loop = threading.Thread(target=run.wait)
            loop.start()
            with compiler.held():
                for name in "abcdefgh":
                    run.add_source(name, n.frames(itertools.repeat(tensor), live=True))
                assert compiler.is_compiling.wait(PATIENCE)
                goes_on(run, "first")
        loop.join()
