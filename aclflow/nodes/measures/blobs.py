"""Connected regions."""

from __future__ import annotations

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.limits import MAX_BYTES
from ...graph.records import DETECTION, Array, keep_strongest, pack_records
from ...graph.spec import records_spec
from ...graph.stream import Stream
from ...ir.expr import where
from ...ir.routine import Launch, Target, routine
from ...ir.settings import whole
from ...ir.tensor import Tensor, per_channel
from ..algorithms.strongest import MAX_CAPACITY, selection
from ..build import checks as check
from ..build.checks import Number
from ..build.construction import compute, node, records_of
from ..build.operands import ANY, gray
from ..build.runs import RUNS_PER_WORD, each_word, find_runs, words_in


def _label(
    mask: Array, records: Array, min_area: int, capacity: int, height: int, width: int, pitch: int
) -> None:
    rows, lefts, lengths, roots = find_runs(mask.reshape(height, width))
    names, regions = np.unique(roots, return_inverse=True)
    areas = np.bincount(regions, lengths, len(names))
    left, right, bottom = lefts[names], np.zeros_like(names), np.zeros_like(names)
    np.minimum.at(left, regions, lefts)
    np.maximum.at(right, regions, lefts + lengths)
    np.maximum.at(bottom, regions, rows + 1)
    large = np.flatnonzero(areas >= min_area)
    kept = large[keep_strongest(areas[large], capacity)]
    boxes = np.zeros(len(kept), DETECTION)
    boxes["x"], boxes["y"], boxes["score"], boxes["track_id"] = left[kept], rows[names[kept]], areas[kept], -1
    boxes["width"], boxes["height"] = (right - left)[kept], (bottom - rows[names])[kept]
    pack_records(boxes, len(large), records)


@node
def blobs(mask: Stream, min_area: Number = 1, *, capacity: int = 1024, device: str | None = None) -> Stream:
    """A `DETECTION` round each 8-connected region of non-zero pixels, whose `score` is the region's area.

    `mask` has one channel, of any type. Regions of fewer than `min_area` pixels are left out, and past
    `capacity` the largest are kept. They come in the raster order of their first pixels.

    Accuracy: the boxes and areas equal those of `cv2.connectedComponentsWithStats`.
    """
    check.number("min_area", min_area, 0)
    capacity = check.fixed("capacity", capacity, 1, MAX_CAPACITY)

    def define(pixels: Tensor) -> Tensor:
        height, width = pixels.spec.height, pixels.spec.width
        pitch = words_in(width)
        if pixels.spec.element != np.uint8:
            pixels = per_channel(
                pixels, lambda channel: where(channel.here, 1, 0), pixels.spec.typed(np.uint8)
            )

        def launches(target: Target) -> list[Launch]:
            source = kernel_source("runs") + kernel_source("blobs")
            labelling = ("pack_rows", "merge_runs", "measure_areas")
            return [
                *(each_word(source, entry, height, pitch, target) for entry in labelling),
                *selection(source, height, pitch * RUNS_PER_WORD, target),
                each_word(source, "bound_runs", height, pitch, target),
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
