"""Nodes that find an image's minimum and maximum, and their locations."""

from __future__ import annotations

import numpy as np

from ...graph.bounds import type_bounds
from ...graph.records import COORDINATES, Array, DType, pack_records
from ...graph.spec import plain_spec, records_spec
from ...graph.stream import Known, Stream
from ...ir.arithmetic import working_type
from ...ir.expr import INT
from ...ir.routine import Launch, Target, routine
from ...ir.tensor import Tensor
from ..algorithms.strongest import MAX_CAPACITY
from ..build import checks as check
from ..build.construction import compute_many, node, records_of
from ..build.masks import mask_operand, masked_inputs, masked_pixels
from ..build.operands import NUMBERS, gray
from ._reduction import ChunkedReduction, widen_float16

_MOST_SHORT = (1 << 16) - 1024  # the most pixels that a 16-bit counter can count, in whole vectors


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
    values = masked_pixels(pixels, mask)
    for result, pick, name in ((minimum, np.fmin, "at_minimum"), (maximum, np.fmax, "at_maximum")):
        extreme = pick.reduce(values, axis=None) if len(values) else 0
        result[...] = 0 if np.isnan(extreme) else extreme
        if name in records:
            matches = pixels.reshape(-1, width) == extreme
            _locate(
                matches if mask is None else matches & (mask.reshape(-1, width) != 0), capacity, records[name]
            )


def _extremes(picture: Tensor, mask: Tensor | None, capacity: int) -> list[Tensor]:
    """Returns the minimum and the maximum, followed by their locations unless `capacity` is 0."""
    picture = widen_float16(picture)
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
        chunks = ChunkedReduction(
            "min_max", target, spec.height * spec.width, _MOST_SHORT, {**constants, "ordinal": ordinal}
        )
        pairs = plain_spec((chunks.count + 1, 2), INT)
        measure = chunks.each("measure_chunks", partials=pairs, tallies=pairs)
        if capacity and target.schedule == "strips":
            return [measure, chunks.once("merge_and_list", 2)]
        listing = [chunks.each(entry, 2) for entry in ("count_hits", "list_hits") if capacity]
        return [measure, chunks.once("merge_chunks", 2), *listing]

    outputs = dict.fromkeys(("minimum", "maximum"), plain_spec((), working_type(spec.dtype)))
    if capacity:
        outputs |= dict.fromkeys(("at_minimum", "at_maximum"), records_spec(COORDINATES, capacity))
    scalars = {"capacity": capacity, "width": spec.width}
    return routine(
        "min_max", masked_inputs(picture, mask), outputs, scalars=scalars, numpy=_min_max, launches=launches
    )


@node
def min_max(s: Stream, *, mask: Stream | None = None, device: str | None = None) -> tuple[Stream, Stream]:
    """Finds the smallest and largest values in a gray image, and returns `minimum, maximum`.

    NaNs are ignored. If you pass a `mask` of the image's size, only pixels where the mask is not zero are used. If no
    pixel is used, both results are 0.

    Accuracy: equals `cv2.minMaxLoc`.
    """
    operands = gray(s, NUMBERS), mask_operand(mask), 0
    minimum, maximum = compute_many(_extremes, *operands, gives=[Known("number")] * 2, device=device)
    return minimum, maximum


@node
def min_max_locations(
    s: Stream, *, mask: Stream | None = None, capacity: int = 1024, device: str | None = None
) -> tuple[Stream, Stream, Stream, Stream]:
    """Finds the smallest and largest values in a gray image, and the pixels that have them.

    Returns `minimum, maximum, at_minimum, at_maximum`. The two values and `mask` are the same as for `min_max`.
    `at_minimum` and `at_maximum` are `COORDINATES` records for the first `capacity` matching pixels, in raster order.
    Pass either one to `count` to get the true number of matching pixels.

    Accuracy: exact; the values and the first location of each equal `cv2.minMaxLoc`.
    """
    operands = gray(s, NUMBERS), mask_operand(mask), check.fixed("capacity", capacity, 1, MAX_CAPACITY)
    gives = [Known("number")] * 2 + [records_of(COORDINATES)] * 2
    minimum, maximum, at_minimum, at_maximum = compute_many(_extremes, *operands, gives=gives, device=device)
    return minimum, maximum, at_minimum, at_maximum
