"""Scores the windows of linear HOG detectors, and makes records of those that pass."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.records import DETECTION, Array, keep_strongest, pack_records
from ...graph.spec import Spec, plain_spec, records_spec
from ...ir.expr import Expr
from ...ir.routine import Launch, Target, routine
from ...ir.settings import table
from ...ir.tensor import Tensor
from ..algorithms.strongest import selection
from ._hog_blocks import BlockGrid
from .hog_model import HogModel

_CPU_RUN = 32  # windows scored together: enough vectors to hide the latency of each sum


class HogDetector:
    """A model with the class that it detects. One is made for each compilation, and serves every scale."""

    def __init__(self, model: HogModel, idx_class: int) -> None:
        self.model, self.idx_class = model, idx_class
        self.across, self.down = model._axes
        self.grid = BlockGrid.of(model, (self.across.grid_step, self.down.grid_step))

    @cached_property
    def weights(self) -> Tensor:
        return table(self.model._with_bias, self.model.weights)

    @property
    def overrun(self) -> int:
        """The number of elements past the last block that the last run of windows may read on a CPU."""
        return _CPU_RUN * self.across.window_stride // self.across.grid_step


class WindowScan(NamedTuple):
    """The grid of windows that one detector scores in an image that was shrunk by `scale`."""

    detector: HogDetector
    scale: float
    rows: int
    columns: int

    def scores(self, blocks: Tensor) -> Tensor:
        """Returns the score of each window, in raster order."""
        detector, rows, columns = self.detector, self.rows, self.columns
        sizes = {"FEATURES": detector.grid.features}
        for letter, axis in (("X", detector.across), ("Y", detector.down)):
            sizes[f"BLOCKS_{letter}"] = axis.blocks
            sizes[f"BLOCK_STEP_{letter}"] = axis.block_stride // axis.grid_step
            sizes[f"WINDOW_STEP_{letter}"] = axis.window_stride // axis.grid_step

        def on_host(blocks: Array, weights: Array, scores: Array) -> None:
            sums = np.full((rows, columns), weights[-1])
            by_block = weights[:-1].reshape(sizes["BLOCKS_X"], sizes["BLOCKS_Y"], -1)
            for x, y in np.ndindex(by_block.shape[:2]):
                lines = blocks[y * sizes["BLOCK_STEP_Y"] :: sizes["WINDOW_STEP_Y"]][:rows]
                chosen = lines[..., x * sizes["BLOCK_STEP_X"] :: sizes["WINDOW_STEP_X"]][..., :columns]
                sums += np.einsum("f,yfx->yx", by_block[x, y], chosen)
            scores[:] = sums.ravel()

        def launches(target: Target) -> list[Launch]:
            source = kernel_source("hog_windows")
            run, group = (_CPU_RUN, (1, 1)) if target.schedule == "strips" else (1, (32, 4))
            scalars = {"rows": rows, "columns": columns, "block_columns": blocks.spec.shape[2]}
            grid = math.ceil(columns / run), rows
            return [Launch(source, "score_windows", grid, group, {**sizes, "RUN": run}, scalars)]

        return routine(
            "hog_scores",
            {"blocks": blocks, "weights": detector.weights},
            {"scores": plain_spec((rows * columns,), np.float32)},
            numpy=on_host,
            launches=launches,
        )[0]


def _joined(tail: Tensor, head: Tensor) -> Tensor:
    """Returns the scores of `head` followed by those of `tail`."""
    [head_count], [tail_count] = head.spec.shape, tail.spec.shape

    def launches(target: Target) -> list[Launch]:
        items, group = (1, 1) if target.schedule == "strips" else (math.ceil(tail_count / 8), 128)
        scalars = {"head_count": head_count, "tail_count": tail_count}
        return [Launch(kernel_source("hog_windows"), "join_scores", (items,), (group,), scalars=scalars)]

    return routine(
        "hog_join",
        {"head": head, "tail": tail},
        {"scores": plain_spec((head_count + tail_count,), np.float32)},
        numpy=lambda head, tail, scores: np.concatenate([head, tail], out=scores),
        launches=launches,
    )[0]


def _scan_table(scans: Sequence[WindowScan]) -> Array:
    """Returns a table with a row for each scan, in the layout that the kernel's `keep` function reads."""
    lines, first = [], 0
    for detector, scale, rows, columns in scans:
        across, down = detector.across, detector.down
        sizes = across.window_stride, down.window_stride, across.window, down.window
        lines.append([first, columns, *sizes, detector.idx_class, int(np.float32(scale).view(np.int32))])
        first += rows * columns
    return np.array(lines, np.int32)


def _select(
    scores: Array,
    scans: Array,
    records: Array,
    threshold: float,
    capacity: int,
    image_width: int,
    image_height: int,
    **_: int,
) -> None:
    passed = np.flatnonzero(scores >= np.float32(threshold))
    kept = passed[keep_strongest(scores[passed], capacity)]
    own = scans[np.searchsorted(scans[:, 0], kept, "right") - 1]
    first, columns, stride_x, stride_y, width, height, idx_class, scale_bits = own.T
    row, column = np.divmod(kept - first, columns)
    boxes = np.zeros(len(kept), DETECTION)
    for name, size in {"x": column * stride_x, "y": row * stride_y, "width": width, "height": height}.items():
        boxes[name] = np.rint(size.astype(np.float32) * scale_bits.view(np.float32))
    boxes["width"] = np.minimum(boxes["width"], image_width - boxes["x"])
    boxes["height"] = np.minimum(boxes["height"], image_height - boxes["y"])
    boxes["idx_class"], boxes["score"], boxes["track_id"] = idx_class, scores[kept], -1
    pack_records(boxes, len(passed), records)


def accepted_windows(
    scored: Mapping[WindowScan, Tensor], image: Spec, threshold: Expr, capacity: int
) -> Tensor:
    """Returns a record for each of the strongest windows that reach `threshold`, in the coordinates of `image`."""
    # Later scans are smaller, so joining from the end copies least.
    scans, scores = list(scored), reduce(_joined, reversed(list(scored.values())))
    [count] = scores.spec.shape
    row_length = math.isqrt(count)
    height = math.ceil(count / row_length)
    return routine(
        "hog_windows",
        {"scores": scores, "scans": table(_scan_table, scans)},
        {"records": records_spec(DETECTION, capacity)},
        scalars={
            "threshold": threshold,
            "capacity": capacity,
            "height": height,
            "row_length": row_length,
            "window_count": count,
            "scan_count": len(scans),
            "image_width": image.width,
            "image_height": image.height,
        },
        numpy=_select,
        launches=lambda target: selection(kernel_source("hog_windows"), height, row_length, target),
    )[0]
