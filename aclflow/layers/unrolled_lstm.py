"""LSTMs with a projection or with layer normalization, as ordinary layers for each step.

Each of those mixes the units within a step, which the kernel of `Recurrence` cannot do. All steps share their kernels.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..graph.errors import GraphError
from ..ir.expr import INT
from ..ir.network import Symbol, constant
from . import formulas as f
from .cells import ACTIVATIONS, LstmCell
from .joining import stack
from .matmul import matmul
from .normalization import normalize
from .pointwise import Formula
from .recurrent import RecurrentOperands, checked_lengths
from .shapes import expand, indexed, split

MAX_STEPS = 1024
_EPSILON = 1e-8


class LstmVariant(NamedTuple):
    """The further operands, each with a first axis of directions. `projection_clip` limits the projection's size."""

    projection: Symbol | None = None  # (directions, outputs, units)
    projection_bias: Symbol | None = None  # (directions, outputs)
    norm_weights: Symbol | None = None  # (directions, 4 * units)
    projection_clip: float = math.inf


def _clipped(x: Symbol, limit: float) -> Symbol:
    return x if limit == math.inf else f.clip(x, f.number(-limit), f.number(limit))


def unrolled_lstm(
    cell: LstmCell, backward: tuple[bool, ...], x: Symbol, given: RecurrentOperands, variant: LstmVariant
) -> list[Symbol]:
    """Returns what `recurrent` does, for operands of the right shapes. The hidden state is the projection, if any."""
    if x.shape[0] > MAX_STEPS:
        raise GraphError(
            f"with a projection or normalization it takes up to {MAX_STEPS:,} steps, not {x.shape[0]:,}; "
            "cut the sequence, and start each part from the last states of the one before"
        )
    runs = [
        _direction(cell, k, is_backward, f.widened(x), given, variant)
        for k, is_backward in enumerate(backward)
    ]
    return [f.as_type(stack(parts, -2), x.dtype) for parts in zip(*runs, strict=True)]


def _direction(
    cell: LstmCell, number: int, backward: bool, x: Symbol, given: RecurrentOperands, variant: LstmVariant
) -> tuple[Symbol, Symbol, Symbol]:
    def own(symbol: Symbol, axis: int = 0) -> Symbol:
        return f.as_type(indexed(symbol, (*[slice(None)] * axis, number)), x.dtype)

    def by_gate(symbol: Symbol | None, letters: str) -> dict[str, Symbol]:
        return dict(zip(letters, split(symbol, [units] * len(letters), -1), strict=True)) if symbol else {}

    def activated(which: int, value: Symbol) -> Symbol:
        name, parameters = cell.activations[which]
        return Formula(name, ACTIVATIONS[name][0])(value, *map(f.number, parameters))

    def gate(letter: str, total: Symbol, state: Symbol) -> Symbol:
        total = f.add(total, f.multiply(state, peepholes[letter])) if letter in peepholes else total
        total = (
            f.multiply(normalize(total, "standardize", 1, 1, _EPSILON), scales[letter]) if scales else total
        )
        for bias in biases:
            total = f.add(total, bias[letter])
        return activated(int(letter == "c"), _clipped(total, cell.clip))

    (steps, batch, _), (_, rows, outputs) = x.shape, given.recurrent_weights.shape
    units, zero, lengths = rows // 4, constant(0, x.dtype), checked_lengths(given.lengths, steps, batch)
    peepholes = by_gate(given.peepholes and own(given.peepholes), cell.order.replace("c", ""))
    scales = by_gate(variant.norm_weights and own(variant.norm_weights), cell.order)
    biases = [by_gate(own(each), cell.order) for each in (given.bias, given.recurrent_bias) if each]
    projection, offset = (each and own(each) for each in variant[:2])

    def while_running(step: int, value: Symbol, otherwise: Symbol) -> Symbol:
        is_running = f.greater(indexed(lengths, (..., None)), constant(step, INT))
        return (
            value
            if is_running.value is not None and np.all(is_running.value)
            else f.select(is_running, value, otherwise)
        )

    hidden, state = (
        while_running(0, own(first, 1), zero) if first else expand(zero, (batch, width))
        for first, width in ((given.hidden, outputs), (given.cell, units))
    )
    projected, weights, results = (
        matmul(x, own(given.weights), transpose_b=True),
        own(given.recurrent_weights),
        {},
    )
    for step in range(steps)[:: -1 if backward else 1]:
        totals = by_gate(matmul(hidden, weights, indexed(projected, (step,)), transpose_b=True), cell.order)
        taken = gate("i", totals["i"], state)
        kept = f.subtract(f.number(1), taken) if cell.coupled else gate("f", totals["f"], state)
        new = _clipped(
            f.add(f.multiply(kept, state), f.multiply(taken, gate("c", totals["c"], state))), cell.cell_clip
        )
        made = f.multiply(gate("o", totals["o"], new), activated(2, new))
        if projection:
            made = _clipped(matmul(made, projection, offset, transpose_b=True), variant.projection_clip)
        hidden, state = while_running(step, made, hidden), while_running(step, new, state)
        results[step] = while_running(step, made, zero)
    return stack([results[step] for step in range(steps)], 0), hidden, state
