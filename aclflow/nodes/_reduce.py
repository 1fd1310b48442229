"""Sums over whole images."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..compiler.dialect import kernel_source
from ..graph.arithmetic import as_float, minimum, total
from ..graph.expr import FLOAT, INT, Expr, X, Y, uniform, where
from ..graph.records import Array
from ..graph.routine import Launch, Target, routine
from ..graph.spec import plain_spec
from ..graph.tensor import Channel, Domain, Plane, Tensor, computed_plane

_FOLD = 16


def _folded(terms: Plane, floats: bool) -> Plane:
    """Every 16 rows added into one. As an expression this fuses with its source, and vectorises."""
    _, height, width = terms.domain

    def column(channel: Channel) -> Expr:
        rows = [Y * _FOLD + k for k in range(_FOLD)]
        values = [where(y < uniform(height), channel.at(minimum(y, uniform(height - 1)), X), 0) for y in rows]
        overflows = max(map(abs, values[0].bounds)) * _FOLD >= 1 << 31
        return total(map(as_float, values) if floats and overflows else values)

    return computed_plane(Domain(1, -(-height // _FOLD), width), map(column, terms))


def sums(like: Tensor, terms: Sequence[Expr], *, floats: bool = True) -> list[Expr]:
    """The sum of each of up to four `terms` over the pixels of an image: float32, or else int32."""
    plane = computed_plane(like.planes[0].domain, terms)
    while plane.domain.height > _FOLD // 2:
        plane = _folded(plane, floats)
    _, height, width = plane.domain
    dtype = np.promote_types(plane.dtype, FLOAT) if plane.dtype.kind == "f" else FLOAT if floats else INT

    def add_up(terms: Array, sums: Array) -> None:
        sums[:] = terms.sum(axis=(0, 1), dtype=np.float64 if floats else np.int64)

    def launches(target: Target) -> list[Launch]:
        group = 16 if target.schedule == "strips" else 128
        constants = {"CHANNELS": plane.channels, "number": dtype}
        grid, scalars = (group * plane.channels,), {"size": height * width}
        return [Launch(kernel_source("sum"), "add_up", grid, (group,), constants, scalars)]

    partial = Tensor(plain_spec((height, width, plane.channels), plane.dtype), (plane,))
    outputs = {"sums": plain_spec((plane.channels,), dtype)}
    [result] = routine("sum", {"terms": partial}, outputs, numpy=add_up, launches=launches)
    return [result.channels[0].at(0, number) for number in range(plane.channels)]
