"""Nodes that count records, and that turn an array from Python into a bounded array of records."""

from __future__ import annotations

from collections.abc import Sized

import numpy as np

from ...graph.errors import GraphError, brief
from ...graph.operations import Control
from ...graph.records import keep_strongest
from ...graph.spec import plain_spec, records_spec
from ...graph.stream import Known, Stream
from ...graph.values import Datum, FrameInfo
from ...ir.operations import Compute
from ...ir.tensor import Tensor, computed
from ..algorithms.strongest import MAX_CAPACITY
from ..build import checks as check
from ..build.construction import add_node, compute, node, number_of, output


@node
def count(s: Stream) -> Stream:
    """Counts the records in `s`, including any that were dropped to fit `capacity`.

    For any other value, it returns the length. It runs on the device that produced `s`, so counting does not copy the
    records to the host.
    """

    def define(found: Tensor) -> Tensor:
        if not found.spec.shape:
            raise GraphError(f"it takes records or an array, not {found.spec}")
        number = found.channels[0].at(0, 0) if found.spec.records else found.spec.shape[0]
        return computed(plain_spec((), np.int32), [number])

    def step(_: FrameInfo, value: Datum) -> Datum:
        if not isinstance(value.data, Sized):
            raise GraphError(f"it takes records or anything else with a length, not {brief(value.data)}")
        return Datum(len(value.data) if value.total is None else value.total)

    producer = check.stream(s)._port.node
    if isinstance(producer.operation, Compute):
        return compute(define, s._presented(), gives=number_of(np.int32), device=producer.device)
    return output(add_node(Control(lambda: step), [s._presented()]), number_of(np.int32))


@node
def records(s: Stream, capacity: int) -> Stream:
    """Converts a 1-D NumPy array from Python into records that device nodes can read, with at most `capacity` items.

    The array may have any record type, or contain plain numbers. If it has more than `capacity` items, those with the
    highest `strength` or `score` are kept. If it has neither field, the first items are kept.
    """
    capacity = check.fixed("capacity", capacity, 1, MAX_CAPACITY)

    def step(_: FrameInfo, value: Datum) -> Datum:
        found = value.data
        if not isinstance(found, np.ndarray) or found.ndim != 1 or found.dtype.hasobject:
            raise GraphError(f"it takes a 1-D array of numbers or of records, not {brief(found)}")
        field = next((name for name in ("strength", "score") if name in (found.dtype.names or ())), None)
        kept = found[:capacity] if field is None else found[keep_strongest(found[field], capacity)]
        return Datum(kept, records_spec(found.dtype, capacity), value.total or len(found))

    return output(add_node(Control(lambda: step), [check.stream(s)]), Known("records", s._known.dtype))
