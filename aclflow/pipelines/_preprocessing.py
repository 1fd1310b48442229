"""Reads the preprocessing that a model states, in its metadata or in the files that come with it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from ..graph.errors import brief
from ..graph.records import Array
from ..nodes.detection.fitting import ProportionalFit
from ..nodes.detection.model_files import ModelFiles

if TYPE_CHECKING:
    from ..importer.metadata import Metadata

_SCALING = ("mean", "std")
_PIXEL_FORMATS = {"rgb8": "rgb", "bgr8": "bgr", "gray8": "gray"}
_PIXEL_RANGES = {
    "nominalrange_0_255": (0, 1),
    "normalized_0_1": (0, 255),
    "normalized_1_1": (127.5, 127.5),
    "nominalrange_16_235": (-16 * 255 / 219, 255 / 219),
}
# By Pillow's numbers and timm's names. Bicubic is the nearest to the other filters.
_PILLOW_FILTERS = dict.fromkeys(("0", "2", "4", "5", "nearest", "bilinear", "box", "hamming"), "bilinear")
# The switches of a Hugging Face image processor that are followed here, or that do not change the pixels.
_KNOWN_SWITCHES = {
    "do_resize",
    "do_center_crop",
    "do_rescale",
    "do_normalize",
    "do_flip_channel_order",
    "do_pad",
}
_KNOWN_SWITCHES |= {"do_convert_rgb", "do_convert_annotations", "do_reduce_labels"}


@dataclass(frozen=True)
class Unsupported:
    """A marker for a setting whose stated value aclflow cannot apply. `what` describes that value."""

    what: str


@dataclass
class StatedPreprocessing:
    """The preprocessing that one source, such as a model's metadata or a configuration file, specifies.

    `settings` may hold `mean`, `std`, `format`, `fit`, `antialias`, `width` and `height`, as `letterbox` takes them.
    `kept` is the fraction of the fitted image's width and height that a centre crop then keeps, and `padding` is
    the value of the bars. If the input takes the image's proportions, `proportional` says how.
    """

    source: str
    settings: dict[str, Any] = field(default_factory=dict)
    kept: tuple[float, float] = (1, 1)
    padding: int = 114
    proportional: ProportionalFit | None = None

    def refuse(self, what: str, *names: str) -> None:
        """Marks the named settings as unsupported, for the reason `what`."""
        self.settings |= dict.fromkeys(names, Unsupported(what))


def stated_preprocessing(
    metadata: Metadata, files: ModelFiles, *, classifies: bool
) -> Iterator[StatedPreprocessing]:
    """Yields what each source states, the most trusted first: a file beside a model may be another model's."""
    yield _from_image_metadata(metadata)
    yield _from_ultralytics(metadata, classifies)
    if metadata.rfdetr:
        yield _from_rfdetr(metadata.rfdetr)
    if files.preprocessor:
        yield _from_image_processor(files.preprocessor, repr(str(files.preprocessor_path)))
    elif isinstance(config := files.config.get("pretrained_cfg"), dict):
        yield _from_timm(config, repr(str(files.config_path)))


def _from_image_metadata(metadata: Metadata) -> StatedPreprocessing:
    stated = StatedPreprocessing("the model's image metadata")
    if pixels := metadata.text("image.bitmappixelformat"):
        unknown = Unsupported(f"the pixel format {brief(pixels)}")
        stated.settings["format"] = _PIXEL_FORMATS.get(pixels.lower(), unknown)
    if (levels := metadata.text("image.nominalpixelrange")).lower() in _PIXEL_RANGES:
        stated.settings |= zip(_SCALING, _PIXEL_RANGES[levels.lower()], strict=True)
    elif levels:
        stated.refuse(f"the pixel range {brief(levels)}", *_SCALING)
    if (gamma := metadata.text("image.colorspacegamma")).lower() not in ("", "srgb"):
        stated.refuse(f"the gamma {brief(gamma)}", *_SCALING)
    return stated


def _from_ultralytics(metadata: Metadata, classifies: bool) -> StatedPreprocessing:
    """Returns Ultralytics' preprocessing. Its metadata does not state it, but it is the same for each task."""
    stated = StatedPreprocessing("the model's Ultralytics metadata")
    is_yolov5_detector = not classifies and metadata.text("stride") and metadata.names
    if metadata.task or is_yolov5_detector:
        stated.settings = {"mean": 0, "std": 255, "format": "rgb", "fit": "crop" if classifies else "pad"}
        stated.settings["antialias"] = classifies
        if "rtdetr" in (metadata.text("head") + metadata.text("description")).lower().replace("-", ""):
            stated.settings["fit"] = "stretch"
    match metadata.value("imgsz"):
        case [int(height), int(width)] | (int(height) as width):
            stated.settings |= {"width": width, "height": height}
            if classifies and metadata.task and width != height:
                stated.settings["fit"] = "stretch"
    return stated


def _from_rfdetr(config: Mapping[str, Any]) -> StatedPreprocessing:
    settings = {"format": "rgb", "fit": "stretch", "antialias": bool(config.get("resize_antialias"))}
    stated = StatedPreprocessing("the model's RF-DETR metadata", settings)
    _set_scaling(stated, 1 / 255, config.get("means"), config.get("stds"))
    return stated


def _numbers(value: object) -> Array | None:
    """Returns one finite number or three as an array, and None for anything else."""
    values = value if isinstance(value, list) else [value]
    valid = len(values) in (1, 3) and all(isinstance(v, int | float) and abs(v) < 1e30 for v in values)
    return np.array(values, float) if valid else None


def _set_scaling(
    stated: StatedPreprocessing, factor: object, mean: object, std: object, offset: float = 0
) -> None:
    """Sets `mean` and `std` for a model that takes `(pixel * factor - offset - mean) / std`."""
    factors, means, spreads = _numbers(factor), _numbers(mean), _numbers(std)
    if factors is None or means is None or spreads is None or not (factors * spreads).all():
        stated.refuse(f"the scale {brief(factor)}, mean {brief(mean)} and deviation {brief(std)}", *_SCALING)
        return
    for name, values in (("mean", (means + offset) / factors), ("std", spreads / factors)):
        stated.settings[name] = float(values[0]) if len(set(values)) == 1 else tuple(values.tolist())


def _from_image_processor(config: Mapping[str, Any], source: str) -> StatedPreprocessing:
    config = {key: value for key, value in config.items() if value is not None}
    stated = StatedPreprocessing(source, padding=0)
    factor = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1
    offset = 1 if config.get("rescale_offset") and config.get("do_rescale", True) else 0
    if config.get("do_normalize", "image_mean" in config or "image_std" in config):
        std = config.get("image_std")
        if config.get("include_top") and (spreads := _numbers(std)) is not None:
            std = (spreads**2).tolist()  # EfficientNet's processor divides twice
        _set_scaling(stated, factor, config.get("image_mean"), std, offset)
    elif config.keys() & {"do_normalize", "do_rescale", "rescale_factor", "do_flip_channel_order"}:
        _set_scaling(stated, factor, 0, 1, offset)
    if stated.settings:
        flips = config.get("do_flip_channel_order")
        stated.settings["format"] = "bgr" if flips else "rgb"
        for name in _SCALING if flips else ():  # the channels are flipped after they are normalised
            if isinstance(stated.settings[name], tuple):
                stated.settings[name] = stated.settings[name][::-1]
    _set_resizing(stated, config)
    if "fit" in stated.settings:
        stated.settings["antialias"] = _PILLOW_FILTERS.get(str(config.get("resample", 2)), "bicubic")
    if unknown := [
        key for key, on in config.items() if key.startswith("do_") and on and key not in _KNOWN_SWITCHES
    ]:
        stated.refuse(f"the step {brief(unknown[0])}", *_SCALING, "fit")
    return stated


def _sides(size: object) -> tuple[int, int] | None:
    """Returns the width and height that an image processor's size gives, if it gives both."""
    match size:
        case (
            {"width": int(width), "height": int(height)} | [int(height), int(width)] | (int(height) as width)
        ):
            return (width, height) if min(width, height) > 0 else None
    return None


def _set_resizing(stated: StatedPreprocessing, config: Mapping[str, Any]) -> None:
    size = config.get("size") if config.get("do_resize", True) else None
    if size is None:
        return
    if isinstance(size, dict):
        size = {key: value for key, value in size.items() if value is not None}
    crop = _sides(config.get("crop_size")) if config.get("do_center_crop", "crop_size" in config) else None
    share = config.get("crop_pct")
    processor = str(config.get("image_processor_type") or config.get("feature_extractor_type"))
    # In older files a lone number is a square for some processors, and the shorter side for the others.
    is_square = processor.startswith(("Beit", "DeiT")) or not (crop or share or "max_size" in config)
    if isinstance(size, int) and not is_square:
        size = {"shortest_edge": size, "longest_edge": config.get("max_size")}

    def fit(method: str, sides: tuple[int, int], kept: tuple[float, float] = (1, 1)) -> None:
        stated.settings |= {"fit": method, "width": sides[0], "height": sides[1]}
        stated.kept = kept
        if max(kept) > 1:
            stated.refuse("a crop that is larger than the resized image", "fit")

    match size:
        case _ if (sides := _sides(size)) and not config.get("keep_aspect_ratio") and not share:
            fit("stretch", crop or sides, (crop[0] / sides[0], crop[1] / sides[1]) if crop else (1, 1))
        case {"shortest_edge": int(side)} if side >= 384 and processor.startswith("ConvNext"):
            fit("stretch", (side, side))
        case {"shortest_edge": int(side)} if isinstance(share, int | float) and 0.1 < share <= 1:
            fit("crop", crop or (side, side), (share, share))
        case {"shortest_edge": int(side)} if crop and side > 0:
            fit("crop", crop, (crop[0] / side, crop[1] / side))
        case {"shortest_edge": int(shorter), "longest_edge": int(longer)} if 0 < shorter <= longer:
            stated.settings["fit"] = "stretch"  # for a model whose input has a fixed size
            step = 16 if processor.startswith("Yolos") else 1
            stated.proportional = ProportionalFit(longer, shorter, "stretch", step=step)
        case {"max_width": int(width), "max_height": int(height)} | {
            "longest_edge": int(width) as height
        } if "shortest_edge" not in size:
            fit("pad", _sides(config.get("pad_size")) or (width, height))
        case _:
            stated.refuse(f"the size {brief(size)}, which gives no input of one fixed shape", "fit")


def _from_timm(config: Mapping[str, Any], source: str) -> StatedPreprocessing:
    stated = StatedPreprocessing(source, {"format": "rgb"})
    _set_scaling(stated, 1 / 255, config.get("mean"), config.get("std"))
    share, mode = config.get("crop_pct") or 0.875, config.get("crop_mode") or "center"
    if mode in ("center", "squash") and isinstance(share, int | float) and 0.1 < share <= 1:
        stated.settings["fit"], stated.kept = "crop" if mode == "center" else "stretch", (share, share)
    else:
        stated.refuse(f"the crop {brief(mode)} of {brief(share)}", "fit")
    stated.settings["antialias"] = _PILLOW_FILTERS.get(str(config.get("interpolation")), "bicubic")
    match config.get("input_size"):
        case [_, int(height), int(width)]:
            stated.settings |= {"width": width, "height": height}
    return stated
