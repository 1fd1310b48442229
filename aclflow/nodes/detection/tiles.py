"""The node that cuts a frame into overlapping tiles, as a batch for a detector."""

from __future__ import annotations

from dataclasses import replace
from numbers import Real

import numpy as np

from ...graph.errors import GraphError, brief
from ...graph.stream import Stream
from ...ir.settings import table
from ...ir.tensor import Tensor
from ..build.checks import Numbers
from ..build.construction import array_of, compute, node
from ..build.operands import raw_image
from ._tiling import Tiling
from .crops import Cutting
from .fitting import geometry_stream


def _overlap_in_pixels(overlap: object, width: int, height: int) -> tuple[int, int]:
    if isinstance(overlap, Real) and not isinstance(overlap, bool):
        if 0 <= (amount := float(overlap)) < 1:
            return int(amount * width), int(amount * height)
        if amount.is_integer() and 1 <= amount < min(width, height):
            return int(amount), int(amount)
    raise GraphError(
        f"overlap={brief(overlap)} is not valid; use a fraction of a tile, from 0 up to 1, "
        f"or a whole number of pixels below {min(width, height)}"
    )


@node
def tiles(
    frames: Stream,
    *,
    width: int,
    height: int,
    overlap: float = 0.2,
    mean: Numbers = 0,
    std: Numbers = 1,
    value: Numbers = 114,
    format: str = "rgb",
    device: str | None = None,
) -> tuple[Stream, Stream]:
    """Cuts an image into tiles, so that a detector sees small objects at their full size. Gives `tensor, geometry`.

    `tensor` is float32 `(tiles, C, height, width)`, row by row, and is not scaled. The tiles are the fewest that
    cover the image and share at least `overlap` with their neighbours, up to 1,024. An `overlap` below 1 is a fraction
    of a tile, and any other is in pixels. An image that is smaller than a tile lies at its top left, and the rest is
    `value`. `mean`, `std` and `format` are as in `letterbox`. To detect at another scale, `resize` the image first.

    `onnx` runs a model on all the tiles, even one that declares a batch of 1. Given `geometry`, `detections` joins
    their boxes in the image's coordinates. An object that several tiles see is reported once. If it is no larger than
    the overlap, one tile has all of it; otherwise its box is put together from the parts that were found.

    `geometry` is float32 `(tiles, 8)`, and each row is as in `letterbox`.

    Accuracy: each tile equals that slice of the image, before `mean` and `std`.
    """
    cutting = Cutting.checked(width, height, mean, std, value, format)
    size = cutting.width, cutting.height
    tiling, image = Tiling(*size, "corner", overlap=_overlap_in_pixels(overlap, *size)), raw_image(frames)

    def define(picture: Tensor) -> Tensor:
        return cutting.cut(picture, table(tiling.rectangles, picture.spec))

    tensor = compute(define, image, gives=array_of(np.float32), device=device)
    return replace(tensor, _is_tiled=True), geometry_stream(frames, tiling, device, name="tiles")
