"""Builds the node that turns a detector's outputs into boxes, for `n.detections` and the `detect` pipeline."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import numpy.typing as npt

from ...graph.errors import GraphError, brief
from ...graph.records import DETECTION, Array
from ...graph.stream import Stream
from ...ir.operations import Compute, Network
from ...ir.settings import real, table
from ...ir.tensor import Tensor
from ..algorithms.suppression import MAX_CANDIDATES, ranked_survivors
from ..build import checks as check
from ..build.checks import Number
from ..build.construction import compute, records_of
from ..build.operands import FLOATS, types, values
from ._candidates import candidates, grid_priors, head_of
from ._joining import MOST_JOINED, head_of_tiles, joined_tiles, rows_of_tiles, tile_shapes
from ._lists import joined, with_spare_rows
from ._ranges import checked_ranges
from ._rotated import MOST_ROTATED, rotated_survivors
from ._tiling import tiling_of
from .fitting import GEOMETRY, LetterboxFit, geometry_operand, refuse_tiles
from .layouts import END_TO_END, LAYOUTS, RTDETR, YOLOV8, Layout
from .model_files import ModelFiles
from .onnx import origin_of
from .recognition import OutputOrigin, check_stated_task, recognised

_IDENTITY_GEOMETRY = np.array([1, 1, 0, 0, 0, 0, 1, 1], np.float32)


def _check_priors(priors: npt.ArrayLike | None) -> Array | None:
    if priors is None:
        return None
    try:
        array = np.array(priors, np.float32)
    except (TypeError, ValueError):
        array = np.empty(0, np.float32)
    if array.ndim < 2 or array.shape[-1] != 4 or not np.isfinite(array).all():
        raise GraphError(
            f"priors={brief(priors)} is not valid; use an array of shape (boxes, 4): centre x and y, width and height"
        )
    return array.reshape(-1, 4)


def geometry_tensor(given: Tensor | None, layout: Layout) -> Tensor:
    """Returns the geometry that maps boxes to the source image, from the user's `geometry=` if there is one."""
    if given is None:
        return table(np.asarray, _IDENTITY_GEOMETRY)
    if (given.spec.shape, given.spec.dtype) == (GEOMETRY.shape, GEOMETRY.dtype):
        return given
    if not given.spec.is_image:
        raise GraphError(f"geometry must be the second stream of n.letterbox, or an image, not {given.spec}")
    if not layout.fractions:
        raise GraphError(
            "YOLO's boxes are in pixels of the network's input, so an image does not say where they lie; "
            'give the geometry of n.letterbox, with fit="stretch" if need be'
        )
    return LetterboxFit(1, 1, "stretch").table(given)


def input_size(geometry: Stream | None, origin: OutputOrigin | None) -> tuple[int, int] | None:
    """Returns the width and height of the network's input, if `letterbox` or the model fixes them."""
    for operand in geometry._port.node.operands if geometry is not None else ():
        if isinstance(operand, LetterboxFit):
            return operand.size
    match origin.model.inputs[0].sides if origin else None:
        case (_, 1 | 3, int(height), int(width)) | (_, int(height), int(width), 1 | 3):
            return width, height
    return None


def _ends_in_sigmoid(origin: OutputOrigin | None) -> bool:
    """Returns whether the graph shows the output to be YOLOv8's: computed boxes, and then only probabilities."""
    return origin is not None and origin.model.ends_in_probabilities(origin.outputs[0], YOLOV8.value_axis)


def _is_trusted(origin: OutputOrigin | None) -> bool:
    """Returns whether the metadata and the graph prove the ranges, as for Ultralytics' own exports."""
    if origin is None or not (metadata := origin.model.metadata).task:
        return False
    return metadata.is_end_to_end or (metadata.task == "detect" and _ends_in_sigmoid(origin))


def gives_list(origin: OutputOrigin | None, count: int, layout: str | None) -> bool:
    """Returns whether `count` outputs are the separate boxes, scores and classes of a model that selects its own."""
    if count == 2 and origin is not None and not all(map(origin.model.gives_floats, origin.outputs)):
        return layout in (None, END_TO_END.name)
    if count == 3 and layout == RTDETR.name:  # the exporters of RT-DETR and D-FINE end in their own top-k
        return origin is not None and origin.has("TopK")
    return count > 2 and layout in (None, END_TO_END.name)


def _may_vary(outputs: Sequence[Stream], origin: OutputOrigin | None, is_list: bool) -> bool:
    """Returns whether the outputs may have another number of rows for each frame."""
    if origin is not None:
        return origin.has("NonMaxSuppression", "NonZero") and not origin.has_fixed_rows
    return is_list and not all(
        isinstance(e._port.node.operation, Compute | Network) and not e._padded for e in outputs
    )


def _named_pair(outputs: Sequence[Stream]) -> Sequence[Stream]:
    """Returns only the logits and the boxes, if they are among outputs that transformers or RF-DETR has named."""
    if (origin := origin_of(outputs)) is None:
        return outputs
    by_name = dict(zip(origin.outputs, outputs, strict=True))
    if by_name.keys() >= {"logits", "pred_boxes"}:
        return [by_name["logits"], by_name["pred_boxes"]]
    if by_name.keys() - {"masks"} == {"labels", "dets"} and origin.model.gives_floats("labels"):
        return [by_name["labels"], by_name["dets"]]
    return outputs


def _check_outputs(outputs: Sequence[Stream], layout: Layout | None) -> None:
    counts = {"ssd": [2], "detr": [2], "rtdetr": [1, 2, 3], "end2end": [1, 2, 3, 4]}
    if len(outputs) not in (counts.get(layout.name, [1, 2]) if layout else range(1, 5)):
        wanted = layout.takes if layout else "the outputs of a detector"
        raise GraphError(f"it takes {wanted}, not {len(outputs)} streams; name the geometry with geometry=")
    if isinstance(outputs[0], str):
        raise GraphError(
            f"{brief(outputs[0])} is the name of an output; give its stream, or *outputs.values()"
        )
    for each in outputs:
        check.stream(each, "an output")


def _prototype_count(prototypes: Tensor) -> int:
    if len(shape := prototypes.spec.shape) < 3:
        raise GraphError(f"the prototypes must have the shape (1, count, height, width), not {shape}")
    return shape[-3]


def _arranged(
    tensors: Sequence[Tensor], origin: OutputOrigin | None, layout: str | None
) -> tuple[Sequence[Tensor], OutputOrigin | None, int | None]:
    """Returns the tensors that hold scores and boxes, in that order, their origin, and the number of prototypes."""
    if tensors[-1].spec == GEOMETRY:
        raise GraphError("it takes only a network's outputs by position; name the geometry with geometry=")
    order, prototypes = list(range(len(tensors))), None
    match [each.spec.shape for each in tensors]:
        case [(images, _, _), (same, _, _, _)] if same in (1, images):
            order, prototypes = [0], tensors[1].spec.shape[1]
        case [(*rows, 4), (*others, logits)] if rows == others and logits != 4 and layout != "ssd":
            order = [1, 0]
    origin = origin and replace(origin, outputs=[origin.outputs[k] for k in order])
    return [tensors[k] for k in order], origin, prototypes


def detections(
    *outputs: Stream,
    geometry: Stream | None,
    layout: str | Layout | None,
    checks_ranges: bool,
    threshold: Number,
    max_overlap: Number,
    priors: Stream | npt.ArrayLike | None = None,
    variances: Sequence[float] = (0.1, 0.2),
    background: int | None = 0,
    capacity: int = 300,
    extra: int | Stream | None = None,
    rotated: bool = False,
    keeps_rows: bool = False,
    device: str | None = None,
) -> Stream:
    """Builds `n.detections`. With `checks_ranges`, a frame whose scores or boxes do not suit the layout is an error.

    `extra` is the number of values that end each box's row, or the stream of the prototypes whose weights they
    are. `rotated` says that the last of them is an angle. With `keeps_rows`, the `track_id` of each box is its row in
    the output.
    """
    stated = (
        layout
        if layout is None or isinstance(layout, Layout)
        else LAYOUTS[check.choice("layout", layout, LAYOUTS)]
    )
    name = stated.name if stated else None
    if all(isinstance(each, Stream) for each in outputs) and outputs:
        outputs = tuple(_named_pair(outputs))
    _check_outputs(outputs, stated)
    if priors is not None and (len(outputs) != 2 or name not in (None, "ssd")):
        raise GraphError('priors are for layout="ssd", which takes scores and boxes')
    check.number("threshold", threshold)
    check.useful_range(threshold, 0, 1)
    check.number("max_overlap", max_overlap, 0, 1)
    if not isinstance(variances, list | tuple) or len(variances) != 2:
        raise GraphError(
            f"variances={brief(variances)} is not valid; use two numbers: for centres, and for sizes"
        )
    spreads = [check.positive("variances", each) for each in variances]
    anchors = values(priors, types("float32")) if isinstance(priors, Stream) else _check_priors(priors)
    background = None if background is None else check.fixed("background", background, 0)
    capacity = check.fixed("capacity", capacity, 1, MAX_CANDIDATES)
    placing = (
        None if geometry is None else geometry_operand(check.stream(geometry, "geometry"), takes_tiles=True)
    )
    if keeps_rows or rotated:
        refuse_tiles(geometry)
    if (tiling := tiling_of(geometry)) is None and any(each._is_tiled for each in outputs):
        raise GraphError(
            "these are the outputs for n.tiles, so give geometry= the second stream of that node"
        )
    keeps_rows |= tiling is not None
    origin = origin_of(outputs)
    if origin is not None and layout is None:
        check_stated_task(origin.model)
        origin = replace(origin, config=ModelFiles(origin.model.path).config) if len(outputs) == 2 else origin
    size, ends_in_scores = input_size(geometry, origin), _ends_in_sigmoid(origin)
    checks_ranges = checks_ranges and not _is_trusted(origin)
    is_list = gives_list(origin, len(outputs), name) or (name == END_TO_END.name and len(outputs) == 2)
    if _may_vary(outputs, origin, is_list or name == END_TO_END.name):
        outputs = tuple(with_spare_rows(outputs))
    if is_list:
        outputs, layout, origin = (
            (joined(outputs, origin.outputs if origin else None, device, is_tiled=tiling is not None),),
            END_TO_END,
            None,
        )
    operands = [values(each, FLOATS) for each in (*outputs, *[extra] * isinstance(extra, Stream))]

    def define(placed: Tensor | None, fixed: Tensor | Array | None, *given: Tensor) -> Tensor:
        tensors, source, prototypes = _arranged(given[: len(outputs)], origin, name)
        count = _prototype_count(given[-1]) if isinstance(extra, Stream) else extra or prototypes
        shapes = [each.spec.shape for each in tensors]
        tiles, of_tiles = 1, None if tiling is None else placed
        if of_tiles is not None:
            tiles = of_tiles.spec.shape[0]
            shapes = tile_shapes(tensors, tiles, has_batch_axis=source is None or source.has_batch_axis)
        read = layout
        if not isinstance(read, Layout):
            read = recognised(shapes, size, source, name=name, extra=count, has_priors=priors is not None)
        read = replace(read, rotated=True, centres=True) if rotated else read
        if tiling is None:
            head, placed, room = head_of(tensors, read), geometry_tensor(placed, read), capacity
        else:  # The boxes stay in the coordinates of their tiles until they are joined.
            head, room = (
                head_of_tiles(tensors, shapes, read),
                max(capacity, min(tiles * capacity, MOST_JOINED)),
            )
            placed = table(tiling.own_geometry)
        per_tile = head.anchors // tiles
        if read.on_grid:
            fixed = grid_priors(size, per_tile)
        boxes_priors = table(np.asarray, fixed) if isinstance(fixed, np.ndarray) else fixed
        if tiles > 1 and boxes_priors is not None and boxes_priors.spec.shape[-2:] == (per_tile, 4):
            boxes_priors = rows_of_tiles(boxes_priors, tiles, is_shared=True)
        found = candidates(
            head,
            placed,
            real(threshold),
            background=background,
            priors=boxes_priors,
            variances=(1.0, 1.0) if read.on_grid else spreads,
            most=room if not read.overlaps else MOST_ROTATED if read.rotated else MAX_CANDIDATES,
            keeps_rows=keeps_rows or (read.rotated and read.overlaps),
        )
        if read.rotated and read.overlaps:
            found = rotated_survivors(found, head, real(max_overlap), keeps_rows=keeps_rows)
        suppresses = read.overlaps and not read.rotated
        overlap = real(max_overlap) if suppresses else None
        found = ranked_survivors(found, placed, overlap, room, tiles=tiles, per_tile=per_tile)
        if of_tiles is not None:
            found = joined_tiles(found, of_tiles, per_tile, capacity)
        if not checks_ranges:
            return found
        return checked_ranges(
            found,
            head,
            real(threshold),
            has_priors=fixed is not None,
            is_placed=geometry is not None,
            ends_in_scores=ends_in_scores,
        )

    return compute(define, placing, anchors, *operands, gives=records_of(DETECTION), device=device)
