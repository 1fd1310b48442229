"""The cells of RNN, LSTM and GRU layers. Like element-wise layers, each is defined once, on expressions."""

from __future__ import annotations

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..graph.records import Array, DType
from ..ir.arithmetic import largest, smallest
from ..ir.expr import FLOAT, Expr
from ..ir.network import Symbol, Work
from . import activations, formulas
from .epilogue import OutputCode
from .pointwise import Formula, Pointwise, Term
from .recurrence import MAX_EXTRAS, MAX_GATES, OPERANDS, Cell

# Each activation's definition, and the defaults of its parameters.
ACTIVATIONS: dict[str, tuple[Callable[..., Expr], tuple[float, ...]]] = {
    "sigmoid": (formulas.sigmoid.define, ()),
    "tanh": (formulas.tanh.define, ()),
    "relu": (formulas.relu.define, ()),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1, 0)),
    "leaky_relu": (activations.leaky_relu.define, (0.01,)),
    "thresholded_relu": (activations.thresholded_relu.define, (1,)),
    "scaled_tanh": (lambda x, alpha, beta: alpha * formulas.tanh.define(beta * x), (1, 1)),
    "hard_sigmoid": (activations.hard_sigmoid.define, (0.2, 0.5)),
    "elu": (activations.elu.define, (1,)),
    "softsign": (activations.softsign.define, ()),
    "softplus": (activations.softplus.define, ()),
}


class Activation(NamedTuple):
    """One of `ACTIVATIONS`, with all of its parameters."""

    name: str
    parameters: tuple[float, ...] = ()


class Unit:
    """The operands of one unit's update, as expressions: those that `Cell` lists, and then the cell's `numbers`."""

    def __init__(self, cell: FloatCell, operands: Sequence[Expr]) -> None:
        rest, self._cell = iter(operands), cell
        (
            self.inputs,
            self.sums,
            self.extras,
            (self.hidden, self.cell, self._clip, self.cell_clip),
            *self._parameters,
        ) = (
            list(itertools.islice(rest, count))
            for count in (
                MAX_GATES,
                MAX_GATES,
                MAX_EXTRAS,
                4,
                *(len(each.parameters) for each in cell.activations),
            )
        )

    def total(self, gate: int) -> Expr:
        return self.inputs[gate] + self.sums[gate]

    def activated(self, number: int, x: Expr) -> Expr:
        return ACTIVATIONS[self._cell.activations[number].name][0](x, *self._parameters[number])

    def gate(self, number: int, x: Expr) -> Expr:
        """Returns activation `number` of `x`, after the cell's `clip`."""
        return self.activated(number, x if self._cell.clip == math.inf else _clipped(x, self._clip))


def _clipped(x: Expr, limit: Expr) -> Expr:
    return smallest(largest(x, -limit), limit)


@dataclass(frozen=True)
class _Result:
    """The definition of one result of a cell's update. Equal ones share their traces."""

    cell: FloatCell
    turn: int
    which: int

    def __call__(self, *operands: Expr) -> Expr:
        return self.cell.update(self.turn, Unit(self.cell, operands))[self.which]


@dataclass(frozen=True)
class FloatCell(Cell):
    """A cell on floats. `order` has a letter for each gate, in the order of the weights.

    `clip` limits the size of the gates before their activations, and `cell_clip` that of an LSTM's cell state.
    """

    activations: tuple[Activation, ...]
    order: str = "h"
    clip: float = math.inf
    cell_clip: float = math.inf

    @abstractmethod
    def update(self, turn: int, unit: Unit) -> tuple[Expr, Expr]:
        """Returns the next cell state and the next vector."""

    @cached_property
    def numbers(self) -> list[Symbol]:
        """The constants that an update takes. They are arguments of the kernel, so other values need no other one."""
        parameters = (value for each in self.activations for value in each.parameters)
        return list(map(formulas.number, (self.clip, self.cell_clip, *parameters)))

    def _layer(self, turn: int, which: int, dtype: DType) -> Pointwise:
        operands = tuple(range(OPERANDS + len(self.numbers)))
        return Pointwise((Term(Formula(self.name, _Result(self, turn, which)), operands, dtype),))

    def numpy(self, turn: int, operands: Sequence[Array]) -> tuple[Array, Array]:
        given = [*operands, *(np.asarray(each.value) for each in self.numbers)]
        cell, vector = (self._layer(turn, which, operands[-1].dtype).numpy(*given) for which in range(2))
        return cell, vector

    def code(self, work: Work) -> OutputCode:
        symbols = [*[Symbol((), FLOAT)] * OPERANDS, *self.numbers]
        buffers = [*[None] * OPERANDS, *["number"] * len(self.numbers)]
        scalars: dict[str, float] = {}
        source, arguments = "", ", ".join(f"given[{k}]" for k in range(OPERANDS))
        for which, name in enumerate(("cell", "vector")):
            calls = []
            for turn in range(len(self.turns)):
                text, own = self._layer(turn, which, FLOAT).function(f"{name}{turn}", symbols, buffers, ())
                source, scalars = source + text, scalars | own
                calls.append(f"{name}{turn}(0, 0, {arguments})")
            value = calls[0] if len(calls) == 1 else f"turn == 0 ? {' : '.join(calls)}"
            source += f"float next_{name}(int turn, float given[{OPERANDS}]) {{\n    return {value};\n}}\n"
        return OutputCode(source, scalars)


@dataclass(frozen=True)
class RnnCell(FloatCell):
    name, gates = "rnn", 1

    def update(self, turn: int, unit: Unit) -> tuple[Expr, Expr]:
        return unit.cell, unit.gate(0, unit.total(0))


@dataclass(frozen=True)
class LstmCell(FloatCell):
    """Its gates are `i`nput, `f`orget, `c`ell and `o`utput. The further weights are peepholes, for all but `c`.

    If it is `coupled`, the forget gate is one minus the input gate.
    """

    name, gates = "lstm", 4
    peepholes: bool = False
    coupled: bool = False

    @property
    def extras(self) -> int:
        return 3 * self.peepholes

    def update(self, turn: int, unit: Unit) -> tuple[Expr, Expr]:
        def gate(letter: str, cell: Expr) -> Expr:
            total, peephole = unit.total(self.order.index(letter)), self.order.replace("c", "").index(letter)
            return unit.gate(0, total + unit.extras[peephole] * cell if self.peepholes else total)

        taken = gate("i", unit.cell)
        kept = 1 - taken if self.coupled else gate("f", unit.cell)
        cell = kept * unit.cell + taken * unit.gate(1, unit.total(self.order.index("c")))
        cell = cell if self.cell_clip == math.inf else _clipped(cell, unit.cell_clip)
        return cell, gate("o", cell) * unit.activated(2, cell)


@dataclass(frozen=True)
class GruCell(FloatCell):
    """Its gates are `r`eset and `z`, the update, in either order, and then the new `h`idden state.

    With `linear_before_reset`, the reset gate scales the recurrent sum of `h` and its bias, which is the further
    weight. Otherwise it scales the hidden state, and a second turn makes that sum, while the cell state holds the
    update gate.
    """

    name, gates = "gru", 3
    linear_before_reset: bool = True

    @property
    def turns(self) -> tuple[range, ...]:
        return (range(3),) if self.linear_before_reset else (range(2), range(2, 3))

    @property
    def extras(self) -> int:
        return int(self.linear_before_reset)

    def update(self, turn: int, unit: Unit) -> tuple[Expr, Expr]:
        reset, kept = (unit.gate(0, unit.total(self.order.index(letter))) for letter in "rz")
        if self.linear_before_reset:
            total = unit.inputs[2] + reset * (unit.sums[2] + unit.extras[0])
        elif turn == 0:
            return kept, reset * unit.hidden
        else:
            kept, total = unit.cell, unit.total(2)
        return unit.cell, (1 - kept) * unit.gate(1, total) + kept * unit.hidden
