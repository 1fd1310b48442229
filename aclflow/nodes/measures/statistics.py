"""Nodes that compute an image's mean and standard deviation, and count its non-zero elements."""

from __future__ import annotations

import numpy as np

from ...graph.records import Array
from ...graph.spec import plain_spec
from ...graph.stream import Known, Stream
from ...ir.expr import FLOAT, INT
from ...ir.routine import Launch, Target, routine
from ...ir.tensor import Tensor
from ..build.construction import compute, compute_many, node, number_of
from ..build.masks import mask_operand, masked_inputs, masked_pixels, nonzero_bytes
from ..build.operands import ANY, NUMBERS, image
from ..build.overflow import precision
from ._reduction import ChunkedReduction, widen_float16

_LANES = 128  # the number of byte counters that run side by side, each up to 255
_MOST_SQUARES = 1 << 16  # the most squared bytes whose sum fits in 32 bits
_MOST_FLOATS = 1 << 12  # longer float32 sums lose digits


def _mean_stddev(pixels: Array, mean: Array, stddev: Array, mask: Array | None = None) -> None:
    rows = masked_pixels(pixels, mask)
    with np.errstate(all="ignore"):
        for result, measure in ((mean, np.mean), (stddev, np.std)):
            result.reshape(-1)[:] = [
                measure(values, dtype=np.float64) if len(rows) else 0 for values in rows.T
            ]


@node
def mean_stddev(s: Stream, *, mask: Stream | None = None, device: str | None = None) -> tuple[Stream, Stream]:
    """Computes the mean and the population standard deviation of an image's pixels, and returns `mean, stddev`.

    Each result is a single float for a gray image, or an array with one value per channel for a colour image. The type
    is float32, or float64 for a 64-bit image. If you pass a `mask` of the image's size, only pixels where the mask is
    not zero are used. If no pixel is used, both results are 0.

    Accuracy: differs from `cv2.meanStdDev` by at most 1e-5 of the larger of the two results, or by 1e-4.
    """

    def define(picture: Tensor, mask: Tensor | None) -> list[Tensor]:
        spec, small = picture.spec, picture.spec.dtype == np.uint8

        def launches(target: Target) -> list[Launch]:
            constants = {"CHANNELS": spec.channels, "MASKED": mask is not None, "BYTES": small}
            constants["WHOLE"] = spec.dtype.kind != "f"
            strip = _MOST_SQUARES if small else _MOST_FLOATS
            chunks = ChunkedReduction("mean_stddev", target, spec.height * spec.width, strip, constants)
            partials = plain_spec((spec.channels, chunks.count, 3), FLOAT)
            return [
                chunks.each("measure_chunks", spec.channels, partials=partials),
                chunks.once("merge_chunks", spec.channels),
            ]

        result = plain_spec((spec.channels,) if spec.channels > 1 else (), precision(spec.dtype))
        inputs, outputs = masked_inputs(widen_float16(picture), mask), {"mean": result, "stddev": result}
        return routine("mean_stddev", inputs, outputs, numpy=_mean_stddev, launches=launches)

    operands = image(s, NUMBERS), mask_operand(mask)
    mean, stddev = compute_many(define, *operands, gives=[Known(), Known()], device=device)
    return mean, stddev


def _count_nonzero(pixels: Array, nonzero: Array, mask: Array | None = None) -> None:
    nonzero[...] = np.count_nonzero(masked_pixels(pixels, mask))


@node
def count_nonzero(s: Stream, *, mask: Stream | None = None, device: str | None = None) -> Stream:
    """Counts the non-zero elements of an image, over all channels.

    If you pass a `mask` of the image's size, only pixels where the mask is not zero are counted.

    Accuracy: exact.
    """

    def define(picture: Tensor, mask: Tensor | None) -> Tensor:
        spec = picture.spec
        channels = 1 if mask is None else spec.channels  # without a mask, each element can count as a pixel

        def launches(target: Target) -> list[Launch]:
            constants = {"CHANNELS": channels, "MASKED": mask is not None, "LANES": _LANES}
            size = spec.height * spec.width * spec.channels // channels
            chunks = ChunkedReduction("count_nonzero", target, size, 255 * _LANES, constants)
            partials = plain_spec((chunks.count,), INT)
            return [chunks.each("count_chunks", partials=partials), chunks.once("add_chunks")]

        inputs, outputs = masked_inputs(nonzero_bytes(picture), mask), {"nonzero": plain_spec((), INT)}
        return routine("count_nonzero", inputs, outputs, numpy=_count_nonzero, launches=launches)[0]

    return compute(define, image(s, ANY), mask_operand(mask), gives=number_of(INT), device=device)
