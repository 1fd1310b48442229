"""The methods by which a device can run a convolution, and estimates of their running times."""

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
from .convolution_shape import ConvolutionAxis, ConvolutionGeometry
from .epilogue import OutputCode
from .gemm import (
    LAUNCH_NS,
    USUAL_BOXES,
    GemmSizes,
    Tile,
    cores,
    gemm_launch,
    gemm_sizes,
    loads_vectors,
    strides,
    tiles,
)

_ROOM_BITS = 31  # the bits of a mask in `tap_table`, which needs one for each tap of each axis
_MOST_RUN_TAPS = 7
_SHARED_OUTPUTS = 1024  # layers with no more outputs than this are not worth compiling a kernel for
_WORTH_TIMING = 10  # tuning tries the candidates whose estimates are within this factor of the best


class Candidate(NamedTuple):
    """One way to run a convolution: a method, its block size, its estimated time, and its launches."""

    method: str
    setting: Tile | int | None
    nanoseconds: float
    launches: Callable[[ConvolutionGeometry, Work, OutputCode], list[Launch]]


def unmet_requirement(method: str, g: ConvolutionGeometry, weights: Symbol) -> str | None:
    """Returns what `method` requires and this convolution lacks, as words for a message, or None if it can be used."""
    if method == "gemm" and sum(axis.taps for axis in g.three_axes) > _ROOM_BITS:
        return f"a window whose sides add up to at most {_ROOM_BITS - 3 + len(g.axes)}"
    if method == "winograd" and not winograd.suits(g, weights):
        return "constant float weights of 3x3 in one group, with no stride or dilation"
    return None


def candidates(g: ConvolutionGeometry, work: Work) -> Iterator[Candidate]:
    """Yields every way to run the convolution, each with a rough estimate of its time."""
    target, weights = work.target, work.inputs[1]
    patches = winograd.sizes(g, work.frames).columns
    g, frames = (replace(g, images=USUAL_BOXES), 1) if work.steady else (g, work.frames)
    outputs, depth = frames * math.prod(g.shape), g.channels * g.taps

    def each_item(items: float, on_gpu: float, on_cpu: float = 0, least: int = 500) -> float:
        """Returns the time for `items` work items, each of which takes `on_gpu` or `on_cpu` ns of a busy core.

        A GPU's core needs about `least` items to be busy, so fewer take no less time.
        """
        if target.schedule == "strips":
            return items * on_cpu / target.cores
        return LAUNCH_NS + on_gpu * math.hypot(least, items / cores(target))

    direct = each_item(outputs, 1 + 0.06 * depth + 0.6 * g.taps, 10 + depth + 5 * g.taps, least=1200)
    yield Candidate("direct", 1, 0 if outputs <= _SHARED_OUTPUTS and depth <= 64 else direct, _direct)
    deep, high, wide = g.three_axes
    small = max(high.taps, wide.taps) <= _MOST_RUN_TAPS and high.stride <= 2
    if target.schedule == "strips":
        items = outputs / wide.made * math.ceil(wide.made / 8)
        yield Candidate("direct", 8, items * (20 + 2 * depth) / target.cores, _rows)
    elif small and deep == ConvolutionAxis() and high.dilation == 1:
        for run in (4,) if target.few_registers else (4, 7):
            items = outputs / high.made * math.ceil(high.made / run)
            loads = g.channels * wide.taps * ((run - 1) * high.stride + 2 * high.taps)
            time = each_item(items, 0.045 * loads + run * (0.36 + 0.006 * depth))
            yield Candidate("direct", run, time, partial(_runs, run))
    if not unmet_requirement("gemm", g, weights.symbol):
        for time, tile in tiles(gemm_sizes(weights, frames, _sizes(g)), target):
            yield Candidate("gemm", tile, time, partial(_gemm, tile))
    if not unmet_requirement("winograd", g, weights.symbol):
        sizes = winograd.sizes(g, frames)
        transforms = sum(each_item(sizes.columns * each, 9, 300) for each in (g.channels, g.filters))
        largest = max(patches * g.channels, patches * g.filters, g.channels * g.filters)
        if 4 * sizes.matrices * largest > target.max_buffer_bytes:
            transforms = math.inf
        for time, tile in tiles(sizes, target):
            yield Candidate("winograd", tile, time + transforms, partial(winograd.launches, tile))


def chosen(found: Iterable[Candidate], work: Work) -> Candidate:
    """Returns the candidate with the best estimate, unless tuning found another to be faster."""
    first, *others = sorted(found, key=lambda each: each.nanoseconds)
    limit = _WORTH_TIMING * (first.nanoseconds or min((each.nanoseconds for each in others), default=0))
    ranked = [first, *(each for each in others if each.nanoseconds < limit)]
    rounds = work.inputs[0].dtype.kind == "f"
    method = work.choose("method", [each.method for each in ranked], rounds=rounds)
    settings = {each.setting: each for each in ranked if each.method == method}
    return settings[work.choose("block", settings, rounds=rounds)]


def _sizes(g: ConvolutionGeometry) -> GemmSizes:
    return GemmSizes(g.groups, g.filters, g.images * g.made_volume, g.channels * g.taps)


def _scalars(g: ConvolutionGeometry) -> dict[str, int]:
    """Returns the arguments of `kernels/nn_window.kernel`, for weights in their original layout."""
    named = zip("dhw", g.three_axes, strict=True)
    return {
        **{f"{field}_{name}": value for name, axis in named for field, value in axis._asdict().items()},
        **strides(
            "left", batch=g.filters * g.channels * g.taps, row=g.channels * g.taps, channel=g.taps, depth=1
        ),
        "batches": g.groups,
        "rows": g.filters,
        "group_channels": g.channels,
        "taps": g.taps,
        "volume": g.volume,
        "made_volume": g.made_volume,
    }


def _each(
    entry: str, g: ConvolutionGeometry, work: Work, output_code: OutputCode, size: int, **constants: int
) -> Launch:
    """Returns a launch of the direct convolution `entry` with `size` work items."""
    work.bind("left", work.inputs[1].symbol)
    scalars = {
        **_scalars(g),
        **output_code.scalars,
        "right_end": work.bind("right", work.inputs[0].symbol).symbol.size,
        "runs": math.ceil(g.three_axes[1].made / constants.get("RUN", 1)),
    }
    source = output_code.source + kernel_source("nn_window")
    return each_element(source, entry, work, size, scalars=scalars, constants=constants)


def _rows(g: ConvolutionGeometry, work: Work, output_code: OutputCode) -> list[Launch]:
    """Returns the direct convolution for CPUs, in which a work item computes one row of the output."""
    size = math.prod(g.shape[:-1])
    return [_each("convolve_rows", g, work, output_code, size, RIGHT_IS_SUM=loads_vectors(work.inputs[0]))]


def _direct(g: ConvolutionGeometry, work: Work, output_code: OutputCode) -> list[Launch]:
    """Returns the direct convolution in which a work item computes one output."""
    return [_each("convolve_directly", g, work, output_code, math.prod(g.shape))]


def _runs(run: int, g: ConvolutionGeometry, work: Work, output_code: OutputCode) -> list[Launch]:
    """Returns the direct convolution in which a work item computes `run` outputs, one below another."""
    _, high, wide = g.three_axes
    size = math.prod(g.shape) // high.made * math.ceil(high.made / run)
    window = {"RUN": run, "TAPS_H": high.taps, "TAPS_W": wide.taps, "STRIDE_H": high.stride}
    return [_each("convolve_runs", g, work, output_code, size, **window)]


def _gemm(tile: Tile | None, g: ConvolutionGeometry, work: Work, output_code: OutputCode) -> list[Launch]:
    """Returns the convolution as a matrix product that reads its windows straight from the input."""
    weights, each, scalars = work.inputs[1].symbol, _sizes(g), _scalars(g)
    left = weights
    if weights.value is not None and tile is not None:
        left = weights.derive(
            ("by tap", g.groups), lambda array: np.moveaxis(g.matrices(array), 1, -1).copy()
        )
        scalars |= strides("left", row=1, depth=g.filters)
    whole = gemm_sizes(work.bind("left", left), work.frames, each)
    right = work.bind("right", work.inputs[0].symbol)
    scalars["result_row"] = g.made_volume
    if all(axis == ConvolutionAxis(axis.side, axis.side) for axis in g.axes):
        inputs, results = g.channels * g.volume, g.filters * g.volume
        scalars |= {
            **strides("right", batch=inputs, run=g.groups * inputs, column=1, depth=g.volume),
            **strides("result", batch=results, run=g.groups * results, column=1),
            **strides("channel", batch=g.filters, row=1, column=0),
            "run_length": g.volume,
        }
        return [gemm_launch("nn_strided", output_code, each, whole, tile, right, scalars)]
    work.bind("tap_table", g.tap_table)
    return [gemm_launch("nn_window", output_code, each, whole, tile, right, scalars)]
