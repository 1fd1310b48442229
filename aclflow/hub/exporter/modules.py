"""Builds a PyTorch module from a folder, with transformers or timm, and finds the sizes of its input."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

import timm
import torch
import transformers
from PIL import Image
from transformers.models.auto import modeling_auto

from ...graph.errors import brief
from . import Refused

_MAX_SIDE = 4096
_FEATURES = ("last_hidden_state", "pooler_output")
_HEADS_TO_LEAVE_OUT = ("ForPreTraining", "ForMaskedImageModeling", "Backbone")
# For each task: the models that transformers has for it, and the outputs that are kept.
_TASKS = (
    (modeling_auto.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES, ("logits", "pred_boxes")),
    (modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES, ("logits",)),
    (modeling_auto.MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES, ("logits",)),
    (modeling_auto.MODEL_FOR_DEPTH_ESTIMATION_MAPPING_NAMES, ("predicted_depth",)),
    (modeling_auto.MODEL_MAPPING_NAMES, _FEATURES),
)
_SUPPORTED = (
    "aclflow exports image models for object detection, classification, semantic segmentation, depth "
    "estimation and embeddings"
)


class Size(NamedTuple):
    height: int
    width: int


class Wrapper(torch.nn.Module):  # type: ignore[misc]
    """A module that takes only `pixel_values`, and returns those of the named outputs that the model has."""

    def __init__(self, model: Any, names: tuple[str, ...]) -> None:
        super().__init__()
        self.model, self.names = model, names
        self.eval().requires_grad_(False)

    def forward(self, pixel_values: torch.Tensor) -> dict[str, torch.Tensor]:
        result = self.model(pixel_values)
        if isinstance(result, torch.Tensor):
            return {self.names[0]: result}
        return {name: result[name] for name in self.names if name in result}


def _config(folder: Path) -> dict[str, Any]:
    config: dict[str, Any] = json.loads((folder / "config.json").read_bytes())
    return config


def _is_timm(config: dict[str, Any]) -> bool:
    return "architecture" in config and config.get("model_type") in (None, "timm_wrapper")


def check(folder: Path) -> None:
    """Raises `Refused` unless the configuration is that of a model which can be exported. It needs no weights."""
    if not _is_timm(config := _config(folder)):
        _model_class(config)
    elif not timm.is_model(name := str(config["architecture"])):
        raise Refused(f"timm {timm.__version__} has no architecture {brief(name)}")


def load(folder: Path) -> tuple[Wrapper, int, list[Size]]:
    """Returns the module, the number of its input's channels, and either its one size or examples of several."""
    check(folder)
    if _is_timm(config := _config(folder)):
        return _from_timm(folder)
    module = _from_transformers(folder, config)
    return module, getattr(module.model.config, "num_channels", 3), _sizes(folder, module.model.config)


def _from_timm(folder: Path) -> tuple[Wrapper, int, list[Size]]:
    model = timm.create_model(f"local-dir:{folder}", pretrained=True, exportable=True)
    channels, *size = model.pretrained_cfg["input_size"]
    _check_sides(size)
    return Wrapper(model, ("logits" if model.num_classes else "pooler_output",)), channels, [Size(*size)]


def _model_class(config: dict[str, Any]) -> tuple[Any, tuple[str, ...]]:
    """Returns the class of transformers that a configuration names, and the outputs to keep."""
    kind = str(config.get("model_type"))
    if kind not in transformers.CONFIG_MAPPING:
        raise Refused(f"transformers {transformers.__version__} has no model of the type {brief(kind)}")
    stated = str((config.get("architectures") or [""])[0])
    wants_features = not stated or stated.endswith(_HEADS_TO_LEAVE_OUT)
    for classes, outputs in _TASKS:
        names = classes.get(kind, ())
        for name in [names] if isinstance(names, str) else names:
            is_meant = name.lower() == stated.lower() or (wants_features and outputs == _FEATURES)
            if is_meant and (model_class := getattr(transformers, name)).main_input_name == "pixel_values":
                return model_class, outputs
    raise Refused(f"it is a {brief(stated or kind)}, and {_SUPPORTED}")


def _from_transformers(folder: Path, stated: dict[str, Any]) -> Wrapper:
    model_class, outputs = _model_class(stated)
    if stated.get("quantization_config"):
        raise Refused("its weights are quantised for PyTorch; use the repository that it was made from")
    if (
        stated.get("use_timm_backbone")
        and stated.get("backbone_kwargs")
        and not stated.get("backbone_config")
    ):
        # Otherwise transformers asks the hub whether the backbone's name is that of a repository.
        backbone = {"model_type": "timm_backbone", "backbone": stated.pop("backbone", "resnet50")}
        stated["backbone_config"] = backbone | stated.pop("backbone_kwargs")
    config = transformers.CONFIG_MAPPING[stated["model_type"]].from_dict(
        stated | {"disable_custom_kernels": True, "return_dict": True}
    )
    model, report = model_class.from_pretrained(
        folder,
        config=config,
        use_safetensors=True,
        trust_remote_code=False,
        use_kernels=False,
        local_files_only=True,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
    )
    # transformers fills missing weights with random numbers.
    missing = sorted(
        key for key in report["missing_keys"] if not key.endswith(("mask_token", "num_batches_tracked"))
    )
    if missing and all(key.startswith("pooler.") for key in missing):
        outputs = outputs[:1]
    elif missing:
        raise Refused(
            f"its checkpoint lacks {len(missing)} of the model's weights, such as {brief(missing[0])}"
        )
    return Wrapper(model, outputs)


def _check_sides(sides: Any) -> None:
    sides = (
        sides.values() if isinstance(sides, dict) else sides if isinstance(sides, list | tuple) else [sides]
    )
    if any(isinstance(side, int | float) and side > _MAX_SIDE for side in sides):
        raise Refused(f"its input is too large; a side may have {_MAX_SIDE} pixels")


def _sizes(folder: Path, config: Any) -> list[Size]:
    """Returns the distinct sizes that the image processor makes of a wide picture and of a tall one."""
    if not any(folder.glob("*processor_config.json")):
        side = getattr(config, "image_size", None)
        if not side:
            raise Refused("it has no preprocessor_config.json, so the size of its input is unknown")
        _check_sides(side)
        return [Size(side, side) if isinstance(side, int) else Size(*side)]
    processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    for name in ("size", "crop_size", "pad_size"):
        _check_sides(processor.to_dict().get(name))
    pictures = (Image.new("RGB", size) for size in ((640, 480), (320, 800)))
    shapes = (processor(images=each, return_tensors="pt")["pixel_values"].shape for each in pictures)
    return list(dict.fromkeys(Size(*shape[-2:]) for shape in shapes))
