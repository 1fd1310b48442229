"""Convolutions with too many weights for one expression, computed by `kernels/convolve.kernel`."""

from __future__ import annotations

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.records import Array, DType
from ...ir.borders import Border
from ...ir.routine import Launch, Target, routine
from ...ir.settings import table
from ...ir.tensor import Tensor
from ._windows import padded

_ROWS = 5  # output rows that share their loads on a CPU; more would not fit in its registers
_SPAN = 64  # elements of a row that one work-group computes


def large_sums(source: Tensor, cells: Array, weights: object, precision: DType, border: Border) -> Tensor:
    """Returns the weighted sum of each window.

    `weights` is an array or a `Param`, and must be zero wherever `cells` is false.
    """
    image = padded(source, cells.shape, border, precision, (_ROWS - 1, _SPAN))

    def for_each_row(window: Array) -> Array:
        return np.stack([np.pad(window, ((k, _ROWS - 1 - k), (0, 0))) for k in range(_ROWS)], axis=-1)

    used = for_each_row(cells)
    own, lower = used[..., 0], used.any(axis=-1) & ~used[..., 0]

    def listed(latest: Array) -> Array:
        stacked = for_each_row(latest.astype(precision))
        return np.concatenate([stacked[own], stacked[lower]])

    def numpy(pixels: Array, weights: Array, sums: Array, **_: object) -> None:
        windows = image.windows(pixels, cells.shape)
        results = sums.reshape(windows.shape[:3])
        results[:] = 0
        for weight, (y, x) in zip(weights[:, 0], np.argwhere(cells), strict=False):
            if weight:
                with np.errstate(invalid="ignore"):
                    results += weight * windows[..., y, x]

    def launches(target: Target) -> list[Launch]:
        if target.schedule == "strips":
            entry, run, rows, group, count = "sum_rows_together", 16, _ROWS, (1, 1), (own | lower).sum()
        else:
            entry, run, rows, group, count = "sum_windows", _SPAN // 16, 1, (16, 8), own.sum()
        grid = -(-image.length // run), -(-image.height // rows), image.depth
        constants: dict[str, float | DType] = {"RUN": run, "ROWS": _ROWS, "SUM": precision}
        return [Launch(kernel_source("convolve"), entry, grid, group, constants, {"cells": int(count)})]

    return routine(
        "convolve",
        {"pixels": image.pixels, "offsets": image.offsets(own, lower), "weights": table(listed, weights)},
        {"sums": source.spec.typed(precision)},
        scalars=image.scalars,
        numpy=numpy,
        launches=launches,
    )[0]
