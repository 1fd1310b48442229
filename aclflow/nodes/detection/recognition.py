"""Infers the layout of a detector's outputs from the model's metadata, names, graph and shapes.

Outputs whose layout is unknown or uncertain are refused, with an error that says what the model seems to be.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ...graph.errors import GraphError, brief
from ...ir.network import Shape
from . import layouts
from .layouts import DETR, END_TO_END, LAYOUTS, RTDETR, SSD, YOLOV5, YOLOV8, YOLOX, Layout, pyramids

if TYPE_CHECKING:
    from ...importer.model import Model

_ANCHORS_PER_CELL = 3  # in YOLOv3 to YOLOv7; later ones and YOLOX have one
_MOST_QUERIES = 1000  # a model that selects its own boxes gives no more
_MOST_VALUES = 1300  # the most values for one box; LVIS has 1,203 classes
_COCO_CLASSES, _COCO_NUMBERS, _COCO_KEYPOINTS = 80, 91, 17  # its classes are numbered with gaps, up to 90

_CLASSIFIER = "a classifier"
_DETR_FAMILY = "a DETR or one of its family (RT-DETR, D-FINE, RF-DETR)"
_WITH_EXTRAS = "a YOLO pose, segmentation or rotated-box model"
_USE_NODES = "Run it with n.onnx, and decode its outputs with n.map"
_USE_CLASSIFY = "Use the classify pipeline or n.top_labels"


@dataclass(frozen=True)
class OutputOrigin:
    """The ONNX model that made a detector's outputs, their names in it, and its `config.json`."""

    model: Model
    outputs: Sequence[str]
    config: Mapping[str, Any] = field(default_factory=dict)

    def has(self, *operators: str) -> bool:
        """Returns whether the graph holds any of these operators."""
        return any(node.operator in operators for node in self.model.body.nodes)

    @property
    def has_batch_axis(self) -> bool:
        """Whether the first output has an axis for the batch, as all but a plain list of boxes do."""
        declared = next(each for each in self.model.proto.graph.output if each.name == self.outputs[0])
        return len(declared.type.tensor_type.shape.dim) != 2

    @property
    def has_fixed_rows(self) -> bool:
        """Whether the model declares every side of the first output but that of its batch."""
        declared = next(each for each in self.model.proto.graph.output if each.name == self.outputs[0])
        sides = declared.type.tensor_type.shape.dim
        return len(sides) == 3 and all(side.dim_value > 0 for side in sides[1:])


def refusal(family: str, evidence: str, cure: str = _USE_NODES) -> GraphError:
    """Returns the error for a model that seems to be of `family` because of `evidence`. `cure` says what to do."""
    return GraphError(f"the model seems to be {family}: {evidence}. {cure}")


def check_stated_task(model: Model) -> None:
    """Refuses a model whose metadata says that it gives no boxes."""
    if (task := model.metadata.task) not in ("", "detect", "segment", "pose", "obb"):
        family, cure = (_CLASSIFIER, _USE_CLASSIFY) if task == "classify" else ("no detector", _USE_NODES)
        raise refusal(family, f"its metadata gives the task {brief(task)}", cure)


def recognised(
    shapes: Sequence[Shape],
    size: tuple[int, int] | None,
    origin: OutputOrigin | None,
    *,
    name: str | None = None,
    extra: int | None = None,
    has_priors: bool = False,
) -> Layout:
    """Returns the layout of outputs with these shapes, or raises a `GraphError` that says what they seem to be.

    `size` is the width and height of the network's input, `name` is the layout that the user gave, and `extra` is
    the number of values that end each box's row. Each is None if it is not known. Of two outputs, the scores come
    first.
    """
    outputs = _Outputs(shapes, size, origin, extra)
    if name is not None:
        return outputs.refined(LAYOUTS[name])
    if len(shapes) == 1 and math.prod(shapes[0]) == max(shapes[0], default=1) and not outputs.is_list:
        raise refusal(_CLASSIFIER, f"{outputs.given}, which is one row of scores", _USE_CLASSIFY)
    if any(len(shape) > 3 and math.prod(shape[1:-2]) > 1 for shape in shapes):
        raise refusal(
            "a semantic segmentation model or an undecoded detector",
            f"{outputs.given}, which includes whole feature maps",
            "Run it with n.onnx, and bring a dense output to the frame's size with n.unletterbox",
        )
    if len(shapes) > 1:
        return SSD if has_priors else outputs.refined(outputs.of_pair())
    return outputs.refined(outputs.of_one())


def _hint(layout: Layout) -> str:
    """Returns advice that tells the user how to force `layout`, in case the guess is wrong."""
    return f"If it does give {layout.takes}, say so with layout={layout.name!r}"


class _Outputs:
    """What is known of a detector's outputs, and the conclusions that follow from it."""

    def __init__(
        self,
        shapes: Sequence[Shape],
        size: tuple[int, int] | None,
        origin: OutputOrigin | None,
        extra: int | None,
    ) -> None:
        self._shapes, self._origin = shapes, origin
        self.given = f"it gives {' and '.join(map(str, shapes))}"
        self._metadata = origin.model.metadata if origin else None
        self._names = self._metadata.names if self._metadata else None
        self._task = self._metadata.task if self._metadata else ""
        self._extra = self._stated_extra() if extra is None else extra
        self._cells = set(pyramids(size)) if size else set()

    def _stated_extra(self) -> int | None:
        """Returns the number of values that the metadata puts at the end of each row, or None if it does not say."""
        match self._task, self._metadata.value("kpt_shape") if self._metadata else None:
            case "pose", [int(points), int(values)]:
                return points * values
        return {"detect": 0, "obb": 1}.get(self._task)

    @property
    def is_list(self) -> bool:
        """Whether the metadata or the graph shows that the one output is a list of finished boxes."""
        if self._origin is None or len(self._shapes[0]) < 2:
            return False
        model = self._origin.model
        return model.metadata.is_end_to_end or (model.selects_boxes and self._fits_list)

    @property
    def _fits_list(self) -> bool:
        shape = self._shapes[0]
        return shape[-1] == 6 + (self._extra or 0) or (len(shape) == 2 and shape[-1] == 7)

    @property
    def _is_ultralytics_rtdetr(self) -> bool:
        if self._origin is None:
            return False
        text = self._origin.model.metadata.text
        return "rtdetr" in text("head").lower() or (
            "detr" in text("description").lower() and self._origin.model.selects_boxes
        )

    def _gives_probabilities(self, position: int) -> bool:
        return self._origin is not None and self._origin.model.gives_probabilities(
            self._origin.outputs[position]
        )

    def refined(self, layout: Layout) -> Layout:
        """Returns the variant of a named layout that these outputs have."""
        shape = self._shapes[0]
        if len(shape) < 2:
            return layout
        values = layout.sides(shape)[1]
        if layout is RTDETR and len(self._shapes) == 1:
            has_two_classes = self._gives_probabilities(0)  # in a list, the last value is a class's number
            return layouts.RTDETR_LIST if values == 6 and not has_two_classes else layouts.RTDETR_JOINED
        if layout.split:
            return (
                replace(layout, activation=None)
                if layout is RTDETR and self._gives_probabilities(0)
                else layout
            )
        if layout is END_TO_END and len(shape) == 2 and values == 7 and not self._extra:
            is_nas = self._origin is not None and "flat_predictions" in self._origin.outputs[0]
            return layouts.YOLO_NAS_LIST if is_nas else layouts.YOLOV7_LIST
        # Only YOLOX takes the exponential of its sizes, and if the graph does so, the boxes are decoded.
        if layout is YOLOX and self._origin is not None and self._origin.has("Exp"):
            layout = replace(YOLOX, on_grid=False)
        extra = self._extra
        if extra is None and layout is END_TO_END:
            extra = max(values - 6, 0)
        elif extra is None and self._names and self._has_known_extras(values - layout.first_score):
            extra = values - layout.first_score - len(self._names)
        rotated = self._task == "obb"
        return replace(layout, extra=extra or 0, rotated=rotated, centres=layout.centres or rotated)

    def _has_known_extras(self, values: int) -> bool:
        """Returns whether, of `values` after a box's sides, those beyond the named classes are safe to pass over."""
        beyond = values - len(self._names or ())
        return beyond > 0 and (self._task in ("segment", "pose") or beyond in (32, 3 * _COCO_KEYPOINTS))

    def of_pair(self) -> Layout:
        """Returns the layout of scores and boxes, which is SSD's unless they are those of a DETR."""
        scores, boxes = self._shapes[:2]
        if len(scores) < 2 or boxes != (*scores[:-1], 4):
            return SSD  # which reports the shapes
        origin, (queries, logits) = self._origin, scores[-2:]
        is_named = origin is not None and "pred_boxes" in origin.outputs
        is_few = queries <= _MOST_QUERIES
        has_usual_sides = is_few and (logits == _COCO_NUMBERS + 1 or (queries % 100 == 0 and logits >= 80))
        if is_named or has_usual_sides or self._gives_probabilities(1) or (is_few and self._has_queries):
            return self._of_transformer(queries, logits)
        if queries in self._cells:
            raise refusal(
                "an anchor-free detector such as YOLO-NAS",
                f"{self.given}, which is a box for each grid cell",
                f"Export it with its NMS. {_hint(SSD)}",
            )
        return SSD

    @property
    def _has_queries(self) -> bool:
        """Whether the graph selects queries or samples features for them, as DETR's successors do."""
        return self._origin is not None and self._origin.has("TopK", "GridSample")

    def _of_transformer(self, queries: int, logits: int) -> Layout:
        """Tells DETR, which has a softmax and a class for no object, from its successors, which have a sigmoid."""
        config = self._origin.config if self._origin else {}
        if kind := config.get("model_type"):
            if kind in ("detr", "yolos", "table-transformer"):
                return DETR
            if any(part in str(kind) for part in ("_detr", "-detr", "d_fine", "deim")):
                return RTDETR
        named = len(config.get("id2label") or self._names or ())
        if self._has_queries or named == logits:
            return RTDETR
        if logits == (named or _COCO_NUMBERS) + 1:
            return DETR
        if not named and logits in (_COCO_CLASSES, _COCO_NUMBERS):
            return RTDETR
        raise refusal(
            _DETR_FAMILY,
            f"{self.given}, and nothing says whether the last of its {logits} logits means no object",
            "Put its config.json beside it, or give layout='detr' for a softmax or layout='rtdetr' for a sigmoid. "
            + _hint(SSD),
        )

    def of_one(self) -> Layout:
        """Returns the layout of a single output."""
        shape = self._shapes[0]
        if self._is_ultralytics_rtdetr:
            return RTDETR
        if self.is_list:
            return END_TO_END
        if self._origin is not None and self._origin.model.selects_boxes:
            if self._origin.has("GridSample") and self._gives_probabilities(0):
                return RTDETR
            raise refusal(
                f"{_DETR_FAMILY}, or an end-to-end detector",
                f"it has NMS or top-k, and {self.given}",
                f"{_hint(END_TO_END)}. {_hint(layouts.RTDETR_JOINED)}",
            )
        if len(shape) != 3 and shape[-1] == 7 and shape[-2] <= _MOST_QUERIES:
            raise self._unknown_list()
        layout = self._of_yolo(*shape[-2:])
        self._check_extras(layout)
        return layout

    def _unknown_list(self) -> GraphError:
        return refusal(
            "an end-to-end detector",
            f"{self.given}, which is a list of boxes whose seven values may be in any of several orders",
            f"{_hint(END_TO_END)}. {_hint(YOLOV5)}",
        )

    def _with_classes(self, rows: int, columns: int, classes: int) -> list[Layout]:
        """Returns the YOLO layouts in which an output with these sides has this many classes."""
        sides = {YOLOV8: rows, YOLOV5: columns}
        return [
            each for each, count in sides.items() if count == each.first_score + classes + (self._extra or 0)
        ]

    def _of_yolo(self, rows: int, columns: int) -> Layout:
        cells = self._cells
        anchors = {_ANCHORS_PER_CELL * count for count in cells}
        fitting = self._with_classes(rows, columns, len(self._names)) if self._names else []
        is_small = max(rows, columns) <= _MOST_VALUES
        if len(fitting) == 1:
            [layout] = fitting
        elif rows in cells and columns in cells:
            raise GraphError(
                f"{self.given}, and either side may count its boxes; give layout='yolov8' or 'yolov5'"
            )
        elif (rows in cells | anchors) != (columns in cells | anchors) and is_small:
            layout = YOLOV8 if columns in cells | anchors else YOLOV5  # there may be more classes than boxes
        elif len(usual := self._with_classes(rows, columns, _COCO_CLASSES)) == 1 and is_small:
            [layout] = usual
        elif (rows > YOLOV8.first_score) != (columns > YOLOV5.first_score):
            layout = YOLOV8 if rows > YOLOV8.first_score else YOLOV5  # the other would have no classes
        else:
            layout = YOLOV8 if rows < columns else YOLOV5
        if layout is YOLOV8 and columns in anchors - cells and not fitting:
            raise refusal(
                "a transposed YOLOv5", f"{self.given}, which is three boxes for each grid cell", _hint(layout)
            )
        if layout is YOLOV8 or rows in anchors:
            return layout
        return self._of_rows(rows, columns, is_named=bool(fitting))

    @property
    def _is_yolov6(self) -> bool:
        """Whether the graph joins decoded boxes, a constant in place of the objectness, and class scores."""
        return self._origin is not None and self._origin.model.has_filler_before_probabilities(
            self._origin.outputs[0], YOLOV5.value_axis
        )

    def _of_rows(self, rows: int, columns: int, *, is_named: bool) -> Layout:
        """Returns the layout of an output that has a row for each box, but not as many rows as YOLOv5 would."""
        # Strides of 8, 16 and 32 make 21 cells for every 32x32 pixels, and YOLOv5 has three times as many boxes.
        one_per_cell = (
            rows in self._cells if self._cells else rows % 21 == 0 and rows % 63 != 0 and rows % 255 != 0
        )
        is_from_ultralytics = is_named and self._metadata is not None and self._metadata.text("stride")
        if one_per_cell and not is_from_ultralytics:
            if columns == YOLOV8.first_score + _COCO_CLASSES and not is_named:
                raise refusal(
                    "a transposed YOLOv8", f"{self.given}, which has no room for an objectness", _hint(YOLOX)
                )
            return YOLOV5 if self._is_yolov6 else YOLOX
        is_usual_count = rows in (300, 900)
        if columns == 6 + (self._extra or 0) and rows <= _MOST_QUERIES and (is_usual_count or not is_named):
            return END_TO_END
        if is_usual_count and columns == 7:
            raise self._unknown_list()
        if is_usual_count and not is_named:
            raise refusal(
                f"{_DETR_FAMILY}, or an end-to-end detector",
                f"{self.given}, which is a fixed number of boxes",
                f"{_hint(layouts.RTDETR_JOINED)}. {_hint(YOLOV5)}",
            )
        return YOLOV5

    def _check_extras(self, layout: Layout) -> None:
        """Refuses a YOLO in which it is not known where the class scores end."""
        if layout is END_TO_END:
            return
        values = layout.sides(self._shapes[0])[1] - layout.first_score
        if self._names:
            beyond = values - len(self._names)
            if beyond != (self._extra or 0) and (
                self._extra is not None or not self._has_known_extras(values)
            ):
                family = {1: "a YOLO rotated-box model"}.get(beyond, _WITH_EXTRAS)
                raise refusal(
                    family if beyond > 0 else "of an unknown kind",
                    f"it names {len(self._names):,} classes, but {self.given}",
                    "Export it with its metadata, which states its task",
                )
        elif self._extra is None and (origin := self._origin) is not None:
            has_others = origin.model.has_values_after_probabilities(origin.outputs[0], layout.value_axis)
            if has_others or self._task:
                raise refusal(
                    _WITH_EXTRAS,
                    "other values follow each box's class scores",
                    f"Export it with its metadata, which states its task and classes. {_hint(layout)}",
                )
