"""edges and prepare in Halide (`pip install aclflow[bench]`), under hand schedules and its autoschedulers.

Each is compiled for one size and for this processor, and writes into one preallocated output.
"""

import itertools
import os
from functools import cache, partial
from pathlib import Path

import halide as hl
import numpy as np
from workloads import LEVEL, TENSOR_HEIGHT, TENSOR_WIDTH

AUTOSCHEDULERS = "Adams2019", "Mullapudi2016"
x, y, c, k, strip = map(hl.Var, ("x", "y", "c", "k", "strip"))


def define(name, variables, value):
    function = hl.Func(name)
    function[variables] = value
    return function


def edges(image, width, height, *, rows=None, lanes=None, split_sobel=False):
    """The blur is symmetric, so mirroring its input mirrors its output too."""
    mirrored = hl.BoundaryConditions.mirror_interior(image, [(0, width), (0, height)])

    def binomial(at):
        return at(-2) + at(2) + (at(-1) + at(1)) * 4 + at(0) * 6

    def from_row(column, row):
        return image[
            column, hl.clamp(height - 1 - hl.i32(hl.abs(height - 1 - hl.i32(hl.abs(row)))), 0, height - 1)
        ]

    if rows:  # copying a line's margins keeps the edges out of the vector loops
        inner, margin = hl.RDom([(0, width)]), hl.RDom([(1, 3)])
        down = define("down", (x, y), hl.undef(hl.UInt(16)))
        down[inner.x, y] = binomial(lambda d: hl.u16(from_row(inner.x, y + d)))
        down[-margin.x, y] = down[margin.x, y]
        down[width - 1 + margin.x, y] = down[width - 1 - margin.x, y]
    else:
        down = define("down", (x, y), binomial(lambda d: hl.u16(mirrored[x, y + d])))
    blurred = define("blurred", (x, y), hl.i16((binomial(lambda d: down[x + d, y]) + 128) >> 8))
    smooth = define("smooth", (x, y), blurred[x, y - 1] + blurred[x, y] * 2 + blurred[x, y + 1])
    rise = define("rise", (x, y), blurred[x, y + 1] - blurred[x, y - 1])
    dx, dy = smooth[x + 1, y] - smooth[x - 1, y], rise[x - 1, y] + rise[x, y] * 2 + rise[x + 1, y]
    mask = define("mask", (x, y), hl.select(hl.abs(dx) + hl.abs(dy) > LEVEL, hl.u8(255), hl.u8(0)))
    if rows:
        mask.split(y, strip, y, min(rows, height)).parallel(strip).vectorize(x, lanes)
        blurred.store_at(mask, strip).compute_at(mask, y).fold_storage(y, 4).vectorize(x, lanes)
        down.compute_at(blurred, y).update(0).vectorize(inner.x, lanes)
        for update in (1, 2):
            down.update(update).unroll(margin.x)
        for line in (smooth, rise) if split_sobel else ():
            line.compute_at(mask, y).vectorize(x, lanes)
    return mask, np.empty((height, width), np.uint8)


def taps(size, count):
    """OpenCV's two pixels for each output, and their 11-bit weights."""
    place = ((np.arange(count) + 0.5) * (size / count) - 0.5).astype(np.float32)
    first, past = np.floor(place).astype(np.int32), place - np.floor(place)
    pixels = hl.Buffer(np.stack([first, first + 1]).clip(0, size - 1)).copy()
    weights = hl.Buffer(np.rint(np.stack([1 - past, past]) * 2048).astype(np.int16)).copy()
    return lambda at, which: hl.unsafe_promise_clamped(pixels[at, which], 0, size - 1), weights


def prepare(image, width, rows_in, *, lanes=None, whole_rows=False):
    """Converts only the pixels that are sampled or, with `whole_rows`, their rows into a word a pixel."""
    height = rows_in * 2 // 3
    (row_of, down), (column_of, across) = taps(height, TENSOR_HEIGHT), taps(width, TENSOR_WIDTH)
    row = row_of(y, k)
    luma = (hl.i32(hl.max(image[x, row], 16)) - 16) * 1220542 + (1 << 19)
    u, v = (hl.i32(image[x // 2 * 2 + i, height + row // 2]) - 128 for i in (0, 1))
    mixes = v * 1673527, u * -409993 + v * -852492, u * 2116026
    red, green, blue = (hl.clamp((luma + mix) >> 20, 0, 255) for mix in mixes)
    packed = define("packed", (x, k, y), red | green << 8 | blue << 16)
    colours = [packed[x, k, y] >> shift & 255 for shift in (0, 8, 16)] if whole_rows else [red, green, blue]
    rgb = define("rgb", (x, k, y, c), hl.i16(hl.mux(c, colours)))
    left, right = (hl.i32(rgb[column_of(x, i), k, y, c]) * across[x, i] for i in (0, 1))
    blended = define("blended", (x, k, y, c), hl.i16((left + right) >> 4))
    upper, lower = (hl.i16(hl.i32(blended[x, i, y, c]) * down[y, i] >> 16) for i in (0, 1))
    tensor = define("tensor", (x, y, c), hl.f32((upper + lower + 2) >> 2) * hl.f32(1 / 255))
    if lanes:
        tensor.reorder(c, x, y).unroll(c).vectorize(x, lanes).parallel(y, 16)
        if whole_rows:
            packed.compute_at(tensor, y).align_bounds(x, 2).vectorize(x, 2 * lanes)
    return tensor, np.empty((3, TENSOR_HEIGHT, TENSOR_WIDTH), np.float32)


# The options of each hand schedule, and those of each form that the autoschedulers are given.
PIPELINES = {
    "edges": (edges, {"rows": [32, 128], "lanes": [32], "split_sobel": [False, True]}, [{}]),
    "prepare": (prepare, {"lanes": [8, 16], "whole_rows": [False, True]}, [{}, {"whole_rows": True}]),
}


@cache
def load_autoschedulers():
    for name in AUTOSCHEDULERS:
        hl.load_plugin(str(next(Path(hl.install_dir()).glob(f"lib*/libautoschedule_{name.lower()}.*"))))


def compiled(build, shape, autoscheduler=None):
    """The function for a frame."""
    image, target = (
        hl.ImageParam(hl.UInt(8), 2),
        hl.get_host_target().with_feature(hl.TargetFeature.NoAsserts),
    )
    result, out = build(image, *shape[::-1])
    for variable, size in zip((x, y, c), out.shape[::-1], strict=False):
        result.bound(variable, 0, size)
    pipeline = hl.Pipeline(result)
    if autoscheduler:
        load_autoschedulers()
        image.set_estimates([(0, size) for size in shape[::-1]])
        result.set_estimates([(0, size) for size in out.shape[::-1]])
        pipeline.apply_autoscheduler(
            target, hl.AutoschedulerParams(autoscheduler, {"parallelism": str(os.cpu_count())})
        )
    call, buffer = pipeline.compile_to_callable([image], target), hl.Buffer(out)
    shaped = out[None] if out.ndim == 3 else out

    def step(array):
        call(array, buffer)
        return shaped

    return step


def candidates(name, example):
    """For hand schedules and for automatic ones, the function for a frame under each that is tried."""
    if name not in PIPELINES:
        return {}
    build, choices, forms = PIPELINES[name]
    by_hand = (dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values()))
    return {
        "Halide, by hand": [compiled(partial(build, **options), example.shape) for options in by_hand],
        "Halide, automatic": [
            compiled(partial(build, **form), example.shape, each) for form in forms for each in AUTOSCHEDULERS
        ],
    }
