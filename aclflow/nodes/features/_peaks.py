"""Turns an image of corner responses into `KEYPOINT` records."""

from __future__ import annotations

import math

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.records import KEYPOINT, Array, keep_strongest, pack_records
from ...graph.spec import Spec, plain_spec, records_spec
from ...ir.expr import INT
from ...ir.routine import Launch, Target, lone_group, routine
from ...ir.settings import derived, real
from ...ir.tensor import Tensor, constant_tensor
from ..algorithms.strongest import selection
from ..build.checks import Number

# Four parallel rounds of spacing decide nearly every corner of a photograph, and one work-group finishes the rest.
# GLSL uses more rounds to leave that group less work, because llvmpipe cuts long loops short.
_SPACING_ROUNDS = {"opencl": 4, "glsl": 10}


class _CornerLaunches:
    """Builds the launches that process an image's corners as a bit mask, with 32 pixels in each word."""

    def __init__(self, kernel: str, image: Spec, capacity: int) -> None:
        self.source = kernel_source(kernel) + kernel_source("corners")
        self.height, self.width, self.pitch = image.height, image.width, -(-image.width // 32)
        self.sizes = {"capacity": capacity, "height": self.height, "width": self.width, "pitch": self.pitch}

    def each_word(self, entry: str, target: Target, **scalars: int) -> Launch:
        words = plain_spec((self.height, self.pitch), np.uint32)
        scratch = {"corner_bits": words, "undecided": words, "waiting_words": words.typed(np.int32)}
        group = (64, 2) if target.schedule == "strips" else (16, 8)
        return Launch(self.source, entry, (self.pitch, self.height), group, scalars=scalars, scratch=scratch)

    def selection(self, target: Target) -> list[Launch]:
        return selection(self.source, self.height, self.width, target)


def _pack(pixels: Array, strengths: Array, width: int, capacity: int, records: Array) -> None:
    kept = keep_strongest(strengths, capacity)
    points = np.zeros(len(kept), KEYPOINT)
    points["y"], points["x"] = np.divmod(pixels[kept], width)
    points["strength"], points["tracking_status"] = strengths[kept], 1
    pack_records(points, len(pixels), records)


def _list_fast(peaks: Array, records: Array, capacity: int, width: int, **_: object) -> None:
    pixels = np.flatnonzero(peaks)
    _pack(pixels, peaks.ravel()[pixels] - 1, width, capacity, records)


def fast_points(peaks: Tensor, capacity: int) -> Tensor:
    """Returns a keypoint for each non-zero byte of `peaks`. Its strength is that byte minus one."""
    marks = _CornerLaunches("fast", peaks.spec, capacity)
    return routine(
        "fast_corners",
        {"peaks": peaks},
        {"records": records_spec(KEYPOINT, capacity)},
        scalars=marks.sizes,
        numpy=_list_fast,
        launches=lambda target: [marks.each_word("mark_corners", target), *marks.selection(target)],
    )[0]


def _spaced(pixels: Array, responses: Array, spacing: int, reach: int) -> Array:
    """Returns the `pixels` that remain after each one, strongest first, removes the weaker ones near it."""
    height, width = responses.shape
    down, across = min(reach, height), min(reach, width)
    disc = np.arange(-down, down + 1)[:, None] ** 2 + np.arange(-across, across + 1) ** 2 < spacing
    taken, kept = np.zeros((height + 2 * down, width + 2 * across), bool), []
    for pixel in pixels[np.argsort(responses.ravel()[pixels], kind="stable")[::-1]].tolist():
        row, column = divmod(pixel, width)
        if not taken[row + down, column + across]:
            taken[row : row + 2 * down + 1, column : column + 2 * across + 1] |= disc
            kept.append(pixel)
    return np.sort(np.array(kept, np.intp))


def _list_harris(
    peaks: Array, records: Array, quality: float, spacing: int, reach: int, capacity: int, **_: object
) -> None:
    strong = np.zeros(peaks.shape, bool)
    strong[1:-1, 1:-1] = peaks[1:-1, 1:-1] > peaks.max() * np.float32(quality)
    pixels = _spaced(np.flatnonzero(strong), peaks, int(spacing), int(reach))
    _pack(pixels, peaks.ravel()[pixels], peaks.shape[1], capacity, records)


def harris_points(peaks: Tensor, quality: Number, min_distance: Number, capacity: int) -> Tensor:
    """Returns a keypoint for each peak that exceeds `quality` times the greatest one.

    A peak within `min_distance` of a stronger keypoint is left out.
    """
    marks = _CornerLaunches("harris", peaks.spec, capacity)

    def launches(target: Target) -> list[Launch]:
        rounds = range(1, _SPACING_ROUNDS[target.language] + 1)
        return [
            marks.each_word("find_peaks", target),
            marks.each_word("drop_weak", target),
            *(marks.each_word("space_out", target, last_round=int(k == rounds[-1])) for k in rounds),
            Launch(marks.source, "finish_spacing", lone_group(target), lone_group(target)),
            *marks.selection(target),
        ]

    return routine(
        "harris_corners",
        {"peaks": peaks},
        {"records": records_spec(KEYPOINT, capacity), "tallies": constant_tensor(plain_spec((2,), np.int32))},
        scalars={
            "quality": real(quality),
            "spacing": derived(min_distance, lambda distance: math.ceil(distance**2), INT),
            "reach": derived(min_distance, lambda distance: max(math.ceil(distance) - 1, 0), INT),
            **marks.sizes,
        },
        numpy=_list_harris,
        launches=launches,
    )[0]
