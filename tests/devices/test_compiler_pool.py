"""Child processes compile in parallel, and nothing depends on their working."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from aclflow import DeviceError, Graph, Launch
from aclflow import nodes as n
from aclflow.devices import caches, catalog
from aclflow.devices.opencl import building, compiler_pool, precompiler
from aclflow.devices.opencl.compiler_pool import CompilerPool
from aclflow.devices.opencl.pocl import is_pocl
from aclflow.nodes.build import BYTES, compute, image, like, node, routine
from tests.devices.test_device_faults import python, spare
from tests.support import noise, same
from tests.support.environment import require
from tests.support.faults import nothing_leaked
from tests.support.feeds import until

# It marks each request with a file, and answers with the request's name once there are enough such files.
STAND_IN = """
import base64, json, os, sys, time
print("Welcome!")  # This is valid base64, and must not be taken for a reply.
for line in sys.stdin:
    if request := json.loads(line):
        open(os.path.join(sys.argv[1], request["name"]), "w").close()
        if request["name"] == "crash":
            os._exit(1)
        while len(os.listdir(sys.argv[1])) < request["together"]:
            time.sleep(0.01)
    print("aclflow reply:", base64.b64encode(request.get("name", "").encode()).decode(), flush=True)
"""


class StandIns:
    """A pool whose processes run `script`, with a request queued for each of `names`."""

    def __init__(self, folder, names, together=1, script=STAND_IN):
        self.processes, self._command = [], [sys.executable, "-c", script, folder]
        self.pool = CompilerPool(self._spawn)
        for name in names:
            self.pool.add(name, {"name": name, "together": together})

    def _spawn(self):
        self.processes.append(subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        return self.processes[-1]

    def take(self, name):
        return self.pool.take(name, withdraws=False).decode()

    def have_ended(self):
        return all(each.returncode is not None for each in self.processes)


def test_requests_overlap_and_idle_processes_end(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler_pool, "_IDLE_SECONDS", 0.01)
    with nothing_leaked():
        workers = StandIns(tmp_path, "abcde", together=3)
        workers.pool.grow(3)
        assert list(map(workers.take, "edcba")) == list("edcba")
        until(workers.have_ended)
    assert len(workers.processes) == 3


def test_a_process_that_dies_loses_only_its_own_request(tmp_path):
    workers = StandIns(tmp_path, ["crash", "a", "b"])
    workers.pool.grow(2)
    assert list(map(workers.take, ["crash", "a", "b", "unknown"])) == ["", "a", "b", ""]
    workers.pool.close()


def test_processes_that_cannot_start_are_not_waited_for_or_tried_again(tmp_path):
    workers = StandIns(tmp_path, "ab", script="raise SystemExit(1)")
    for name in "ab":
        workers.pool.grow(2)
        assert workers.take(name) == ""
    workers.pool.close()
    assert len(workers.processes) == 2


def test_closing_drops_the_queue_and_does_not_wait_for_a_compile(tmp_path):
    with nothing_leaked():
        workers = StandIns(tmp_path, "abcde", together=99)
        workers.pool.grow(2)
        until(lambda: len(list(tmp_path.iterdir())) == 2)
        assert workers.pool.take("e", withdraws=True) == b""
        workers.pool.close()
        assert workers.have_ended() and list(map(workers.take, "abcd")) == [""] * 4
    assert sorted(each.name for each in tmp_path.iterdir()) == ["a", "b"]


@node
def adding(s, number):
    """Adds `number`, which is written into the source, so that each number has a program of its own."""
    source = f"void add() {{\n    store(result, global_x, load(image, global_x) + {number});\n}}"

    def define(given):
        ends = {"image": given}, {"result": given.spec}
        return routine("add", *ends, numpy=None, launches=lambda _: [Launch(source, "add", (64,))])[0]

    return compute(define, image(s, BYTES), gives=like(s), device=None)


def six_programs(s):
    for number in range(1, 7):
        s = adding(s, number)
    return s


@pytest.fixture
def by_binaries(tmp_path, monkeypatch):
    """Gives an OpenCL device that takes binaries from child processes, as NVIDIA's does, and has none cached."""
    monkeypatch.setattr(caches, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(building, "has_src_build_cache", lambda _: False)
    monkeypatch.setattr(precompiler.Precompiler, "_can_build_here", False)
    monkeypatch.setattr(precompiler.Precompiler, "_processes_for", lambda *_: 2)
    backend = spare("cl")
    backend._shared.precompiler = precompiler.Precompiler(
        backend._device, backend._builder, backend._programs
    )
    return backend


def test_binaries_come_from_child_processes_and_are_cached(by_binaries, tmp_path, monkeypatch):
    monkeypatch.setattr(building, "uncached_program", lambda *_: pytest.fail("it compiled here"))
    row = noise((1, 64)) // 2
    with nothing_leaked():
        same(Graph(y=six_programs(n.input("x"))).apply(device=by_binaries.name, x=row)["y"], row + 21)
    assert len(list(tmp_path.glob("opencl/*"))) == 6
    by_binaries._programs._programs.clear()
    monkeypatch.setattr(precompiler.Precompiler, "_spawn", lambda _: pytest.fail("it compiled again"))
    same(Graph(y=six_programs(n.input("x"))).apply(device=by_binaries.name, x=row)["y"], row + 21)


def test_a_build_that_fails_in_a_child_process_names_its_node(by_binaries):
    broken = adding(adding(n.input("x"), 1), "no_such_name")
    with nothing_leaked(), pytest.raises(DeviceError, match=r"could not compile.*no_such_name") as raised:
        Graph(y=n.bitwise_not(broken)).apply(device=by_binaries.name, x=np.zeros((1, 64), np.uint8))
    assert str(raised.value).startswith(str(broken._port.node))


@pytest.mark.parametrize(
    ("programs", "cores", "gibibytes", "is_streaming", "expected"),
    [
        (5, 16, 64, False, 0),
        (6, 16, 64, False, 2),
        (99, 16, 64, False, 8),
        (99, 4, 64, False, 4),
        (99, 1, 64, False, 0),
        (99, 16, 3, False, 0),
        (99, 4, 64, True, 2),
        (1, 1, 1, True, 1),
    ],
)
def test_the_number_of_processes(monkeypatch, programs, cores, gibibytes, is_streaming, expected):
    monkeypatch.setattr(precompiler, "usable_cores", lambda: cores)
    monkeypatch.setattr(precompiler, "usable_memory", lambda: gibibytes << 30)
    monkeypatch.setattr(precompiler.Precompiler, "_is_streaming", lambda _: is_streaming)
    chooser = precompiler.Precompiler(SimpleNamespace(global_mem_size=80 << 30), None, ())
    assert chooser._processes_for(programs) == expected


POCL = """
import os, numpy as np
from pathlib import Path
from aclflow import Graph, nodes as n
from aclflow.devices.opencl import precompiler, queues
from tests.devices.test_compiler_pool import six_programs

precompiler.Precompiler._processes_for = lambda _, programs: 2 * (programs > 5)
compiled, submit = [], queues.Queues.submit_batch
def counting(*args):
    compiled.append(len(list(Path(os.environ["POCL_CACHE_DIR"]).rglob("*.so"))))
    return submit(*args)
queues.Queues.submit_batch = counting
result = Graph(y=six_programs(n.input("x"))).apply(device="cl", x=np.zeros((1, 64), np.uint8))["y"]
print(compiled[0], len(list(Path(os.environ["POCL_CACHE_DIR"]).rglob("*.so"))), result.max())
try:
    os.waitpid(-1, os.WNOHANG)
except ChildProcessError:
    print("no process is left")
"""


def test_pocl_makes_the_machine_code_of_a_first_plan_in_child_processes(tmp_path):
    if not is_pocl(catalog.resolve(require("cl"))._device):
        pytest.skip("only PoCL compiles at the first launch")
    assert python(POCL, POCL_CACHE_DIR=tmp_path).stdout.splitlines() == ["6 6 21", "no process is left"]
