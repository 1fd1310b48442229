"""Compiling a new program holds up no frame of a running stream."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from aclflow import nodes as n
from aclflow.devices import catalog
from aclflow.devices.dispatching import ProgramCache
from aclflow.devices.opencl.pocl import is_pocl
from tests.devices.test_device_faults import python, spare
from tests.support import noise, same
from tests.support.batches import Plan, run_batch
from tests.support.environment import require


def test_a_build_holds_up_only_those_that_want_its_program():
    began, may_end, built = threading.Event(), threading.Event(), []

    def build(source):
        built.append(source)
        if source == "slow":
            began.set()
            assert may_end.wait(60)
        return source.upper()

    cache = ProgramCache(build)
    cache["known"]
    with ThreadPoolExecutor(2) as pool:
        waiting = [pool.submit(cache.__getitem__, "slow") for _ in range(2)]
        assert began.wait(60)
        assert (cache["known"], cache["other"]) == ("KNOWN", "OTHER")
        may_end.set()
        assert [each.result() for each in waiting] == ["SLOW", "SLOW"]
    assert built == ["known", "slow", "other"]


def test_programs_are_limited_in_bytes():
    built = []
    cache, (a, b, c) = (
        ProgramCache(built.append, max_bytes=40 << 20),
        (letter * (1 << 20) for letter in "abc"),
    )
    for source in (a, b, a, c, a, b):
        cache[source]
    assert [source[0] for source in built] == list("abcb")


def test_gles_runs_frames_while_it_compiles(monkeypatch):
    backend, image = spare("gles"), noise((8, 8))
    [source], context, real = (
        Plan(backend, n.bitwise_not, image).bind(1),
        backend.setup_context(1),
        backend._gl.compile,
    )
    ended = threading.Event()

    def compile_after_a_frame(text):
        context.submit(0, source.load(image)).add_done_callback(lambda _: ended.set())
        assert ended.wait(60)
        return real(text)

    monkeypatch.setattr(backend._gl, "compile", compile_after_a_frame)
    [other] = Plan(backend, lambda s: n.add(s, 1), image // 2).bind(1)
    run_batch(context, [other.load(image // 2)])
    context.close()
    same(source.take()[0], ~image)
    same(other.take()[0], image // 2 + 1)


POCL = """
import os, sys, numpy as np
from pathlib import Path
from aclflow import nodes as n
from aclflow.devices import catalog
from tests.support.batches import Plan, run_batch

def compiled():
    return len(list(Path(os.environ["POCL_CACHE_DIR"]).rglob("*.so")))

backend, image = catalog.resolve("cl"), np.zeros((9, 40), np.uint8)
[running], context = Plan(backend, n.bitwise_not, image).bind(1), backend.setup_context(1)
first = compiled()
for _ in range(5):
    run_batch(context, [running.job])
if os.environ["BROKEN"]:
    sys.executable = os.environ["BROKEN"]
sources = Plan(backend, lambda s: n.add(s, 3), image).bind(5)
planned = compiled()
for size in (1, 5, 2):
    run_batch(context, [each.job for each in sources[:size]])
context.close()
print(first, planned, compiled(), sources[4].take()[0].min())
try:
    os.waitpid(-1, os.WNOHANG)
except ChildProcessError:
    print("no process is left")
"""


@pytest.mark.parametrize(("broken", "planned"), [("", 2), ("/bin/false", 1)], ids=["working", "broken"])
def test_pocl_makes_machine_code_during_planning_and_once_for_all_batch_sizes(tmp_path, broken, planned):
    """A lone first plan is compiled at its launch, and so is one whose helper process fails."""
    if not is_pocl(catalog.resolve(require("cl"))._device):
        pytest.skip("only PoCL compiles at the first launch")
    said = python(POCL, POCL_CACHE_DIR=tmp_path, BROKEN=broken).stdout
    assert said.splitlines() == [f"0 {planned} 2 3", "no process is left"]
