"""Limits the drawing of a picture to the frames on which it is wanted."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from functools import cache
from typing import Any

from .stream import Node, Port, Stream


def is_drawing(node: Node) -> bool:
    """Returns whether a node belongs to a function such as `draw_boxes`. It has no state, so frames may skip it."""
    return node.name.startswith("draw_")


def drawn_only_with(stream: Stream, gates: frozenset[Port], keep: Container[Node] = ()) -> Stream:
    """Returns `stream` from copies of its last drawing nodes, which are skipped unless the `gates` are open.

    The nodes in `keep` are not copied, and nor is anything before them.
    """

    @cache
    def copied(old: Node) -> Node:
        operands = tuple(map(gated, old.operands))
        return Node(
            old.name,
            old.operation,
            operands,
            old.gates | gates,
            old.origin,
            old.options,
            old.device,
            old.site,
        )

    def gated(s: object) -> Any:
        if not isinstance(s, Stream) or s._port.node in keep or not is_drawing(s._port.node):
            return s
        port = Port(copied(s._port.node), s._port.output)
        return replace(s, _port=port, _gates=s._gates | gates, _derived={})

    drawn: Stream = gated(stream)
    return drawn
