"""The `mask=` argument, which restricts a node to the pixels where a second image is not zero."""

from __future__ import annotations

import numpy as np

from ...graph.errors import GraphError
from ...graph.records import Array
from ...ir.expr import where
from ...ir.tensor import Tensor, per_channel
from . import checks as check
from .construction import StreamOperand
from .operands import ANY, gray


def mask_operand(mask: object) -> StreamOperand | None:
    """Returns the operand for an optional mask, which is an image of one channel and of any type."""
    return None if mask is None else gray(check.stream(mask, "mask"), ANY)


def check_mask_size(mask: Tensor, picture: Tensor) -> None:
    if mask.planes[0].domain != picture.planes[0].domain:
        raise GraphError(
            f"the mask is {mask.spec} and the image is {picture.spec}; give them one size with n.resize"
        )


def nonzero_bytes(source: Tensor) -> Tensor:
    """Returns a uint8 tensor that is zero exactly where `source` is zero."""
    if source.spec.element == np.uint8:
        return source
    return per_channel(source, lambda channel: where(channel.here, 1, 0), source.spec.typed(np.uint8))


def masked_inputs(pixels: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
    """Returns the inputs of a masked routine: `pixels`, and `mask` as uint8 if there is one."""
    if mask is None:
        return {"pixels": pixels}
    check_mask_size(mask, pixels)
    return {"pixels": pixels, "mask": nonzero_bytes(mask)}


def masked_pixels(pixels: Array, mask: Array | None) -> Array:
    """Returns the pixels that `mask` selects, or all of them, with a row of channels for each."""
    rows = pixels.reshape(pixels.shape[0] * pixels.shape[1], -1)
    return rows if mask is None else rows[mask.ravel() != 0]
