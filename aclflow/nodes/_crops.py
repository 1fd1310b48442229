"""The contents of boxes, as a batch for a second network."""

from __future__ import annotations

import numpy as np

from ..graph.arithmetic import as_float, clamp, equal, maximum, minimum
from ..graph.datum import Datum, Moment
from ..graph.errors import GraphError, brief
from ..graph.expr import Expr, X, Y, uniform, where
from ..graph.operations import Control
from ..graph.records import DETECTION
from ..graph.spec import plain_spec
from ..graph.stream import Stream
from ..graph.tensor import Tensor, computed
from . import _checks as check
from ._build import add_node, array_of, compute, node, output
from ._checks import Numbers
from ._colour import network_colours
from ._edges import Edges
from ._letterbox import check_normalisation, normalised
from ._operands import raw_image, records
from ._rows import room_for, with_rows
from ._sampling import Sampling

__all__ = ["crops"]


def _sides(_: Moment, boxes: Datum) -> Datum:
    """The boxes, and empty ones to fill the room. A box that is not a number lies outside any image."""
    found = boxes.data
    if not isinstance(found, np.ndarray) or found.dtype != DETECTION or found.ndim != 1:
        raise GraphError(f"it takes DETECTION records, not {brief(found)}")
    sides = np.zeros((room_for(len(found)), 4), np.float32)
    for column, name in enumerate(("x", "y", "width", "height")):
        sides[: len(found), column] = found[name]
    sides[~np.isfinite(sides).all(1)] = -2, -2, 0, 0
    return Datum(sides, plain_spec(sides.shape, np.float32))


def _place(start: Expr, size: Expr, position: Expr, count: int) -> Expr:
    """Where an output reads. As in a resize of the box alone, it stays between the box's outermost pixels."""
    place = (as_float(position) + 0.5) * (size / uniform(float(count)))
    margin = minimum(maximum(size, 0.0), 1.0) * 0.5
    return start + clamp(place, margin, maximum(size - margin, margin)) - 0.5


@node
def crops(
    s: Stream,
    boxes: Stream,
    *,
    width: int,
    height: int,
    mean: Numbers = 0,
    std: Numbers = 1,
    value: Numbers = 0,
    format: str = "rgb",
    device: str | None = None,
) -> Stream:
    """float32 `(N, C, height, width)`: what is in each of the N `DETECTION`s, stretched to that size.

    N may be 0. What lies outside the image is `value`. `mean`, `std` and `format` are as in `letterbox`.

    A network that reads the crops gives one row for each box too, and the crops stay on the device. There, N
    is rounded up to a power of two, so that few plans are made and the kernel is compiled once: a layer must not mix
    rows. Other device nodes get exactly N rows and cannot take none; skip those frames with `n.when(boxes, ...)`.

    Accuracy: within 0.01 of `cv2.resize` of the box's pixels as float32, before `mean` and `std`.
    """
    width, height = check.fixed("width", width), check.fixed("height", height)
    check_normalisation(mean, std, format)
    sampling = Sampling("bilinear", Edges("constant", value))

    def define(picture: Tensor, sides: Tensor) -> Tensor:
        # The crops are stacked as one tall image, whose code does not depend on how many they are.
        colours, [room, _], [table] = network_colours(picture, format), sides.spec.shape, sides.channels
        count, rows = colours.spec.channels, uniform(height)
        left, top, across, down = (table.at(Y // rows, column) for column in range(4))
        y, x = _place(top, down, Y % rows, height), _place(left, across, X, width)
        tall = sampling.read(colours, y, x, plain_spec((room * height, width, count), np.float32))
        y = Y // rows // count * rows + Y % rows
        first, *others = normalised([channel.at(y, X) for channel in tall.channels], mean, std)
        for number, other in enumerate(others, 1):
            first = where(equal(Y // rows % count, number), other, first)
        planar = computed(plain_spec((room * count * height, width), np.float32), [first])
        return planar.viewed(plain_spec((room, count, height, width), np.float32))

    boxes = records(check.stream(boxes, "boxes"), DETECTION).stream
    sides = output(add_node(Control(lambda: _sides), [boxes]))
    return with_rows(compute(define, raw_image(s), sides, gives=array_of(np.float32), device=device), boxes)
