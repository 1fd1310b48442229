"""Prior (anchor) boxes, and the layer that decodes a network's offsets from them into boxes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..compiler.dialect import kernel_source
from ..compiler.network.work import each_element
from ..graph.errors import GraphError
from ..graph.records import Array, DType
from ..ir.network import Layer, Shape, Symbol, Work
from ..ir.routine import Launch

MOST_GROWTH = math.log(1000 / 16)  # the limit on the logarithm of a box's scale, as in Detectron and ACL


def tiled(shapes: Array, columns: int, rows: int, steps: tuple[float, float], *, sides: int) -> Array:
    """Returns a copy of the boxes `shapes` for each cell of a grid, in raster order.

    The first `sides` numbers of a box are coordinates, and move with the cell. The others are sizes, and stay.
    """
    y, x = np.indices((rows, columns, 1))[:2]
    moves = np.stack([x * steps[0], y * steps[1]] * 2, -1) * (np.arange(4) < sides)
    return np.asarray(moves + shapes, np.float32).reshape(-1, 4)


def prior_boxes(
    cells: tuple[int, int],
    image: tuple[int, int],
    min_sizes: Sequence[float],
    max_sizes: Sequence[float] = (),
    aspect_ratios: Sequence[float] = (),
    step: float | None = None,
    offset: float = 0.5,
) -> Array:
    """Returns the centres and sizes of prior boxes as fractions of the image, in Caffe's order.

    `cells` and `image` are each (width, height).
    """
    sizes = []
    for number, size in enumerate(min_sizes):
        squares = [size, *(math.sqrt(size * larger) for larger in max_sizes[number : number + 1])]
        sizes += [(side, side) for side in squares]
        sizes += [(size * math.sqrt(ratio), size / math.sqrt(ratio)) for ratio in aspect_ratios]
    across, down = (step or pixels / count for pixels, count in zip(image, cells, strict=True))
    shapes = np.array([(offset * across, offset * down, *size) for size in sizes])
    return tiled(shapes, *cells, (across, down), sides=2) / np.array(image * 2, np.float32)


@dataclass(frozen=True)
class DecodeBoxes(Layer):
    """Computes the corners of boxes from a network's offsets and the prior boxes.

    The priors are corners, or centres and sizes if `centred` is true. With `inclusive`, a box includes its last
    pixel, so that it is one pixel larger than the distance between its corners. Boxes are clipped to the width and
    height in `limits`, where 0 means no limit.
    """

    variances: tuple[float, ...]
    centred: bool
    inclusive: bool = False
    limits: tuple[int, int] = (0, 0)

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        offsets, priors = inputs
        if offsets.ndim < 2 or offsets.shape[-1] % 4 or offsets.dtype.kind != "f":
            raise GraphError(f"the offsets must be floats of shape (..., boxes, 4 * classes), not {offsets}")
        own, shared = (*offsets.shape[:-1], 4), (offsets.shape[-2], 4)
        if priors.shape not in (own, shared, (1, *shared)) or priors.dtype.kind != "f":
            raise GraphError(
                f"for offsets that are {offsets}, the priors must be floats of shape {shared}, not {priors}"
            )
        return [(offsets.shape, offsets.dtype)]

    def numpy(self, *inputs: Array) -> Array:
        offsets, priors = (each.astype(np.float32) for each in inputs)
        moves = offsets.reshape(*offsets.shape[:-1], -1, 4) * np.array(self.variances, np.float32)
        centre, extent = priors[..., None, :2], priors[..., None, 2:]
        if not self.centred:
            extent = extent - centre + self.inclusive
            centre = centre + 0.5 * extent
        centre = centre + moves[..., :2] * extent
        extent = extent * np.exp(np.minimum(moves[..., 2:], MOST_GROWTH))
        sides = np.concatenate([centre - 0.5 * extent, centre + 0.5 * extent - self.inclusive], -1)
        limits = np.array(self.limits * 2, np.float32)
        return np.where(limits > 0, sides.clip(0, limits - self.inclusive), sides)

    def launches(self, work: Work) -> Sequence[Launch]:
        offsets, priors = work.inputs
        names = "x_variance", "y_variance", "width_variance", "height_variance", "right_limit", "bottom_limit"
        scalars = dict(zip(names, map(float, (*self.variances, *self.limits)), strict=True))
        scalars |= {"per_prior": offsets.shape[-1] // 4, "prior_count": priors.symbol.size // 4}
        scalars |= {"centred": int(self.centred), "extra": float(self.inclusive), "most_growth": MOST_GROWTH}
        return [each_element(kernel_source("nn_decode_boxes"), "decode_boxes", work, scalars=scalars)]
