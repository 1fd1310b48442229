"""The reader of recordings. Each frame that it gives is recorded again."""

import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np

from aclflow import Graph, GraphError
from aclflow import nodes as n
from aclflow.graph.spec import describe
from aclflow.graph.values import Datum, FrameInfo
from aclflow.io.feeds.encoder import Encoder
from aclflow.io.feeds.recording import read_recording

from . import refusals, wire
from .wire import mutated as mutated

NAMES = ("a", "b")
FOLDER = tempfile.TemporaryDirectory()


class Context:
    """In place of a run, which takes a hundred times as long to start as these bytes take to read."""

    wanted = NAMES

    def allocate(self, spec):
        return np.empty(spec.shape, spec.dtype)

    def adopt(self, value, format):
        if not isinstance(value, np.ndarray):
            raise GraphError("it is no array")
        with suppress(*[GraphError] * (format is None)):
            return Datum(value, describe(value.shape, value.dtype.newbyteorder("="), format))
        return Datum(value)


def seeds():
    messages = wire.seeds()
    return [first + first + second for first, second in zip(messages, messages[::-1], strict=True)]


def _run(path):
    feed = n.replay(path, max_bytes=wire.LIMIT)
    streams = {name: feed[name] for name in NAMES}
    with Graph(n.record(path.with_name("again"), streams), **streams).run("cpu") as run:
        run.wait()


def takes(data):
    path, chance = Path(FOLDER.name, "recording"), zlib.crc32(data)
    with path.open("r+b" if path.exists() else "wb") as file:  # emptying it first would sync it to disk
        file.truncate(file.write(data))
    if chance % 1024 == 0:
        with refusals():
            _run(path)
    with refusals():
        encoder = Encoder(NAMES, lists=chance % 2)
        for capture in read_recording(path, Context(), wire.LIMIT):
            info = FrameInfo(capture.source or "", capture.index or 0, capture.time or 0.0, None, 0, False)
            encoder.encode(info, [capture.values.get(name) for name in NAMES])
        return True
    return False
