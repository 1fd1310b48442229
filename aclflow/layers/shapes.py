"""Layers that reshape, transpose, slice and repeat a tensor without changing its values."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..compiler.network.layout import Copy
from ..compiler.network.work import each_element
from ..graph.errors import GraphError
from ..graph.records import Array, DType
from ..ir.network import Mover, Shape, Symbol, Work
from ..ir.routine import Launch

_USUAL_RANK = 4  # views with fewer axes are padded to this many, so that they share a kernel


@dataclass(frozen=True)
class Reshape(Copy):
    shape: Shape

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        if math.prod(self.shape) != inputs[0].size:
            raise GraphError(f"{inputs[0]} cannot be reshaped to {self.shape}")
        return [(self.shape, inputs[0].dtype)]

    def numpy(self, *inputs: Array) -> Array:
        return inputs[0].reshape(self.shape)

    def views(self, *inputs: Symbol) -> Sequence[int]:
        return [0]


@dataclass(frozen=True)
class Rearrange(Mover):
    """Copies a strided view of the input.

    The view begins at element `start`, and `axes` has its lengths and strides.
    """

    shape: Shape
    axes: tuple[tuple[int, int], ...]
    start: int = 0

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        return [(self.shape, inputs[0].dtype)]

    def numpy(self, *inputs: Array) -> Array:
        flat = np.ascontiguousarray(inputs[0]).reshape(-1)
        sides, strides = [side for side, _ in self.axes], [step * flat.itemsize for _, step in self.axes]
        return np.lib.stride_tricks.as_strided(flat[self.start :], sides, strides).copy()

    def effort(self, *inputs: Symbol) -> int:
        return 0

    def views(self, *inputs: Symbol) -> Sequence[int] | None:
        return [self.start] if [stride for _, stride in self.axes] in ([], [1]) else None

    def launches(self, work: Work) -> Sequence[Launch]:
        axes = [*reversed(self.axes), *[(1, 0)] * (_USUAL_RANK - len(self.axes))]
        scalars, lines = {"origin": self.start}, ""
        for k, (side, stride) in enumerate(axes):
            scalars |= {f"side{k}": side, f"stride{k}": stride}
            lines += f"    at += rest % side{k} * stride{k};\n    rest /= side{k};\n"
        source = (
            "void rearrange() {\n    if (element >= size) return;\n    int at = origin, rest = element;\n"
            f"{lines}    out0_set(global_z, element, in0_get(global_z, at));\n}}\n"
        )
        return [each_element(source, "rearrange", work, scalars=scalars)]


def strided(x: Symbol, axes: Iterable[tuple[int, int]], start: int = 0) -> Symbol:
    """Returns the strided view of `x` with these lengths and strides, after merging the axes that are contiguous."""
    axes = list(axes)
    merged: list[tuple[int, int]] = []
    for side, stride in axes:
        if merged and merged[-1][1] == side * stride:
            merged[-1] = merged[-1][0] * side, stride
        elif side > 1:
            merged.append((side, stride))
    return Rearrange(tuple(side for side, _ in axes), tuple(merged), start)(x)


def _strides(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def axis_of(x: Symbol, axis: int, *, extra: int = 0) -> int:
    """Returns `axis` counted from the front, for a result that has `extra` more axes than `x`."""
    rank = x.ndim + extra
    if not -rank <= axis < rank:
        raise GraphError(f"{x} has no axis {axis}" + (f"; use {-rank} to {rank - 1}" if rank else ""))
    return axis % rank


def axes_of(x: Symbol, axes: Iterable[int]) -> list[int]:
    given = list(axes)
    found = [axis_of(x, axis) for axis in given]
    if len(set(found)) < len(found):
        raise GraphError(f"the axes {tuple(given)} name one axis of {x} twice")
    return found


def around(shape: Shape, first: int, last: int | None = None) -> tuple[int, int, int]:
    """Returns the products of the sides before, within and after the axes from `first` to `last`."""
    end = (first if last is None else last) + 1
    return math.prod(shape[:first]), math.prod(shape[first:end]), math.prod(shape[end:])


def reshape(x: Symbol, shape: Iterable[int]) -> Symbol:
    shape = tuple(shape)
    return x if shape == x.shape else Reshape(shape)(x)


def along(values: Symbol, x: Symbol, axis: int, name: str) -> Symbol:
    """Returns `values` shaped to broadcast against `x`. They must be one number, or one for each index along `axis`."""
    if values.size == 1:
        return reshape(values, ())
    axis = axis_of(x, axis)
    if values.size != x.shape[axis] or values.size not in values.shape:
        raise GraphError(
            f"{name} has shape {values.shape}; give one number, or {x.shape[axis]} for axis {axis} of {x}"
        )
    return reshape(values, (values.size, *[1] * (x.ndim - 1 - axis)))


def transpose(x: Symbol, order: Sequence[int]) -> Symbol:
    if len(order) != x.ndim:
        raise GraphError(f"the order {tuple(order)} must name each of the {x.ndim} axes of {x}")
    strides = _strides(x.shape)
    return strided(x, [(x.shape[axis], strides[axis]) for axis in axes_of(x, order)])


def diagonals(x: Symbol, groups: Sequence[Sequence[int]]) -> Symbol:
    """Returns a tensor with an axis for each group of axes of `x`, which runs along all of that group at once."""
    strides = _strides(x.shape)
    return strided(x, [(x.shape[group[0]], sum(strides[axis] for axis in group)) for group in groups])


def sliced(x: Symbol, cuts: Mapping[int, slice]) -> Symbol:
    """Returns a slice of `x`. `cuts` maps axes to slices, which mean what they do in Python."""
    by_axis = dict(zip(axes_of(x, cuts), cuts.values(), strict=True))
    if any(cut.step == 0 for cut in cuts.values()):
        raise GraphError("a slice's step must not be 0")
    runs = [
        (range(side)[by_axis.get(axis, slice(None))], stride)
        for axis, (side, stride) in enumerate(zip(x.shape, _strides(x.shape), strict=True))
    ]
    start = sum(run.start * stride for run, stride in runs)
    return strided(x, [(len(run), run.step * stride) for run, stride in runs], start)


def indexed(x: Symbol, index: tuple[Any, ...]) -> Symbol:
    """Returns `x[index]`, for NumPy's basic indexing."""
    try:
        shape = np.broadcast_to(0, x.shape)[index].shape
    except (IndexError, ValueError) as error:
        raise GraphError(f"{x} cannot be indexed so: {error}") from None
    items = [each for each in index if each is not None]
    gap = items.index(...) if ... in items else len(items)
    cuts = {k if k < gap else k - len(items): each for k, each in enumerate(items) if k != gap}
    runs = {k: each if isinstance(each, slice) else slice(each, each + 1 or None) for k, each in cuts.items()}
    return reshape(sliced(x, runs), shape)


def shares(side: int, count: int) -> list[int]:
    """Returns the lengths of `count` equal parts of `side`. The last part may be shorter."""
    size = -(-side // count)
    return [max(0, min(size, side - k * size)) for k in range(count)]


def split(x: Symbol, sizes: Sequence[int], axis: int) -> list[Symbol]:
    side = x.shape[axis_of(x, axis)]
    if sum(sizes) != side or min(sizes, default=0) < 0:
        raise GraphError(f"the sizes {tuple(sizes)} must add up to {side}, the length of axis {axis} of {x}")
    return [sliced(x, {axis: slice(sum(sizes[:k]), sum(sizes[: k + 1]))}) for k in range(len(sizes))]


def expand(x: Symbol, shape: Sequence[int]) -> Symbol:
    try:
        whole = np.broadcast_shapes(x.shape, tuple(shape))
    except ValueError:
        raise GraphError(f"{x} does not broadcast with the shape {tuple(shape)}") from None
    own = (1,) * (len(whole) - x.ndim) + x.shape
    strides = [stride * (side > 1) for side, stride in zip(own, _strides(own), strict=True)]
    return strided(x, zip(whole, strides, strict=True))


def tile(x: Symbol, repeats: Sequence[int]) -> Symbol:
    if len(repeats) != x.ndim or min(repeats, default=0) < 0:
        raise GraphError(f"the repeats {tuple(repeats)} must be a count for each axis of {x}")
    each = list(zip(repeats, x.shape, _strides(x.shape), strict=True))
    tiled = strided(x, [axis for count, side, stride in each for axis in ((count, 0), (side, stride))])
    return reshape(tiled, (count * side for count, side, _ in each))
