"""Adds a sink that is given the end of each event, even if no frame comes to carry it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...graph.operations import Write
from ...graph.protocols import Sink
from ...graph.stream import Node, Stream
from ...io.events.closing import OUTSTANDING, EventClosingSink
from ..build.construction import add_node


def add_sink(operation: Write, operands: Sequence[object]) -> Node:
    """Creates the node of a sink that is given each frame in which some operand is not skipped."""
    reports = {
        place: each._derived[OUTSTANDING]
        for place, each in enumerate(operands)
        if isinstance(each, Stream) and OUTSTANDING in each._derived
    }
    if not reports:
        return add_node(operation, operands, follows=[])
    factory, places, count = operation.factory, list(reports), len(operands)
    params = [place for place, each in enumerate(operands) if not isinstance(each, Stream)]

    def open_sink(*output: object) -> Sink:
        return EventClosingSink(factory(*output), count, places, params)

    return add_node(replace(operation, factory=open_sink), [*operands, *reports.values()], follows=[])
