"""Runs an ONNX model that takes one image, with the preprocessing that it needs."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from .. import nodes as n
from ..graph.errors import GraphError, printable
from ..graph.records import Array
from ..graph.stream import Stream
from ..ir.network import Shape, Symbol
from ..nodes.build import checks as check
from ..nodes.detection.crops import model_crops
from ..nodes.detection.fitting import LetterboxFit, ProportionalFit, filter_named
from ..nodes.detection.letterbox import model_input
from ..nodes.detection.model import Model, open_model
from ..nodes.detection.model_files import ModelFiles
from ..nodes.detection.onnx import Provider
from ._class_names import class_names
from ._preprocessing import StatedPreprocessing, Unsupported, stated_preprocessing

if TYPE_CHECKING:
    from ..importer.signature import TensorDeclaration

ModelSource: TypeAlias = check.PathLike | Model | None
Providers: TypeAlias = Provider | Sequence[Provider] | None

_log = logging.getLogger("aclflow")
_WHOLE_IMAGE_TASKS = ("classify", "embed")  # their results have no place, so the image may be cropped
_EXAMPLES = {
    "detect": "hf://facebook/detr-resnet-50",
    "count": "hf://facebook/detr-resnet-50, or count whatever moves with --set model=motion",
    "classify": "hf://google/vit-base-patch16-224",
    "embed": "hf://facebook/dinov2-small",
}
_MASK, _TARGET_SIZE = "pixel_mask", "orig_target_sizes"
_MASK_SIDE = 64  # the model resizes its mask, so any size will do where it leaves that open


class ImageModel:
    """An ONNX model for the pipeline that `task` names.

    Each preprocessing setting is the first of these: the value in `given`, unless that is None; what the model's
    input or metadata or the files beside it state; and an assumption, which `run` logs as a warning.
    """

    def __init__(
        self,
        path: ModelSource,
        task: str,
        given: Mapping[str, Any],
        *,
        float16: bool,
        providers: Providers = None,
    ) -> None:
        if path is None:
            hub = f", or fetch one with --set model={_EXAMPLES[task]}" if task in _EXAMPLES else ""
            raise GraphError(f"this pipeline needs an ONNX model; give one with --set model=FILE.onnx{hub}")
        self.model, self._task = open_model(path), task
        self.files, self._float16, self._providers = ModelFiles(self.model.path), float16, providers
        self._given = {name: value for name, value in given.items() if value is not None}
        self._assumed: dict[str, Any] = {}

    @property
    def _image(self) -> TensorDeclaration:
        """The input that takes the image. The others are those that `_constant` supplies."""
        inputs = self.model.inputs
        images = [each for each in inputs if each.name not in (_MASK, _TARGET_SIZE)]
        if len(images) != 1 or len(images[0].sides or ()) != 4:
            taken = " and ".join(map(str, inputs)) or "nothing"
            raise GraphError(
                f"the model must take one image, as (1, C, H, W) or (1, H, W, C), but takes {taken}; "
                "export it with only that input, or run it with n.onnx"
            )
        return images[0]

    def _constant(self, declared: TensorDeclaration) -> Array:
        """Returns the mask that says that a DETR's input has no padding, or the size that its boxes are scaled to."""
        if declared.name == _TARGET_SIZE:
            return np.array([self.size], declared.dtype)
        sides = (declared.sides or ("batch", "height", "width"))[1:]
        return np.ones(
            (1, *(_MASK_SIDE if isinstance(side, str) else side for side in sides)), declared.dtype
        )

    def _input(self) -> tuple[dict[str, int | str], bool]:
        """Returns the input's sides by name, and whether its channels come last."""
        sides = self._image.sides or ()
        channels_last = sides[3] in (1, 3) and sides[1] not in (1, 3)
        order = ("height", "width", "channels") if channels_last else ("channels", "height", "width")
        return dict(zip(order, sides[1:], strict=True)), channels_last

    def _stated(self, name: str) -> StatedPreprocessing | None:
        """Returns the most trusted source that states a setting, unless the user has given that setting."""
        if name in self._given:
            return None
        stated = stated_preprocessing(
            self.model.metadata, self.files, classifies=self._task in _WHOLE_IMAGE_TASKS
        )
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

    @property
    def _proportional(self) -> ProportionalFit | None:
        """The stated rule by which the input takes each image's proportions, if the model and the user allow it."""
        sides, stated = self._input()[0], self._stated("fit")
        is_open = all(
            isinstance(sides[name], str) and name not in self._given for name in ("width", "height")
        )
        is_told_size = any(each.name == _TARGET_SIZE for each in self.model.inputs)
        return stated.proportional if stated and is_open and not is_told_size else None

    def _side(self, name: str) -> int:
        fixed = self._input()[0][name]
        if name in self._given or isinstance(fixed, str):
            return check.fixed(name, self._setting(name, 224 if self._task in _WHOLE_IMAGE_TASKS else 640))
        return fixed

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the model's input; for a square image, if they depend on the image."""
        if (rule := self._proportional) is not None:
            return rule.height, rule.height
        return self._side("width"), self._side("height")

    def output_shapes(self) -> dict[str, Shape]:
        """Returns the shape of each output, by name, for one image."""
        (sides, channels_last), (width, height) = self._input(), self.size
        channels = 1 if sides["channels"] == 1 else 3
        shape = (1, height, width, channels) if channels_last else (1, channels, height, width)
        model, image = open_model(self.model), self._image
        model.fix({k: self._constant(each) for k, each in enumerate(model.inputs) if each.name != image.name})
        return model.output_shapes(Symbol(shape, image.dtype))

    def names(
        self,
        labels: check.PathLike | Sequence[str] | None,
        classes: int | None,
        *,
        has_background: bool = False,
    ) -> list[str] | None:
        """Returns a name for each class, from `labels` or else from the model, or None if there are none."""
        stored = self.model.metadata.names
        if classes and isinstance(numbered := self.model.metadata.rfdetr.get("class_id_to_name"), dict):
            stored = [str(numbered.get(str(number), number)) for number in range(classes)]
        return class_names(labels, stored, self.files, classes, has_background=has_background)

    def _colours(self, usual: Mapping[str, Any]) -> dict[str, Any]:
        """Returns `format`, `mean` and `std`."""
        gray, dtype = self._input()[0]["channels"] == 1, self._image.dtype
        format = (
            self._given.get("format", "gray") if gray else self._setting("format", usual.get("format", "rgb"))
        )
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
        size, options = self.size, self._colours(usual)
        filtering, stated = self._stated("antialias"), self._stated("fit")
        antialias = filtering.settings["antialias"] if filtering else self._given.get("antialias")
        fitting = LetterboxFit.checked(*size, self._setting("fit", usual["fit"]), antialias)
        if (rule := self._proportional) is not None:
            fitting = replace(rule, antialias=filter_named(antialias))
        elif stated is not None and stated.kept != (1, 1):
            if self._task not in _WHOLE_IMAGE_TASKS:
                raise _cannot_follow(
                    stated, "a centre crop, which would hide the edges from a detector", "fit="
                )
            fitting = replace(fitting, kept=stated.kept)
        padding = 114 if stated is None else stated.padding
        return model_input(frames, fitting, value=padding, of_bytes="std" not in self._given, **options)

    def run(self, frames: Stream, usual: Mapping[str, Any]) -> tuple[dict[str, Stream], Stream]:
        """Returns the model's outputs by name, and the geometry.

        `usual` has the `mean`, `std` and `fit` to assume where nothing states them, and the `format` if not `rgb`.
        """
        tensor, geometry = self._fitted(frames, usual)
        return self._outputs(tensor), geometry

    def run_on_boxes(self, frames: Stream, boxes: Stream, usual: Mapping[str, Any]) -> dict[str, Stream]:
        """Returns the model's outputs by name, with a row for each of `boxes`, which is stretched to the input."""
        size, options = self.size, self._colours(usual)
        return self._outputs(model_crops(frames, boxes, size, of_bytes="std" not in self._given, **options))

    def _outputs(self, tensor: Stream) -> dict[str, Stream]:
        image = self._image
        if image.dtype != np.float32:
            tensor = n.nn.cast(tensor, image.dtype) if tensor._padded else n.cast(tensor, image.dtype)
        if self._input()[1]:
            tensor = n.nn.permute(tensor, (0, 2, 3, 1))
        inputs = [tensor if each.name == image.name else self._constant(each) for each in self.model.inputs]
        outputs = dict(n.onnx(self.model, *inputs, float16=self._float16, providers=self._providers))
        if self._assumed:
            _log.warning(
                "%s does not state all of its preprocessing, so %s assumes %s; set any that differ from its training",
                printable(self.model.path.name),
                self._task,
                ", ".join(f"{name}={value}" for name, value in self._assumed.items()),
            )
        return outputs


def _cannot_follow(stated: StatedPreprocessing, what: str, settings: str) -> GraphError:
    return GraphError(
        f"{stated.source} asks for preprocessing that aclflow cannot follow: {what}. "
        f"Give {settings} to use other preprocessing, or prepare the input yourself and run the model with n.onnx"
    )
