"""Infers the layout of a detector's outputs, and refuses outputs whose layout is unsupported or uncertain.

The error says what kind of model it seems to be. To support another kind, return its layout where it is now
refused.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...graph.errors import GraphError, brief
from ...ir.network import Shape

if TYPE_CHECKING:
    from ...importer.model import Model

LAYOUTS = {
    "ssd": "scores of shape (1, boxes, classes) and boxes of shape (1, boxes, 4)",
    "yolov5": "one tensor of shape (1, boxes, 5 + classes)",
    "yolov8": "one tensor of shape (1, 4 + classes, boxes)",
}
FIRST_CLASS = {"ssd": 0, "yolov5": 5, "yolov8": 4}
VALUE_AXIS = {"ssd": 2, "yolov5": 2, "yolov8": 1}  # the axis along which the values of one box lie

_STRIDES = [(8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (4, 8, 16, 32, 64), (8, 16, 32, 64, 128), (16, 32)]
_ANCHORS_PER_CELL = 3  # in YOLOv3 to YOLOv7; later ones and YOLOX have one
_MOST_QUERIES = 1000  # a model that selects its own boxes gives no more
_MOST_VALUES = 1300  # the most values for one box; LVIS has 1,203 classes
_COCO_CLASSES = 80

_DETR = "a DETR or one of its family (RT-DETR, D-FINE, RF-DETR)"
_END_TO_END = "an end-to-end detector, which picks its own boxes"
_TASKS = {
    "classify": "a classifier",
    "pose": "a YOLO pose model",
    "segment": "a segmentation model",
    "obb": "a YOLO rotated-box model",
}
_USE_ANOTHER = (
    "Only SSD, YOLOv5 and YOLOv8 detection outputs are read; use such a model, "
    "or run this one with n.onnx and decode its outputs with n.map"
)
_REMEDIES = {
    _TASKS["classify"]: "Use the classify pipeline or n.top_labels",
    _END_TO_END: "Export it without that last step (NMS or end-to-end)",
}


@dataclass(frozen=True)
class OutputOrigin:
    """The ONNX model that made a detector's outputs, and their names in it."""

    model: Model
    outputs: Sequence[str]


def refusal(family: str, evidence: str, cure: str = "") -> GraphError:
    """Returns the error for a model that seems to be of `family` because of `evidence`. `cure` says what to do."""
    return GraphError(
        f"the model seems to be {family}: {evidence}. {cure or _REMEDIES.get(family, _USE_ANOTHER)}"
    )


def classes_of(shapes: Sequence[Shape], layout: str) -> int:
    """Returns the number of classes in outputs of `layout`, or raises a `GraphError` if the shapes do not suit it."""
    ssd = layout == "ssd"
    if len(shapes) == 1 + ssd and all(len(shape) > 1 and set(shape[:-2]) <= {1} for shape in shapes):
        anchors, values = shapes[0][-2:][:: -1 if layout == "yolov8" else 1]
        if values > FIRST_CLASS[layout] and (not ssd or shapes[1][-2:] == (anchors, 4)):
            return values - FIRST_CLASS[layout]
    raise GraphError(f"layout={layout!r} takes {LAYOUTS[layout]}, not {' and '.join(map(str, shapes))}")


def check_stated_task(model: Model) -> None:
    """Refuses a model whose metadata or output names say that it is no SSD or plain YOLO detector."""
    metadata = model.metadata
    if metadata.task not in ("", "detect"):
        family = _TASKS.get(metadata.task, "no detector")
        raise refusal(family, f"its metadata gives the task {brief(metadata.task)}")
    if any("detr" in metadata.text(key).lower() for key in ("head", "description")) and model.selects_boxes:
        raise refusal(_DETR, "its metadata says so")
    if metadata.is_end_to_end:
        raise refusal(_END_TO_END, "its metadata says so")
    if "pred_boxes" in model.body.outputs:
        raise refusal(_DETR, "it has the output 'pred_boxes'")


def guess_layout(
    shapes: Sequence[Shape], size: tuple[int, int] | None, origin: OutputOrigin | None, *, has_priors: bool
) -> str:
    """Returns the layout of outputs with these shapes, or raises a `GraphError` that says what they seem to be.

    `size` is the width and height of the network's input, if they are known.
    """
    given = f"it gives {' and '.join(map(str, shapes))}"
    if math.prod(shapes[0]) == max(shapes[0], default=1) and len(shapes) == 1:
        raise refusal(_TASKS["classify"], f"{given}, which is one row of scores")
    if any(len(shape) > 3 and math.prod(shape[1:-2]) > 1 for shape in shapes):
        family = _TASKS["segment"] if len(shapes[0]) == 3 else "a segmentation model or an undecoded detector"
        raise refusal(family, f"{given}, which includes whole feature maps")
    if origin is not None and origin.model.selects_boxes:
        is_list = len(shapes) == 1 and shapes[0][-1] <= 7
        raise refusal(
            _END_TO_END if is_list else f"{_DETR}, or {_END_TO_END}", f"it has NMS or top-k, and {given}"
        )
    if len(shapes) > 1:
        if len(shapes[0]) > 1 and shapes[1] == (*shapes[0][:-1], 4) and not has_priors:
            _check_ssd(shapes[0][-2], shapes[0][-1], size, origin, given)
        return "ssd"
    if len(shapes[0]) != 3 and shapes[0][-1] == 7 and shapes[0][-2] <= _MOST_QUERIES:
        raise _list_refusal(given)  # as Caffe, OpenVINO and YOLOv7 write it
    return _yolo_layout(shapes[0][-2], shapes[0][-1], size, origin, given)


def _cell_counts(size: tuple[int, int] | None) -> set[int]:
    """Returns the number of grid cells in each usual feature pyramid over an input of this size."""
    if size is None:
        return set()
    return {sum(math.ceil(size[0] / s) * math.ceil(size[1] / s) for s in strides) for strides in _STRIDES}


def _check_ssd(
    boxes: int, classes: int, size: tuple[int, int] | None, origin: OutputOrigin | None, given: str
) -> None:
    """Refuses the models whose outputs have the shapes of SSD's, but another meaning."""
    if origin is not None and origin.model.gives_probabilities(origin.outputs[1]):
        raise refusal(_DETR, "its boxes come from a sigmoid, so they are centres and sizes")
    if boxes <= _MOST_QUERIES and boxes % 100 == 0 and classes >= 80:
        raise refusal(_DETR, f"{given}, which is a fixed number of queries", _override_hint("ssd"))
    if boxes in _cell_counts(size):
        raise refusal(
            "an anchor-free detector such as YOLO-NAS",
            f"{given}, which is a box for each grid cell",
            _override_hint("ssd"),
        )


def _override_hint(layout: str) -> str:
    """Returns advice that tells the user how to force `layout`, in case the guess is wrong."""
    return f"{_USE_ANOTHER}. If it does give {LAYOUTS[layout]}, say so with layout={layout!r}"


def _list_refusal(given: str) -> GraphError:
    cure = f"{_REMEDIES[_END_TO_END]}. If it is a YOLOv5, say so with layout='yolov5'"
    return refusal(_END_TO_END, f"{given}, which is a list of boxes with a score and a class", cure)


def _matching_layouts(rows: int, columns: int, classes: int) -> list[str]:
    """Returns the YOLO layouts in which an output with these sides has this many classes."""
    sides = {"yolov8": rows, "yolov5": columns}
    return [layout for layout, values in sides.items() if values == FIRST_CLASS[layout] + classes]


def _yolo_layout(
    rows: int, columns: int, size: tuple[int, int] | None, origin: OutputOrigin | None, given: str
) -> str:
    cells = _cell_counts(size)
    anchors = {_ANCHORS_PER_CELL * count for count in cells}
    names = origin.model.metadata.names if origin else None
    fitting = _matching_layouts(rows, columns, len(names)) if names else []
    if len(fitting) == 1:
        [layout] = fitting
    elif rows in cells and columns in cells:
        raise GraphError(f"{given}, and either side may count its boxes; give layout='yolov8' or 'yolov5'")
    elif (rows in cells | anchors) != (columns in cells | anchors) and max(rows, columns) <= _MOST_VALUES:
        # A small input may have more classes than boxes.
        layout = "yolov8" if columns in cells | anchors else "yolov5"
    elif (
        len(usual := _matching_layouts(rows, columns, _COCO_CLASSES)) == 1
        and max(rows, columns) <= _MOST_VALUES
    ):
        [layout] = usual
    elif (rows > FIRST_CLASS["yolov8"]) != (columns > FIRST_CLASS["yolov5"]):
        layout = "yolov8" if rows > FIRST_CLASS["yolov8"] else "yolov5"  # the other would have no classes
    else:
        layout = "yolov8" if rows < columns else "yolov5"

    if layout == "yolov5" and rows not in anchors:
        _check_rows(rows, columns, cells, origin, given, is_named=bool(fitting))
    if layout == "yolov8" and columns in anchors - cells and not fitting:
        raise refusal(
            "a transposed YOLOv5", f"{given}, which is three boxes for each grid cell", _override_hint(layout)
        )
    values = rows if layout == "yolov8" else columns
    if names and not fitting:
        family = _family_with_extra_values(values - FIRST_CLASS[layout] - len(names))
        raise refusal(family, f"it names {len(names):,} classes, but {given}")
    if (
        origin
        and not names
        and origin.model.has_values_after_probabilities(origin.outputs[0], VALUE_AXIS[layout])
    ):
        raise refusal(
            _family_with_extra_values(None),
            "other values follow each box's class scores",
            _override_hint(layout),
        )
    return layout


def _family_with_extra_values(count: int | None) -> str:
    """Names the kind of YOLO model that has `count` more values for each box than a plain detector."""
    if count is not None and count < 1:
        return "of an unknown kind"
    usual = {1: _TASKS["obb"], 32: _TASKS["segment"], 51: _TASKS["pose"]}
    return usual.get(count or 0, "a YOLO pose, segmentation or rotated-box model")


def _check_rows(
    rows: int, columns: int, cells: set[int], origin: OutputOrigin | None, given: str, *, is_named: bool
) -> None:
    """Refuses the models that have a row for each box, as YOLOv5 has, but whose rows have another meaning."""
    # Strides of 8, 16 and 32 make 21 cells for every 32x32 pixels, and YOLOv5 has three times as many boxes.
    one_per_cell = rows in cells if cells else rows % 21 == 0 and rows % 63 != 0 and rows % 255 != 0
    is_from_ultralytics = is_named and origin is not None and origin.model.metadata.text("stride")
    if one_per_cell and not is_from_ultralytics:
        raise refusal(
            "YOLOX, YOLOv6 or a transposed YOLOv8",
            f"{given}, which is one row for each grid cell, where YOLOv5 has three",
            f"{_USE_ANOTHER}. If each row is a decoded box in pixels, an objectness and class scores, give "
            "layout='yolov5' and the model's own preprocessing (for YOLOX, mean=0, std=1 and format='bgr')",
        )
    # An end-to-end model has six values for a box, or seven if it is rotated, whatever its number of classes.
    is_usual_count = rows in (300, 900)
    if (is_usual_count and columns <= 7) or (columns == 6 and rows <= _MOST_QUERIES and not is_named):
        raise _list_refusal(given)
    if is_usual_count and not is_named:
        raise refusal(
            f"{_DETR}, or {_END_TO_END}",
            f"{given}, which is a fixed number of boxes",
            _override_hint("yolov5"),
        )
