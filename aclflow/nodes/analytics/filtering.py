"""The node that keeps some of a frame's boxes, and its NumPy definition."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.errors import GraphError, brief
from ...graph.params import Param
from ...graph.records import DETECTION, Array, as_array, pack_records, unpack_records
from ...graph.stream import Stream
from ...ir.routine import Launch, Target, lone_group, routine
from ...ir.settings import real, table
from ...ir.tensor import Tensor
from ..algorithms.coordinates import box_corners
from ..build import checks as check
from ..build.checks import Number
from ..build.construction import compute, node, records_of
from ..build.operands import ANY, raw_image, records
from ..build.polygons import (
    CORNER_WORDS,
    MAX_CORNERS,
    Polygons,
    checked,
    checked_polygons,
    corner_array,
    inside_corners,
    scale_of,
)

_MAX_CLASSES = 1024
_MAX_GROUP = 256
_MAX_COMPARED = 2048  # Every box is compared with every other.
_OUTSIDE = 1 + CORNER_WORDS * MAX_CORNERS  # where the corners of `outside` start in the table of both


def _class_numbers(name: str, value: object) -> Array:
    numbers = as_array(list(value) if isinstance(value, set | frozenset) else value)
    is_whole = numbers.dtype.kind in "iu" and bool(((numbers >= 0) & (numbers < 1 << 31)).all())
    if numbers.ndim > 1 or numbers.size > _MAX_CLASSES or not (is_whole or numbers.size == 0):
        raise GraphError(
            f"{name}={brief(value)} is not valid; use the number of a class, which is its place in the model's "
            f"list of names, or a list of up to {_MAX_CLASSES:,} of them"
        )
    return numbers


def _class_table(value: Any) -> Array:
    """Returns the number of classes, followed by the classes."""
    words, count = np.zeros(1 + _MAX_CLASSES, np.int32), np.size(value)
    words[0], words[1 : 1 + count] = count, value
    return words


def _both_corners(scale: tuple[int, int], inside: object, outside: object) -> Array:
    """Returns one `corner_table` in which the corners of `outside` start at MAX_CORNERS. Their number comes last."""
    first, second = corner_array(inside, scale), corner_array(outside, scale)
    words = np.concatenate([first, second[1:], second[:1]])
    words[_OUTSIDE + 2 : -1 : CORNER_WORDS] += MAX_CORNERS
    return words


def _outside_corners(both: Array) -> Array:
    words = np.concatenate([both[-1:], both[_OUTSIDE:-1]])
    words[3::CORNER_WORDS] -= MAX_CORNERS
    return words


def _places(found: Array, width: int, height: int) -> tuple[Array, Array]:
    left, top, right, y = box_corners(found).T
    x = (left + right) * np.float32(0.5)
    is_in_view = (right > 0) & (left < width) & (top < height) & (width > 0)
    return np.where(is_in_view, x.clip(0, width), x), np.where(is_in_view, np.minimum(y, height), y)


def _duplicates(found: Array, max_overlap: float) -> Array:
    """Returns whether a stronger box overlaps each by more than `max_overlap`. Of equals, the earlier is stronger."""
    corners, scores = box_corners(found), found["score"]
    starts, ends = corners[:, :2], corners[:, 2:]
    both = (np.minimum(ends[:, None], ends) - np.maximum(starts[:, None], starts)).clip(0).prod(2)
    areas = (ends - starts).prod(1)
    is_weaker = np.where(np.tri(len(found), k=-1), scores[:, None] <= scores, scores[:, None] < scores)
    overlaps = (both > 0) & (both > np.float32(max_overlap) * (areas[:, None] + areas - both))
    return np.asarray((is_weaker & overlaps).any(1))


def _filter(tests: dict[str, bool], boxes: Array, kept: Array, **given: Any) -> None:
    """The NumPy definition of `kernels/filter_boxes.kernel`."""
    found, total = unpack_records(boxes, DETECTION)
    passes = np.ones(len(found), bool)
    if tests["BY_CLASS"]:
        passes &= np.isin(found["idx_class"], given["classes"][1 : 1 + given["classes"][0]])
    if tests["BY_SCORE"]:
        passes &= found["score"] >= np.float32(given["min_score"])
    if tests["BY_AREA"]:
        with np.errstate(all="ignore"):
            passes &= found["width"] * found["height"] >= np.float32(given["min_area"])
    if tests["BY_ID"]:
        passes &= found["track_id"] >= 0
    if len(found) and (tests["BY_INSIDE"] or tests["BY_OUTSIDE"]):
        x, y = _places(found, int(given["width"]), int(given["height"]))
        if tests["BY_INSIDE"]:
            passes &= inside_corners(given["corners"][:_OUTSIDE], x, y)
        passes &= ~inside_corners(_outside_corners(given["corners"]), x, y)
    if tests["BY_OVERLAP"] and len(found) > 1:
        passes[passes] = ~_duplicates(found[passes], given["max_overlap"])
    pack_records(found[passes], total if total < 0 else int(passes.sum()), kept)


@node
def filter_boxes(
    boxes: Stream,
    classes: int | Sequence[int] | Param | None = None,
    *,
    min_score: Number | None = None,
    min_area: Number | None = None,
    inside: Polygons | None = None,
    outside: Polygons | None = None,
    max_overlap: Number | None = None,
    tracked: bool = False,
    frame: Stream | None = None,
    device: str | None = None,
) -> Stream:
    """Keeps the `DETECTION` boxes that pass all the tests that you specify, in their original order.

    - `classes`: the box's `idx_class` must be one of these.
    - `min_score`: its score must be at least this.
    - `min_area`: its width times its height must be at least this many pixels.
    - `inside`: its position must be in this polygon, or in at least one of a list of polygons.
    - `outside`: its position must not be in this polygon, or in any of a list of polygons.
    - `tracked`: if true, its `track_id` must not be -1.
    - `max_overlap`: removes duplicates, such as a car that is also detected as a truck. Among the boxes that pass the
      other tests, a box is removed if its intersection over union with a higher-scoring box of any class is above this
      value. This test accepts up to 2,048 boxes.

    The position of a box is the midpoint of its bottom edge. A position on a polygon's outline counts as inside.

    A polygon is a list of 3 to 512 points `(x, y)`, and may be concave. A list of polygons may have 512 points in
    total. Points are in pixels, and the bottom edge of the frame is at `y = height`. With `frame=frames`, points are
    fractions of that stream's size instead, and a position that is outside the frame is moved onto the frame's edge.

    Any test except `tracked` may be a `Param`, and its number of classes, points or polygons may change during a run.

    Accuracy: agrees with `cv2.pointPolygonTest`, except for positions within float32 rounding error of an edge.
    """
    given: dict[str, object] = {
        "CLASS": classes,
        "SCORE": min_score,
        "AREA": min_area,
        "OVERLAP": max_overlap,
    }
    given |= {"INSIDE": inside, "OUTSIDE": outside}
    tests = {f"BY_{name}": value is not None for name, value in given.items()} | {"BY_ID": tracked}
    wanted = checked(_class_numbers, "classes", () if classes is None else classes)
    if isinstance(classes, Param):
        classes._usage.note_node("integer")
        classes._usage.limit(0, math.inf)
    levels = {"min_score": min_score, "min_area": min_area, "max_overlap": max_overlap}
    limits = {name: 0 if value is None else value for name, value in levels.items()}
    check.number("min_score", limits["min_score"])
    check.number("min_area", limits["min_area"], 0)
    check.number("max_overlap", limits["max_overlap"], 0, 1)
    polygons = [
        checked_polygons(name, () if value is None else value, fractions=frame is not None)
        for name, value in (("inside", inside), ("outside", outside))
    ]

    def launches(target: Target) -> list[Launch]:
        source = kernel_source("boxes") + kernel_source("polygons") + kernel_source("filter_boxes")
        group = (min(lone_group(target)[0], _MAX_GROUP),)
        return [Launch(source, "filter_boxes", group, group, tests | {"MAX_CORNERS": MAX_CORNERS})]

    def define(found: Tensor, picture: Tensor | None = None) -> Tensor:
        if max_overlap is not None and found.spec.shape[0] > _MAX_COMPARED:
            raise GraphError(
                f"max_overlap takes up to {_MAX_COMPARED:,} boxes, not {found.spec}; "
                "give a smaller capacity= to the node that makes them"
            )
        scale = scale_of(None if picture is None else picture.spec)
        width, height = (0, 0) if picture is None else scale
        corners = table(partial(_both_corners, scale), *polygons)
        return routine(
            "filter_boxes",
            {"boxes": found, "classes": table(_class_table, wanted), "corners": corners},
            {"kept": found.spec},
            scalars={name: real(value) for name, value in limits.items()}
            | {"width": width, "height": height},
            numpy=partial(_filter, tests),
            launches=launches,
        )[0]

    operands = [records(boxes, DETECTION), *([] if frame is None else [raw_image(frame, ANY)])]
    return compute(define, *operands, gives=records_of(DETECTION), device=device)
