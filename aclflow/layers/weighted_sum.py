"""The base class of convolutions and matrix products, whose kernels also run the element-wise layers after them."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..compiler.dialect import kernel_source
from ..graph.errors import GraphError
from ..graph.limits import check_size
from ..graph.records import Array, DType
from ..ir.intervals import Interval
from ..ir.network import Application, Layer, Placed, Shape, Symbol, Work, constant
from . import formulas
from .epilogue import OutputCode, epilogue_code, extended, is_along, read_by_channel
from .pointwise import Formula, Pointwise, Term
from .shapes import Reshape

_PRODUCTS_IN_A_STEP = 16


def is_narrow(dtype: DType) -> bool:
    return dtype.kind in "iu" and dtype.itemsize < 4


def sum_type(dtype: DType) -> DType:
    return np.dtype(np.int32) if is_narrow(dtype) else dtype


def sum_source(dtype: DType) -> str:
    """Returns the kernel source that defines the types and functions for summing products of `dtype`."""
    floating = dtype.kind == "f"
    scalar, quad = ("float", "vec4") if floating else ("int", "ivec4")
    return (
        f"#define SUM {scalar}\n#define QUAD {quad}\n#define FLOATING {floating:d}\n{kernel_source('nn_sum')}"
    )


@dataclass(frozen=True, kw_only=True)
class WeightedSum(Layer):
    """A layer whose outputs are sums of products of its first two inputs.

    `epilogue` holds the element-wise layers that were fused into it. Its inputs are the sums, followed by this
    layer's remaining inputs.
    """

    epilogue: Pointwise | None = None

    @abstractmethod
    def shape(self, first: Symbol, second: Symbol) -> Shape: ...

    @abstractmethod
    def depth(self, first: Symbol) -> int:
        """Returns the number of products in each sum."""

    @abstractmethod
    def sums(self, first: Array, second: Array) -> Array: ...

    @abstractmethod
    def channel_axis(self) -> int:
        """Returns the axis of the output along which a bias runs."""

    @abstractmethod
    def scaled(self, weights: Symbol, factors: Symbol) -> Symbol:
        """Returns the weights that multiply each channel of the output by its factor."""

    def _named(self, name: str) -> str:
        return name if self.epilogue is None else f"{name}+{self.epilogue.name}"

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        first, second = inputs[:2]
        alike = first.dtype == second.dtype or (is_narrow(first.dtype) and is_narrow(second.dtype))
        if not alike or first.dtype.kind == "b":
            raise GraphError(
                f"its operands must be numbers of one type, not {first.dtype} and {second.dtype}"
            )
        dtype = sum_type(first.dtype) if self.epilogue is None else self.epilogue.terms[-1].dtype
        return [(self.shape(first, second), dtype)]

    def numpy(self, *inputs: Array) -> Array:
        dtype = inputs[0].dtype
        if narrow := is_narrow(dtype):
            working: DType = np.dtype(np.float64)  # exact for these, and BLAS has no integers
        else:
            working = np.dtype(np.float32) if dtype == np.float16 else dtype
        sums = np.asarray(self.sums(*(each.astype(working, copy=False) for each in inputs[:2])))
        sums = sums.astype(np.int64).astype(np.int32) if narrow else sums
        return sums if self.epilogue is None else self.epilogue.numpy(sums, *inputs[2:])

    def effort(self, *inputs: Symbol) -> int:
        first, second = inputs[:2]
        products = math.prod(self.shape(first, second)) * self.depth(first)
        has_blas = first.dtype.kind == "f" or is_narrow(first.dtype)
        return first.size + second.size + products // (_PRODUCTS_IN_A_STEP if has_blas else 1)

    def ranges(self, inputs: Sequence[Symbol], given: Sequence[Interval]) -> Sequence[Interval]:
        if inputs[0].dtype.kind == "f":
            return ()
        sums = given[0].times(given[1]).sums(self.depth(inputs[0]))
        if self.epilogue is None:
            return [sums]
        total = Symbol((), sum_type(inputs[0].dtype))
        return self.epilogue.ranges([total, *inputs[2:]], [sums.as_type(total.dtype), *given[2:]])

    def biased(self, first: Symbol, second: Symbol, bias: Symbol | None) -> Symbol:
        """Returns the output plus `bias`, which must broadcast to it."""
        [(shape, dtype)] = self.describe(first, second)
        if bias is not None and bias.dtype != dtype:
            raise GraphError(f"the bias must be {dtype}, not {bias.dtype}")
        if bias is not None and not _broadcasts(bias.shape, shape):
            raise GraphError(f"a bias of shape {bias.shape} does not broadcast to the result's {shape}")
        if not first.size or not second.size:
            check_size(shape, dtype)
            zeros = constant(np.zeros(shape, dtype))
            return zeros if bias is None else formulas.add(zeros, bias)
        return (
            self(first, second) if bias is None else replace(self, epilogue=_bias(dtype))(first, second, bias)
        )

    def output_code(self, work: Work) -> OutputCode:
        def read(name: str, operand: Placed) -> str | None:
            # The kernel knows the channel, which spares it the divisions that would find it.
            is_known = self._by_channel(operand.symbol, work.outputs[0].shape)
            return read_by_channel(name, operand.symbol) if is_known else None

        dtype = work.inputs[0].dtype
        (source, scalars), value = epilogue_code(self.epilogue, work, 2, sum_type(dtype), read)
        source += f"void finish(int frame, int i, int channel, SUM total) {{\n    out0_set(frame, i, {value});\n}}\n"
        return OutputCode(sum_source(dtype) + source, scalars)

    def _by_channel(self, operand: Symbol, shape: Shape) -> bool:
        return is_along(operand, shape, self.channel_axis())

    def absorb(self, own: Application, reader: Application) -> tuple[Layer, Sequence[Symbol]] | None:
        [result] = own.outputs
        if not isinstance(reader.layer, Pointwise) or result.shape != reader.outputs[0].shape:
            return None
        if (folded := self._into_weights(own, reader.layer, reader.inputs)) is not None:
            return folded
        found = extended(self.epilogue, own, 2, reader)
        return found and (replace(self, epilogue=found[0]), found[1])

    def _into_weights(
        self, own: Application, reader: Pointwise, reads: Sequence[Symbol]
    ) -> tuple[Layer, Sequence[Symbol]] | None:
        """Folds `reader` into the weights and the bias, and returns the new layer and its inputs, or None.

        This is possible if `reader` is arithmetic with a constant for each channel, as batch normalization is. It
        then costs nothing at run time.
        """
        [result], (first, weights, *extras) = own.outputs, own.inputs
        dtype, others = weights.dtype, [each for each in reads if each is not result]
        if dtype.kind != "f" or weights.value is None or self.epilogue not in (None, _bias(dtype)):
            return None
        if not all(e.value is not None and self._by_channel(e, result.shape) for e in [*extras, *others]):
            return None
        if (line := _linear(reader, reads, result)) is None:
            return None
        bias = extras[0] if extras else constant(0, dtype)
        for formula, operand in line:
            bias = formula(bias, operand)
            if formula.name in ("multiply", "divide"):
                factors = formula(formulas.widened(constant(1, dtype)), operand)
                weights = self.scaled(weights, Reshape((factors.size,))(factors))
        if not all(each.value is not None and np.isfinite(each.value).all() for each in (weights, bias)):
            return None
        return replace(self, epilogue=_bias(dtype)), [first, weights, bias]


def _bias(dtype: DType) -> Pointwise:
    return Pointwise((Term(formulas.add, (0, 1), dtype),))


def _broadcasts(own: Shape, shape: Shape) -> bool:
    return len(own) <= len(shape) and all(a in (1, b) for a, b in zip(own[::-1], shape[::-1], strict=False))


def _linear(layer: Pointwise, reads: Sequence[Symbol], result: Symbol) -> list[tuple[Formula, Symbol]] | None:
    """Returns `layer` as a list of operations that are applied to `result` in turn, each with its other operand.

    It returns None unless each term adds, subtracts, multiplies or divides by one of the other `reads`.
    """
    line = []
    for number, (formula, operands, dtype) in enumerate(layer.terms):
        if formula.name not in ("add", "subtract", "multiply", "divide") or dtype != result.dtype:
            return None
        running = ~(number - 1) if number else reads.index(result)
        left, right = (
            operands[::-1] if formula.name in ("add", "multiply") and operands[1] == running else operands
        )
        if left != running or right < 0 or reads[right] is result:
            return None
        line.append((formula, reads[right]))
    return line
