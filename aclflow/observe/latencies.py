"""Keeps the latencies of a run's frames, in memory that does not depend on the frame rate."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .stats import LATENCY_BOUNDS, Latency, LatencyHistogram, latency_of

WINDOW_SECONDS = 60.0
_SLICE_SECONDS = 1.0
_STEP = math.log(1.01)  # between neighbouring rounded latencies
_LEAST_SECONDS = 1e-6


class _Slice(NamedTuple):
    """The latencies of about a second: the number of frames at each step of a logarithmic scale, and the longest."""

    began: float
    steps: NDArray[np.int64]
    counts: NDArray[np.int64]
    longest: float


class _State(NamedTuple):
    slices: tuple[_Slice, ...]
    histogram: LatencyHistogram
    began: float
    newest: list[float]  # since `began`, and not yet in the slices or the histogram


class Latencies:
    """The latencies of the last minute, and a histogram of them all.

    One thread calls `add` for each frame and `tick` several times a second. Any thread may call `read`, which takes no
    lock, since the whole state is replaced in one step.
    """

    def __init__(self, now: float) -> None:
        self._state = _State((), LatencyHistogram(), now, [])
        self.add = self._state.newest.append

    def tick(self, now: float) -> None:
        if now - self._state.began >= _SLICE_SECONDS:
            self._state = self._folded(now)
            self.add = self._state.newest.append

    def _folded(self, now: float) -> _State:
        slices, histogram, began, newest = self._state
        if seconds := newest.copy():
            values = np.sort(seconds)
            rounded = np.rint(np.log(np.maximum(values, _LEAST_SECONDS)) / _STEP).astype(np.int64)
            slices += (_Slice(began, *np.unique(rounded, return_counts=True), float(values[-1])),)
            counts = tuple(np.searchsorted(values, LATENCY_BOUNDS, side="right").tolist())
            added = LatencyHistogram(LATENCY_BOUNDS, counts, len(seconds), float(values.sum()))
            histogram = advanced(histogram, LatencyHistogram(), added)
        return _State(
            tuple(each for each in slices if now - each.began <= WINDOW_SECONDS), histogram, now, []
        )

    def read(self, now: float) -> tuple[dict[float, int], LatencyHistogram]:
        """Returns the number of frames of the last minute for each rounded latency, and the histogram."""
        slices, histogram, _, _ = self._folded(now)
        if not slices:
            return {}, histogram
        steps, places = np.unique(np.concatenate([each.steps for each in slices]), return_inverse=True)
        counts = np.bincount(places, np.concatenate([each.counts for each in slices])).astype(np.int64)
        seconds = np.exp(steps * _STEP)
        seconds[-1] = max(each.longest for each in slices)
        return dict(zip(seconds.tolist(), counts.tolist(), strict=True)), histogram


def advanced(total: LatencyHistogram, before: LatencyHistogram, after: LatencyHistogram) -> LatencyHistogram:
    """Returns `total` with the frames that another histogram has gained from `before` to `after`."""
    counts = zip(total.counts, before.counts, after.counts, strict=True)
    return LatencyHistogram(
        total.bounds,
        tuple(own + new - old for own, old, new in counts),
        total.frames + after.frames - before.frames,
        total.seconds + (after.seconds - before.seconds),
    )


def percentiles(windows: Iterable[Mapping[float, int]]) -> Latency:
    """Returns the percentiles of all the frames in several results of `Latencies.read`."""
    counts: Counter[float] = Counter()
    for window in windows:
        counts.update(window)
    return latency_of(list(counts), list(counts.values()))
