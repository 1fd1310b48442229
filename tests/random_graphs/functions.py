"""The users' functions and arrays that the calls in `operators` name."""

from operator import eq, lshift, lt, or_, rshift  # noqa: F401 - their signs are those of an alternative

import numpy as np

import aclflow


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
