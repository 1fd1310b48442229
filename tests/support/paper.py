"""A device that renders kernels for any target and runs nothing, so that tests can look at their source."""

from concurrent.futures import Future
from functools import cache

import numpy as np

from aclflow import backend as api


class Paper(api.Backend, api.Allocator, api.Context):
    """A device that keeps the source of its kernels, and runs nothing."""

    description, rank = "a test's own device", 100

    def initialize(self):
        pass

    def setup_context(self, slots):
        return self

    def allocator(self):
        return self

    def allocate_host(self, nbytes):
        return api.HostBlock(np.zeros(nbytes, np.uint8), self)

    def create_tensor(self, nbytes):
        return None

    def create_subtensor(self, parent, offset, nbytes):
        return None

    def configure(self, step):
        dispatches, function = api.render(step, self.target), api.Function()
        self.sources |= {each.source for each in dispatches}
        function.storages = [storage for each in dispatches for storage in each.storages]
        function.arguments, function.launches = (), len(dispatches)
        return function

    def submit(self, slot, job):
        for view, _ in job.downloads:
            view.memory[:] = 0
        done = Future()
        done.set_result(None)
        return done

    def close(self):
        pass


@cache
def paper(target):
    backend = Paper()
    backend.name, backend.target, backend.sources = f"paper{paper.cache_info().currsize}", target, set()
    api.add_backend(backend)
    return backend
