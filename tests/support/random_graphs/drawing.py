"""The Hypothesis strategy for recipes.

Every draw is among fewer than 100 options. Hypothesis mixes larger numbers from whatever source has been imported
into its draws, and a seed would then give other graphs beside other tests.
"""

import re

import numpy as np
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from aclflow import KEYPOINT, Error, GraphError, nodes
from aclflow.compiler.network.program import Net
from aclflow.compiler.program import define
from aclflow.devices.cpu import NumpyBackend
from aclflow.graph.formats import FORMATS
from aclflow.graph.spec import describe, plain_spec, records_spec
from aclflow.graph.stream import Port
from aclflow.ir.operations import Compute, Network
from aclflow.ir.tensor import blank

from .grammar import OPERANDS, PHRASES, Rounded
from .networks import NETWORKS
from .operators import FAMILIES, FUSIBLE
from .recipe import Recipe, Script, Shot, Step

# Around the sizes of words, vectors, tiles and strips.
_WIDTHS = 37, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 63, 64, 65, 96, 127, 128, 129, 131, 257, 260
_HEIGHTS = 23, 1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 40, 63, 65, 70, 130
# Blocks need 2**18 pixels, and sides that they divide.
_LARGE = (512, 512), (516, 520), (514, 516), (64, 4096), (4104, 64), (513, 528), (515, 517)
_SOURCES = [
    *[("gray", "uint8")] * 7,
    *[("rgb", "uint8")] * 4,
    *[("gray", each) for each in ("int8", "uint16", "int16", "int32", "float16", "float32", "float32")],
    *[("rgb", each) for each in ("uint16", "int16", "float32")],
    *[(each, "uint8") for each in ("bgr", "rgba", "nv12", "nv12", "i420", "i422", "yuyv", "bayer_grbg")],
    ("p010", "uint16"),
]
# Nearly all the time goes to drivers' compilers, so NumPy gets most graphs, and the long ones.
_DEVICES = (
    *["cpu"] * 18,
    *("cl", "cl", "neon_cl", "checked_cl", "copying_cl", "gpu_cl", "copying_gpu_cl", "auto", "auto"),
    *("gles", "gles", "copying_gles", "copying_gpu_gles", "least_gles"),
)
# What nodes on the host give, where that is not like their first operand.
_HOST_SPECS = {
    "count": plain_spec((), np.int32),
    "param": plain_spec((), np.float64),
    "time": plain_spec((), np.float64),
    "crops": plain_spec((4, 4), np.float32),
}
_MOST_BYTES = 1 << 22
_ALTERNATIVES = re.compile(r"<([^<>]*)>")
_BLANK = re.compile(r"\{(\w+)\}")
_PLACED = re.compile(r"^n\.(every|when|otherwise|hold|map|stateful|records|count)\(|device=")
# PoCL's compiler does not finish the matrix product that is meant for GPUs. gles runs that kernel.
_PRODUCTS = re.compile("convolution|matmul|fully_connected|RESIDUAL")


class _Unsuitable(Exception):
    pass


class _Writer:
    """Writes steps, and knows the description of every value for each kind of frame."""

    def __init__(self, pick, sources, specs, pins):
        self.steps, self._pick, self._pins = [], pick, pins
        self._script = Script([nodes.input(name) for name in sources])
        self._known = [{each._port: spec for each in self._script.streams.values()} for spec in specs]

    def add(self, operator):
        """The names of the values that it gives."""
        text, *rounding = operator if isinstance(operator, Rounded) else [operator]
        text, streams = self._spell(text), self._script.streams
        try:
            made = self._script.make(text)
            if any(spec.nbytes > _MOST_BYTES for each in made for spec in self._specs(each)):
                raise _Unsuitable
        except GraphError as error:
            if error.__cause__ is not None and not isinstance(error.__cause__, Error):
                raise AssertionError(f"{text} failed within, on {self._known}") from error
            raise _Unsuitable from None
        names = tuple(f"v{len(streams) + number}" for number in range(len(made)))
        streams.update(zip(names, made, strict=True))
        self.steps.append(
            Step(names, text, None if _PLACED.search(text) else self._pick(self._pins), *rounding)
        )
        return names

    def _spell(self, text):
        first = None
        while found := _ALTERNATIVES.search(text) or _BLANK.search(text):
            if found.re is _ALTERNATIVES:
                word = self._pick(found[1].split("|"))
            elif (word := PHRASES.get(found[1])) is None:
                word = self._operand(found[1], first)
                first = first or word
            text = text[: found.start()] + word + text[found.end() :]
        return text

    def _operand(self, kind, first):
        suits, maker = OPERANDS[kind]
        streams = self._script.streams
        names = [
            name
            for name in reversed(streams)
            # Rows are those of crops, whose number no description tells.
            if (streams[name]._padded is not None) == (kind == "rows")
            and all(map(suits, self._specs(streams[name]), self._specs(streams[first or name])))
        ]
        if not names and maker is None:
            raise _Unsuitable
        if not names:
            return self.add(maker)[0]
        # The latest makes long chains, and another than the first operand makes joins.
        names.sort(key=lambda name: name == first)
        return self._pick([names[0]] * len(names) + names)

    def _specs(self, stream):
        return [_spec_of(stream._port, known) for known in self._known]


def _spec_of(port, known):
    if port not in known:
        node = port.node
        specs = {each._port: _spec_of(each._port, known) for each in node.streams}
        if isinstance(node.operation, Compute):
            tensors = {each: blank(spec) for each, spec in specs.items()}
            for number, result in enumerate(define(node, tensors, "cpu", NumpyBackend.target)):
                known[Port(node, number)] = result.spec
        elif isinstance(node.operation, Network):
            known.update(Net([node], specs, [port]).outputs)
        elif node.name == "records" and not any(spec.records for spec in specs.values()):
            known[port] = records_spec(KEYPOINT, 300)  # what `matches` makes of a frame's time
        else:
            known[port] = _HOST_SPECS.get(node.name) or next(iter(specs.values()))
    return known[port]


def _cameras(pick, format, dtype, large):
    down, across = FORMATS[format].steps

    def shot():
        height, width = pick(_LARGE) if large else (pick(_HEIGHTS), pick(_WIDTHS))
        frames = 2 if large else pick((3, 2, 2, 3, 6))
        content = pick(("noise", "patches", "patches", "extremes"))
        return Shot(frames, height + -height % down, width + -width % across, dtype, content)

    first = shot()
    if large:
        return ((first,),)
    plot = pick(("steady", "steady", "steady", "changes", "returns", "two cameras"))
    if plot == "steady":
        return ((first,),)
    second = shot()
    return {"changes": ((first, second),), "returns": ((first, second, first),)}.get(
        plot, ((first,), (second,))
    )


@st.composite
def _recipes(draw):
    def pick(options):
        return options[draw(st.integers(0, len(options) - 1))]

    device, (format, dtype) = pick(_DEVICES), pick(_SOURCES)
    large = pick([False] * (3 if "gpu" in device else 60) + [True])
    cameras = _cameras(pick, format, dtype, large)
    shapes = dict.fromkeys(
        FORMATS[format].shape(shot.height, shot.width) for shots in cameras for shot in shots
    )
    pins = pick(
        [(None,)] * (20 if device == "cpu" else 4) + [(None, None, None, "cpu", "cl", "gles", "auto")]
    )
    sources = pick([["v0"]] * 5 + [["v0", "v1"]])
    writer = _Writer(pick, sources, [describe(shape, np.dtype(dtype), format) for shape in shapes], pins)
    families = FUSIBLE if large else pick([FAMILIES] * 6 + [FUSIBLE, FUSIBLE, NETWORKS * 8 + FAMILIES])
    if device.endswith("gpu_cl"):
        families = [[each for each in family if not _PRODUCTS.search(str(each))] for family in families]
    length = pick((1, 2, 3) if large else (3, 3, 4, 4, 5, 6, 10) if device == "cpu" else (2, 2, 3, 3, 4, 6))
    for _ in range(5 * length):
        if len(writer.steps) < length:
            try:
                writer.add(pick(pick(families)))
            except _Unsuitable:
                continue
    read = {name for step in writer.steps for name in step.operands}
    names = [*sources, *(name for step in writer.steps for name in step.names)]
    return Recipe(
        format,
        cameras,
        tuple(writer.steps),
        tuple(name for name in names if name not in read or pick([False] * 7 + [True])),
        turn=pick((1, 2, 99)),
        device=device,
        depth=pick((None, 1, 2, 3, 8)),
        fuse=pick([True] * 4 + [False]),
        affinity=pick(("offset", "buffer")),
        knobs=pick([None] * 60 + list(range(20))),
        memory_limit=pick([None] * 7 + [1 << 30]),
        synced=len(sources) > 1,
    )


def try_out(number, test, *, shrink=False):
    """Calls `test` with the simplest recipe of all, and then with the one of this number.

    Each has a seed of its own, since most of the further examples of a seed are slight changes to earlier ones.
    """
    phases = [Phase.generate, *[Phase.shrink] * shrink]
    rules = settings(
        max_examples=2, database=None, deadline=None, suppress_health_check=HealthCheck, phases=phases
    )

    @seed(number)
    @rules
    @given(_recipes())
    def passes(recipe):
        test(recipe)

    passes()


def numbered(number):
    drawn = []
    try_out(number, drawn.append)
    return drawn[-1]
