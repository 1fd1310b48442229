"""The users' functions and arrays that the calls in `operators` name."""

import tempfile
from functools import cache, partial
from operator import eq, lshift, lt, or_, rshift  # noqa: F401 - their signs are those of an alternative
from pathlib import Path

import numpy as np

import aclflow
from aclflow import nodes as n
from tests.support.onnx_support import saved

RESIDUAL = """
residual (float[N, C, H, W] x) => (float[N, 2, H, W] y, float[N, 2] pooled)
<int64[1] channels = {1}, float[2, 1, 3, 1] w = {1, -2, 0.5, 3, 0, -1}, float[2] b = {0.25, -1}> {
    most = ReduceMax(x, channels)
    mixed = Conv <pads = [1, 0, 1, 0]> (most, w, b)
    active = Relu(mixed)
    y = Add(active, most)
    means = GlobalAveragePool(y)
    pooled = Flatten(means)
}"""
GATED = """
gated (float[N, C, H, W] x, float gain) => (float[N, C, H, W] y) <int64[3] flat = {0, 0, -1}> {
    shape = Shape(x)
    lines = Reshape(x, flat)
    scaled = Mul(lines, gain)
    gate = Sigmoid(scaled)
    product = Mul(gate, lines)
    y = Reshape(product, shape)
}"""


@aclflow.kernel
def sharpen(p, amount):
    return p + amount * (4 * p - (p[-1, 0] + p[1, 0] + p[0, -1] + p[0, 1]))


@aclflow.kernel(border="constant", value=9)
def lopsided(p, q):
    return max(p[-2, 1], q[0, 3]) - q[1, 0]


@aclflow.kernel(border="replicate", dtype="int16")
def far(p, q):
    return p[9, -40] - q[-30, 17]


@aclflow.kernel
def choose(p, q):
    return abs(p - q) if p > 100 or q[0, 1] < 20 else min(p, q) * 3


@aclflow.kernel
def is_red(pixel):
    r, g, b = pixel
    return r > 100 and r > g - b


@aclflow.kernel
def swap(pixel):
    r, g, b = pixel
    return b, r + g, r


@aclflow.kernel(dtype="float32")
def wave(p):
    return np.sin(np.clip(p, -300, 300) / 100) + np.sqrt(abs(p[0, 1] * 1.0))


def backwards(value):
    return value[::-1]


def unchanged(value):
    return value


def now_and_then(seconds):
    return round(seconds * 30) % 3 != 1


def is_not_first(source):
    return source != "0"


class Delay:
    last = None

    def __call__(self, value):
        before, self.last = self.last, value
        return value if before is None else before


def weights(*shape):
    return np.random.default_rng(shape).integers(-3, 5, shape).astype(np.float32)


def table(shape, dtype):
    return np.random.default_rng(0).integers(0, 250, shape).astype(dtype)


def places(seed):
    return np.random.default_rng(seed).uniform(-10, 70, (9, 37)).astype(np.float32)


def priors(count):
    return np.random.default_rng(0).uniform((0, 0, 0.1, 0.1), (1, 1, 0.4, 0.4), (count, 4))


def detector(gain, width=16):
    """A HOG detector whose bias is 1."""
    return n.HogModel(np.append(gain * weights((width // 8 - 1) * 36), 1), window=(width, 16))


@cache
def _folder():
    return tempfile.TemporaryDirectory()


@cache
def model(text):
    return saved(text, Path(_folder().name), f"{text.split()[0]}.onnx")


def matches(s):
    """Points before and after a motion, for each frame of `s`. None is near the line between right and wrong."""

    def points(seconds, moved):
        random = np.random.default_rng(round(seconds * 30))
        count = random.choice([0, 1, 40, 150, 300])
        places = random.uniform(0, 100, (count, 2)) @ [1, 1j]
        if moved:
            places = places * np.exp(random.normal(0, 0.1, 2) @ [1, 1j]) + 9 - 5j
            places[3::4] += random.uniform(30, 90, count // 4)
        found = np.zeros(count, aclflow.KEYPOINT)
        found["x"], found["y"], found["tracking_status"] = places.real, places.imag, np.arange(count) % 7 < 6
        return found

    return [n.records(n.map(partial(points, moved=moved), n.time(s)), 300) for moved in (False, True)]
