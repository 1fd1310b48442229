"""Element-wise layers, with NumPy's broadcasting.

Each is defined once, as a function on `Expr` with the decorator `elementwise`. Its kernel source, its NumPy evaluation
and the range of its values all come from that function. A chain of these layers is fused into one kernel, or into the
end of the kernel of a convolution or a matrix product.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, overload

import numpy as np
import numpy.typing as npt

from ..compiler.dialect import kernel_source, type_text
from ..compiler.network.work import each_element
from ..compiler.render.scalar_code import Signature, Statements
from ..graph.errors import GraphError
from ..graph.records import Array, DType
from ..ir.arithmetic import HALF
from ..ir.expr import BOOL, FLOAT, LONG, Expr, convert, walk
from ..ir.expr_ranges import range_of
from ..ir.intervals import Interval
from ..ir.network import Application, Layer, Shape, Symbol, Work
from ..ir.routine import Launch
from .lowering import Definition, device_operand, device_result, kernel_type, numpy_expression, numpy_function

MAX_BUFFERS = 3  # inputs; with the output, that is all the buffers that OpenGL ES 3.1 guarantees
_MAX_TERMS = 32
_INT32 = np.iinfo(np.int32)
_WITHIN_INT32 = Interval(_INT32.min + 1, _INT32.max - 1)  # no saturated value equals any of these
# These operations give the saturated result when they are given saturated operands.
_ORDERING = "variable", "const", "min", "max", "select", "sign"
_KEEPING_MASKS = "add", "subtract", "negative", "cast", "select", "maximum", "minimum"


@dataclass(frozen=True)
class Formula:
    """An element-wise operation. Calling it on symbols adds it to a network.

    `define` maps the operands, as expressions, to the result, and other definitions may call it. It is traced once for
    each combination of types, so it may test `is_float`. `must_fit` makes NumPy raise a `GraphError` if the result's
    type cannot hold the result. Unless it `rounds`, a conversion to float16 takes effect only if the result is stored.
    `elementwise` describes the other fields.
    """

    name: str
    define: Definition
    dtype: DType | None = None
    limits: Interval | None = None
    must_fit: bool = False
    rounds: bool = field(default=True, repr=False)

    def __call__(self, *inputs: Symbol, dtype: npt.DTypeLike | None = None) -> Symbol:
        """Returns the result as `dtype`. The default is the formula's own type, or else `leading_type(inputs)`."""
        result = np.dtype(
            next(each for each in (dtype, self.dtype, leading_type(inputs)) if each is not None)
        )
        return Pointwise((Term(self, tuple(range(len(inputs))), result),))(*inputs)


@overload
def elementwise(define: Definition, /) -> Formula: ...
@overload
def elementwise(
    *, name: str | None = None, dtype: DType | None = None, limits: Interval | None = None
) -> Callable[[Definition], Formula]: ...
def elementwise(
    define: Definition | None = None,
    /,
    *,
    name: str | None = None,
    dtype: DType | None = None,
    limits: Interval | None = None,
) -> Formula | Callable[[Definition], Formula]:
    """Turns a function on expressions into an element-wise layer.

    `name` is shown in plans, and defaults to the function's. `dtype` is the type of the result, if that does not follow
    the operands. `limits` is the range of the result, for a function whose range interval arithmetic cannot find.
    """

    def decorate(function: Definition) -> Formula:
        return Formula(name or function.__name__.replace("_", " "), function, dtype, limits)

    return decorate if define is None else decorate(define)


class Term(NamedTuple):
    """One use of a formula in a `Pointwise` layer, with a result of type `dtype`.

    In `operands`, `k` stands for input `k` of the layer, and `~k` for the result of its term `k`.
    """

    formula: Formula
    operands: tuple[int, ...]
    dtype: DType


def is_scalar(symbol: Symbol) -> bool:
    """Returns whether `symbol` is a constant of one element, which a kernel takes as an argument and not a buffer."""
    return symbol.value is not None and symbol.size == 1


def leading_type(symbols: Sequence[Symbol]) -> DType:
    """Returns the type of the first symbol. If that is a float, the first float that is not a constant decides."""
    floats = [each.dtype for each in symbols if each.dtype.kind == "f" and each.value is None]
    return floats[0] if floats and symbols[0].dtype.kind == "f" else symbols[0].dtype


@dataclass(frozen=True)
class Pointwise(Layer):
    """A chain of element-wise operations that runs as one layer. Its output is the result of the last of `terms`."""

    terms: tuple[Term, ...]

    @property
    def name(self) -> str:
        return "+".join(term.formula.name for term in self.terms)

    @property
    def passes_masks(self) -> bool:
        return all(term.formula.name in _KEEPING_MASKS for term in self.terms)

    def without_rounding(self) -> Pointwise:
        return Pointwise(
            tuple(each._replace(formula=replace(each.formula, rounds=False)) for each in self.terms)
        )

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        shapes = [each.shape for each in inputs]
        try:
            return [(np.broadcast_shapes(*shapes), self.terms[-1].dtype)]
        except ValueError:
            raise GraphError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast") from None

    def _operand_types(self, term: Term, inputs: Sequence[Symbol]) -> tuple[DType, ...]:
        return tuple(inputs[k].dtype if k >= 0 else self.terms[~k].dtype for k in term.operands)

    def numpy(self, *inputs: Array) -> Array:
        values: list[Array] = []
        for number, (formula, operands, dtype) in enumerate(self.terms, 1):
            if dtype == HALF and number < len(self.terms) and not (formula.rounds and formula.name == "cast"):
                dtype = FLOAT  # as on a device
            given = [inputs[k] if k >= 0 else values[~k] for k in operands]
            result = numpy_function(formula.define, tuple([each.dtype for each in given]), dtype)(given)
            values.append(result.astype(dtype, copy=False))
            if formula.must_fit and values[-1] != result:
                raise GraphError(f"the number {result} does not fit {dtype}, the type that it must take here")
        output = values[-1]
        if all(each.shape in (output.shape, ()) for each in inputs):
            return output
        return np.broadcast_to(output, np.broadcast_shapes(*(each.shape for each in inputs)))

    def ranges(self, inputs: Sequence[Symbol], given: Sequence[Interval]) -> Sequence[Interval]:
        found: list[Interval] = []
        for term in self.terms:
            expr = numpy_expression(term.formula.define, self._operand_types(term, inputs))
            operands = [given[k] if k >= 0 else found[~k] for k in term.operands]
            found.append((term.formula.limits or range_of(expr, operands)).as_type(term.dtype))
        return found[-1:]

    def allows_saturation(self, inputs: Sequence[Symbol], given: Sequence[Interval]) -> bool:
        if len(self.terms) > 1:
            return False
        [term] = self.terms
        if term.dtype == BOOL:  # a comparison, or a test for zero
            return sum(not _WITHIN_INT32.holds(each) for each in given) <= 1
        expr = numpy_expression(term.formula.define, self._operand_types(term, inputs))
        return term.dtype == LONG and all(
            each.dtype in (LONG, BOOL) and each.operation in _ORDERING for each in walk([expr])
        )

    def launches(self, work: Work) -> Sequence[Launch]:
        inputs = [each.symbol for each in work.inputs]
        names = [f"in{number}" for number in range(len(inputs))]
        source, scalars = self.function("combined", inputs, names, work.outputs[0].shape)
        source += "void pointwise() {\n"
        source += "    if (element < size) out0_set(global_z, element, combined(global_z, element));\n}\n"
        return [each_element(source, "pointwise", work, scalars=scalars)]

    def function(
        self,
        name: str,
        inputs: Sequence[Symbol],
        buffers: Sequence[str | None],
        shape: Shape,
        *,
        native: bool = False,
    ) -> tuple[str, dict[str, float]]:
        """Returns the source of a kernel function `name(frame, i)`, and the scalars that it needs.

        The function computes element `i` of an output of `shape`. `buffers` has the name of the operand that each input
        is read from. Where a name is None, the function takes that input's value as a further argument.
        With `native`, it divides and exponentiates with a GPU's own instructions, which are good to about 20 bits.
        """
        scalars: dict[str, float] = {}
        lines, parameters = [], "int frame, int i"
        for number, (symbol, buffer) in enumerate(zip(inputs, buffers, strict=True)):
            declared = f"{type_text(kernel_type(symbol.dtype))} given{number}"
            if buffer is None:
                parameters += f", {declared}"
            elif is_scalar(symbol):
                scalars[f"{name}_number{number}"] = _number(symbol)
                lines.append(f"{declared} = {name}_number{number};")
            else:
                index = _broadcast_index(f"{name}_{number}", symbol.shape, shape, scalars)
                lines.append(f"{declared} = {buffer}_get(frame, {index});")
        result = self._device_expression(inputs)
        # `exact` would forbid fused multiply-adds, also in the sums of a convolution that this function finishes.
        render = Statements(Signature(()), lambda _, line: lines.append(line), exact=False, native=native)
        lines.append(f"return {render(result)};")
        body = "".join(f"    {line}\n" for line in lines)
        head = f"{type_text(result.dtype)} {name}({parameters})"
        return f"{kernel_source('nn_math')}{head} {{\n{body}}}\n", scalars

    def _device_expression(self, inputs: Sequence[Symbol]) -> Expr:
        """Returns the whole chain as one expression in the kernel's variables `given0`, `given1` and so on."""
        given = [device_operand(f"given{number}", each.dtype) for number, each in enumerate(inputs)]
        values: list[Expr] = []
        for term in self.terms:
            value = term.formula.define(*(given[k] if k >= 0 else values[~k] for k in term.operands))
            dtype = FLOAT if term.dtype == HALF and not term.formula.rounds else term.dtype
            values.append(device_result(value, self._operand_types(term, inputs), dtype))
        return convert(values[-1], kernel_type(self.terms[-1].dtype))

    def then(
        self, inputs: Sequence[Symbol], result: Symbol, reader: Pointwise, reads: Sequence[Symbol]
    ) -> tuple[Pointwise, list[Symbol]]:
        """Returns this layer fused with the layer `reader` that follows it, and the inputs of the fused layer.

        This layer computes `result` from `inputs`, and `reader` reads `reads`. The fused inputs start with `inputs`.
        """
        merged = [
            *inputs,
            *dict.fromkeys(each for each in reads if each is not result and each not in inputs),
        ]
        count = len(self.terms)

        def renumbered(k: int) -> int:
            return k - count if k < 0 else ~(count - 1) if reads[k] is result else merged.index(reads[k])

        later = [term._replace(operands=tuple(map(renumbered, term.operands))) for term in reader.terms]
        return Pointwise((*self.terms, *later)), merged

    def absorb(self, own: Application, reader: Application) -> tuple[Layer, Sequence[Symbol]] | None:
        [result] = own.outputs
        if not isinstance(reader.layer, Pointwise) or result.size != reader.outputs[0].size:
            return None
        layer, inputs = self.then(own.inputs, result, reader.layer, reader.inputs)
        fits = sum(not is_scalar(each) for each in inputs) <= MAX_BUFFERS and len(layer.terms) <= _MAX_TERMS
        return (layer, inputs) if fits else None

    def overwrites(self, *inputs: Symbol) -> Sequence[int]:
        size = math.prod(np.broadcast_shapes(*(each.shape for each in inputs)))
        return [number for number, each in enumerate(inputs) if each.size == size]


def _number(symbol: Symbol) -> float:
    """Returns a constant of one element as a kernel's argument: uint32 as its bits, and int64 saturated to 32 bits."""
    assert symbol.value is not None
    if symbol.dtype.kind == "f":
        return float(symbol.value.item())
    if symbol.dtype == np.uint32:
        return int(symbol.value.astype(np.int32).item())
    return max(_INT32.min, min(int(symbol.value.item()), _INT32.max))


def _broadcast_index(name: str, own: Shape, shape: Shape, scalars: dict[str, float]) -> str:
    """Returns the source of the index into a tensor of shape `own` that broadcasts to element `i` of `shape`.

    The sizes that it needs are added to `scalars`, under names that start with `name`.
    """
    if math.prod(own) == math.prod(shape):
        return "i"
    sides = [pair for pair in itertools.zip_longest(own[::-1], shape[::-1], fillvalue=1) if pair[1] > 1]
    parts: list[str] = []
    inner = stride = 1
    for varies, run in itertools.groupby(sides, lambda pair: pair[0] > 1):
        length = math.prod(side for _, side in run)
        if varies:
            key = f"{name}_{len(parts)}"
            scalars |= {f"{key}_inner": inner, f"{key}_length": length, f"{key}_stride": stride}
            parts.append(f"i / {key}_inner % {key}_length * {key}_stride")
            stride *= length
        inner *= length
    return " + ".join(parts) or "0"
