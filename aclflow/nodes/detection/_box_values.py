"""Finds a YOLO model's boxes, and gathers the keypoints or mask coefficients that it gives with each."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.records import DETECTION, Array, pack_records, unpack_records
from ...graph.spec import records_spec
from ...graph.stream import Known, Stream
from ...ir.network import Shape
from ...ir.routine import Launch, routine
from ...ir.tensor import Tensor
from ..build import checks as check
from ..build.checks import Number
from ..build.construction import compute_many, records_of
from ..build.instances import values_record
from ..build.operands import FLOATS, values
from ._candidates import as_float32
from .detector import detections, geometry_tensor, input_size
from .fitting import geometry_operand
from .layouts import Layout
from .onnx import origin_of
from .recognition import recognised

_LAYOUTS = "yolov8", "end2end", "yolov5"


def _placed(points: Array, geometry: Array) -> Array:
    """Returns keypoints as x, y and score in the source image."""
    placed = np.ones((*points.shape[:2], 3), np.float32)
    placed[..., : points.shape[2]] = points
    placed[..., :2] = (placed[..., :2] - geometry[2:4]) / geometry[:2]
    if geometry[4] > 0:
        placed[..., :2] = placed[..., :2].clip(0, geometry[4:6])
    return placed


def _gathered(
    found: Tensor, output: Tensor, layout: Layout, shape: Shape, geometry: Tensor | None
) -> list[Tensor]:
    """Returns the boxes with no track ids, and a record for each with the last values of its row in `output`.

    The `track_id` of each of `found` is that row. `shape` is that of one box's values. With `geometry` they are
    keypoints, (K, 2) or (K, 3), which become x, y and score in the source image.
    """
    [capacity], count, by_column = found.spec.shape, math.prod(shape), layout.by_column
    anchors, width = layout.sides(output.spec.shape)
    record = values_record(*shape) if geometry is None else values_record(shape[0], 3)

    def numpy(
        found: Array, outputs: Array, boxes: Array, records: Array, geometry: Array | None = None, **_: int
    ) -> None:
        kept, total = unpack_records(found, DETECTION)
        extras = layout.rows(outputs)[kept["track_id"], width - count :].reshape(-1, *shape)
        gathered = np.empty(len(kept), record)
        gathered["values"] = extras if geometry is None else _placed(extras, geometry)
        kept["track_id"] = -1
        pack_records(kept, total, boxes)
        pack_records(gathered, total, records)

    words, constants = record.itemsize // 4, {"POINT_VALUES": 0 if geometry is None else shape[1]}
    return routine(
        "box_values",
        {"found": found, "outputs": as_float32(output)}
        | ({} if geometry is None else {"geometry": geometry}),
        {"boxes": found.spec, "records": records_spec(record, capacity)},
        scalars={
            "record_words": words,
            "first_value": width - count,
            "row_step": 1 if by_column else width,
            "value_step": anchors if by_column else 1,
        },
        numpy=np.errstate(all="ignore")(numpy),
        launches=lambda _: [
            Launch(kernel_source("box_values"), "box_values", (capacity * 8,), (64,), constants)
        ],
    )


def boxes_and_values(
    output: Stream,
    extra: Stream | tuple[int, int],
    *,
    geometry: Stream | None,
    layout: str | None,
    threshold: Number,
    max_overlap: Number,
    capacity: int,
    device: str | None,
    check_output: Callable[[Shape], None] | None = None,
) -> tuple[Stream, ...]:
    """Returns the stream of a YOLO's boxes, and a stream that has a record of further values for each box.

    `extra` is the stream of the prototypes whose coefficients those are, or else the shape of a box's keypoints.
    `check_output` is given the output's shape, once that is known.
    """
    if layout is not None:
        check.choice("layout", layout, _LAYOUTS)
    found = detections(
        output,
        geometry=geometry,
        layout=layout,
        checks_ranges=layout is None,
        threshold=threshold,
        max_overlap=max_overlap,
        capacity=capacity,
        extra=extra if isinstance(extra, Stream) else math.prod(extra),
        keeps_rows=True,
        device=device,
    )
    size = input_size(geometry, origin := origin_of([output]))

    def define(kept: Tensor, rows: Tensor, given: Tensor | Shape, placed: Tensor | None) -> list[Tensor]:
        if check_output is not None:
            check_output(rows.spec.shape)
        shape = given.spec.shape[-3:-2] if isinstance(given, Tensor) else given
        read = recognised([rows.spec.shape], size, origin, name=layout, extra=math.prod(shape))
        return _gathered(
            kept, rows, read, shape, None if isinstance(given, Tensor) else geometry_tensor(placed, read)
        )

    placing = None if geometry is None else geometry_operand(geometry)
    gives = records_of(DETECTION), Known("records")
    return compute_many(define, found, values(output, FLOATS), extra, placing, gives=gives, device=device)
