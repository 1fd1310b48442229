"""Layers that work on each element alone."""

from __future__ import annotations

from ...graph.stream import Stream
from ...layers import formulas
from .. import _checks as check
from .._build import node
from .._network import network

__all__ = ["relu"]


@node
def relu(s: Stream, *, device: str | None = None) -> Stream:
    """`max(s, 0)`."""
    return network(formulas.relu, check.stream(s), device=device)
