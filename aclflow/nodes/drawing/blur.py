"""The node that hides the contents of boxes, and its NumPy definition."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.records import DETECTION, Array, unpack_records
from ...graph.spec import plain_spec
from ...graph.stream import Stream
from ...ir.routine import Launch, Target, routine
from ...ir.settings import real
from ...ir.tensor import Tensor
from ..algorithms.coordinates import box_corners
from ..build import checks as check
from ..build.checks import Number
from ..build.construction import compute, like, node
from ..build.operands import image, records
from ._canvas import canvas_constants

_MAX_CELLS = 16
_MAX_MARGIN = 4
_LEAST_CELL = 8  # in pixels, so that a small box is not left as it was
_SAMPLES = 32  # the most pixels along each side of a cell that count towards its mean
_INDEX_BITS, _LONGEST = 20, 2047  # A box's rank is its longer side, up to this, and then its index.
_MOST_BANDS, _MOST_GROUPS, _PIXELS_PER_GROUP = 16, 64, 32
_PASSES = {"CLEAR": 0, "CLAIM": 1, "PAINT": 2}


@np.errstate(all="ignore")
def _regions(found: Array, margin: float, width: int, height: int) -> Array:
    """Returns the left, top, right and bottom of the pixels that each box touches."""
    near, far = np.split(box_corners(found), 2, axis=1)
    growth = (far - near) * np.float32(margin)
    sides = np.hstack([np.floor(near - growth), np.ceil(far + growth)]).clip(0, [width, height] * 2)
    return np.asarray(sides * (far > near).all(1, keepdims=True), np.int64)


def _cell_count(side: int, longer: int, cells: int) -> int:
    return max(1, min(side // _LEAST_CELL, (cells * side + longer // 2) // longer))


def _sampled(side: int, count: int) -> list[Array]:
    """Returns the positions along one side that count towards the mean of each of its cells."""
    edges = [cell * side // count for cell in range(count + 1)]
    spans = ((start, end - start, min(end - start, _SAMPLES)) for start, end in pairwise(edges))
    return [start + (2 * np.arange(taken) + 1) * length // (2 * taken) for start, length, taken in spans]


def _weights(side: int, count: int, smooth: bool) -> Array:
    """Returns the weight of each cell in each pixel along one side."""
    positions, cells = np.arange(side)[:, None], np.arange(count)
    if not smooth:
        return np.asarray(((positions + 1) * count - 1) // side == cells, np.float64)
    centres = ((positions + 0.5) * count / side - 0.5).clip(0, count - 1)
    return np.asarray((1 - abs(centres - cells)).clip(0))


@np.errstate(all="ignore")
def _blur(canvas: Array, regions: Array, cells: int, smooth: bool) -> None:
    longer = (regions[:, 2:] - regions[:, :2]).max(1)
    picture = canvas.copy() if len(regions) > 1 else canvas
    for box in np.argsort(longer.clip(max=_LONGEST), kind="stable"):
        left, top, right, bottom = regions[box]
        if (area := picture[top:bottom, left:right]).size == 0:
            continue
        sides = [(side, _cell_count(side, longer[box], cells)) for side in area.shape[:2]]
        rows, columns = (_sampled(*each) for each in sides)
        means = np.array([[area[np.ix_(y, x)].mean((0, 1), np.float64) for x in columns] for y in rows])
        down, across = (_weights(*each, smooth) for each in sides)
        blurred = np.tensordot(down, across @ means, 1)
        canvas[top:bottom, left:right] = blurred if canvas.dtype.kind == "f" else np.rint(blurred)


@node
def blur_boxes(
    s: Stream,
    boxes: Stream,
    *,
    cells: int = 4,
    smooth: bool = True,
    margin: Number = 0,
    device: str | None = None,
) -> Stream:
    """Hides the contents of each `DETECTION` box, such as a face or a number plate.

    - `cells` is the maximum number of cells along a box's longer side. Only the mean colour of each cell is kept, so a
      large box is hidden as thoroughly as a small one. A cell is at least 8 by 8 pixels, unless the box is smaller than
      that. `cells=1` fills the box with a single colour.
    - `smooth` interpolates between the cells to make a blur. If it is false, the cells are drawn as blocks.
    - `margin` first enlarges each box on every side by that fraction of its size.

    Exactly the pixels that a box touches are replaced. Where boxes overlap, the larger one is drawn. Anything that the
    detector misses stays visible, so give the detector a low threshold and enough `capacity` for all the boxes.

    Accuracy: within 1 of shrinking the box with `cv2.INTER_AREA` and enlarging it with `cv2.INTER_LINEAR`, if its cells
    have a whole number of pixels. A cell's mean is taken from at most 32 by 32 evenly spaced pixels.
    """
    cells = check.fixed("cells", cells, 1, _MAX_CELLS)
    check.number("margin", margin, 0, _MAX_MARGIN)

    def define(picture: Tensor, detections: Tensor) -> Tensor:
        spec, [capacity] = picture.spec, detections.spec.shape

        def launches(target: Target) -> list[Launch]:
            source = kernel_source("canvas") + kernel_source("boxes") + kernel_source("blur_boxes")
            constants = {**canvas_constants(spec), **_PASSES, "LEAST_CELL": _LEAST_CELL, "SAMPLES": _SAMPLES}
            constants |= {"INDEX_BITS": _INDEX_BITS, "LONGEST": _LONGEST}
            is_cpu = target.schedule == "strips"
            # A small picture has few boxes and few rows, so it gets fewer groups.
            across, down = (-(-side // _PIXELS_PER_GROUP) for side in (spec.width, spec.height))
            group, groups = ((1, 1), 1) if is_cpu else ((32, 4), min(capacity, across, _MOST_GROUPS))
            grid = groups * group[0], min(down, _MOST_BANDS) * group[1]
            steps = [Launch(source, "cell_means", (capacity * cells * cells,), (16,), constants)]
            steps += [
                Launch(source, "blur_boxes", grid, group, {**constants, "PASS": k}) for k in _PASSES.values()
            ]
            scratch = {
                "means": plain_spec((capacity, cells * cells * spec.channels), np.float32),
                "owners": plain_spec((spec.height, spec.width), np.int32),
            }
            return [replace(each, scratch=scratch) for each in steps]

        def numpy(boxes: Array, canvas: Array, margin: float, **_: int) -> None:
            regions = _regions(unpack_records(boxes, DETECTION)[0], margin, spec.width, spec.height)
            _blur(np.atleast_3d(canvas), regions, cells, smooth)

        sizes = {"height": spec.height, "width": spec.width, "cells": cells, "is_smooth": int(smooth)}
        return routine(
            "blur_boxes",
            {"boxes": detections},
            {"canvas": picture},
            scalars={**sizes, "margin": real(margin)},
            numpy=numpy,
            launches=launches,
        )[0]

    return compute(define, image(s), records(boxes, DETECTION), gives=like(s), device=device)
