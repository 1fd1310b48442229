"""A random graph and how to run it, as plain data whose `repr` makes it again."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from aclflow import Param, nodes
from aclflow.graph.formats import FORMATS

from . import functions


class Step(NamedTuple):
    """`text` makes the values `names` from earlier ones. `share` and `period` are those of a `Rounded` call."""

    names: tuple[str, ...]
    text: str
    pin: str | None = None
    share: float | None = None
    period: float | None = None

    @property
    def operands(self):
        return re.findall(r"\bv\d+", self.text)


class Shot(NamedTuple):
    """Some frames of one size and kind."""

    frames: int
    height: int
    width: int
    dtype: str
    content: str


class Recipe(NamedTuple):
    """The source is `v0`. Params take their second values at frame `turn` of each camera.

    If `synced`, each camera has a follower, `v1`, which lacks some frames.
    A device's name is as `twins.twin` gives it. With a `knobs` seed, what a tuner would choose is chosen by lot.
    """

    format: str
    cameras: tuple[tuple[Shot, ...], ...]
    steps: tuple[Step, ...]
    results: tuple[str, ...]
    turn: int = 1
    device: str = "cpu"
    depth: int | None = None
    fuse: bool = True
    affinity: str = "offset"
    knobs: int | None = None
    memory_limit: int | None = None
    synced: bool = False


def pictures(format, shots, seed):
    random = np.random.default_rng(seed)
    for shot in shots:
        shape, dtype = FORMATS[format].shape(shot.height, shot.width), np.dtype(shot.dtype)
        low, high = (-100, 300) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        for _ in range(shot.frames):
            values = random.random(shape)
            if shot.content == "patches":
                values = values[np.arange(shape[0]) // 5][:, np.arange(shape[1]) // 7]
            elif shot.content == "extremes":
                values = values.round()
            picture = (low + values * (high - low)).astype(dtype)
            yield picture[::-1, ::-1] if shot.content == "extremes" else picture  # any strides will do


class Script:
    """Builds steps on sources. `later` has the second value of each `Param`."""

    def __init__(self, sources):
        self.streams, self.later = {f"v{number}": each for number, each in enumerate(sources)}, {}
        self._names = {**vars(functions), "n": nodes, "nn": nodes.nn, "P": self._param}

    def _param(self, first, second):
        self.later[param := Param(first)] = second
        return param

    def make(self, text, pin=None):
        """The streams that a call gives."""
        if pin is not None:
            call, _, rest = text.rpartition(")")
            text = f"{call}, device={pin!r}){rest}"
        made = eval(text, self._names, self.streams)
        if isinstance(made, Mapping):
            return list(made.values())
        return list(made) if isinstance(made, list | tuple) else [made]
