"""Pads tensors that have a row for each box, so that a network is compiled for only a few batch sizes.

Networks read the padded tensor. Every other reader gets it trimmed to the true number of boxes.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...graph.errors import GraphError
from ...graph.operations import Control
from ...graph.spec import plain_spec
from ...graph.stream import Known, Stream
from ...graph.values import Datum, FrameInfo
from ..build.construction import add_node, output


def padded_count(count: int) -> int:
    """Returns the number of rows that hold `count` boxes, which is the next power of two."""
    return 1 << max(count - 1, 0).bit_length()


def _trim(_: FrameInfo, padded: Datum, boxes: Datum) -> Datum:
    count = len(boxes.data)
    if np.shape(padded.data)[:1] != (padded_count(count),):
        raise GraphError(
            f"a network that reads crops must keep their first axis, one row for each box, but for "
            f"{padded_count(count)} rows it gave shape {np.shape(padded.data)}"
        )
    rows = padded.data[:count]
    return Datum(rows, plain_spec(rows.shape, rows.dtype) if count else None)


def mark_padded(padded: Stream, boxes: Stream) -> Stream:
    """Marks a stream as having `padded_count` rows for `boxes`, so that all readers but networks get it trimmed."""

    def present(s: Stream) -> Stream:
        operands = [replace(s, _present=None, _padded=None), boxes]
        return output(add_node(Control(lambda: _trim), operands, name="rows"), Known("array", s._known.dtype))

    return replace(padded, _present=present, _padded=boxes._port)
