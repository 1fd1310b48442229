"""Runs that are watched, without a browser."""

import io
import queue
import time
from contextlib import contextmanager

import numpy as np
from PIL import Image

from aclflow import nodes as n


def eventually(get):
    """The first true value of `get`."""
    deadline = time.monotonic() + 120
    while not (found := get()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


def decoded(jpeg):
    return np.asarray(Image.open(io.BytesIO(jpeg)).convert("RGB")).astype(int)


class Cameras:
    """Sources that each give an item when they are told to."""

    def __init__(self, *names):
        self.queues = {name: queue.SimpleQueue() for name in names}
        self.frames = n.merge({name: n.frames(self._items(name)) for name in names})

    def _items(self, name):
        for (item,) in iter(self.queues[name].get, None):
            if isinstance(item, Exception):
                raise item
            yield item

    @contextmanager
    def running(self, graph, preview=0):
        with graph.run("cpu", preview=preview) as self.run:
            try:
                yield self.run._executor
            finally:
                for name in self.queues:
                    self.end(name)

    def step(self, name, item):
        self.queues[name].put([item])
        return next(self.run)

    def end(self, name, error=None):
        self.queues[name].put(error and [error])
