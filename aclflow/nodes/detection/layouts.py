"""The layouts of detectors' outputs: where a box's values lie, and what they mean."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ...graph.errors import GraphError
from ...graph.records import Array
from ...ir.network import Shape

_STRIDES = [(8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (4, 8, 16, 32, 64), (8, 16, 32, 64, 128), (16, 32)]


@dataclass(frozen=True)
class Layout:
    """How to read a detector's outputs, which are one tensor, or with `split` the scores and then the boxes.

    Each box has a row of values, or with `by_column` a column. Its four sides start at `first_box`. They are its
    corners or, with `centres`, its centre and size; in pixels of the network's input or, with `fractions`, from 0
    to 1. Its scores start at `first_score`: one for each class, or a single one if the class is the value at
    `label`. `extra` values end the row, such as keypoints or, if the box is `rotated`, its angle.

    `objectness` says that value 4 multiplies the scores, and `activation` turns logits into scores. A box counts
    once for each class with `every_class`, and otherwise for its best one. `overlaps` says that the model gives
    several boxes for an object, so that they need non-maximum suppression. With `on_grid`, a box's centre and the
    logarithm of its size are measured in the cell of a feature pyramid that it belongs to.
    """

    name: str
    takes: str
    split: bool = False
    by_column: bool = False
    first_box: int = 0
    first_score: int = 4
    label: int | None = None
    extra: int = 0
    centres: bool = True
    fractions: bool = False
    rotated: bool = False
    objectness: bool = False
    activation: Literal["softmax", "sigmoid"] | None = None
    every_class: bool = False
    overlaps: bool = True
    on_grid: bool = False

    @property
    def value_axis(self) -> int:
        """The axis along which the values of one box lie, in an output of three axes."""
        return 1 if self.by_column else 2

    def sides(self, shape: Shape) -> tuple[int, int]:
        """Returns the number of boxes in an output of this shape, and the number of values that each has."""
        return (shape[-1], shape[-2]) if self.by_column else (shape[-2], shape[-1])

    def rows(self, output: Array) -> Array:
        """Returns a view of an output with one row for each box."""
        table = output.reshape(output.shape[-2:])
        return table.T if self.by_column else table

    def score_count(self, shapes: Sequence[Shape]) -> int:
        """Returns the number of scores that each box has, or raises a `GraphError` if the shapes do not suit."""
        if len(shapes) == 1 + self.split and all(len(each) > 1 and set(each[:-2]) <= {1} for each in shapes):
            boxes, values = self.sides(shapes[0])
            count = values - self.extra - self.first_score - (self.activation == "softmax")
            if self.label is not None:
                count = int(values - self.extra == self.first_box + 6)
            if count > 0 and (not self.split or shapes[1][-2:] == (boxes, 4)):
                return count
        raise GraphError(f"layout={self.name!r} takes {self.takes}, not {' and '.join(map(str, shapes))}")


_PAIR = "of shape (1, boxes, classes) and boxes of shape (1, boxes, 4)"
SSD = Layout(
    "ssd", f"scores {_PAIR}", split=True, first_score=0, centres=False, fractions=True, every_class=True
)
YOLOV5 = Layout("yolov5", "one tensor of shape (1, boxes, 5 + classes)", first_score=5, objectness=True)
YOLOV8 = Layout("yolov8", "one tensor of shape (1, 4 + classes, boxes)", by_column=True)
YOLOX = replace(YOLOV5, name="yolox", on_grid=True)
DETR = Layout(
    "detr",
    "logits of shape (1, boxes, classes + 1) and boxes of shape (1, boxes, 4)",
    split=True,
    first_score=0,
    fractions=True,
    activation="softmax",
    overlaps=False,
)
RTDETR = replace(DETR, name="rtdetr", takes=f"logits {_PAIR}", activation="sigmoid", every_class=True)
END_TO_END = Layout(
    "end2end",
    "one tensor of shape (1, boxes, 6), or boxes, scores and classes",
    label=5,
    centres=False,
    overlaps=False,
)
LAYOUTS = {each.name: each for each in (SSD, YOLOV5, YOLOV8, YOLOX, DETR, RTDETR, END_TO_END)}

# Ultralytics exports RT-DETR as one tensor: either with a probability for each class, or as a list of the best.
RTDETR_JOINED = Layout(
    "rtdetr", "one tensor of shape (1, boxes, 4 + classes)", fractions=True, overlaps=False
)
RTDETR_LIST = replace(END_TO_END, name="rtdetr", centres=True, fractions=True)
# In these lists a row starts with the number of its image in the batch.
YOLOV7_LIST = replace(END_TO_END, first_box=1, label=5, first_score=6)
YOLO_NAS_LIST = replace(END_TO_END, first_box=1, first_score=5, label=6)


def pyramids(size: tuple[int, int]) -> dict[int, tuple[int, ...]]:
    """Returns the strides of each usual feature pyramid over an input of this size, by its number of cells."""
    return {
        sum(math.ceil(size[0] / s) * math.ceil(size[1] / s) for s in strides): strides
        for strides in _STRIDES[::-1]
    }
