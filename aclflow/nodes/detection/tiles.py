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
    """Cuts an image into overlapping tiles, so that a detector sees small objects at full size.

    Returns `tensor, geometry`. `tensor` is float32 with the shape `(tiles, C, height, width)`, and has the tiles row by
    row. `geometry` is float32 with the shape `(tiles, 8)`, and each of its rows is as described for `letterbox`.

    - `width` and `height` are the size of a tile. The image is not scaled, so `resize` it first to detect at another
      scale.
    - `overlap` is the minimum overlap between neighbouring tiles. A value below 1 is a fraction of a tile, and any
      other value is in pixels. The node uses the fewest tiles that cover the image, up to 1,024.
    - `value` fills the rest of the tile if the image is smaller than a tile. The image is then at the top left.
    - `mean`, `std` and `format` are the same as for `letterbox`.

    `onnx` runs a model on all the tiles, even if the model declares a batch size of 1. Pass `geometry` to `detections`,
    which combines the tiles' boxes in the image's coordinates and reports each object once. An object that is no larger
    than the overlap fits entirely in one tile. The box of a larger object is assembled from the parts that were found.

    Accuracy: each tile equals that slice of the image, before `mean` and `std`.
    """
    cutting = Cutting.checked(width, height, mean, std, value, format)
    size = cutting.width, cutting.height
    tiling, image = Tiling(*size, "corner", overlap=_overlap_in_pixels(overlap, *size)), raw_image(frames)

    def define(picture: Tensor) -> Tensor:
        return cutting.cut(picture, table(tiling.rectangles, picture.spec))

    tensor = compute(define, image, gives=array_of(np.float32), device=device)
    return replace(tensor, _is_tiled=True), geometry_stream(frames, tiling, device, name="tiles")
