"""The program that test_oclgrind.py runs: `python under_oclgrind.py SCHEDULE CASE ...`, with Oclgrind as OpenCL.

Oclgrind writes its findings to stderr, each case's after a line with its name. What ran is printed at the end.
"""

import json
import os
import sys
import traceback
from functools import partial
from types import SimpleNamespace

import numpy as np
import pyopencl as cl

import aclflow
from aclflow import nodes as n
from aclflow.backend import add_backend
from aclflow.devices import catalog
from aclflow.devices.opencl import backend as opencl
from aclflow.devices.stopwatch import Stopwatch
from aclflow.system.workers import Workers
from tests.support.kernel_cases import (
    CASES,
    TUNED,
    as_if_large,
    batched_steps,
    case,
    check,
    naming_programs,
    other_ways,
    outcome,
)

FAULTY = {
    "global race": "out0[0] = global_x;",
    "local race": "cells[local_x] = global_x; out0[global_x] = cells[63 - local_x];",
    "overrun": "out0[global_x + 1] = 1;",
    "divergence": "if (local_x > 0) group_barrier(); out0[global_x] = 1;",
    "uninitialised": "out0[global_x] = cells[local_x];",
}


class Simulated(opencl.OpenCLBackend):
    """Each tensor is a buffer of its exact size, so that no access past its end lands in a neighbour.

    Oclgrind's check of uninitialised values works only on the thread that made the context, and takes a new buffer
    for one that was freed. So each case has a device of its own, which frees nothing.
    """

    def __init__(self, name):
        [(description, _)] = opencl.list_devices()
        super().__init__(0, description, 100, shares_memory=False)
        self.name, self.sources, self._made, self._thread = name, set(), [], Workers("oclgrind")

    def _keep(self, make, *args):
        self._made.append(self._thread.submit(make, *args).result())
        return self._made[-1]

    def initialize(self):
        self._keep(super().initialize)
        self._allocator.allocate_host = partial(self._keep, self._allocator.allocate_host)

    def create_tensor(self, nbytes):
        tensor = self._keep(super().create_tensor, nbytes)
        if os.environ["OCLGRIND_UNINITIALIZED"] == "0":  # then a read of nothing must show in the result
            self._keep(
                cl.enqueue_copy, self._allocator._queue, tensor.buffer, np.full(nbytes, 0xA5, np.uint8)
            )
        return tensor

    def setup_context(self, slots):
        queues = super().setup_context(slots)
        return SimpleNamespace(
            submit=partial(self._thread.submit, lambda *job: queues.submit(*job).result()),
            close=partial(self._keep, queues.close),
        )

    def create_subtensor(self, parent, offset, nbytes):
        return self.create_tensor(nbytes)

    def configure(self, step):
        function = super().configure(step)
        self.sources |= {dispatch.source for dispatch, _ in function.compiled}
        return function


def run_steps(backend, steps):
    with Stopwatch(backend) as stopwatch:
        for step in steps:
            assert backend.validate(step) is None
            stopwatch._run(stopwatch._job([backend.configure(step)]))


def run(backend, name):
    if name in FAULTY:
        source = f"shared int cells[64];\nvoid faulty() {{\n    {FAULTY[name]}\n}}"
        aclflow.register("add", backend.name)(lambda _: aclflow.Launch(source, "faulty", (64,)))
        outcome(case(lambda s: n.add(s, 1), np.zeros((8, 8), np.int32)), backend.name, strict=True)
    elif name == "batch":
        run_steps(backend, batched_steps(backend.target))
    elif name == "tuning":
        run_steps(backend, [step for each in TUNED for step in other_ways(CASES[each], backend.name)])
    else:
        check(CASES[name], backend.name, strict=backend.target.max_group >= 128)


def main(schedule, *names):
    opencl._is_cpu = lambda _: schedule == "strips"  # Oclgrind says that it is both
    sources = set()
    with as_if_large(), naming_programs() as programs:
        for number, name in enumerate(names):
            print(f"== {name}", file=sys.stderr, flush=True)
            # This check misreads a CPU's shuffles of vectors, and objects to copying a table's unused tracks.
            os.environ["OCLGRIND_UNINITIALIZED"] = str(int(schedule == "tiles" and name != "track"))
            add_backend(Simulated(f"oclgrind{number}"))
            try:
                run(backend := catalog.resolve(f"oclgrind{number}"), name)
                sources |= backend.sources
            except Exception:
                traceback.print_exc(limit=-1, chain=False)
    print(json.dumps(sorted({programs[source] for source in sources})))


if __name__ == "__main__":
    main(*sys.argv[1:])
