"""The program that test_oclgrind.py runs: `python under_oclgrind.py SCHEDULE CASE ...`, with Oclgrind as OpenCL.

Oclgrind writes its findings to stderr, each case's after a line with its name. What ran is printed at the end.
"""

import json
import os
import sys
import traceback
from dataclasses import replace
from functools import partial

import numpy as np
import pyopencl as cl

import aclflow
from aclflow import nodes as n
from aclflow.backend import Context, add_backend
from aclflow.devices import catalog
from aclflow.devices.opencl import backend as opencl
from aclflow.devices.stopwatch import Stopwatch
from aclflow.system.workers import Workers
from tests.support.batches import check_batches
from tests.support.kernel_cases import (
    CASES,
    MATRIX_CASES,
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


class OnOneThread(Context):
    def __init__(self, queues, thread):
        self._queues, self._thread = queues, thread

    def submit(self, slot, job):
        return self.submit_batch(slot, [job])[0]

    def submit_batch(self, slot, jobs):
        return [self._thread.submit(self._run, slot, list(jobs))] * len(jobs)

    def _run(self, slot, jobs):
        self._queues.submit_batch(slot, jobs)[0].result()
        self.saved_launches = self._queues.saved_launches

    def close(self):
        self._thread.submit(self._queues.close).result()


class Simulated(opencl.OpenCLBackend):
    """Each tensor is a buffer of its exact size, so that no access past its end lands in a neighbour.

    Oclgrind's check of uninitialised values works only on the thread that made the context, and takes a new buffer
    for one that was freed. So each case has a device of its own, which frees nothing.
    """

    merges_launches = False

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
        return OnOneThread(super().setup_context(slots), self._thread)

    def create_subtensor(self, parent, offset, nbytes):
        """Merged launches need real parts, and a frame that strays into another's then shows as a race."""
        return (
            super().create_subtensor(parent, offset, nbytes)
            if self.merges_launches
            else self.create_tensor(nbytes)
        )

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
    elif name.startswith("merged "):
        backend.merges_launches = True
        plan, saved = check_batches(backend, CASES[name.removeprefix("merged ")], count=2)
        assert saved == 2 * plan.launches
    elif name in MATRIX_CASES:
        backend.target = replace(backend.target, matrix_units="portable")
        check(MATRIX_CASES[name], backend.name, strict=True)
    elif name.startswith("few registers, "):
        backend.target = replace(backend.target, few_registers=True, item_operations=0)
        check(CASES[name.partition(", ")[2]], backend.name, strict=True)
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
            # It also reports a buffer that was uploaded in parts.
            checked = schedule == "tiles" and name != "track" and not name.startswith("merged ")
            os.environ["OCLGRIND_UNINITIALIZED"] = str(int(checked))
            add_backend(Simulated(f"oclgrind{number}"))
            try:
                run(backend := catalog.resolve(f"oclgrind{number}"), name)
                sources |= backend.sources
            except Exception:
                traceback.print_exc(limit=-1, chain=False)
    print(json.dumps(sorted({programs[source] for source in sources})))


if __name__ == "__main__":
    main(*sys.argv[1:])
