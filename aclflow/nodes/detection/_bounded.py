"""Trims the outputs of a model whose length depends on the data, which a device gives with spare rows."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ...compiler.network.program import result_spec
from ...graph.operations import Control
from ...graph.stream import Known, Stream
from ...graph.values import Datum, FrameInfo
from ..build.construction import add_node, output


def _trim(_: FrameInfo, padded: Datum, shape: Datum) -> Datum:
    rows = np.array(padded.data[tuple(map(slice, shape.data.tolist()))], order="C")
    if rows.shape == padded.data.shape:  # ONNX Runtime gives no spare rows, and may give any type.
        return Datum(rows, padded.spec)
    return Datum(rows, result_spec(rows.shape, rows.dtype) if rows.size else None)


def _start() -> Callable[..., Datum]:
    return _trim


def without_spare_rows(padded: Stream, shape: Stream) -> Stream:
    """Returns the first part of `padded` that has this `shape`."""
    return output(add_node(Control(_start), [padded, shape], name="rows"), Known("array"))


def before_trimming(s: Stream) -> Stream:
    """Returns the model's output from which `without_spare_rows` made `s`, or else `s` itself."""
    node = s._port.node
    return node.streams[0] if isinstance(node.operation, Control) and node.operation.start is _start else s
