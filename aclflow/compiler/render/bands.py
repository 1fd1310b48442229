"""Renders steps as Python functions on NumPy arrays. Kernels run in bands of rows that fit the cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...graph.records import Array
from ...ir.expr import ALONG_X, ALONG_Y, Expr, X, Y
from ...ir.routine import Routine
from ...ir.settings import Argument
from ...ir.tensor import Plane, Storage, View
from ..kernel import Kernel, Level, Step, storage_of
from .numpy_code import Evaluator

_BAND_PIXELS = 1 << 17
Memory = Mapping[Storage, Array]
Arguments = Mapping[Argument, float]


@dataclass(frozen=True)
class HostCall:
    """A step in the form of a Python function that works on host memory.

    `run` takes two mappings. The first maps each of `storages` to its bytes, and the second maps each of `arguments` to
    its value for the frame.
    """

    storages: list[Storage]
    arguments: list[Argument]
    run: Callable[[Memory, Arguments], None]


def render_numpy(step: Step) -> HostCall:
    """Returns a step as a Python function on host memory."""
    if isinstance(step, Routine):
        storages = [view.storage for view in (*step.inputs.values(), *step.outputs.values())]
        exprs, run = list(step.scalars.values()), _routine_runner(step)
    else:
        storages = [storage_of(plane) for plane in (*step.loaded, *step.outputs)]
        exprs, run = step.exprs, _kernel_runner(step)
    return HostCall(storages, [expr.value for expr in exprs if expr.op == "argument"], run)


def _array(view: View, memory: Memory) -> Array:
    spec, data = view.spec, memory[view.storage][: view.spec.nbytes]
    return data if spec.records else data.view(spec.dtype).reshape(spec.shape)


def _routine_runner(routine: Routine) -> Callable[[Memory, Arguments], None]:
    def run(memory: Memory, arguments: Arguments) -> None:
        assert routine.numpy is not None
        inputs = {name: _array(view, memory) for name, view in routine.inputs.items()}
        for array in inputs.values():
            array.flags.writeable = False
        outputs = {name: _array(view, memory) for name, view in routine.outputs.items()}
        scalars = {
            n: arguments[e.value] if e.op == "argument" else e.value for n, e in routine.scalars.items()
        }
        routine.numpy(**inputs, **outputs, **scalars)

    return run


def _pixels(plane: Plane, memory: Memory) -> Array:
    shape = (*plane.domain, plane.channels)
    start, size = plane.offset * plane.element.itemsize, math.prod(shape) * plane.element.itemsize
    return memory[storage_of(plane)][start : start + size].view(plane.element).reshape(shape)


def _kernel_runner(kernel: Kernel) -> Callable[[Memory, Arguments], None]:
    depth, height, width = kernel.domain
    levels = [(level, Evaluator([*level.exprs, *level.border.values])) for level in kernel.levels]
    outputs = Evaluator(kernel.values)
    planes = [*kernel.loaded, *kernel.outputs]
    halo = max((level.halo_y for level in kernel.levels), default=0)
    rows = max(_BAND_PIXELS // (depth * width), 8 * halo, 1)

    def run(memory: Memory, arguments: Arguments) -> None:
        arrays = {plane: _pixels(plane, memory) for plane in planes}
        for top in range(0, height, rows):
            band = _Band(kernel, arrays, arguments, top, min(top + rows, height))
            for level, evaluator in levels:
                band.stage(level, evaluator)
            band.store(outputs)

    return run


def _fold(level: Level, start: int, stop: int, size: int) -> Array:
    """Returns the indices from `start` to `stop`, with those outside the plane mapped inside by the level's border."""
    index = np.arange(start, stop)
    if level.border.mode != "reflect" or size == 1:
        return index.clip(0, size - 1)
    index %= 2 * size - 2
    return np.minimum(index, 2 * size - 2 - index)


class _Band:
    """The evaluation of one kernel on a band of rows. Its arrays broadcast as (depth, rows, columns)."""

    def __init__(
        self, kernel: Kernel, arrays: Mapping[Plane, Array], arguments: Arguments, top: int, bottom: int
    ):
        self._kernel, self._arrays, self._arguments = kernel, arrays, arguments
        self._top, self._bottom = top, bottom
        self._rows = top, bottom
        self._staged: dict[Level, list[Array]] = {}

    def stage(self, level: Level, evaluator: Evaluator) -> None:
        """Computes the part of a level that the band reads, padded by its border."""
        depth, height, width = self._kernel.domain
        start, stop, margin = self._top - level.halo_y, self._bottom + level.halo_y, level.margin
        first, last = self._rows = max(start, 0), min(stop, height)
        values = evaluator(self._read)
        rows, columns = _fold(level, start, stop, height), _fold(level, -margin, width + margin, width)
        outer_rows = np.r_[: first - start, last - start : stop - start]
        outer_columns = np.r_[:margin, margin + width : 2 * margin + width]
        self._staged[level] = []
        for channel in range(level.plane.channels):
            padded = np.empty((depth, stop - start, width + 2 * margin), level.plane.element)
            padded[:, first - start : last - start, margin : margin + width] = values[channel]
            if level.border.values:
                padded[:, :, outer_columns] = padded[:, outer_rows] = values[level.plane.channels + channel]
            else:
                padded[:, :, outer_columns] = padded[:, :, columns[outer_columns] + margin]
                padded[:, outer_rows] = padded[:, rows[outer_rows] - start]
            self._staged[level].append(padded)

    def store(self, evaluator: Evaluator) -> None:
        self._rows = self._top, self._bottom
        values = iter(evaluator(self._read))
        for plane in self._kernel.outputs:
            for channel in range(plane.channels):
                self._arrays[plane][:, self._top : self._bottom, :, channel] = next(values)

    def _read(self, expr: Expr, *position: Array) -> Any:
        first, last = self._rows
        depth, _, width = self._kernel.domain
        if expr.op == "load":
            return self._load(expr, *position)
        if expr.op == "staged":
            level, channel, dy, dx = expr.value
            top, left = first + dy - self._top + level.halo_y, level.margin + dx
            return self._staged[level][channel][:, top : top + last - first, left : left + width]
        if expr.op == "argument":
            return np.array(self._arguments[expr.value], expr.dtype)
        if expr.op == "z":
            return np.arange(depth, dtype=np.int32).reshape(-1, 1, 1)
        if expr.op == "y":
            return np.arange(first, last, dtype=np.int32).reshape(1, -1, 1)
        return np.arange(width, dtype=np.int32).reshape(1, 1, -1)

    def _load(self, expr: Expr, y: Array, x: Array) -> Any:
        pixels = self._arrays[expr.value.plane][..., expr.value.channel]
        row, column = expr.args
        if row.varies & ~ALONG_Y or column.varies & ~ALONG_X:
            return pixels[np.arange(len(pixels)).reshape(-1, 1, 1), y, x]
        pixels = pixels[:, slice(*self._rows) if row is Y else _as_slice(y.ravel())]
        return pixels[:, :, : self._kernel.domain.width] if column is X else pixels.take(x.ravel(), axis=2)


def _as_slice(rows: Array) -> slice | Array:
    """Returns a run of rows as a slice, which copies nothing."""
    consecutive = (np.diff(rows.astype(np.intp)) == 1).all()
    return slice(int(rows[0]), int(rows[-1]) + 1) if consecutive else rows
