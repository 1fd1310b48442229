"""Products of complex tensors, whose last axis holds the real and the imaginary part."""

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
from .formulas import as_type, widened
from .fourier import as_complex
from .shapes import expand, reshape


@dataclass(frozen=True)
class ComplexProduct(Layer):
    """Sums the products of complex numbers over channels. It may first `conjugate` those of the second input.

    The inputs have the shapes (images, groups, channels, bins, 2) and (groups, filters, channels, bins, 2), and the
    output has (images, groups, filters, bins, 2).
    """

    conjugate: bool = False

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        (images, groups, _, bins, _), filters = inputs[0].shape, inputs[1].shape[1]
        return [((images, groups, filters, bins, 2), inputs[0].dtype)]

    def numpy(self, *inputs: Array) -> Array:
        first, second = (as_complex(each)[..., 0] for each in inputs)
        sums = np.einsum("ngcb,gfcb->ngfb", first, second.conj() if self.conjugate else second)
        return np.stack([sums.real, sums.imag], axis=-1)

    def effort(self, *inputs: Symbol) -> int:
        return inputs[0].shape[0] * inputs[1].size

    def launches(self, work: Work) -> Sequence[Launch]:
        names = "groups", "filters", "channels", "bins"
        scalars = {
            **dict(zip(names, work.inputs[1].shape, strict=False)),
            "way": -1.0 if self.conjugate else 1.0,
        }
        size = work.outputs[0].symbol.size // 2
        return [each_element(kernel_source("nn_fft"), "complex_products", work, size, scalars=scalars)]


def complex_multiply(a: Symbol, b: Symbol, *, conjugate: bool = False) -> Symbol:
    """Returns `a * b`, or `a` times the conjugate of `b`, with NumPy's broadcasting."""
    if a.shape[-1:] != (2,) or b.shape[-1:] != (2,):
        raise GraphError(
            f"complex numbers have a last axis of 2, the real and imaginary parts; it got {a} and {b}"
        )
    try:
        shape = np.broadcast_shapes(a.shape, b.shape)
    except ValueError:
        raise GraphError(f"the shapes {a.shape} and {b.shape} do not broadcast") from None
    # The kernel repeats `b` along the leading axes that it lacks. Other broadcasting needs a copy.
    first = next(axis for axis, side in enumerate(b.shape) if side != 1) - b.ndim
    images, bins = math.prod(shape[:first]), math.prod(shape[first:-1])
    left = reshape(expand(widened(a), shape), (images, 1, 1, bins, 2))
    right = reshape(expand(widened(b), shape[first:]), (1, 1, 1, bins, 2))
    return as_type(reshape(ComplexProduct(conjugate)(left, right), shape), a.dtype)
