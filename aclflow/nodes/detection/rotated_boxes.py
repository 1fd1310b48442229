"""The node that turns the output of a YOLO model for rotated boxes into boxes and their corners."""

from __future__ import annotations

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.operations import Control
from ...graph.records import DETECTION, Array, pack_records, unpack_records
from ...graph.spec import records_spec
from ...graph.stream import Known, Stream
from ...graph.values import Datum, FrameInfo
from ...ir.routine import Launch, routine
from ...ir.tensor import Tensor
from ..build import checks as check
from ..build import construction
from ..build.checks import Number
from ..build.construction import add_node, compute_many, node, records_of
from ..build.instances import values_record
from ..build.operands import FLOATS, values
from ._candidates import DetectionHead, head_of
from .detector import detections, geometry_tensor, input_size
from .fitting import geometry_operand
from .onnx import origin_of
from .recognition import recognised

_CORNERS = values_record(4, 2)
_HALVES = np.array([(1, 1), (1, -1), (-1, -1), (-1, 1)], np.float32) / 2  # of the width and of the height


def _with_corners(found: Tensor, head: DetectionHead, geometry: Tensor) -> list[Tensor]:
    """Returns the boxes with no track ids, and a record of corners for each. A `track_id` in `found` is an anchor."""
    [capacity] = found.spec.shape

    def numpy(found: Array, values: Array, geometry: Array, boxes: Array, records: Array, **_: int) -> None:
        kept, total = unpack_records(found, DETECTION)
        rows = head.layout.rows(values)[kept["track_id"]]
        along, aside = np.moveaxis(rows[:, None, 2:4] * _HALVES, 2, 0)
        c, s = np.cos(rows[:, -1:]), np.sin(rows[:, -1:])
        points = np.stack([rows[:, :1] + along * c - aside * s, rows[:, 1:2] + along * s + aside * c], 2)
        corners = np.empty(len(kept), _CORNERS)
        corners["values"], kept["track_id"] = (points - geometry[2:4]) / geometry[:2], -1
        pack_records(kept, total, boxes)
        pack_records(corners, total, records)

    return routine(
        "corners",
        {"found": found, "values": head.boxes, "geometry": geometry},
        {"boxes": found.spec, "records": records_spec(_CORNERS, capacity)},
        scalars=head.places,
        numpy=np.errstate(all="ignore")(numpy),
        launches=lambda _: [Launch(kernel_source("rotated_corners"), "rotated_corners", (capacity * 4,))],
    )


def _corners_on_host(_: FrameInfo, records: Datum) -> Datum:
    return Datum(records.data["values"])


@node
def rotated_boxes(
    output: Stream,
    *,
    geometry: Stream | None = None,
    layout: str | None = None,
    threshold: Number = 0.5,
    max_overlap: Number = 0.45,
    capacity: int = 300,
    device: str | None = None,
) -> tuple[Stream, Stream]:
    """Decodes the output of a YOLO model for rotated boxes, and returns `boxes, corners` in the frame's coordinates.

    `output` has the shape `(1, 4 + classes + 1, N)` in the layout `"yolov8"`, or `(1, N, 7)` in the layout `"end2end"`.
    In both layouts, a box is a centre and a size, and its last value is its angle in radians. The other arguments are
    the same as for `detections`, except that overlap is measured by probabilistic intersection over union (ProbIoU).

    `boxes` contains the upright box around each rotated box. `corners` is a float32 array of shape `(boxes, 4, 2)` with
    the x and y of each corner, in order around the box. The corners are not clipped to the frame. To draw them, use
    `draw_skeleton(frames, corners, limbs=[(0, 1), (1, 2), (2, 3), (3, 0)], radius=0)`.

    Accuracy: keeps the same boxes as Ultralytics, with their corners within half a pixel.
    """
    if layout is not None:
        check.choice("layout", layout, ("yolov8", "end2end"))
    found = detections(
        output,
        geometry=geometry,
        layout=layout,
        checks_ranges=layout is None,
        threshold=threshold,
        max_overlap=max_overlap,
        capacity=capacity,
        extra=1,
        rotated=True,
        keeps_rows=True,
        device=device,
    )
    size = input_size(geometry, origin := origin_of([output]))

    def define(kept: Tensor, rows: Tensor, placed: Tensor | None) -> list[Tensor]:
        read = recognised([rows.spec.shape], size, origin, name=layout, extra=1)
        return _with_corners(kept, head_of([rows], read), geometry_tensor(placed, read))

    placing, gives = (
        None if geometry is None else geometry_operand(geometry),
        (records_of(DETECTION), Known("records")),
    )
    boxes, records = compute_many(define, found, values(output, FLOATS), placing, gives=gives, device=device)
    return boxes, construction.output(add_node(Control(lambda: _corners_on_host), [records]))
