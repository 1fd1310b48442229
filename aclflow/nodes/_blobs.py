"""Connected regions."""

from __future__ import annotations

import numpy as np

from ..compiler.dialect import kernel_source
from ..graph.expr import where
from ..graph.records import DETECTION, Array, keep_strongest, pack_records
from ..graph.routine import Launch, Target, routine
from ..graph.settings import whole
from ..graph.spec import MAX_BYTES, plain_spec, records_spec
from ..graph.stream import Stream
from ..graph.tensor import Tensor, per_channel
from . import _checks as check
from ._build import compute, node, records_of
from ._checks import Number
from ._operands import ANY, gray
from ._strongest import MAX_CAPACITY, selection

__all__ = ["blobs"]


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


def _label(
    mask: Array, records: Array, min_area: int, capacity: int, height: int, width: int, pitch: int
) -> None:
    padded = np.zeros((height, width + 2), bool)
    padded[:, 1:-1] = mask.reshape(height, width)
    changes = np.flatnonzero(padded.ravel()[1:] != padded.ravel()[:-1])
    starts, ends = changes[::2], changes[1::2]
    # The runs of the row above that touch each run, corners included.
    first = np.searchsorted(ends, starts - (width + 2))
    touching = (np.searchsorted(starts, ends - (width + 2), side="right") - first).clip(0)
    lower = np.repeat(np.arange(len(starts)), touching)
    upper = np.arange(len(lower)) + np.repeat(first - (np.cumsum(touching) - touching), touching)
    names, regions = np.unique(_roots(len(starts), lower, upper), return_inverse=True)

    rows, lefts = np.divmod(starts, width + 2)
    areas = np.bincount(regions, ends - starts, len(names))
    left, right, bottom = lefts[names], np.zeros_like(names), np.zeros_like(names)
    np.minimum.at(left, regions, lefts)
    np.maximum.at(right, regions, lefts + ends - starts)
    np.maximum.at(bottom, regions, rows + 1)
    large = np.flatnonzero(areas >= min_area)
    kept = large[keep_strongest(areas[large], capacity)]
    boxes = np.zeros(len(kept), DETECTION)
    boxes["x"], boxes["y"], boxes["score"], boxes["track_id"] = left[kept], rows[names[kept]], areas[kept], -1
    boxes["width"], boxes["height"] = (right - left)[kept], (bottom - rows[names])[kept]
    pack_records(boxes, len(large), records)


@node
def blobs(mask: Stream, min_area: Number = 1, *, capacity: int = 1024, device: str | None = None) -> Stream:
    """A `DETECTION` round each 8-connected region of non-zero pixels, in raster order. `score` is its area."""
    check.number("min_area", min_area, 0)
    capacity = check.fixed("capacity", capacity, 1, MAX_CAPACITY)

    def define(pixels: Tensor) -> Tensor:
        height, width = pixels.spec.height, pixels.spec.width
        pitch = -(-width // 32)
        if pixels.spec.element != np.uint8:
            pixels = per_channel(
                pixels, lambda channel: where(channel.here, 1, 0), pixels.spec.typed(np.uint8)
            )

        def launches(target: Target) -> list[Launch]:
            source, runs = kernel_source("blobs"), plain_spec((height, pitch * 16), np.int32)
            scratch = {"bits": plain_spec((height, pitch), np.uint32), "parents": runs, "areas": runs}

            def each_word(entry: str) -> Launch:
                return Launch(source, entry, (pitch, height), (16, 8), scratch=scratch)

            return [
                *map(each_word, ("pack_rows", "merge_runs", "measure_areas")),
                *selection(source, height, pitch * 16, target),
                each_word("bound_runs"),
                Launch(source, "finish_boxes", (capacity,)),
            ]

        sizes = {"capacity": capacity, "height": height, "width": width, "pitch": pitch}
        return routine(
            "blobs",
            {"mask": pixels},
            {"records": records_spec(DETECTION, capacity)},
            scalars={"min_area": whole(min_area, (1, MAX_BYTES), "ceil"), **sizes},
            numpy=_label,
            launches=launches,
        )[0]

    return compute(define, gray(mask, ANY), gives=records_of(DETECTION), device=device)
