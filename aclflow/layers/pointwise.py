"""Element-wise layers with NumPy's broadcasting. A chain of them is one kernel, or the end of another."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from ..compiler.dialect import kernel_source
from ..compiler.network.work import each_element
from ..graph.errors import GraphError
from ..graph.records import Array, DType
from ..ir.intervals import Interval
from ..ir.network import Application, Layer, Shape, Symbol, Work
from ..ir.routine import Launch
from .formula_ranges import RANGES

MAX_BUFFERS = 3  # with the output, as many as OpenGL ES 3.1 promises
_MAX_TERMS = 32
_INT32 = np.iinfo(np.int32)
_WITHIN_INT32 = Interval(_INT32.min + 1, _INT32.max - 1)  # no saturated value equals any of these
_ORDERING = "maximum", "minimum", "clip", "relu", "select", "sign", "floor", "ceil", "round"


@dataclass(frozen=True)
class Formula:
    """`code` is a kernel expression in `{0}`, `{1}`, ..., which are each a `float`, `int` or `uint`.

    As a function it gets the types of the result and of the operands. It may call `kernels/nn_math.kernel`.
    """

    name: str
    code: str | Callable[..., str]
    numpy: Callable[..., Any]
    gives: DType | None = None

    def __call__(self, *inputs: Symbol, dtype: npt.DTypeLike | None = None) -> Symbol:
        """The result has the type of the first input unless told, or that is a float constant."""
        result = np.dtype(
            next(each for each in (dtype, self.gives, leading_type(inputs)) if each is not None)
        )
        return Pointwise((Term(self, tuple(range(len(inputs))), result),))(*inputs)


class Term(NamedTuple):
    """An operand `k` is input `k`, and `~k` is the value of term `k`."""

    formula: Formula
    operands: tuple[int, ...]
    dtype: DType


def is_scalar(symbol: Symbol) -> bool:
    """Such a constant is an argument of the kernel, and takes no buffer."""
    return symbol.value is not None and symbol.size == 1


def leading_type(symbols: Sequence[Symbol]) -> DType:
    """The type of the first, except that a float constant yields to the width of floats that are computed."""
    floats = [each.dtype for each in symbols if each.dtype.kind == "f" and each.value is None]
    return floats[0] if floats and symbols[0].dtype.kind == "f" else symbols[0].dtype


def working_type(dtype: DType) -> str:
    return "float" if dtype.kind == "f" else "int"


@dataclass(frozen=True)
class Pointwise(Layer):
    """The value of the last of `terms`."""

    terms: tuple[Term, ...]

    @property
    def name(self) -> str:
        return "+".join(term.formula.name for term in self.terms)

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        shapes = [each.shape for each in inputs]
        try:
            return [(np.broadcast_shapes(*shapes), self.terms[-1].dtype)]
        except ValueError:
            raise GraphError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast") from None

    def numpy(self, *inputs: Array) -> Array:
        values: list[Array] = []
        for formula, operands, dtype in self.terms:
            given = [inputs[k] if k >= 0 else values[~k] for k in operands]
            result = formula.numpy(*(a.astype(np.float32) if a.dtype == np.float16 else a for a in given))
            values.append(np.asarray(result).astype(dtype, copy=False))
        return np.broadcast_to(values[-1], np.broadcast_shapes(*(each.shape for each in inputs)))

    def ranges(self, inputs: Sequence[Symbol], given: Sequence[Interval]) -> Sequence[Interval]:
        found: list[Interval] = []
        for formula, operands, dtype in self.terms:
            rule = RANGES.get(formula.name)
            ranges = (given[k] if k >= 0 else found[~k] for k in operands)
            found.append(Interval.of_type(dtype) if rule is None else rule(*ranges).as_type(dtype))
        return found[-1:]

    def allows_saturation(self, inputs: Sequence[Symbol], given: Sequence[Interval]) -> bool:
        if len(self.terms) > 1:
            return False
        [(formula, _, dtype)] = self.terms
        if dtype.kind == "b":  # a comparison, or a test for zero
            return sum(not _WITHIN_INT32.holds(each) for each in given) <= 1
        return formula.name in _ORDERING and dtype == np.int64

    def launches(self, work: Work) -> Sequence[Launch]:
        inputs = [each.symbol for each in work.inputs]
        names = [f"in{number}" for number in range(len(inputs))]
        source, scalars = self.function("combined", inputs, names, work.outputs[0].shape)
        source += "void pointwise() {\n"
        source += "    if (element < size) out0_set(global_z, element, combined(global_z, element));\n}\n"
        return [each_element(source, "pointwise", work, scalars=scalars)]

    def function(
        self, name: str, inputs: Sequence[Symbol], buffers: Sequence[str | None], shape: Shape
    ) -> tuple[str, dict[str, float]]:
        """The source of `name(frame, i)`, which gives element `i` of `shape`, and the scalars that it needs.

        `buffers` names each input's operand. If one is None, its value is a third argument of the function.
        """
        scalars: dict[str, float] = {}
        lines, parameters = [], "int frame, int i"
        for number, (symbol, buffer) in enumerate(zip(inputs, buffers, strict=True)):
            declared = f"{working_type(symbol.dtype)} given{number}"
            if buffer is None:
                parameters += f", {declared}"
            elif is_scalar(symbol):
                scalars[f"{name}_number{number}"] = _number(symbol)
                lines.append(f"{declared} = {name}_number{number};")
            else:
                index = _broadcast_index(f"{name}_{number}", symbol.shape, shape, scalars)
                lines.append(f"{declared} = {buffer}_get(frame, {index});")
        for number, (formula, operands, dtype) in enumerate(self.terms):
            types = [inputs[k].dtype if k >= 0 else self.terms[~k].dtype for k in operands]
            code = formula.code if isinstance(formula.code, str) else formula.code(dtype, *types)
            names = [f"given{k}" if k >= 0 else f"term{~k}" for k in operands]
            code = code.format(
                *(f"uint({n})" if t == np.uint32 else n for n, t in zip(names, types, strict=True))
            )
            lines.append(f"{working_type(dtype)} term{number} = {_as(dtype, code)};")
        lines.append(f"return term{len(self.terms) - 1};")
        body = "".join(f"    {line}\n" for line in lines)
        head = f"{working_type(self.terms[-1].dtype)} {name}({parameters})"
        return f"{kernel_source('nn_math')}{head} {{\n{body}}}\n", scalars

    def then(
        self, inputs: Sequence[Symbol], result: Symbol, reader: Pointwise, reads: Sequence[Symbol]
    ) -> tuple[Pointwise, list[Symbol]]:
        """This layer, which makes `result` of `inputs`, and then `reader` of `reads`. `inputs` stay first."""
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
    assert symbol.value is not None
    if symbol.dtype.kind == "f":
        return float(symbol.value.item())
    if symbol.dtype == np.uint32:
        return int(symbol.value.astype(np.int32).item())
    return max(_INT32.min, min(int(symbol.value.item()), _INT32.max))


def _as(dtype: DType, code: str) -> str:
    """Narrow integers wrap round, as NumPy's do. float16 is rounded only where it is stored."""
    if dtype.kind == "b":
        return f"int(bool({code}))"
    if dtype.kind == "f" or dtype.itemsize >= 4:
        return f"{working_type(dtype)}({code})"
    mask, sign = (1 << 8 * dtype.itemsize) - 1, (dtype.kind == "i") << 8 * dtype.itemsize - 1
    return f"((int({code}) & {mask}) ^ {sign}) - {sign}" if sign else f"int({code}) & {mask}"


def _broadcast_index(name: str, own: Shape, shape: Shape, scalars: dict[str, float]) -> str:
    """The element of a tensor of shape `own` that lines up with element `i` of `shape`."""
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
