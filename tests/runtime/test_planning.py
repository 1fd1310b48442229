"""While a plan is being made for one source, the others go on."""

import itertools
import sys
import threading
import time
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

from aclflow import Graph
from aclflow import nodes as n
from tests.support.faults import flaky_devices
from tests.support.feeds import PATIENCE, until

# A run that is stopped while it has jobs on a device must not end its loop with an error.
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
SMALL, LARGE = np.zeros((8, 8), np.uint8), np.zeros((9, 12), np.uint8)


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


def test_files_go_on_while_a_larger_batch_of_a_network_is_compiled():
    tensor = np.zeros((1, 3, 4, 4), np.float32)
    with flaky_devices("flaky") as [device]:
        compiler = SlowCompiler(device)
        graph = Graph(out=n.nn.relu(n.merge({name: n.frames([tensor] * 200) for name in "abcd"})))
        with graph.run("flaky", depth=1) as run:  # This compiles the plan for single frames.
            next(run)
        with ExitStack() as stack, compiler.held():
            run = stack.enter_context(graph.run("flaky"))
            loop = threading.Thread(target=run.wait)
            loop.start()
            assert compiler.is_compiling.wait(PATIENCE)
            until(lambda: run.stats().frames == 800)
        loop.join()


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
