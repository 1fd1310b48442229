"""Finds the nodes of a model that must stay in float32 when the rest is stored as float16."""

from __future__ import annotations

from .body import Body
from .table import OnnxNode

_ARITHMETIC = "Add Cast Clip Div Mul ReduceMax Sub Where"
_MOVES = "Concat Expand Gather GatherElements GatherND Identity Reshape Slice Split Squeeze Tile Transpose Unsqueeze"
_FOLLOWED = frozenset(f"{_ARITHMETIC} {_MOVES}".split())


def nodes_for_boxes(body: Body) -> set[OnnxNode]:
    """Returns the NonMaxSuppression nodes, and the arithmetic that leads straight to their boxes.

    Exporters keep the classes apart by adding a large offset to each one's boxes. In float16 that would round the
    corners to tens of pixels, or overflow.
    """
    found, wanted = set(), set[str]()
    for node in reversed(body.nodes):
        if node.operator == "NonMaxSuppression":
            found.add(node)
            wanted.update(node.inputs[:1])
        elif node.operator in _FOLLOWED and not wanted.isdisjoint(node.outputs):
            found.add(node)
            wanted.update(filter(None, node.inputs))
    return found
