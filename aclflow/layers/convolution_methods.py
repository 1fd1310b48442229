"""The ways in which a device can run a convolution, and what each should cost."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..compiler.dialect import kernel_source
from ..compiler.network.work import each_element
from ..ir.network import Symbol, Work
from ..ir.routine import Launch
from . import winograd
from .convolution_shape import Axis, Geometry
from .gemm import (
    LAUNCH_NS,
    USUAL_BOXES,
    Sizes,
    Tile,
    cores,
    gemm_launch,
    gemm_sizes,
    loads_vectors,
    strides,
    tiles,
)
from .weighted_sum import Ending

_ROOM_BITS = 31
_MOST_RUN_TAPS = 7
_SHARED_OUTPUTS = 1024  # layers with no more than these are not worth compiling a kernel for
_WORTH_TIMING = 10  # times the best estimate


class Candidate(NamedTuple):
    method: str
    setting: Tile | int | None
    nanoseconds: float
    launches: Callable[[Geometry, Work, Ending], list[Launch]]


def objection(method: str, g: Geometry, weights: Symbol) -> str | None:
    """What `method` needs that this convolution lacks."""
    if method == "gemm" and sum(axis.taps for axis in g.three_axes) > _ROOM_BITS:
        return f"a window whose sides add up to at most {_ROOM_BITS - 3 + len(g.axes)}"
    if method == "winograd" and not winograd.suits(g, weights):
        return "constant float weights of 3x3 in one group, with no stride, dilation or transposition"
    return None


def candidates(g: Geometry, work: Work) -> Iterator[Candidate]:
    """Every way to run `g`, with a rough estimate of its time."""
    target, weights = work.target, work.inputs[1]
    patches = winograd.sizes(g, work.frames).columns
    g, frames = (replace(g, images=USUAL_BOXES), 1) if work.steady else (g, work.frames)
    outputs, depth = frames * math.prod(g.shape), g.channels * g.taps

    def each_item(items: float, on_gpu: float, on_cpu: float = 0, least: int = 500) -> float:
        """An item's share of a busy core's time. A GPU's core is not busy with fewer than `least`."""
        if target.schedule == "strips":
            return items * on_cpu / target.cores
        return LAUNCH_NS + on_gpu * math.hypot(least, items / cores(target))

    direct = each_item(outputs, 1 + 0.06 * depth + 0.6 * g.taps, 10 + depth + 5 * g.taps, least=1200)
    yield Candidate("direct", 1, 0 if outputs <= _SHARED_OUTPUTS and depth <= 64 else direct, _direct)
    deep, high, wide = g.three_axes
    small = max(high.taps, wide.taps) <= _MOST_RUN_TAPS and high.stride <= 2
    if target.schedule == "strips" and not g.transposed:
        items = outputs / wide.made * math.ceil(wide.made / 8)
        yield Candidate("direct", 8, items * (20 + 2 * depth) / target.cores, _rows)
    elif small and deep == Axis() and high.dilation == 1 and not g.transposed:
        for run in (4, 7):
            items = outputs / high.made * math.ceil(high.made / run)
            loads = g.channels * wide.taps * ((run - 1) * high.stride + 2 * high.taps)
            time = each_item(items, 0.045 * loads + run * (0.36 + 0.006 * depth))
            yield Candidate("direct", run, time, partial(_runs, run))
    if not objection("gemm", g, weights.symbol):
        for time, tile in tiles(gemm_sizes(weights, frames, _sizes(g)), target):
            yield Candidate("gemm", tile, time, partial(_gemm, tile))
    if not objection("winograd", g, weights.symbol):
        sizes = winograd.sizes(g, frames)
        transforms = sum(each_item(sizes.columns * each, 9, 300) for each in (g.channels, g.filters))
        largest = max(patches * g.channels, patches * g.filters, g.channels * g.filters)
        if 4 * sizes.matrices * largest > target.max_buffer_bytes:
            transforms = math.inf
        for time, tile in tiles(sizes, target):
            yield Candidate("winograd", tile, time + transforms, partial(winograd.launches, tile))


def chosen(found: Iterable[Candidate], work: Work) -> Candidate:
    """The one that should be fastest, unless tuning found another."""
    first, *others = sorted(found, key=lambda each: each.nanoseconds)
    limit = _WORTH_TIMING * (first.nanoseconds or min((each.nanoseconds for each in others), default=0))
    ranked = [first, *(each for each in others if each.nanoseconds < limit)]
    rounds = work.inputs[0].dtype.kind == "f"
    method = work.choose("method", [each.method for each in ranked], rounds=rounds)
    settings = {each.setting: each for each in ranked if each.method == method}
    return settings[work.choose("block", settings, rounds=rounds)]


def _sizes(g: Geometry) -> Sizes:
    return Sizes(g.groups, g.filters, g.images * g.made_volume, g.channels * g.taps)


def _scalars(g: Geometry) -> dict[str, int]:
    """For kernels/nn_window.kernel, with the weights as they were given."""
    row, channel = (g.taps, g.filters * g.taps) if g.transposed else (g.channels * g.taps, g.taps)
    named = zip("dhw", g.three_axes, strict=True)
    return {
        **{f"{field}_{name}": value for name, axis in named for field, value in axis._asdict().items()},
        **strides("left", batch=g.filters * g.channels * g.taps, row=row, channel=channel, depth=1),
        "batches": g.groups,
        "rows": g.filters,
        "group_channels": g.channels,
        "taps": g.taps,
        "volume": g.volume,
        "made_volume": g.made_volume,
    }


def _each(entry: str, g: Geometry, work: Work, ending: Ending, size: int, **constants: int) -> Launch:
    work.bind("left", work.inputs[1].symbol)
    scalars = {
        **_scalars(g),
        **ending.scalars,
        "right_end": work.bind("right", work.inputs[0].symbol).symbol.size,
        "runs": math.ceil(g.three_axes[1].made / constants.get("RUN", 1)),
    }
    source = ending.source + kernel_source("nn_window")
    return each_element(source, entry, work, size, scalars=scalars, constants=constants)


def _rows(g: Geometry, work: Work, ending: Ending) -> list[Launch]:
    size = math.prod(g.shape[:-1])
    return [_each("convolve_rows", g, work, ending, size, RIGHT_IS_SUM=loads_vectors(work.inputs[0]))]


def _direct(g: Geometry, work: Work, ending: Ending) -> list[Launch]:
    return [_each("convolve_directly", g, work, ending, math.prod(g.shape), TRANSPOSED=int(g.transposed))]


def _runs(run: int, g: Geometry, work: Work, ending: Ending) -> list[Launch]:
    _, high, wide = g.three_axes
    size = math.prod(g.shape) // high.made * math.ceil(high.made / run)
    window = {"RUN": run, "TAPS_H": high.taps, "TAPS_W": wide.taps, "STRIDE_H": high.stride}
    return [_each("convolve_runs", g, work, ending, size, **window)]


def _gemm(tile: Tile | None, g: Geometry, work: Work, ending: Ending) -> list[Launch]:
    weights, each, scalars = work.inputs[1].symbol, _sizes(g), _scalars(g)
    left, key = weights, (g.groups, g.transposed)
    if weights.value is not None and tile is not None:
        left = weights.derive(("by tap", key), lambda array: np.moveaxis(g.matrices(array), 1, -1).copy())
        scalars |= strides("left", row=1, depth=g.filters)
    elif weights.value is not None and g.transposed:
        left = weights.derive(("by filter", key), lambda array: g.matrices(array).copy())
        scalars |= strides("left", row=each.depth, depth=1)
    whole = gemm_sizes(work.bind("left", left), work.frames, each)
    right = work.bind("right", work.inputs[0].symbol)
    scalars["result_row"] = g.made_volume
    if all(axis == Axis(axis.side, axis.side) for axis in g.axes) and (
        weights.value is not None or not g.transposed
    ):
        inputs, results = g.channels * g.volume, g.filters * g.volume
        scalars |= {
            **strides("right", batch=inputs, run=g.groups * inputs, column=1, depth=g.volume),
            **strides("result", batch=results, run=g.groups * results, column=1),
            **strides("channel", batch=g.filters, row=1, column=0),
            "run_length": g.volume,
        }
        return [gemm_launch("nn_strided", ending, each, whole, tile, right, scalars)]
    work.bind("tap_table", g.tap_table)
    constants = {"TRANSPOSED": int(g.transposed), "SCATTERED": int(g.transposed and weights.value is None)}
    return [gemm_launch("nn_window", ending, each, whole, tile, right, scalars, constants)]
