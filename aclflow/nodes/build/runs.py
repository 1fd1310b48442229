"""8-connected regions, found from runs of set pixels: in NumPy, and as launches of `kernels/runs.kernel`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...graph.records import Array
from ...graph.spec import plain_spec
from ...ir.routine import Launch, Target

RUNS_PER_WORD = 16


class Runs(NamedTuple):
    """Runs in raster order. `roots` has, for each, the number of the first run of its region."""

    rows: Array
    lefts: Array
    lengths: Array
    roots: Array


def _roots(count: int, first: Array, second: Array) -> Array:
    """For each of `count` things, the lowest that the links from `first` to `second` join it to."""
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
    return -(-width // 32)


def each_word(source: str, entry: str, height: int, pitch: int, target: Target) -> Launch:
    """The routine must have the input `mask`, and the scalars `height`, `width` and `pitch`."""
    runs = plain_spec((height, pitch * RUNS_PER_WORD), np.int32)
    scratch = {"bits": plain_spec((height, pitch), np.uint32), "parents": runs, "tallies": runs}
    # A CPU reads long rows faster.
    group = (64, 4) if target.schedule == "strips" and target.max_group >= 256 else (16, 8)
    return Launch(source, entry, (pitch, height), group, scratch=scratch)
