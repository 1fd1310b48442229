"""A device that fails when it is told to, and a check that a run has left nothing behind."""

import gc
import os
import threading
import time
import weakref
from collections import Counter
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from aclflow import backend as api
from aclflow.devices import catalog
from aclflow.system.workers import Workers

# Every call that a backend gets in a run. A job fails where its functions `run`, on the device's thread.
CALLS = (
    "setup_context",
    "allocate_host",
    "create_tensor",
    "create_subtensor",
    "configure",
    "instantiate",
    "submit",
    "run",
    "done",
)


class Broken(Exception):
    pass


class Flaky(api.Backend, api.Allocator):
    """It has memory of its own. From the `after`-th use of the call that `breaks`, every call fails."""

    description, target = "a test's own device", api.Target("numpy", "strips", max_buffers=1 << 10)

    def __init__(self, name, rank):
        self.name, self.rank = name, rank
        self.buffers, self.contexts = weakref.WeakValueDictionary(), set()
        self.break_at(None)

    def break_at(self, call, after=0):
        self.calls, self.broken, self._fault = Counter(), False, (call, after)

    def called(self, call):
        self.broken |= (call, self.calls[call]) == self._fault
        self.calls[call] += 1
        if self.broken and (call != "done" or self._fault[0] == call):  # a job that ended well stays so
            raise Broken(f"{self.name} is gone")

    def _buffer(self, call, nbytes):
        self.called(call)
        memory = np.full(nbytes, 0xA5, np.uint8)
        self.buffers[id(memory)] = memory
        return memory

    def initialize(self):
        pass

    def setup_context(self, slots):
        self.called("setup_context")
        return _Context(self)

    def allocator(self):
        return self

    def allocate_host(self, nbytes):
        return api.HostBlock(self._buffer("allocate_host", nbytes), self)

    def create_tensor(self, nbytes):
        return self._buffer("create_tensor", nbytes)

    def create_subtensor(self, parent, offset, nbytes):
        self.called("create_subtensor")
        return parent[offset : offset + nbytes]

    def configure(self, step):
        self.called("configure")
        return _Function(self, api.render_numpy(step))


class _Function(api.Function):
    launches = 1

    def __init__(self, device, call):
        self.device, self.storages, self.arguments, self.run = device, call.storages, call.arguments, call.run

    def instantiate(self):
        self.device.called("instantiate")
        return self


def run_on_host(job):
    for view, tensor in job.uploads:
        tensor[: len(view.memory)] = view.memory
    for function in job.functions:
        function.run(job.tensors, job.arguments)
    for view, tensor in job.downloads:
        view.memory[:] = tensor[: len(view.memory)]


class _Context(api.Context):
    def __init__(self, device):
        self._device, self._thread = device, Workers(device.name)
        device.contexts.add(self)

    def submit(self, slot, job):
        self._device.called("submit")
        return _Completion(self._device, self._thread.submit(self._run, job))

    def _run(self, job):
        self._device.called("run")
        run_on_host(job)

    def close(self):
        self._thread.close()
        self._device.contexts.remove(self)
        self._device.called("close")


class _Completion:
    def __init__(self, device, future: Future):
        self._device, self._future = device, future
        self.add_done_callback, self.result = future.add_done_callback, future.result

    def done(self):
        self._device.called("done")
        return self._future.done()


@contextmanager
def flaky_devices(*names):
    """Devices that `auto` prefers, in this order, to all others."""
    devices = [Flaky(name, rank) for rank, name in enumerate(names, 1)]
    try:
        for device in devices:
            api.add_backend(device)
        yield devices
    finally:
        for name in names:
            catalog._entries.pop(name, None)


def _descriptors():
    found = set()
    for path in Path(f"/proc/{os.getpid()}/fd").iterdir():
        with suppress(OSError):  # that of the listing itself
            found.add((path.name, str(path.readlink())))
    return {each for each in found if not each[1].endswith(".sqlite")}  # pyopencl opens its cache once


@contextmanager
def nothing_leaked(*devices):
    """After the block, no thread or descriptor is new, and `devices` hold no context or buffer."""
    # A real driver keeps its threads and descriptors for good.
    catalog.resolve("auto", failed=[device.name for device in devices])
    threads, descriptors = set(threading.enumerate()), _descriptors()

    def leaks():
        return [
            *(set(threading.enumerate()) - threads),
            *(_descriptors() - descriptors),
            *(context for device in devices for context in device.contexts),
            *(f"{len(device.buffers)} buffers of {device.name}" for device in devices if device.buffers),
        ]

    gc.freeze()  # or each collection would go through all that the suite has made
    try:
        yield
        give_up = time.monotonic() + 30
        gc.collect()
        while left := leaks():
            assert time.monotonic() < give_up, f"left behind: {left}"
            time.sleep(0.05)
            gc.collect()
    finally:
        gc.unfreeze()
