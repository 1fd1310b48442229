"""The description of a HOG descriptor, and of a linear detector on it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...graph.errors import GraphError, brief
from ...graph.params import Param, check_switch
from ...graph.records import Array
from ..build import checks as check

NORMS = ("l1", "l2", "l2hys")
SHARED_SUMS = 4096  # the number of floats that fit in the smallest shared memory that a device may have
# One invocation loops over each of these, and Mesa's CPU driver cuts long loops short.
_MAX_CELLS, _MAX_BLOCK, _MAX_WEIGHTS = 8, 256, 40_000

HogSize: TypeAlias = int | tuple[int, int]
HogWeights: TypeAlias = Array | Sequence[float] | Param


class HogAxis(NamedTuple):
    """A model's sizes in pixels along one axis, horizontal or vertical."""

    window: int
    block: int
    block_stride: int
    cell: int
    window_stride: int

    @property
    def cells(self) -> int:
        return self.block // self.cell

    @property
    def blocks(self) -> int:
        return (self.window - self.block) // self.block_stride + 1

    @property
    def grid_step(self) -> int:
        """The largest step of a grid of blocks that includes every block of every window."""
        return math.gcd(self.block_stride, self.window_stride)

    def windows(self, size: int) -> int:
        return max(0, (size - self.window) // self.window_stride + 1)


def _pair(name: str, value: object) -> tuple[int, int]:
    sides = value if isinstance(value, tuple | list) else (value, value)
    if len(sides) != 2:
        raise GraphError(f"{name}={brief(value)} is not valid; use (width, height), or one number for both")
    width, height = (check.fixed(name, side, 1, 4096) for side in sides)
    return width, height


@dataclass(frozen=True, eq=False)
class HogModel:
    """The settings of a HOG descriptor and, for `hog_detect`, the weights of a linear detector that uses it.

    The defaults are the same as for `cv2.HOGDescriptor()`. Each size is in pixels, as `(width, height)` or as one
    number for both.

    - `weights` is an array or a `Param` in OpenCV's order: by column of blocks, then block, column of cells, cell and
      bin. An extra value at the end is the bias.
    - `block` must be a whole number of cells of size `cell`, and `window` must be `block` plus a multiple of
      `block_stride`.
    - `window_stride` is the distance between the windows that are tested, and defaults to `block_stride`.
    - `bins` is the number of orientations. They cover 180 degrees, or 360 degrees with `signed`.
    - `gamma` takes the square root of each pixel first.
    - `sigma` is the width of the Gaussian that weights a block. It defaults to an eighth of the sum of the block's
      width and height.
    - `norm` is `l1`, `l2` or `l2hys`. A block of n values is divided by its norm plus 0.1 n. `l2hys` applies `l2`,
      limits the values to `clip`, and then divides the block by its new length plus 0.001.

    Accuracy: the same as the node that uses the model.
    """

    weights: HogWeights | None = field(default=None, repr=False)
    _: KW_ONLY
    window: HogSize = (64, 128)
    block: HogSize = 16
    block_stride: HogSize = 8
    cell: HogSize = 8
    window_stride: HogSize | None = None
    bins: int = 9
    signed: bool = False
    gamma: bool = True
    sigma: float | None = None
    norm: str = "l2hys"
    clip: float = 0.2

    def __post_init__(self) -> None:
        check.fixed("bins", self.bins, 2, 256)
        check_switch("signed", self.signed)
        check_switch("gamma", self.gamma)
        check.choice("norm", self.norm, NORMS)
        check.positive("clip", self.clip)
        if self.sigma is not None:
            check.positive("sigma", self.sigma)
        self._check_sizes()
        if isinstance(self.weights, Param):
            self.weights._require(self, self._with_bias)
            self.weights._usage.note_node("number")
        elif self.weights is not None:
            object.__setattr__(self, "weights", self._with_bias(self.weights))

    @property
    def descriptor_size(self) -> int:
        """The number of values that describe one window."""
        across, down = self._axes
        return across.blocks * down.blocks * across.cells * down.cells * self.bins

    @property
    def _axes(self) -> tuple[HogAxis, HogAxis]:
        sizes = {name: getattr(self, name) for name in HogAxis._fields}
        if self.window_stride is None:
            sizes["window_stride"] = self.block_stride
        across, down = zip(*(_pair(name, size) for name, size in sizes.items()), strict=True)
        return HogAxis(*across), HogAxis(*down)

    def _check_sizes(self) -> None:
        across, down = self._axes
        for axis in (across, down):
            if axis.block % axis.cell or axis.cells > _MAX_CELLS or axis.block > _MAX_BLOCK:
                raise GraphError(
                    f"block={self.block} is not valid with cell={self.cell}; "
                    f"each side must be 1 to {_MAX_CELLS} whole cells, and at most {_MAX_BLOCK} pixels"
                )
            if axis.window < axis.block or (axis.window - axis.block) % axis.block_stride:
                raise GraphError(
                    f"window={self.window} is not valid; each side must be that of block={self.block} "
                    f"plus a multiple of block_stride={self.block_stride}"
                )
        if (sums := across.block * down.cells * self.bins) > SHARED_SUMS:
            raise GraphError(
                f"block={self.block} is too large: its width times its rows of cells times bins={self.bins} "
                f"is {sums:,}, and must be at most {SHARED_SUMS:,}"
            )

    def _with_bias(self, weights: Any) -> Array:
        """Checks `weights`, and returns a read-only copy that ends with the bias."""
        size = self.descriptor_size
        try:
            with np.errstate(over="ignore"):
                values = np.array(weights, np.float32)
        except (TypeError, ValueError):
            values = np.array(np.nan)
        if np.squeeze(values).ndim != 1 or not np.isfinite(values).all():
            raise GraphError(f"the weights must be one row or column of finite numbers, not {brief(weights)}")
        if values.size not in (size, size + 1):
            raise GraphError(
                f"{values.size:,} weights do not suit window={self.window}, which takes {size:,}, "
                "or one more for the bias; describe another geometry with n.HogModel"
            )
        if size > _MAX_WEIGHTS:
            raise GraphError(f"{size:,} weights are too many; a detector has at most {_MAX_WEIGHTS:,}")
        values = np.pad(values.ravel(), (0, size + 1 - values.size))
        values.flags.writeable = False
        return values
