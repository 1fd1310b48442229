"""Brings the finished boxes of a model that selects its own into one table, in the end-to-end layout."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial

import numpy as np

from ...graph.errors import GraphError
from ...graph.operations import Control
from ...graph.spec import plain_spec
from ...graph.stream import Stream
from ...graph.values import Datum, FrameInfo
from ...ir.network import Symbol, constant
from ...layers import formulas
from ...layers.joining import concatenate
from ...layers.shapes import reshape
from ..build.construction import add_node, array_of, output
from ..build.network import network
from ._padding import padded_count
from .recognition import refusal

_COUNT = re.compile(r"(?i)num|count|valid")
_CLASSES = re.compile(r"(?i)label|class|cls")
_SCORES = re.compile(r"(?i)score|conf|prob")
_FEWEST_ROWS = 64  # so that most models need only one plan


def with_spare_rows(outputs: Sequence[Stream]) -> list[Stream]:
    """Returns outputs whose number of rows varies, and may be 0, filled with zeros to a power of two."""

    def step(position: int, _: FrameInfo, *given: Datum) -> Datum:
        boxes, values = (
            max((np.asarray(e.data) for e in given), key=np.ndim),
            np.asarray(given[position].data),
        )
        axis = boxes.ndim - 2
        if 0 <= axis < values.ndim and values.shape[axis] == (rows := boxes.shape[axis]):
            spare = max(padded_count(rows), _FEWEST_ROWS) - rows
            values = np.pad(values, [(0, spare * (k == axis)) for k in range(values.ndim)])
        return Datum(values, plain_spec(values.shape, values.dtype))

    steps = [Control(partial(partial, step, position)) for position in range(len(outputs))]
    return [output(add_node(each, outputs, name="rows"), array_of()) for each in steps]


def joined(
    outputs: Sequence[Stream], names: Sequence[str] | None, device: str | None, *, is_tiled: bool
) -> Stream:
    """Returns a stream of shape (1, boxes, 6), or (tiles, boxes, 6) if it `is_tiled`, made from separate outputs.

    Their `names` may be known. They are boxes, scores, classes and perhaps the number of rows in use; or boxes with a
    score after their corners, and classes. Where neither names nor types tell the scores from the classes, the scores
    come first.
    """
    if names and "detection_boxes" in names:
        raise refusal(
            "from TensorFlow's Object Detection API",
            "it has the output 'detection_boxes', in which y comes first",
        )

    def define(*parts: Symbol) -> Symbol:
        named = list(zip(names or [""] * len(parts), parts, strict=True))
        boxes = max(parts, key=lambda part: (part.size, len(part.shape)))
        rows = boxes.shape[-2] if len(boxes.shape) > 1 else 0
        images = boxes.shape[0] if is_tiled and len(boxes.shape) > 2 else 1
        others = [(name, part) for name, part in named if part is not boxes]
        counts = [
            p
            for name, p in others
            if p.size == images and len(others) == 3 and (rows > 1 or _COUNT.search(name))
        ]
        others = [(name, part) for name, part in others if not any(part is count for count in counts)]
        others.sort(
            key=lambda e: (e[1].dtype.kind != "f", not _SCORES.search(e[0]), bool(_CLASSES.search(e[0])))
        )
        columns = [part for _, part in others]
        total = images * rows
        if (
            not rows
            or boxes.size != total * (6 - len(columns))
            or any(part.size != total for part in columns)
        ):
            given = " and ".join(str(part.shape) for part in parts)
            raise GraphError(
                "layout='end2end' takes boxes of shape (1, boxes, 4), with scores and classes of shape (1, boxes), "
                f"not {given}; name the geometry with geometry="
            )
        table = concatenate(
            [
                reshape(formulas.as_type(e, np.float32), (images, rows, e.size // total))
                for e in (boxes, *columns)
            ],
            2,
        )
        if not counts:
            return table
        in_use = formulas.as_type(reshape(counts[0], (images, 1, 1)), np.float32)
        places = constant(np.arange(rows, dtype=np.float32).reshape(1, rows, 1))
        return formulas.select(formulas.less(places, in_use), table, constant(np.zeros((), np.float32)))

    return network(define, *outputs, device=device)
