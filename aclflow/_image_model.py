"""What the built-in pipelines work out from a model that takes one image."""

from __future__ import annotations

import ast
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from . import nodes as n
from .graph.errors import GraphError, brief
from .graph.records import Array
from .graph.stream import Stream
from .layers.boxes import prior_boxes
from .nodes._onnx import open_model
from .nodes._parts import checks as check

_MOVES = {"Cast", "Concat", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_MOVES |= {"QuantizeLinear", "DequantizeLinear"}
_SQUASHES = {"Softmax", "Sigmoid", "QLinearSoftmax", "QLinearSigmoid"}
_CONVOLUTIONS = {"Conv", "QLinearConv"}
_ULTRAFACE_SIZES = {8: (10, 16, 24), 16: (32, 48), 32: (64, 96), 64: (128, 192, 256)}  # by stride


class ImageModel:
    def __init__(
        self, path: check.PathLike | None, width: int | None, height: int | None, usual: int
    ) -> None:
        """A side that neither the model nor the user fixes is `usual`."""
        if path is None:
            raise GraphError("this pipeline needs an ONNX model; give one with --set model=FILE.onnx")
        self._path, model = path, open_model(path)
        self._proto, self.outputs = model.proto, list(model.body.outputs)
        sides = model.inputs[0].sides if len(model.inputs) == 1 else None
        if sides is None or len(sides) != 4:
            taken = " and ".join(map(str, model.inputs)) or "nothing"
            raise GraphError(
                f"the model must take one image, as (1, C, H, W) or (1, H, W, C), but takes {taken}"
            )
        self._dtype, self._channels_last = (
            model.inputs[0].dtype,
            sides[3] in (1, 3) and sides[1] not in (1, 3),
        )
        channels, rows, columns = (sides[3], *sides[1:3]) if self._channels_last else sides[1:]
        self._gray = channels == 1
        self.width = width if width is not None else columns if isinstance(columns, int) else usual
        self.height = height if height is not None else rows if isinstance(rows, int) else usual

    def run(self, frames: Stream, given: dict[str, Any], **usual: Any) -> tuple[dict[str, Stream], Stream]:
        """The outputs and the geometry. `letterbox` gets the `usual` options for those `given` as None."""
        usual["format"] = "gray" if self._gray else "rgb"
        if self._dtype.kind != "f":
            usual |= {"mean": 0, "std": 1}
        elif self._gray:
            usual |= {name: float(np.mean(usual[name])) for name in ("mean", "std")}
        options = usual | {name: value for name, value in given.items() if value is not None}
        tensor, geometry = n.letterbox(frames, width=self.width, height=self.height, **options)
        if self._dtype != np.float32:
            tensor = n.cast(tensor, self._dtype)
        if self._channels_last:
            tensor = n.nn.permute(tensor, (0, 2, 3, 1))
        return dict(n.onnx(self._path, tensor)), geometry

    def _sides(self, output: str) -> list[int]:
        """0 for a side that may vary."""
        [value] = [each for each in self._proto.graph.output if each.name == output][:1]
        return [side.dim_value for side in value.type.tensor_type.shape.dim]

    def _maker(self, output: str) -> str:
        """The last operator that changes the values of an output."""
        makers = {name: each for each in self._proto.graph.node for name in each.output}
        while output in makers and makers[output].op_type in _MOVES:
            output = makers[output].input[0]
        return makers[output].op_type if output in makers else ""

    def gives_probabilities(self, output: str) -> bool:
        return self._maker(output) in _SQUASHES

    def detector_outputs(self, layout: str | None) -> list[str]:
        """SSD's scores and boxes, or YOLO's one output."""
        if layout is None and any(e.op_type in ("TopK", "NonMaxSuppression") for e in self._proto.graph.node):
            raise GraphError(
                "the model picks its own boxes; export it without that last step (NMS or end-to-end)"
            )
        pair = [name for name in self.outputs if len(self._sides(name)) in (0, 3)]
        if layout not in (None, "ssd") or len(pair) != 2:
            return self.outputs[:1]
        return sorted(pair, key=lambda name: (self._sides(name)[-1:] == [4], "box" in name or "loc" in name))

    def probabilities(self, output: str, scores: Stream) -> Stream:
        """An SSD that ends in its convolutions gives logits."""
        if self._maker(output) not in _CONVOLUTIONS:
            return scores
        return n.nn.softmax(scores, axis=-1)

    def priors(self, boxes: str) -> Array | None:
        """None if the model decodes its boxes. Priors are not in its file, so only UltraFace's are known."""
        if self._maker(boxes) not in _CONVOLUTIONS:
            return None
        image = self.width, self.height
        priors = np.concatenate(
            [
                prior_boxes((math.ceil(self.width / stride), math.ceil(self.height / stride)), image, sizes)
                for stride, sizes in _ULTRAFACE_SIZES.items()
            ]
        ).clip(0, 1)
        if self._sides(boxes)[1:2] not in ([], [0], [len(priors)]):
            raise GraphError(
                f"the model's output {brief(boxes)} is offsets from priors that its file does not hold; "
                "give them with --set priors=FILE.npy, as rows of centre x and y, width and height from 0 to 1"
            )
        return priors

    def names(self, labels: check.PathLike | Sequence[str] | None) -> Sequence[str] | None:
        """The user's, or those that Ultralytics leaves in a model."""
        if isinstance(labels, list | tuple):
            return labels
        if labels is not None:
            try:
                return [
                    line.strip()
                    for line in check.file_path(labels).read_text("utf-8-sig").rstrip().splitlines()
                ]
            except (OSError, UnicodeError) as error:
                raise GraphError(
                    f"labels={brief(labels)} cannot be read ({error}); give a list, or a file with a name on each line"
                ) from None
        stated = {each.key: each.value for each in self._proto.metadata_props}
        with suppress(LookupError, MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
            by_class = ast.literal_eval(stated["names"])
            return [str(by_class[number]) for number in range(len(by_class))]
        return None


def load_priors(path: check.PathLike) -> Array:
    try:
        return np.asarray(np.load(check.file_path(path), allow_pickle=False))
    except (EOFError, OSError, ValueError) as error:
        raise GraphError(
            f"priors={brief(path)} cannot be read ({error}); give an array or a .npy file"
        ) from None
