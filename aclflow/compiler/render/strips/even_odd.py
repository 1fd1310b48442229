"""Holds the even columns of a vector apart from the odd ones, which makes stencils on bytes cheaper.

Bytes always stay in their natural order. In this layout, a vector of any wider type has its even columns in its
first half and its odd columns in its second. Widening bytes is then a mask and a shift, which do not compete for
the processor's shuffle unit. A line of wide values is stored as two halves too, so the neighbours of the even
columns are the odd columns, and a stencil of n columns takes n + 1 loads instead of 2n.
"""

from __future__ import annotations

from collections.abc import Iterable

from ....ir.expr import ALONG_X, X
from ...kernel import Kernel
from .vector_text import is_wide

LANES = 32  # a register of bytes, whose halves each fill a register of shorts


def suits(kernel: Kernel, lane_counts: Iterable[int]) -> bool:
    """Returns whether `kernel` can use the layout, and has a stencil along its rows that gains from it.

    The last vector of a row must start on an even column. Interleaved channels, scattered reads, and values of
    more than 16 bits would all need more shuffles than the layout saves.
    """
    if kernel.domain.width % 2 or set(lane_counts) != {LANES}:
        return False
    moving = [expr for expr in kernel.exprs if expr.varies & ALONG_X and expr is not X]
    loads = [expr for expr in moving if expr.op == "load"]
    planes = [*kernel.outputs, *(load.value.plane for load in loads)]
    return (
        all(plane.channels == plane.element.itemsize == 1 for plane in planes)
        and all(load.args[1] is X and not load.args[0].varies & ALONG_X for load in loads)
        and not any(map(is_wide, moving))
        and any(level.margin and level.plane.element.itemsize == 2 for level in kernel.levels)
    )
