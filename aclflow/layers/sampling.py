"""The layer that reads a tensor at computed coordinates."""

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

TAPS = {"nearest": 1, "linear": 2, "cubic": 4}  # along each axis
PADDINGS = ("zeros", "border", "reflection")
MAX_AXES = 3
_FARTHEST = float(1 << 30)  # in pixels; a position beyond it is moved there, so that it fits an int32


@dataclass(frozen=True)
class GridSample(Layer):
    """ONNX's GridSample. The inputs are a tensor `(N, C, ...)` and a grid `(N, ..., axes)`.

    The grid's coordinates start with x. -1 and 1 are the outer edges of the tensor, or if it is `aligned` the
    centres of its outer pixels. A coordinate that is NaN counts as lying far outside.
    """

    mode: str
    padding: str
    aligned: bool

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        x, grid = inputs
        axes = x.ndim - 2
        if x.dtype.kind != "f" or not 1 <= axes <= MAX_AXES or not all(x.shape[2:]):
            raise GraphError(f"it samples floats with the axes N, C and one to three more, not {x}")
        if grid.dtype.kind != "f" or (grid.ndim, *grid.shape[:1], *grid.shape[-1:]) != (
            x.ndim,
            x.shape[0],
            axes,
        ):
            sides = ", ".join(["depth", "height", "width"][-axes:])
            raise GraphError(
                f"for {x}, the grid must be floats of shape ({x.shape[0]}, {sides}, {axes}), not {grid}"
            )
        return [((*x.shape[:2], *grid.shape[1:-1]), x.dtype)]

    def effort(self, *inputs: Symbol) -> int:
        x, grid = inputs
        taps: int = TAPS[self.mode] ** grid.shape[-1]
        return grid.size * x.shape[1] * taps

    def _pixels(self, positions: Array, side: int) -> Array:
        """Returns the pixel that stands at each position along an axis, or -1 for a zero."""
        if self.padding == "zeros":
            return np.where((positions >= 0) & (positions < side), positions, -1)
        if self.padding == "border":
            return positions.clip(0, side - 1)
        period = max(2 * (side - self.aligned), 1)
        folded = positions % period
        return np.where(folded < side, folded, period - (not self.aligned) - folded)

    def _taps(self, coordinates: Array, side: int) -> list[tuple[Array, Array]]:
        """Returns the pixels and the weights of each tap along one axis."""
        at = (coordinates + 1) * 0.5 * (side - 1) if self.aligned else ((coordinates + 1) * side - 1) * 0.5
        at = np.where(np.isnan(at), -_FARTHEST, at).clip(-_FARTHEST, _FARTHEST)
        whole = np.rint(at) if self.mode == "nearest" else np.floor(at)
        past, first = at - whole, whole.astype(np.intp) - (self.mode == "cubic")
        if self.mode == "cubic":  # Keys' kernel, with a = -0.75
            near = [(1.25 * d - 2.25) * d * d + 1 for d in (past, 1 - past)]
            far = [((3.75 - 0.75 * d) * d - 6) * d + 3 for d in (past + 1, 2 - past)]
            weights = [far[0], *near, far[1]]
        else:
            weights = [1 - past, past] if self.mode == "linear" else [np.ones_like(past)]
        return [(self._pixels(first + tap, side), weight) for tap, weight in enumerate(weights)]

    def numpy(self, *inputs: Array) -> Array:
        x, grid = (each.astype(np.promote_types(each.dtype, np.float32), copy=False) for each in inputs)
        (items, channels, *sides), points = x.shape, grid.reshape(len(grid), -1, grid.shape[-1])
        # A pixel's channels lie together, and each item ends with a pixel of zeros.
        table = np.zeros((items, math.prod(sides) + 1, channels), x.dtype)
        table[:, :-1] = x.reshape(items, channels, -1).swapaxes(1, 2)
        total = np.zeros((items, points.shape[1], channels), x.dtype)
        for taps in itertools.product(*(self._taps(points[..., ~k], side) for k, side in enumerate(sides))):
            pixels, weights = zip(*taps, strict=True)
            places = np.where(np.min(pixels, 0) < 0, -1, np.ravel_multi_index(pixels, sides, "clip"))
            total += table[np.arange(items)[:, None], places] * np.prod(weights, 0)[..., None]
        return total.swapaxes(1, 2)

    def launches(self, work: Work) -> Sequence[Launch]:
        (items, channels, *sides), taps = work.inputs[0].shape, TAPS[self.mode]
        points = math.prod(work.outputs[0].shape[2:])
        # Longer runs share the work of finding the taps, and shorter ones keep more of a GPU busy.
        run = work.choose("channels", (16, 4, 1) if work.target.schedule == "strips" else (4, 8, 2, 1))
        runs = -(-channels // run)
        scalars = {"channels": channels, "points": points, "runs": runs, "aligned": int(self.aligned)}
        scalars |= {f"side{k}": side for k, side in enumerate([*sides[::-1], 1, 1][:MAX_AXES])}
        constants = {"AXES": len(sides), "TAPS": taps, "ALL_TAPS": taps ** len(sides), "RUN": run}
        constants |= {"PADDING": PADDINGS.index(self.padding), "FARTHEST": _FARTHEST}
        source, size = kernel_source("nn_grid_sample"), items * runs * points
        return [each_element(source, "grid_sample", work, size, scalars=scalars, constants=constants)]
