"""The part of a recurrent layer that must run step by step. What the inputs add to the gates is computed beforehand.

One kernel serves any number of steps. A *turn* multiplies a vector by recurrent weights, and then updates each unit.
Most cells take one turn for each step, and their vector is the hidden state.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ..compiler.dialect import kernel_source
from ..compiler.network.work import each_element
from ..graph.records import Array, DType
from ..ir.network import Layer, Shape, Symbol, Work
from ..ir.routine import MAX_GROUPS, Launch, Target
from .epilogue import OutputCode
from .gemm import cores
from .weighted_sum import sum_source

MAX_GATES, MAX_EXTRAS = 4, 3
OPERANDS = 2 * MAX_GATES + MAX_EXTRAS + 2
_LANES = 8  # the items of a GPU that share the sums of one unit
_RESIDENT_UNITS = 1024  # the longest vector that a group keeps in shared memory
_RESIDENT_WEIGHTS = (
    1 << 18
)  # With more, one core takes longer to read them than a launch for each turn costs.
_MANY_TURNS = 4096  # With more, a launch for each would be slow to prepare.
_UNITS_OF_A_CORE = 64
_LOOP_BUDGET = 50_000  # llvmpipe ends an invocation's loops after 65,535 iterations in all.
_TURN_EFFORT = 50_000  # what NumPy's calls for one turn cost, however small their arrays are


class Cell(ABC):
    """The update of one unit of a recurrent layer. Subclasses are frozen dataclasses.

    An update has `OPERANDS` operands: what the input adds to each of four gates, the recurrent sums of those gates,
    three further weights, the hidden state, and the cell state. Those that a cell lacks are 0. It gives the next cell
    state and the next vector. The last turn's vector is the step's hidden state.
    """

    name: ClassVar[str]
    gates: ClassVar[int]

    @property
    def turns(self) -> tuple[range, ...]:
        """The gates whose sums each turn of a step needs. There are one or two turns."""
        return (range(self.gates),)

    @property
    def extras(self) -> int:
        """The number of further weights that each unit has."""
        return 0

    @abstractmethod
    def numpy(self, turn: int, operands: Sequence[Array]) -> tuple[Array, Array]: ...

    @abstractmethod
    def code(self, work: Work) -> OutputCode:
        """Returns the kernel functions `next_cell` and `next_vector`, which both take `(int turn, SUM given[])`."""


@dataclass(frozen=True)
class Recurrence(Layer):
    """Runs `cell` along sequences, once for each of the directions in `backward`.

    Its inputs are the gates' inputs (steps, batch, directions, gates, units), the recurrent weights (directions,
    gates, units, units), the further weights (directions, extras, units), the lengths (batch), and the first hidden
    and cell states (batch, directions, units). Its outputs are the hidden states of all steps, and the last of both
    states. Steps beyond a sequence's length give zeros, and so do the last states of an empty one.
    """

    cell: Cell
    backward: tuple[bool, ...]

    @property
    def name(self) -> str:
        return self.cell.name

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        state, dtype = inputs[4].shape, inputs[0].dtype
        return [((inputs[0].shape[0], *state), dtype), (state, dtype), (state, dtype)]

    def effort(self, *inputs: Symbol) -> int:
        steps, batch = inputs[0].shape[:2]
        return steps * (batch * inputs[1].size + _TURN_EFFORT * len(self.cell.turns))

    def numpy(self, *inputs: Array) -> Sequence[Array]:
        gates, weights, extras, lengths, hidden, cell = inputs
        (steps, batch, directions, _, units), dtype = gates.shape, gates.dtype
        if dtype.kind != "f":  # It is exact for these, and BLAS has no integers.
            weights = weights.astype(np.float64)
        matrices = [
            weights[:, t.start : t.stop].reshape(directions, -1, units).swapaxes(1, 2)
            for t in self.cell.turns
        ]
        zero, outputs = np.zeros((), dtype), np.zeros((steps, *hidden.shape), dtype)
        (rows, columns), lengths = np.indices((batch, directions)), lengths[:, None]
        further = [extras[:, k] if k < self.cell.extras else zero for k in range(MAX_EXTRAS)]
        hidden, cell = (np.where(lengths[..., None] > 0, each, zero) for each in (hidden, cell))
        for step in range(lengths.max()):
            is_running = (step < lengths)[..., None]
            places = np.where(np.logical_and(self.backward, step < lengths), lengths - 1 - step, step)
            given, vector = gates[places, rows, columns], hidden
            for turn, (used, matrix) in enumerate(zip(self.cell.turns, matrices, strict=True)):
                sums = (
                    (vector.swapaxes(0, 1) @ matrix)
                    .astype(dtype, copy=False)
                    .reshape(directions, batch, -1, units)
                )
                operands = [given[:, :, g] if g in used else zero for g in range(MAX_GATES)]
                operands += [
                    sums[:, :, g - used.start].swapaxes(0, 1) if g in used else zero for g in range(MAX_GATES)
                ]
                next_cell, vector = self.cell.numpy(turn, [*operands, *further, hidden, cell])
                cell = np.where(is_running, next_cell, cell)
            hidden = np.where(is_running, vector, hidden)
            outputs[places, rows, columns] = np.where(is_running, vector, zero)
        return outputs, hidden, cell

    def _methods(self, work: Work) -> list[str]:
        """Returns the ways to run it, the likely faster first.

        In the "resident" one, a work group runs all units of a sequence through many turns. In the "stepwise" one, each
        turn is a launch, whose groups divide the units among them.
        """
        steps, batch, directions, gates, units = work.inputs[0].shape
        if units > _RESIDENT_UNITS and work.target.schedule != "strips":
            return ["stepwise"]
        fills_cores = not work.steady and work.frames * batch * directions >= cores(work.target)
        is_better = fills_cores or gates * units * units <= _RESIDENT_WEIGHTS or steps > _MANY_TURNS
        return ["resident", "stepwise"][:: 1 if is_better else -1][: 1 if steps > _MANY_TURNS else 2]

    def launches(self, work: Work) -> Sequence[Launch]:
        (steps, batch, directions, gates, units), dtype = work.inputs[0].shape, work.inputs[0].dtype
        target, sequences, turns = work.target, batch * directions, steps * len(self.cell.turns)
        is_resident = work.choose("method", self._methods(work)) == "resident"
        work.scratch("vectors", (2, sequences, units), dtype)
        if target.schedule == "strips":
            entry, group, share = "recur_units", 1, units if is_resident else _UNITS_OF_A_CORE
            at_once = turns if is_resident else 1
        else:
            entry, group = "recur_lanes", _group(target, units if is_resident else 1)
            share = units if is_resident else group // _LANES
            loops = math.ceil(share * _LANES / group) * (units // _LANES + MAX_GATES * (_LANES + 8)) + 8
            at_once = max(1, _LOOP_BUDGET // loops) if is_resident else 1
        code, parts = self.cell.code(work), math.ceil(units / share)
        source = sum_source(dtype) + code.source + kernel_source("nn_recurrence")
        constants = {
            "GATES": gates,
            "EXTRAS": self.cell.extras,
            "TURNS": len(self.cell.turns),
            "FIRST_GATES": len(self.cell.turns[0]),
            "LANES": _LANES,
            "RESIDENT_UNITS": _RESIDENT_UNITS * is_resident,
        }
        scalars = {
            **code.scalars,
            "directions": directions,
            "backward": sum(each << number for number, each in enumerate(self.backward)),
            "sequences": sequences,
            "units": units,
            "parts": parts,
            "share": share,
        }
        lines = math.ceil(sequences * parts / MAX_GROUPS)
        grid = math.ceil(sequences * parts / lines) * group, lines, work.frames
        start = each_element(
            kernel_source("nn_recurrence"), "start_sequences", work, sequences * units, scalars=scalars
        )
        spans = ({"first_turn": k, "end_turn": min(k + at_once, turns)} for k in range(0, turns, at_once))
        return [start, *(Launch(source, entry, grid, (group,), constants, scalars | span) for span in spans)]


def _group(target: Target, units: int) -> int:
    """Returns the size of a GPU's work group that runs this many units at a time, as far as the device allows."""
    fitting = (target.shared_bytes // 4 - 2 * _RESIDENT_UNITS) // MAX_GATES
    most = min(target.max_group, fitting, 128 if units <= 16 else 1024)
    return max(_LANES, 1 << most.bit_length() - 1)
