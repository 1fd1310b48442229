"""Finds 8-connected regions by joining runs of set pixels, in NumPy or with `kernels/runs.kernel`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...graph.records import Array
from ...graph.spec import Spec, plain_spec
from ...ir.routine import Launch

RUNS_PER_WORD = 16


class Runs(NamedTuple):
    """The horizontal runs of set pixels in a mask, in raster order.

    Each array has one entry for each run. `roots` gives the number of the first run of the same region.
    """

    rows: Array
    lefts: Array
    lengths: Array
    roots: Array


def _roots(count: int, first: Array, second: Array) -> Array:
    """Returns the lowest node of each node's component, in a graph with an edge from `first[i]` to `second[i]`."""
    roots = np.arange(count)
    while len(first):
        np.minimum.at(roots, np.maximum(first, second), np.minimum(first, second))
        while (roots[roots] != roots).any():
            roots = roots[roots]
        first, second = roots[first], roots[second]
        first, second = first[first != second], second[first != second]
    return roots


def find_runs(mask: Array) -> Runs:
    height, width = mask.shape
    padded = np.zeros((height, width + 2), bool)
    padded[:, 1:-1] = mask
    changes = np.flatnonzero(padded.ravel()[1:] != padded.ravel()[:-1])
    starts, ends = changes[::2], changes[1::2]
    # The runs of the row above that touch each run, corners included.
    first = np.searchsorted(ends, starts - (width + 2))
    touching = (np.searchsorted(starts, ends - (width + 2), side="right") - first).clip(0)
    lower = np.repeat(np.arange(len(starts)), touching)
    upper = np.arange(len(lower)) + np.repeat(first - (np.cumsum(touching) - touching), touching)
    rows, lefts = np.divmod(starts, width + 2)
    return Runs(rows, lefts, ends - starts, _roots(len(starts), lower, upper))


def words_in(width: int) -> int:
    """Returns how many words hold a row of `width` pixels, at one bit a pixel."""
    return -(-width // 32)


def run_buffers(height: int, pitch: int) -> dict[str, Spec]:
    """Returns the scratch buffers of `kernels/runs.kernel` for `height` rows of `pitch` words."""
    runs = plain_spec((height, pitch * RUNS_PER_WORD), np.int32)
    return {"bits": plain_spec((height, pitch), np.uint32), "parents": runs, "tallies": runs}


def each_word(source: str, entry: str, height: int, pitch: int) -> Launch:
    """Returns a launch for a GPU, with one item for each word of the mask.

    The routine must have the input `mask`, and the scalars `height`, `width` and `pitch`.
    """
    return Launch(source, entry, (pitch, height), (16, 8), scratch=run_buffers(height, pitch))
