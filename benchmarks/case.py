"""What an operator's benchmark consists of, and the pictures that they share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np
from workloads import pictures


@dataclass(frozen=True)
class Case:
    """`inputs(width, height)` gives arrays, and `graph` takes a stream for each.

    `opencv` takes the same inputs, as arrays or as `UMat`s, and `out`: what it returned last time (None at
    first), to be passed as `dst=` so that it allocates nothing. It is None where OpenCV has no counterpart.
    `agree(ours, theirs)` asserts that the results match, where more is needed than a tolerance.
    """

    name: str
    inputs: Callable[[int, int], Sequence[np.ndarray]]
    graph: Callable
    opencv: Callable | None
    tolerance: float = 0
    agree: Callable | None = None
    format: str | None = None
    umat: bool = True


@cache
def picture(width, height, format="gray", number=0):
    """The generated street with blotches and noise, which give it edges and corners everywhere."""
    street = pictures(format, width, height, number + 5)[-1]
    coarse = np.random.default_rng(1).integers(0, 60, (street.shape[0] // 24 + 1, width // 24 + 1), np.uint8)
    blotches = cv2.resize(coarse, street.shape[1::-1], interpolation=cv2.INTER_NEAREST)
    return cv2.add(street, np.dstack([blotches] * street.shape[2]) if street.ndim == 3 else blotches)


def gray(width, height):
    return [picture(width, height)]


def rgb(width, height):
    return [picture(width, height, "rgb")]


def two_grays(width, height):
    return [picture(width, height), picture(width, height, number=1)]
