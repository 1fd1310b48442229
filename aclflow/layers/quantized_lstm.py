"""An LSTM in integer arithmetic, with the formats of the Arm Compute Library's LSTMLayerQuantized.

The input and the hidden state are uint8, where 128 stands for 0 and a step is 1/128. The others are int16: the gates
have 12 bits of fraction before their activations and 15 after, and the cell state has 11.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from ..compiler.dialect import kernel_source
from ..graph.errors import GraphError
from ..graph.records import Array
from ..ir.expr import INT
from ..ir.network import Symbol, Work, constant
from . import formulas as f
from .epilogue import OutputCode
from .fixed_point import fixed_point_multiply, multiplier_and_shift
from .integer_products import integer_matmul
from .pointwise import Pointwise, Term
from .recurrence import Cell, Recurrence
from .recurrent import RecurrentOperands, checked_lengths
from .shapes import expand, reshape, transpose

_ZERO = 128
_LOW, _HIGH = -(1 << 15), (1 << 15) - 1
_MAX_DEPTH = (1 << 31) // (128 * 255) - 1  # inputs and units together, so that a gate's sum fits in 32 bits
_RESCALE = Pointwise((Term(fixed_point_multiply, (0, 1, 2), INT),))


@cache
def _activations() -> Symbol:
    """Returns the sigmoid, and then the tanh, of every gate from the least to the greatest, rounded to nearest."""
    gates = np.arange(_LOW, _HIGH + 1) / 4096
    exact = np.stack([1 / (1 + np.exp(-gates)), np.tanh(gates)])
    return constant(np.rint(exact * 32768).clip(_LOW, _HIGH), np.int16)


def _shifted(x: Array, bits: int) -> Array:
    """Returns `x / 2**bits`, with halves rounded away from zero."""
    return np.asarray((x + (1 << bits - 1) - (x < 0)) >> bits, INT)


@dataclass(frozen=True)
class QuantizedLstmCell(Cell):
    """Its gates are input, forget, cell and output, and its hidden state has had its zero point subtracted.

    `multiplier` and `shift` bring a gate's sum to 12 bits of fraction. The further weights are `_activations`.
    """

    name, gates = "quantized lstm", 4
    multiplier: int
    shift: int

    def numpy(self, turn: int, operands: Sequence[Array]) -> tuple[Array, Array]:
        table = np.asarray(_activations().value)

        def activated(which: int, x: Array) -> Array:
            return np.asarray(table[which, x.clip(_LOW, _HIGH) - _LOW], INT)

        totals = np.add(operands[:4], operands[4:8])
        gates = _RESCALE.numpy(totals, np.asarray(self.multiplier, INT), np.asarray(self.shift, INT))
        taken, kept, new, shown = map(activated, (0, 0, 1, 0), gates)
        cell = (_shifted(kept * operands[-1], 15) + _shifted(taken * new, 19)).clip(_LOW, _HIGH)
        return cell, _shifted(_shifted(shown * activated(1, 2 * cell), 15), 8).clip(-_ZERO, _ZERO - 1)

    def code(self, work: Work) -> OutputCode:
        operands = [Symbol((), INT), constant(self.multiplier, INT), constant(self.shift, INT)]
        source, scalars = _RESCALE.function("rescaled", operands, [None, "number", "number"], ())
        return OutputCode(source + kernel_source("nn_quantized_lstm"), scalars)


def quantized_lstm(
    backward: tuple[bool, ...], x: Symbol, given: RecurrentOperands, scale: float, zero_point: Symbol
) -> list[Symbol]:
    """Returns what `recurrent` does, for operands of the right shapes whose weights share `scale` and `zero_point`."""
    (steps, batch, inputs), (directions, rows, units) = x.shape, given.recurrent_weights.shape
    types = {"weights": zero_point.dtype, "recurrent_weights": zero_point.dtype, "bias": INT}
    for name, dtype in (types | {"hidden": np.dtype(np.uint8), "cell": np.dtype(np.int16)}).items():
        if (symbol := getattr(given, name)) is not None and symbol.dtype != dtype:
            raise GraphError(f"its {name} must be {dtype}, not {symbol.dtype}")
    if inputs + units > _MAX_DEPTH:
        raise GraphError(f"its inputs and units may add up to {_MAX_DEPTH:,}, not {inputs + units:,}")

    def centred(symbol: Symbol, zero: Symbol) -> Symbol:
        return f.subtract(f.as_type(symbol, INT), f.as_type(zero, INT))

    zero, zeros = constant(_ZERO, np.uint8), expand(constant(0, INT), (batch, directions, units))
    matrix = transpose(reshape(given.weights, (directions * rows, inputs)), (1, 0))
    projected = integer_matmul(x, matrix, zero, zero_point)
    projected = f.add(projected, reshape(given.bias, (directions * rows,))) if given.bias else projected
    multiplier, shift = map(int, multiplier_and_shift(np.asarray(scale * 4096 / _ZERO)))
    outputs, hidden, cell = Recurrence(QuantizedLstmCell(multiplier, shift), backward).apply(
        reshape(projected, (steps, batch, directions, 4, units)),
        reshape(centred(given.recurrent_weights, zero_point), (directions, 4, units, units)),
        _activations(),
        checked_lengths(given.lengths, steps, batch),
        centred(given.hidden, zero) if given.hidden else zeros,
        f.as_type(given.cell, INT) if given.cell else zeros,
    )
    return [*(f.add(each, zero, dtype=np.uint8) for each in (outputs, hidden)), f.as_type(cell, np.int16)]
