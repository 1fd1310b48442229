"""Runs an ONNX model that takes one image, with the preprocessing that it needs."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .. import nodes as n
from ..graph.errors import GraphError, printable
from ..graph.stream import Stream
from ..ir.network import Shape, Symbol
from ..nodes.build import checks as check
from ..nodes.detection.letterbox import letterbox_bytes
from ..nodes.detection.onnx import open_model
from ._class_names import class_names
from ._model_files import ModelFiles
from ._preprocessing import StatedPreprocessing, Unsupported, stated_preprocessing

_log = logging.getLogger("aclflow")
_USUAL_SIDES = {"detect": 640, "classify": 224}


class ImageModel:
    """An ONNX model for the `detect` or the `classify` pipeline, which `task` names.

    Each preprocessing setting is the first of these: the value in `given`, unless that is None; what the model's
    input or metadata or the files beside it state; and an assumption, which `run` logs as a warning.
    """

    def __init__(
        self, path: check.PathLike | None, task: str, given: Mapping[str, Any], *, float16: bool
    ) -> None:
        if path is None:
            raise GraphError("this pipeline needs an ONNX model; give one with --set model=FILE.onnx")
        self.model, self._path, self._task = open_model(path), check.file_path(path), task
        self._files, self._float16 = ModelFiles(self._path), float16
        self._given = {name: value for name, value in given.items() if value is not None}
        self._assumed: dict[str, Any] = {}

    def _input(self) -> tuple[dict[str, int | str], bool]:
        """Returns the input's sides by name, and whether its channels come last."""
        inputs = self.model.inputs
        sides = inputs[0].sides if len(inputs) == 1 else None
        if sides is None or len(sides) != 4:
            taken = " and ".join(map(str, inputs)) or "nothing"
            raise GraphError(
                f"the model must take one image, as (1, C, H, W) or (1, H, W, C), but takes {taken}; "
                "export it with only that input, or run it with n.onnx"
            )
        channels_last = sides[3] in (1, 3) and sides[1] not in (1, 3)
        order = ("height", "width", "channels") if channels_last else ("channels", "height", "width")
        return dict(zip(order, sides[1:], strict=True)), channels_last

    def _stated(self, name: str) -> StatedPreprocessing | None:
        """Returns the most trusted source that states a setting, unless the user has given that setting."""
        if name in self._given:
            return None
        stated = stated_preprocessing(self.model.metadata, self._files, classifies=self._task == "classify")
        return next((each for each in stated if name in each.settings), None)

    def _setting(self, name: str, usual: Any) -> Any:
        if name in self._given:
            return self._given[name]
        if (stated := self._stated(name)) is None:
            return self._assumed.setdefault(name, usual)
        if isinstance(value := stated.settings[name], Unsupported):
            names = [f"{other}=" for other, each in stated.settings.items() if each == value]
            raise _cannot_follow(stated, value.what, " and ".join(names))
        return value

    def _side(self, name: str) -> int:
        fixed = self._input()[0][name]
        if name in self._given or isinstance(fixed, str):
            return check.fixed(name, self._setting(name, _USUAL_SIDES[self._task]))
        return fixed

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the model's input."""
        return self._side("width"), self._side("height")

    def output_shapes(self) -> dict[str, Shape]:
        """Returns the shape of each output, by name, for one image."""
        (sides, channels_last), (width, height) = self._input(), self.size
        channels = 1 if sides["channels"] == 1 else 3
        shape = (1, height, width, channels) if channels_last else (1, channels, height, width)
        return self.model.output_shapes(Symbol(shape, self.model.inputs[0].dtype))

    def names(
        self, labels: check.PathLike | Sequence[str] | None, classes: int, *, has_background: bool = False
    ) -> list[str] | None:
        """Returns a name for each class, from `labels` or else from the model, or None if there are none."""
        stored = self.model.metadata.names
        return class_names(labels, stored, self._files, classes, has_background=has_background)

    def _colours(self, usual: Mapping[str, Any]) -> dict[str, Any]:
        """Returns `format`, `mean` and `std`."""
        gray, dtype = self._input()[0]["channels"] == 1, self.model.inputs[0].dtype
        format = self._given.get("format", "gray") if gray else self._setting("format", "rgb")
        if format == "gray" and not gray and (stated := self._stated("format")):
            raise _cannot_follow(stated, "gray pixels for an input of three channels", "format=")
        options = {"format": format}
        if dtype == np.int8 and not self._given.keys() >= {"mean", "std"}:
            raise GraphError(
                "the model takes int8, which cannot hold pixels from 0 to 255; give mean= and std="
            )
        for name, unscaled in (("mean", 0), ("std", 1)):
            if dtype.kind != "f":  # a model that takes integers scales the pixels itself
                options[name] = self._given.get(name, unscaled)
                continue
            options[name] = self._setting(
                name, round(float(np.mean(usual[name])), 3) if gray else usual[name]
            )
            if gray and isinstance(options[name], tuple) and (stated := self._stated(name)):
                raise _cannot_follow(
                    stated, f"a {name} for three channels, where the input has one", f"{name}="
                )
        return options

    def _fitted(self, frames: Stream, usual: Mapping[str, Any]) -> tuple[Stream, Stream]:
        """Returns the model's input as float32 in NCHW order, and the geometry."""
        (width, height), options = self.size, self._colours(usual)
        options["fit"] = self._setting("fit", usual["fit"])
        letterbox: Callable[..., tuple[Stream, Stream]] = (
            n.letterbox if "std" in self._given else letterbox_bytes
        )
        if (stated := self._stated("fit")) is None:
            return letterbox(frames, width=width, height=height, **options)
        if stated.kept == (1, 1):
            return letterbox(frames, width=width, height=height, value=stated.padding, **options)
        if self._task == "detect":
            raise _cannot_follow(stated, "a centre crop, which would hide the edges from a detector", "fit=")
        across, down = int(width / stated.kept[0] + 1e-6), int(height / stated.kept[1] + 1e-6)
        tensor, geometry = letterbox(frames, width=across, height=down, **options)
        centre = n.crop(tensor, x=(across - width) // 2, y=(down - height) // 2, width=width, height=height)
        return centre, geometry

    def run(self, frames: Stream, usual: Mapping[str, Any]) -> tuple[dict[str, Stream], Stream]:
        """Returns the model's outputs by name, and the geometry.

        `usual` has the `mean`, `std` and `fit` to assume where nothing states them.
        """
        tensor, geometry = self._fitted(frames, usual)
        if (dtype := self.model.inputs[0].dtype) != np.float32:
            tensor = n.cast(tensor, dtype)
        if self._input()[1]:
            tensor = n.nn.permute(tensor, (0, 2, 3, 1))
        outputs = dict(n.onnx(self._path, tensor, float16=self._float16))
        if self._assumed:
            _log.warning(
                "%s does not state all of its preprocessing, so %s assumes %s; set any that differ from its training",
                printable(self._path.name),
                self._task,
                ", ".join(f"{name}={value}" for name, value in self._assumed.items()),
            )
        return outputs, geometry


def _cannot_follow(stated: StatedPreprocessing, what: str, settings: str) -> GraphError:
    return GraphError(
        f"{stated.source} asks for preprocessing that aclflow cannot follow: {what}. "
        f"Give {settings} to use other preprocessing, or prepare the input yourself and run the model with n.onnx"
    )
