"""The node that turns the outputs of a YOLO segmentation model into boxes and masks."""

from __future__ import annotations

import numpy as np

from ...compiler.dialect import kernel_source
from ...graph.errors import GraphError, brief
from ...graph.masks import packed_region
from ...graph.operations import Control
from ...graph.records import Array, unpack_records
from ...graph.stream import Stream
from ...graph.values import Datum, FrameInfo
from ...ir.routine import Launch, routine
from ...ir.tensor import Tensor
from ..algorithms.coordinates import box_corners
from ..build import checks as check
from ..build import construction
from ..build.checks import Number
from ..build.construction import add_node, array_of, compute, node
from ..build.instances import (
    TABLE_COLUMNS,
    TILE_ROWS,
    TILES_PER_ROW,
    mask_table,
    masks_stream,
    values_record,
    words_spec,
)
from ..build.operands import FLOATS, values
from ._box_values import boxes_and_values
from ._candidates import as_float32
from .fitting import GEOMETRY, geometry_operand

_MARGIN = 1e-3  # keeps a rounding error from moving an edge of the padding into the next cell


def _table_for(_: FrameInfo, boxes: Datum, geometry: Datum) -> Datum:
    """Returns the table of masks that have the pixels of `boxes`, as far as the network saw those."""
    if np.shape(geometry.data) != GEOMETRY.shape or not (geometry.data[4:] > 0).all():
        raise GraphError(f"geometry must be the second stream of n.letterbox, not {brief(geometry.data)}")
    scale, start, size, extent = geometry.data.reshape(4, 2)
    first, end = (np.ceil((edge - start) / scale - 0.5).clip(0, size) for edge in (0, extent))
    regions = np.ceil(box_corners(boxes.data)).reshape(-1, 2, 2).clip(first, end)
    return mask_table((int(size[1]), int(size[0])), regions.reshape(-1, 4).astype(np.int32))


def _taps(first: int, end: int, geometry: Array, cells: int) -> tuple[Array, Array, Array]:
    """Returns the cells on either side of each pixel along an axis, and its distance past the first of them.

    `geometry` is the four numbers of that axis. The arithmetic is that of `place_of` in the kernel.
    """
    scale, start, size, extent = geometry
    density, margin = np.float32(cells) / extent, np.float32(_MARGIN)
    low = max(np.floor(start * density + margin), 0)
    high = min(np.ceil((start + np.rint(size * scale)) * density - margin), cells) - 1
    places = ((np.arange(first, end, dtype=np.float32) + 0.5) * scale + start) * density - 0.5
    places = places.clip(low, high).clip(0)
    before = places.astype(np.intp)
    return before, np.minimum(before + 1, cells - 1), places - np.floor(places)


@np.errstate(all="ignore")
def _decode(
    table: Array,
    coefficients: Array,
    prototypes: Array,
    geometry: Array,
    words: Array,
    rows: int,
    columns: int,
    channels: int,
) -> None:
    maps = prototypes.reshape(channels, rows, columns)
    weights = unpack_records(coefficients, values_record(channels))[0]["values"]
    for weight, (left, top, right, bottom, offset, _) in zip(weights, table[1:].tolist(), strict=False):
        if left == right or top == bottom:
            packed = packed_region(np.zeros((bottom - top, right - left), bool), left)
        else:
            before, after, across = _taps(left, right, geometry[0::2], columns)
            above, below, down = _taps(top, bottom, geometry[1::2], rows)
            logits = np.einsum("k,kyx->yx", weight, maps[:, above[0] : below[-1] + 1])
            wide = logits[:, before] + across * (logits[:, after] - logits[:, before])
            upper, lower = wide[above - above[0]], wide[below - above[0]]
            packed = packed_region(upper + down[:, None] * (lower - upper) > 0, left)
        words.reshape(-1)[offset : offset + packed.size] = packed.view(np.int32)


def _words(table: Tensor, coefficients: Tensor, prototypes: Tensor, geometry: Tensor) -> Tensor:
    if len(shape := prototypes.spec.shape) < 3 or set(shape[:-3]) - {1}:
        raise GraphError(f"prototypes must have the shape (1, M, h, w), not {shape}")
    channels, rows, columns = prototypes.spec.shape[-3:]
    constants = {
        "TABLE_COLUMNS": TABLE_COLUMNS,
        "TILE_ROWS": TILE_ROWS,
        "MARGIN": _MARGIN,
    }
    grid = (table.spec.shape[0] * TILES_PER_ROW,)
    return routine(
        "instance_masks",
        {
            "table": table,
            "coefficients": coefficients,
            "prototypes": as_float32(prototypes),
            "geometry": geometry,
        },
        {"words": words_spec(table.spec)},
        scalars={"channels": channels, "rows": rows, "columns": columns},
        numpy=_decode,
        launches=lambda _: [
            Launch(kernel_source("instance_masks"), "instance_masks", grid, (64,), constants)
        ],
    )[0]


@node
def instance_masks(
    output: Stream,
    prototypes: Stream,
    *,
    geometry: Stream,
    layout: str | None = None,
    threshold: Number = 0.5,
    max_overlap: Number = 0.45,
    capacity: int = 300,
    device: str | None = None,
) -> tuple[Stream, Stream]:
    """Decodes the two outputs of a YOLO segmentation model, and returns `boxes, masks` in the frame's coordinates.

    `prototypes` has the shape `(1, M, h, w)`. The shape of `output` depends on the layout:

    - `"yolov8"`, which YOLO11 also uses: `(1, 4 + classes + M, N)`.
    - `"end2end"`, which YOLO26 uses: `(1, N, 6 + M)`.
    - `"yolov5"`: `(1, N, 5 + classes + M)`.

    `geometry` is the second result of `letterbox`. `boxes` and the other arguments are the same as for `detections`.

    `masks` is an `aclflow.Masks`, which behaves like a boolean array of shape `(boxes, height, width)`. Each mask lies
    within its box. Masks may overlap, and a mask may be empty. Only the pixels inside the boxes are computed, and each
    is stored as one bit. `draw_masks` reads the masks on the device.

    Accuracy: equals Ultralytics' masks with `retina_masks=True`, apart from rounding, if the padding is a whole number
    of prototype pixels. Otherwise Ultralytics interpolates twice, and the outlines differ slightly. Ultralytics also
    removes a box whose mask is empty, whereas this node keeps it.
    """
    maps = values(check.stream(prototypes, "prototypes"), FLOATS)
    placing = geometry_operand(check.stream(geometry, "geometry"))
    boxes, coefficients = boxes_and_values(
        output,
        prototypes,
        geometry=geometry,
        layout=layout,
        threshold=threshold,
        max_overlap=max_overlap,
        capacity=capacity,
        device=device,
    )
    # The host sees the boxes first, so that the masks get as much memory as they need and little more.
    table = construction.output(add_node(Control(lambda: _table_for), [boxes, geometry]))
    words = compute(_words, table, coefficients, maps, placing, gives=array_of(np.int32), device=device)
    return boxes, masks_stream(table, words)
