"""Recurrent layers and the Fourier transform."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from ...graph.errors import GraphError, brief
from ...ir.network import Symbol
from ...layers.cells import ACTIVATIONS, Activation, GruCell, LstmCell, RnnCell
from ...layers.fourier import fourier_transform
from ...layers.recurrent import DIRECTIONS, RecurrentOperands, check_sequences, recurrent
from ...layers.shapes import axis_of, shares, split, transpose
from ..table import Missing, OnnxNode, integers, operator

# Each operator's cell, the order of its gates, and its default activations.
_CELLS = {
    "RNN": (RnnCell, "h", ("Tanh",)),
    "LSTM": (LstmCell, "iofc", ("Sigmoid", "Tanh", "Tanh")),
    "GRU": (GruCell, "zrh", ("Sigmoid", "Tanh")),
}
_ACTIVATION_NAMES = {name.replace("_", ""): name for name in ACTIVATIONS}


def _activations(node: OnnxNode, names: tuple[str, ...]) -> Iterator[Activation]:
    """Yields the named activations. Each takes the next alpha and the next beta, if it has such a parameter."""
    given = [iter(node.get(f"activation_{name}") or ()) for name in ("alpha", "beta")]
    for written in names:
        if (name := _ACTIVATION_NAMES.get(written.lower())) is None:
            raise Missing(f"with the activation {brief(written)}")
        yield Activation(name, tuple(map(next, given, ACTIVATIONS[name][1])))


@operator(*_CELLS)
def _recurrent(
    node: OnnxNode,
    x: Symbol,
    weights: Symbol,
    recurrent_weights: Symbol,
    biases: Symbol | None = None,
    lengths: Symbol | None = None,
    hidden: Symbol | None = None,
    cell: Symbol | None = None,
    peepholes: Symbol | None = None,
) -> list[Symbol]:
    kind, order, defaults = _CELLS[node.operator]
    check_sequences(x)
    if not x.size or not recurrent_weights.size:
        raise Missing("on empty tensors")
    if (backward := DIRECTIONS.get(node["direction"])) is None:
        raise GraphError(f"its direction is {brief(node['direction'])}, not one of {', '.join(DIRECTIONS)}")
    if (units := node.get("hidden_size")) and recurrent_weights.shape[-1:] != (units,):
        raise GraphError(f"its hidden_size is {units}, but its recurrent weights are {recurrent_weights}")
    count, names = len(defaults), node.get("activations") or defaults * len(backward)
    if len(names) < count * len(backward):
        raise GraphError(f"it needs {count} activations for each direction, but has {len(names)} in all")
    if not (clip := node.get("clip", math.inf)) > 0:
        raise GraphError(f"its clip must be above 0, not {clip}")
    options: dict[str, Any] = {}
    if kind is LstmCell:
        options = {"peepholes": peepholes is not None, "coupled": bool(node.get("input_forget"))}
    elif kind is GruCell:
        options = {"linear_before_reset": bool(node.get("linear_before_reset"))}
    found = tuple(_activations(node, names))
    cells = [kind(found[k * count : (k + 1) * count], order, clip, **options) for k in range(len(backward))]

    bias, recurrent_bias = split(biases, shares(biases.shape[-1], 2), -1) if biases else (None, None)
    if is_batch_first := node.get("layout"):
        x = transpose(x, (1, 0, 2))
    else:
        hidden, cell = (each and transpose(each, (1, 0, 2)) for each in (hidden, cell))
    given = RecurrentOperands(
        weights, recurrent_weights, bias, recurrent_bias, peepholes, lengths, hidden, cell
    )
    outputs, *states = recurrent(cells, backward, x, given)
    if is_batch_first:
        return [transpose(outputs, (1, 0, 2, 3)), *states]
    return [transpose(outputs, (0, 2, 1, 3)), *(transpose(each, (1, 0, 2)) for each in states)]


@operator("DFT", constants=[1, 2])
def _dft(node: OnnxNode, x: Symbol, length: Symbol | None = None, axis: Symbol | None = None) -> Symbol:
    if x.ndim < 2 or x.shape[-1] not in (1, 2) or x.dtype.kind != "f":
        raise GraphError(
            f"it takes floats with a last axis of 1 for real numbers or 2 for complex ones, not {x}"
        )
    [given] = [node.get("axis", -2)] if axis is None else integers(axis)
    if (found := axis_of(x, given)) == x.ndim - 1:
        raise GraphError(f"axis {given} of {x} holds the parts of each number; use an earlier one")
    if not x.size:
        raise Missing("on empty tensors")
    [points] = [None] if length is None else integers(length)
    return fourier_transform(x, found, points, inverse=bool(node["inverse"]), onesided=bool(node["onesided"]))
