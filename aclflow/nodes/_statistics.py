"""Numbers that sum up a whole image."""

from __future__ import annotations

import numpy as np

from ..graph.arithmetic import HALF, working_type
from ..graph.bounds import type_bounds
from ..graph.expr import DOUBLE, FLOAT, INT
from ..graph.records import COORDINATES, Array, DType, pack_records
from ..graph.routine import Launch, Target, routine
from ..graph.spec import plain_spec, records_spec
from ..graph.stream import Known, Stream
from ..graph.tensor import Tensor, per_channel
from . import _checks as check
from ._build import compute, compute_many, node, number_of, records_of
from ._masks import mask_operand, masked_inputs, nonzero_bytes, picked
from ._operands import ANY, NUMBERS, gray, image
from ._reduce import Chunks
from ._strongest import MAX_CAPACITY

__all__ = ["count_nonzero", "mean_stddev", "min_max", "min_max_locations"]

_MOST_SHORT = (1 << 16) - 1024  # what 16 bits can count, in whole vectors for up to four channels
_MOST_SQUARES = 1 << 16  # squared bytes that 32 bits can sum
_MOST_FLOATS = 1 << 12  # longer float32 sums lose digits


def _without_halves(picture: Tensor) -> Tensor:
    if picture.spec.dtype != HALF:
        return picture
    return per_channel(picture, lambda channel: channel.here, picture.spec.typed(FLOAT))


def _mean_stddev(pixels: Array, mean: Array, stddev: Array, mask: Array | None = None) -> None:
    rows = picked(pixels, mask)
    with np.errstate(all="ignore"):
        for result, measure in ((mean, np.mean), (stddev, np.std)):
            result.reshape(-1)[:] = [
                measure(values, dtype=np.float64) if len(rows) else 0 for values in rows.T
            ]


@node
def mean_stddev(s: Stream, *, mask: Stream | None = None, device: str | None = None) -> tuple[Stream, Stream]:
    """The `mean, stddev` of an image's pixels, taken as a population.

    They are floats for gray, and float32 arrays of one a channel for colour. With a `mask` of the image's
    size, only the pixels where that is not zero count; if there are none, both are 0.

    Accuracy: within 1e-5 of `cv2.meanStdDev` relatively, or 1e-4 absolutely.
    """

    def define(picture: Tensor, mask: Tensor | None) -> list[Tensor]:
        spec, small = picture.spec, picture.spec.dtype == np.uint8

        def launches(target: Target) -> list[Launch]:
            constants = {"CHANNELS": spec.channels, "MASKED": mask is not None, "BYTES": small}
            strip = _MOST_SQUARES if small else _MOST_FLOATS
            chunks = Chunks("mean_stddev", target, spec.height * spec.width, strip, constants)
            partials = plain_spec((spec.channels, chunks.count, 3), FLOAT)
            return [
                chunks.each("measure_chunks", spec.channels, partials=partials),
                chunks.once("merge_chunks", spec.channels),
            ]

        result = plain_spec(
            (spec.channels,) if spec.channels > 1 else (), DOUBLE if spec.dtype == DOUBLE else FLOAT
        )
        inputs, outputs = masked_inputs(_without_halves(picture), mask), {"mean": result, "stddev": result}
        return routine("mean_stddev", inputs, outputs, numpy=_mean_stddev, launches=launches)

    operands = image(s, NUMBERS), mask_operand(mask)
    mean, stddev = compute_many(define, *operands, gives=[Known(), Known()], device=device)
    return mean, stddev


def _count_nonzero(pixels: Array, nonzero: Array, mask: Array | None = None) -> None:
    nonzero[...] = np.count_nonzero(picked(pixels, mask))


@node
def count_nonzero(s: Stream, *, mask: Stream | None = None, device: str | None = None) -> Stream:
    """How many elements of an image are not zero, over all channels.

    With a `mask` of the image's size, only the pixels where that is not zero count.

    Accuracy: exact.
    """

    def define(picture: Tensor, mask: Tensor | None) -> Tensor:
        spec = picture.spec
        channels = 1 if mask is None else spec.channels  # without a mask, an element is as good as a pixel

        def launches(target: Target) -> list[Launch]:
            tally = np.dtype(np.uint16) if target.schedule == "strips" else INT
            constants: dict[str, float | DType] = {
                "CHANNELS": channels,
                "MASKED": mask is not None,
                "tally": tally,
            }
            size = spec.height * spec.width * spec.channels // channels
            chunks = Chunks("count_nonzero", target, size, _MOST_SHORT // channels, constants)
            partials = plain_spec((chunks.count,), INT)
            return [chunks.each("count_chunks", partials=partials), chunks.once("add_chunks")]

        inputs, outputs = masked_inputs(nonzero_bytes(picture), mask), {"nonzero": plain_spec((), INT)}
        return routine("count_nonzero", inputs, outputs, numpy=_count_nonzero, launches=launches)[0]

    return compute(define, image(s, ANY), mask_operand(mask), gives=number_of(INT), device=device)


def _locate(matches: Array, capacity: int, records: Array) -> None:
    places = np.flatnonzero(matches)
    found = np.zeros(min(len(places), capacity), COORDINATES)
    found["y"], found["x"] = np.divmod(places[:capacity], matches.shape[1])
    pack_records(found, len(places), records)


def _min_max(
    pixels: Array,
    minimum: Array,
    maximum: Array,
    capacity: int,
    width: int,
    mask: Array | None = None,
    **records: Array,
) -> None:
    values = picked(pixels, mask)
    for result, pick, name in ((minimum, np.fmin, "at_minimum"), (maximum, np.fmax, "at_maximum")):
        extreme = pick.reduce(values, axis=None) if len(values) else 0
        result[...] = 0 if np.isnan(extreme) else extreme
        if name in records:
            matches = pixels.reshape(-1, width) == extreme
            _locate(
                matches if mask is None else matches & (mask.reshape(-1, width) != 0), capacity, records[name]
            )


def _extremes(picture: Tensor, mask: Tensor | None, capacity: int) -> list[Tensor]:
    """The minimum and the maximum and, given any `capacity`, their locations."""
    picture = _without_halves(picture)
    spec = picture.spec

    def launches(target: Target) -> list[Launch]:
        ordinal = INT if spec.dtype.kind == "f" else spec.dtype
        low, high = type_bounds(ordinal)
        constants: dict[str, float | DType] = {
            "MASKED": mask is not None,
            "FLOATS": spec.dtype.kind == "f",
            "LOWEST": low,
            "HIGHEST": high,
        }
        chunks = Chunks(
            "min_max", target, spec.height * spec.width, _MOST_SHORT, {**constants, "ordinal": ordinal}
        )
        pairs = plain_spec((chunks.count + 1, 2), INT)
        values = [chunks.each("measure_chunks", partials=pairs), chunks.once("merge_chunks")]
        return values + (
            [chunks.each("count_hits", 2, tallies=pairs), chunks.each("list_hits", 2)] if capacity else []
        )

    outputs = dict.fromkeys(("minimum", "maximum"), plain_spec((), working_type(spec.dtype)))
    if capacity:
        outputs |= dict.fromkeys(("at_minimum", "at_maximum"), records_spec(COORDINATES, capacity))
    scalars = {"capacity": capacity, "width": spec.width}
    return routine(
        "min_max", masked_inputs(picture, mask), outputs, scalars=scalars, numpy=_min_max, launches=launches
    )


@node
def min_max(s: Stream, *, mask: Stream | None = None, device: str | None = None) -> tuple[Stream, Stream]:
    """The `minimum, maximum` of a gray image.

    NaNs are passed over. With a `mask` of the image's size, only the pixels where that is not zero count. If
    no pixel counts, both are 0.

    Accuracy: equals `cv2.minMaxLoc`.
    """
    operands = gray(s, NUMBERS), mask_operand(mask), 0
    minimum, maximum = compute_many(_extremes, *operands, gives=[Known("number")] * 2, device=device)
    return minimum, maximum


@node
def min_max_locations(
    s: Stream, *, mask: Stream | None = None, capacity: int = 1024, device: str | None = None
) -> tuple[Stream, Stream, Stream, Stream]:
    """The `minimum, maximum, at_minimum, at_maximum` of a gray image: its extremes, and where they lie.

    The values and `mask` are those of `min_max`. The locations are `COORDINATES` of the first `capacity`
    such pixels in raster order, and `count` of them gives the true total.

    Accuracy: exact; the values and the first location of each equal `cv2.minMaxLoc`.
    """
    operands = gray(s, NUMBERS), mask_operand(mask), check.fixed("capacity", capacity, 1, MAX_CAPACITY)
    gives = [Known("number")] * 2 + [records_of(COORDINATES)] * 2
    minimum, maximum, at_minimum, at_maximum = compute_many(_extremes, *operands, gives=gives, device=device)
    return minimum, maximum, at_minimum, at_maximum
