"""Softmax and the normalization layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..graph.errors import GraphError
from ..graph.records import Array, DType
from ..ir.network import Layer, Shape, Symbol, Work, constant
from ..ir.routine import Launch
from . import formulas as f
from .pooling import Window, pool
from .reductions import SPAN, each_line, reduce
from .shapes import along, around, axis_of, reshape

KINDS = ("softmax", "log softmax", "standardize", "rms norm")


@dataclass(frozen=True)
class Normalize(Layer):
    """Applies one of `KINDS` along the middle axis of a tensor of three axes, in a single launch."""

    kind: str
    epsilon: float

    @property
    def name(self) -> str:
        return self.kind

    @property
    def applies_masks(self) -> bool:
        return self.kind == "softmax"

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        return [(inputs[0].shape, inputs[0].dtype)]

    def numpy(self, *inputs: Array) -> Array:
        x = inputs[0].astype(np.promote_types(inputs[0].dtype, np.float32), copy=False)
        if self.kind.endswith("softmax"):
            x = x - x.max(1, keepdims=True)
            powers, peaks = np.exp(x), x == 0
            if self.kind == "softmax":
                return np.asarray(powers / powers.sum(1, keepdims=True))
            rest = powers.sum(1, where=~peaks, keepdims=True) + (peaks.sum(1, x.dtype, keepdims=True) - 1)
            return np.asarray(x - np.log1p(rest))
        if self.kind == "standardize":
            x = x - x.mean(1, keepdims=True)
        return np.asarray(x / np.sqrt(np.square(x).mean(1, keepdims=True) + self.epsilon))

    def launches(self, work: Work) -> Sequence[Launch]:
        scalars = {"kind": KINDS.index(self.kind), "epsilon": float(self.epsilon)}
        return [each_line("normalize_lines", work, 1, scalars)]


def _in_steps(x: Symbol, kind: str, epsilon: float) -> Symbol:
    """Returns the same as `Normalize`, from separate reductions, for an axis that is too long for one launch."""
    if kind.endswith("softmax"):
        x = f.subtract(x, reduce(x, "max", [1]))
        total = reduce(powers := f.exp(x), "sum", [1])
        return f.divide(powers, total) if kind == "softmax" else f.subtract(x, f.log(total))
    if kind == "standardize":
        x = f.subtract(x, reduce(x, "mean", [1]))
    return f.divide(x, f.sqrt(f.add(reduce(f.square(x), "mean", [1]), f.number(epsilon))))


def normalize(x: Symbol, kind: str, first: int, last: int, epsilon: float = 0) -> Symbol:
    """Returns `x` normalized by one of `KINDS` over the axes from `first` to `last`, taken together."""
    lines = reshape(x, around(x.shape, axis_of(x, first), axis_of(x, last)))
    if lines.shape[1] > SPAN:
        return reshape(f.as_type(_in_steps(f.widened(lines), kind, epsilon), x.dtype), x.shape)
    return reshape(Normalize(kind, epsilon)(lines), x.shape)


def scaled(x: Symbol, scale: Symbol | None, bias: Symbol | None, axis: int | None = None) -> Symbol:
    """Returns `x * scale + bias`. Both lie along `axis` if it is given, and otherwise must broadcast to `x`."""
    for name, values, formula in (("scale", scale, f.multiply), ("bias", bias, f.add)):
        if values is not None:
            result = formula(x, values if axis is None else along(values, x, axis, name))
            if result.shape != x.shape:
                raise GraphError(f"{name} has shape {values.shape}, which does not broadcast to {x}")
            x = result
    return x


def batch_norm(
    x: Symbol, scale: Symbol, bias: Symbol, mean: Symbol, variance: Symbol, epsilon: float
) -> Symbol:
    """Returns the batch normalization of `x`, to which the other tensors must broadcast.

    If they are constants, it takes one multiplication and one addition at run time.
    """
    scale, bias, mean, variance = map(f.widened, (scale, bias, mean, variance))
    factor = f.divide(scale, f.sqrt(f.add(variance, f.number(epsilon))))
    return scaled(x, factor, f.subtract(bias, f.multiply(mean, factor)))


def standardize_groups(x: Symbol, groups: int, epsilon: float) -> Symbol:
    """Returns `x` with mean 0 and variance 1 in each group of channels of each item of the batch."""
    channels = x.shape[axis_of(x, 1)]
    if groups < 1 or channels % groups:
        raise GraphError(f"the {channels} channels of {x} do not make {groups} equal groups")
    grouped = reshape(x, (x.shape[0], groups, around(x.shape, 1, x.ndim)[1] // groups))
    return reshape(normalize(grouped, "standardize", 2, 2, epsilon), x.shape)


def unit_length(x: Symbol, kind: str, axis: int, least: float = 0) -> Symbol:
    """Returns `x` divided by its "l1" or "l2" norm along `axis`, or by `least` if that is more. Zeros stay zeros."""
    wide = f.widened(x)
    floor = constant(max(least, float(np.finfo(wide.dtype).tiny)), wide.dtype)
    return f.divide(x, f.maximum(reduce(wide, kind, [axis]), floor))


def local_response_norm(
    x: Symbol, first: int, last: int, size: int, alpha: float, beta: float, bias: float
) -> Symbol:
    """Returns `x / (bias + alpha * mean(x ** 2)) ** beta`.

    The mean is over `size` neighbours along each of the axes from `first` to `last`.
    """
    first, last = axis_of(x, first), axis_of(x, last)
    outer, _, inner = around(x.shape, first, last)
    sides, window = x.shape[first : last + 1], Window(size, before=(size - 1) // 2, after=size // 2)
    squares = reshape(f.square(f.widened(x)), (outer, 1, *sides, inner))
    mean = pool(squares, "average", [*[window] * len(sides), Window()], counts_padding=True)
    divisor = f.power(scaled(reshape(mean, x.shape), f.number(alpha), f.number(bias)), f.number(beta))
    return f.divide(x, divisor)
