"""Operators that give the same elements another shape."""

from __future__ import annotations

import math

from numpy.lib.array_utils import normalize_axis_tuple

from ...graph.errors import GraphError
from ...ir.network import Symbol
from ...layers.shapes import Reshape
from ..table import OnnxNode, integers, operator


@operator("Reshape", constants=[1])
def _reshape(node: OnnxNode, x: Symbol, shape: Symbol | None = None) -> Symbol:
    asked = node["shape"] if shape is None else integers(shape)
    copies = not node.get("allowzero")
    sides = [x.shape[k] if side == 0 and copies and k < x.ndim else side for k, side in enumerate(asked)]
    if sides.count(-1) == 1 and (rest := -math.prod(sides)) > 0:
        sides[sides.index(-1)] = x.size // rest
    if min(sides, default=0) < 0 or math.prod(sides) != x.size:
        raise GraphError(f"{x} cannot be reshaped to {asked}")
    return Reshape(tuple(sides))(x)


@operator("Flatten")
def _flatten(node: OnnxNode, x: Symbol) -> Symbol:
    if abs(axis := node["axis"]) > x.ndim:
        raise GraphError(f"{x} has no axis {axis}")
    return Reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))(x)


@operator("Squeeze", constants=[1])
def _squeeze(node: OnnxNode, x: Symbol, axes: Symbol | None = None) -> Symbol:
    given = node.get("axes") if axes is None else integers(axes)
    dropped = normalize_axis_tuple(given or [k for k, side in enumerate(x.shape) if side == 1], x.ndim)
    return Reshape(tuple(side for k, side in enumerate(x.shape) if k not in dropped))(x)


@operator("Unsqueeze", constants=[1])
def _unsqueeze(node: OnnxNode, x: Symbol, axes: Symbol | None = None) -> Symbol:
    given = node["axes"] if axes is None else integers(axes)
    sides = list(x.shape)
    for axis in sorted(normalize_axis_tuple(given, x.ndim + len(given))):
        sides.insert(axis, 1)
    return Reshape(tuple(sides))(x)
