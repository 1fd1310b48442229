"""Applies an operator's translation to one node, and checks that aclflow can run what goes in and comes out."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..ir.network import Symbol
from .body import schema_of
from .table import TABLE, Missing, OnnxNode

Symbols = Sequence[Symbol | None]
_ON_DEVICES = set(map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "f2", "f4"]))
_IN_CONSTANTS = _ON_DEVICES | {np.dtype(np.float64), np.dtype(np.uint64)}
_OLDEST_OPSET = 7  # before it, broadcasting had other rules


def check_type(symbol: Symbol, *, on_device: bool = False) -> None:
    """Raises `Missing` for an unsupported element type. Constants may have more types, unless `on_device` is set."""
    if symbol.dtype not in (_ON_DEVICES if on_device or symbol.value is None else _IN_CONSTANTS):
        raise Missing(f"on {'strings' if symbol.dtype.kind in 'OUS' else symbol.dtype}")


def variable_input(node: OnnxNode, position: int) -> Missing:
    schema = schema_of(node.proto, node.opset)
    name = schema.inputs[position].name if schema and position < len(schema.inputs) else position
    return Missing(f"whose input {name} depends on the data")


def translated(node: OnnxNode, inputs: Symbols) -> Symbols:
    """Returns the outputs of a node whose operator is in the table, or raises `Missing`."""
    entry = TABLE[node.operator]
    if node.opset < _OLDEST_OPSET and node.get("broadcast") and "axis" in node.attributes:
        raise Missing(f"with the broadcasting of opset {node.opset}")
    for position, symbol in enumerate(inputs):
        if symbol is not None:
            if position in entry.constants and symbol.value is None:
                raise variable_input(node, position)
            check_type(symbol)
    made = entry.translate(node, *inputs)
    results = [made] if isinstance(made, Symbol) else list(made)
    for number in filter(node.wants, range(len(node.outputs))):
        if number >= len(results) or (symbol := results[number]) is None:
            raise Missing(f"with {number + 1} outputs")
        check_type(symbol)
    return results
