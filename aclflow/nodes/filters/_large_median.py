"""Medians of windows that are too large for a sorting network, computed by `kernels/median.kernel`."""

from __future__ import annotations

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.records import Array, DType
from ...graph.spec import Spec, plain_spec
from ...ir.borders import Border
from ...ir.expr import Expr, where
from ...ir.routine import Launch, Target, routine
from ...ir.settings import table
from ...ir.tensor import Channel, Tensor, per_channel
from ._windows import PaddedImage, padded

_LOOP_BUDGET = 65_000  # llvmpipe ends an invocation's loops soon after this many iterations in all
_BINS = 256
_TILE = 96
_RUN = 32
_SORTED_AT_ONCE = 1 << 22


def _partition(image: PaddedImage, footprint: Array, nan_keys: int, pixels: Array, medians: Array) -> None:
    windows, rank = image.windows(pixels, footprint.shape), int(footprint.sum()) // 2
    results = medians.reshape(windows.shape[:3])
    count = max(1, _SORTED_AT_ONCE // (2 * rank + 1))
    for plane, row in np.ndindex(image.depth, image.height):
        for first in range(0, image.length, count):
            cells = windows[plane, row, first : first + count][:, footprint]
            # NumPy partitions bytes far more slowly than wider integers.
            cells = cells.astype(np.promote_types(cells.dtype, np.int32), order="C")
            cells.partition(rank)
            middle = cells[:, rank]
            if pixels.dtype.kind == "f":
                middle[np.isnan(cells).any(axis=1)] = np.nan
            elif nan_keys:
                greatest = np.iinfo(pixels.dtype).max
                middle[(cells.min(axis=1) < nan_keys) | (cells.max(axis=1) > greatest - nan_keys)] = greatest
            results[plane, row, first : first + count] = middle


def _slide_columns(image: PaddedImage, shape: tuple[int, ...]) -> Launch:
    grid = -(-image.length // (image.step * _TILE)), image.step, image.depth
    scalars = {"channels": image.step, "box_height": shape[0], "box_width": shape[1]}
    scratch = {"column_counts": plain_spec((*grid, _TILE + shape[1], _BINS), np.uint8)}
    return Launch(kernel_source("median"), "slide_columns", grid, (1,), {"TILE": _TILE}, scalars, scratch)


def _settle_bits(image: PaddedImage, dtype: DType, nan_keys: int, target: Target) -> list[Launch]:
    run, group = (_RUN, (1,)) if target.schedule == "strips" else (1, (64,))
    bits = 8 * dtype.itemsize
    key = np.promote_types(dtype, np.uint16)  # wide enough to count the cells too
    constants: dict[str, float | DType] = {"RUN": run, "KEY": key, "TOP_BIT": bits - 1}
    grid = -(-image.length // run), image.height, image.depth
    scratch = {"settled": plain_spec((image.depth, image.height, image.length), np.uint32)}
    source = kernel_source("median")
    launches = [
        Launch(source, "settle_bit", grid, group, constants, {"bit": k}, scratch)
        for k in reversed(range(bits))
    ]
    if nan_keys:
        launches.append(Launch(source, "mark_nans", grid, group, constants, {"nan_keys": nan_keys}))
    return launches


def _select(image: PaddedImage, footprint: Array, spec: Spec, nan_keys: int = 0) -> Tensor:
    """Returns the median of each window of a padded image.

    If the pixels are sort keys of floats, `nan_keys` is the number of keys at each end of the range that are
    NaNs.
    """
    dtype = spec.dtype
    ends = np.diff(footprint.astype(int), axis=0, prepend=0, append=0)
    leaving, entering = ends[:-1] > 0, ends[1:] < 0
    cells, changes = int(footprint.sum()), int(leaving.sum())
    rows = min(64, (_LOOP_BUDGET - cells - _BINS) // (changes + _BINS + 4))

    def launches(target: Target) -> list[Launch]:
        on_cpu = target.schedule == "strips"
        if dtype == np.uint8 and on_cpu and footprint.all():
            return [_slide_columns(image, footprint.shape)]
        if dtype != np.uint8 or (rows < 1 and not on_cpu):
            return _settle_bits(image, dtype, nan_keys, target)
        strip = 256 if on_cpu else rows
        grid, scalars = (
            (image.length, -(-image.height // strip), image.depth),
            {"rows": strip, "changes": changes},
        )
        return [Launch(kernel_source("median"), "slide_histogram", grid, scalars=scalars)]

    def numpy(pixels: Array, medians: Array, **_: object) -> None:
        _partition(image, footprint, nan_keys, pixels, medians)

    ramp = table(lambda: np.repeat(np.array([0, 1], np.uint8), _BINS))
    return routine(
        "median",
        {"pixels": image.pixels, "offsets": image.offsets(footprint, leaving, entering), "ramp": ramp},
        {"medians": spec},
        scalars={**image.scalars, "cells": cells, "rank": cells // 2},
        numpy=numpy,
        launches=launches,
    )[0]


def _sort_keys(bits: Tensor, kind: str, *, back: bool) -> Tensor:
    """Maps the bits of signed integers or floats to unsigned keys that sort in the same order.

    With `back`, it maps such keys back to the original bits.
    """
    top = 1 << 8 * bits.spec.dtype.itemsize - 1

    def flip(channel: Channel) -> Expr:
        negative = channel.here < top if back else channel.here >= top
        return channel.here ^ (where(negative, 2 * top - 1, top) if kind == "f" else top)

    return per_channel(bits, flip)


def large_median(source: Tensor, footprint: Array, border: Border) -> Tensor:
    spec = source.spec
    image = padded(source, footprint.shape, border, spec.dtype, (0, _RUN))
    if spec.dtype.kind == "u" or spec.dtype.itemsize > 4:
        return _select(image, footprint, spec)
    key = np.dtype(f"u{spec.dtype.itemsize}")
    keys = _sort_keys(image.pixels.viewed(image.pixels.spec.typed(key)), spec.dtype.kind, back=False)
    nan_keys = (1 << np.finfo(spec.dtype).nmant) - 1 if spec.dtype.kind == "f" else 0
    medians = _select(image._replace(pixels=keys), footprint, spec.typed(key), nan_keys)
    return _sort_keys(medians, spec.dtype.kind, back=True).viewed(spec)
