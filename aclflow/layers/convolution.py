"""Convolutions of NCHW tensors, with one to three spatial axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..graph.errors import GraphError
from ..graph.records import Array
from ..ir.network import Shape, Symbol, Work
from ..ir.routine import Launch
from . import formulas
from .convolution_methods import candidates, chosen, unmet_requirement
from .convolution_shape import ConvolutionGeometry, geometry
from .shapes import Reshape
from .weighted_sum import WeightedSum

METHODS = ("auto", "direct", "gemm", "winograd")
Numbers = Sequence[int] | None


@dataclass(frozen=True)
class Convolution(WeightedSum):
    """A convolution, computed by `method`, which is one of `METHODS`."""

    geometry: ConvolutionGeometry
    method: str = "auto"

    @property
    def name(self) -> str:
        return self._named("convolution")

    def shape(self, first: Symbol, second: Symbol) -> Shape:
        if self.method != "auto" and (reason := unmet_requirement(self.method, self.geometry, second)):
            raise GraphError(f"method={self.method!r} needs {reason}; use 'auto'")
        return self.geometry.shape

    def depth(self, first: Symbol) -> int:
        return self.geometry.channels * self.geometry.taps

    def effort(self, *inputs: Symbol) -> int:
        g = self.geometry
        gathered = g.images * g.groups * g.channels * (math.prod(g.covered) + g.taps * g.made_volume)
        return super().effort(*inputs) + gathered

    def sums(self, first: Array, second: Array) -> Array:
        return self.geometry.convolve(first, second)

    def channel_axis(self) -> int:
        return 1

    def scaled(self, weights: Symbol, factors: Symbol) -> Symbol:
        g = self.geometry
        if factors.size == 1:
            return formulas.multiply(weights, factors)
        split, each = (factors.size, g.channels * g.taps), (factors.size, 1)
        return Reshape(weights.shape)(formulas.multiply(Reshape(split)(weights), Reshape(each)(factors)))

    def launches(self, work: Work) -> Sequence[Launch]:
        found = [each for each in candidates(self.geometry, work) if self.method in ("auto", each.method)]
        return chosen(found, work).launches(self.geometry, work, self.output_code(work))


def convolution(
    x: Symbol,
    weights: Symbol,
    bias: Symbol | None = None,
    *,
    strides: Numbers = None,
    pads: Numbers = None,
    dilations: Numbers = None,
    groups: int = 1,
    method: str = "auto",
) -> Symbol:
    """Returns the convolution of `x` with `weights` of shape (filters, channels / groups, ...).

    `pads` lists the padding at the start of each axis, and then that at the end of each.
    """
    found = geometry(x.shape, weights.shape, *with_defaults(x, strides, pads, dilations), groups)
    return Convolution(found, method).biased(x, weights, bias and shaped_bias(bias, found))


def with_defaults(
    x: Symbol, strides: Numbers, pads: Numbers, dilations: Numbers
) -> tuple[Shape, Shape, Shape]:
    """Returns the strides, pads and dilations, with defaults for those that are not given."""

    def filled(values: Numbers, default: Shape) -> Shape:
        return tuple(map(int, values or default * (x.ndim - 2)))

    return filled(strides, (1,)), filled(pads, (0, 0)), filled(dilations, (1,))


def shaped_bias(bias: Symbol, g: ConvolutionGeometry) -> Symbol:
    """Returns a value for each filter, shaped to broadcast against the output."""
    filters = g.shape[1]
    if bias.shape != (filters,):
        raise GraphError(f"the bias must have shape ({filters},), a value for each filter, not {bias.shape}")
    return Reshape((filters, *(1,) * len(g.axes)))(bias)
