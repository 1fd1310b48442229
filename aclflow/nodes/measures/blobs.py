"""Finds the connected regions of a mask."""

from __future__ import annotations

from functools import partial

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.limits import MAX_BYTES
from ...graph.records import DETECTION, Array, keep_strongest, pack_records
from ...graph.spec import image_spec, plain_spec, records_spec
from ...graph.stream import Stream
from ...ir.expr import Expr, X, Y, where
from ...ir.routine import Launch, Target, routine
from ...ir.settings import whole
from ...ir.tensor import Tensor, per_channel
from ..algorithms.runs import RUNS_PER_WORD, each_word, find_runs, run_buffers, words_in
from ..algorithms.strongest import MAX_CAPACITY, selection
from ..build import checks as check
from ..build.checks import Number
from ..build.construction import compute, node, records_of
from ..build.operands import ANY, gray

_LEAST_STRIP_WORDS = 1 << 13  # less than this is not worth waking another core


def _repetition(position: Expr, axis: Expr) -> int | None:
    """Returns n if `position` is `axis // n` for a constant n."""
    if position is axis:
        return 1
    if position.op not in ("div", "shr") or position.args[0] is not axis or position.args[1].op != "const":
        return None
    amount: int = position.args[1].value
    return amount if position.op == "div" else 1 << amount


def _cells_of(mask: Tensor) -> tuple[Tensor, int, int]:
    """Returns the smaller mask that `mask` enlarges by repetition, and the height and width of its cells.

    Cells touch exactly where their pixels do, so they have the same regions, and the enlargement need never be
    computed. Any other mask comes back as it is, with cells of one pixel.
    """
    [plane] = mask.planes
    if plane.exprs and (read := plane.exprs[0]).op == "load":
        small, (down, across) = read.value.plane, map(_repetition, read.args, (Y, X))
        if down and across and (small.channels, small.dtype) == (1, np.uint8):
            rows, columns = -(-mask.spec.height // down), -(-mask.spec.width // across)
            if small.domain == (1, rows, columns):
                return Tensor(image_spec(rows, columns, "gray"), (small,)), down, across
    return mask, 1, 1


def _label(
    mask: Array,
    records: Array,
    min_area: int,
    capacity: int,
    height: int,
    width: int,
    pitch: int,
    cell_height: int,
    cell_width: int,
    full_height: int,
    full_width: int,
) -> None:
    runs = find_runs(mask.reshape(height, width))
    tops, bottoms = (np.minimum((runs.rows + k) * cell_height, full_height) for k in (0, 1))
    lefts, rights = (np.minimum((runs.lefts + k) * cell_width, full_width) for k in (0, runs.lengths))
    names, regions = np.unique(runs.roots, return_inverse=True)
    areas = np.bincount(regions, (rights - lefts) * (bottoms - tops), len(names))
    left, top, right, bottom = lefts[names], tops[names], rights[names], bottoms[names]
    np.minimum.at(left, regions, lefts)
    np.maximum.at(right, regions, rights)
    np.maximum.at(bottom, regions, bottoms)
    large = np.flatnonzero(areas >= min_area)
    kept = large[keep_strongest(areas[large], capacity)]
    boxes = np.zeros(len(kept), DETECTION)
    boxes["x"], boxes["y"], boxes["score"], boxes["track_id"] = left[kept], top[kept], areas[kept], -1
    boxes["width"], boxes["height"] = (right - left)[kept], (bottom - top)[kept]
    pack_records(boxes, len(large), records)


def _launches(height: int, pitch: int, capacity: int, target: Target) -> list[Launch]:
    source = kernel_source("runs") + kernel_source("blobs")
    selecting = selection(source, height, pitch * RUNS_PER_WORD, target)
    if target.schedule != "strips":
        return [
            *(
                each_word(source, entry, height, pitch)
                for entry in ("pack_rows", "merge_runs", "measure_areas")
            ),
            *selecting,
            each_word(source, "bound_runs", height, pitch),
            Launch(source, "finish_boxes", (capacity,)),
        ]
    source = selecting[0].source + kernel_source("blob_strips")
    scratch = {
        **run_buffers(height, pitch),
        **selecting[0].scratch,
        "occupied": plain_spec((height,), np.uint32),
    }
    strip = max(-(-height // (2 * target.cores)), -(-_LEAST_STRIP_WORDS // pitch))
    labelling, boxing = (
        Launch(source, entry, (items,), (1,), scalars={"strip": strip}, scratch=scratch)
        for entry, items in (("label_strips", -(-height // strip)), ("box_regions", 1))
    )
    return [labelling, boxing] if strip < height else [boxing]


@node
def blobs(mask: Stream, min_area: Number = 1, *, capacity: int = 1024, device: str | None = None) -> Stream:
    """Finds the 8-connected regions of non-zero pixels in a mask, and returns a `DETECTION` box around each one.

    `mask` must have one channel, of any type. Each box's `score` is the area of its region in pixels. Regions smaller
    than `min_area` pixels are left out. If there are more than `capacity` regions, the largest are kept. The boxes are
    in the raster order of each region's first pixel.

    Accuracy: the boxes and areas equal those of `cv2.connectedComponentsWithStats`.
    """
    check.number("min_area", min_area, 0)
    capacity = check.fixed("capacity", capacity, 1, MAX_CAPACITY)

    def define(pixels: Tensor) -> Tensor:
        if pixels.spec.element != np.uint8:
            pixels = per_channel(
                pixels, lambda channel: where(channel.here, 1, 0), pixels.spec.typed(np.uint8)
            )
        cells, cell_height, cell_width = _cells_of(pixels)
        height, width = cells.spec.height, cells.spec.width
        pitch = words_in(width)
        sizes = {"capacity": capacity, "height": height, "width": width, "pitch": pitch}
        sizes |= {"cell_height": cell_height, "cell_width": cell_width}
        sizes |= {"full_height": pixels.spec.height, "full_width": pixels.spec.width}
        return routine(
            "blobs",
            {"mask": cells},
            {"records": records_spec(DETECTION, capacity)},
            scalars={"min_area": whole(min_area, (1, MAX_BYTES), "ceil"), **sizes},
            numpy=_label,
            launches=partial(_launches, height, pitch, capacity),
        )[0]

    return compute(define, gray(mask, ANY), gives=records_of(DETECTION), device=device)
