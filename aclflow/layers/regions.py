"""The layers that pool features over regions of interest."""

from __future__ import annotations

import itertools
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

MOST_SAMPLES = 128  # along each side of a bin, so that a huge region takes bounded time
_FARTHEST = float(1 << 28)  # in pixels; a corner beyond it is moved there, so that a side fits an int32


@dataclass(frozen=True)
class RoiAlign(Layer):
    """ONNX's RoiAlign. Its inputs are the features, the corners of the regions, and each region's index in the batch.

    `samples` is the number of samples along each side of a bin, and 0 means one for each pixel.
    """

    width: int
    height: int
    scale: float
    samples: int
    aligned: bool
    takes_max: bool

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        x, boxes, items = inputs
        if x.ndim != 4 or x.dtype.kind != "f" or not x.size:
            raise GraphError(f"the features must be floats of shape (N, C, H, W), not {x}")
        if boxes.dtype.kind != "f" or boxes.shape != (items.size, 4) or items.dtype.kind not in "iu":
            raise GraphError(
                f"the regions must be floats of shape (R, 4) with R indices, not {boxes} with {items}"
            )
        if min(self.width, self.height) < 1 or not 0 <= self.samples <= MOST_SAMPLES:
            raise GraphError(
                f"it takes at least 1x1 bins of 0 to {MOST_SAMPLES} samples a side, "
                f"not {self.width}x{self.height} of {self.samples}"
            )
        return [((items.size, x.shape[1], self.height, self.width), x.dtype)]

    def effort(self, *inputs: Symbol) -> int:
        [(shape, _)] = self.describe(*inputs)
        return 16 * math.prod(shape) * (self.samples or MOST_SAMPLES) ** 2  # four corners, in float32

    def _taps(self, start: Array, end: Array, bins: int, size: int) -> list[tuple[Array, Array]]:
        """Returns the indices and weights of the pixels before and after each sample of each bin on one axis."""
        step = (end - start if self.aligned else np.maximum(end - start, 1)) / np.float32(bins)
        count = self.samples or (int(np.ceil(min(step, MOST_SAMPLES))) if step > 0 else 0)
        edges = start + np.arange(bins, dtype=np.float32)[:, None] * step
        places = edges + (np.arange(count, dtype=np.float32) + 0.5) * step / np.float32(count)
        inside = (places >= -1) & (places <= size)
        past, before = np.modf(np.where(inside, places, 0).clip(0, size - 1))
        first = before.astype(np.intp)
        return [(first, (1 - past) * inside), (np.minimum(first + 1, size - 1), past * inside)]

    def numpy(self, *inputs: Array) -> Array:
        x, boxes, items = inputs
        corners = boxes.astype(np.float32) * np.float32(self.scale) - np.float32(0.5 * self.aligned)
        pooled = np.zeros((len(boxes), x.shape[1], self.height, self.width), np.float32)
        for region, (left, top, right, bottom), item in zip(pooled, corners, items.ravel(), strict=True):
            planes = x[min(max(item, 0), len(x) - 1)]
            terms = np.array(
                [
                    planes[:, rows[:, :, None, None], columns] * (down[:, :, None, None] * across)
                    for rows, down in self._taps(top, bottom, self.height, x.shape[2])
                    for columns, across in self._taps(left, right, self.width, x.shape[3])
                ]
            )
            if terms.size:
                region[:] = terms.max((0, 3, 5)) if self.takes_max else terms.sum(0).mean((2, 4))
        return pooled

    def launches(self, work: Work) -> Sequence[Launch]:
        scalars: dict[str, float] = dict(
            zip(("items", "channels", "rows", "columns"), work.inputs[0].shape, strict=True)
        )
        scalars |= {"bins_across": self.width, "bins_down": self.height, "box_scale": float(self.scale)}
        scalars |= {"samples": self.samples, "aligned": int(self.aligned), "takes_max": int(self.takes_max)}
        source, constants = kernel_source("nn_roi_align"), {"MOST_SAMPLES": MOST_SAMPLES}
        return [each_element(source, "roi_align", work, scalars=scalars, constants=constants)]


@dataclass(frozen=True)
class RoiPool(Layer):
    """ONNX's MaxRoiPool. Its inputs are the features, and for each region its index in the batch and its corners.

    Corners are rounded to whole pixels, which are part of the region. A bin that holds no pixel gives 0.
    """

    width: int
    height: int
    scale: float

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        x, regions = inputs
        if x.ndim != 4 or x.dtype.kind != "f" or not x.size:
            raise GraphError(f"the features must be floats of shape (N, C, H, W), not {x}")
        if regions.dtype.kind != "f" or regions.shape[1:] != (5,):
            raise GraphError(f"the regions must be floats of shape (R, 5), not {regions}")
        if min(self.width, self.height) < 1:
            raise GraphError(f"it takes at least 1x1 bins, not {self.width}x{self.height}")
        return [((regions.shape[0], x.shape[1], self.height, self.width), x.dtype)]

    def effort(self, *inputs: Symbol) -> int:
        x, regions = inputs
        return regions.shape[0] * (x.size + 1024 * self.width * self.height)  # Each bin is a call of NumPy.

    @staticmethod
    def _bins(start: int, last: int, bins: int, side: int) -> list[slice]:
        step = np.float32(max(last - start + 1, 1)) / np.float32(bins)
        edges = np.arange(bins + 1, dtype=np.float32) * step
        starts, ends = (
            (start + e.astype(int)).clip(0, side) for e in (np.floor(edges[:-1]), np.ceil(edges[1:]))
        )
        return list(map(slice, starts, ends))

    def numpy(self, *inputs: Array) -> Array:
        x, regions = inputs[0], inputs[1].astype(np.float32)
        places = np.nan_to_num(regions[:, 1:] * np.float32(self.scale)).clip(-_FARTHEST, _FARTHEST)
        corners = (np.trunc(places) + np.trunc(2 * np.modf(places)[0])).astype(int).tolist()
        items = np.nan_to_num(regions[:, 0]).clip(0, len(x) - 1).astype(int)
        pooled = np.zeros((len(regions), x.shape[1], self.height, self.width), x.dtype)
        for region, item, (left, top, right, bottom) in zip(pooled, items, corners, strict=True):
            down = enumerate(self._bins(top, bottom, self.height, x.shape[2]))
            across = enumerate(self._bins(left, right, self.width, x.shape[3]))
            for (i, rows), (j, columns) in itertools.product(down, across):
                if (pixels := x[item, :, rows, columns]).size:
                    region[:, i, j] = pixels.max((1, 2))
        return pooled

    def launches(self, work: Work) -> Sequence[Launch]:
        names = "items", "channels", "rows", "columns"
        scalars: dict[str, float] = dict(zip(names, work.inputs[0].shape, strict=True))
        scalars |= {"bins_across": self.width, "bins_down": self.height, "box_scale": float(self.scale)}
        source = kernel_source("nn_math") + kernel_source("nn_roi_pool")
        return [each_element(source, "roi_pool", work, scalars=scalars, constants={"FARTHEST": _FARTHEST})]
