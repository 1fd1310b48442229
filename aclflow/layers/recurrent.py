"""RNN, LSTM and GRU layers: one matrix product for the inputs of all steps, and then the recurrence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..graph.errors import GraphError
from ..ir.expr import INT
from ..ir.network import Shape, Symbol, constant
from . import formulas as f
from .cells import FloatCell, GruCell
from .joining import concatenate
from .matmul import matmul
from .pointwise import leading_type
from .recurrence import Recurrence
from .shapes import expand, reshape, sliced

# For each direction of a layer, whether it runs backward.
DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


class RecurrentOperands(NamedTuple):
    """The operands of a recurrent layer besides its input. Those that are None are zeros, or the full length."""

    weights: Symbol  # (directions, gates * units, inputs)
    recurrent_weights: Symbol  # (directions, gates * units, units)
    bias: Symbol | None = None  # (directions, gates * units)
    recurrent_bias: Symbol | None = None
    peepholes: Symbol | None = None  # (directions, 3 * units)
    lengths: Symbol | None = None  # (batch,)
    hidden: Symbol | None = None  # (batch, directions, units)
    cell: Symbol | None = None

    @staticmethod
    def shapes(x: Symbol, directions: int, gates: int, units: int) -> dict[str, Shape]:
        """Returns the shape of each operand, for `x` of shape (steps, batch, inputs)."""
        (_, batch, inputs), rows = x.shape, (directions, gates * units)
        state = batch, directions, units
        shapes = (*rows, inputs), (*rows, units), rows, rows, (directions, 3 * units), (batch,), state, state
        return dict(zip(RecurrentOperands._fields, shapes, strict=True))


def check_sequences(x: Symbol) -> None:
    if x.ndim != 3:
        raise GraphError(
            f"it takes sequences with three axes, for the steps, the batch and the inputs, not {x}"
        )


def checked_lengths(lengths: Symbol | None, steps: int, batch: int) -> Symbol:
    """Returns the lengths of the sequences as int32. Those that are computed at run time are clamped to `steps`."""
    if lengths is None:
        return constant(np.full(batch, steps), INT)
    if lengths.dtype.kind not in "iu":
        raise GraphError(f"the lengths must be integers, not {lengths.dtype}")
    if lengths.value is not None and not ((lengths.value >= 0) & (lengths.value <= steps)).all():
        raise GraphError(f"the lengths must be from 0 to {steps}, the number of steps")
    lengths = lengths if lengths.dtype.itemsize >= 4 else f.as_type(lengths, INT)
    return f.as_type(f.clip(lengths, constant(0, lengths.dtype), constant(steps, lengths.dtype)), INT)


def recurrent(
    cells: Sequence[FloatCell], backward: tuple[bool, ...], x: Symbol, given: RecurrentOperands
) -> list[Symbol]:
    """Returns the hidden states of all steps (steps, batch, directions, units), and the last hidden and cell states.

    There is one of `cells` for each direction. All that is carried from step to step has at least 32 bits.
    """
    check_sequences(x)
    dtype = leading_type([each for each in (x, *given) if each and each.dtype.kind == "f"] or [x])
    if x.dtype.kind != "f":
        raise GraphError(f"it takes floats, not {x}")
    (steps, batch, inputs), directions, gates = x.shape, len(backward), cells[0].gates
    units = given.recurrent_weights.shape[-1] if given.recurrent_weights.ndim else 0
    shapes, working = (
        RecurrentOperands.shapes(x, directions, gates, units),
        np.promote_types(dtype, np.float32),
    )

    def operand(name: str) -> Symbol:
        symbol: Symbol | None = getattr(given, name)
        return expand(constant(0, working), shapes[name]) if symbol is None else f.as_type(symbol, working)

    for name, symbol in given._asdict().items():
        if symbol is not None and symbol.shape != shapes[name]:
            raise GraphError(
                f"for {units} units, its {name} must have shape {shapes[name]}, not {symbol.shape}"
            )
    later, extras = operand("recurrent_bias"), reshape(operand("peepholes"), (directions, 3, units))
    if isinstance(cells[0], GruCell) and cells[0].linear_before_reset:
        extras = reshape(sliced(later, {1: slice(2 * units, None)}), (directions, 1, units))
        later = concatenate(
            [sliced(later, {1: slice(2 * units)}), expand(constant(0, working), (directions, units))], 1
        )
    rows = directions * gates * units
    weights, bias = (
        reshape(operand("weights"), (rows, inputs)),
        reshape(f.add(operand("bias"), later), (rows,)),
    )
    projected = matmul(f.as_type(x, working), weights, bias, transpose_b=True)
    # Each operand comes with its axis of directions, if it has one.
    operands = [
        (reshape(projected, (steps, batch, directions, gates, units)), 2),
        (reshape(operand("recurrent_weights"), (directions, gates, units, units)), 0),
        (extras, 0),
        (checked_lengths(given.lengths, steps, batch), None),
        (operand("hidden"), 1),
        (operand("cell"), 1),
    ]
    if len(set(cells)) == 1:
        results = list(Recurrence(cells[0], backward).apply(*(symbol for symbol, _ in operands)))
    else:
        halves = [
            Recurrence(cell, backward[k : k + 1]).apply(
                *(each if axis is None else sliced(each, {axis: slice(k, k + 1)}) for each, axis in operands)
            )
            for k, cell in enumerate(cells)
        ]
        results = [concatenate(parts, -2) for parts in zip(*halves, strict=True)]
    return [f.as_type(each, dtype) for each in results]
