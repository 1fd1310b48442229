"""Reads scattered pixels of a row by shuffling bytes, where a few lanes' pixels lie within 16 of them.

Those 16 bytes are called a window. The same columns are read on every row, as in a resize, so the shuffles are
worked out once for each strip.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ....graph.records import Array, DType
from ....ir.arithmetic import minimum, total
from ....ir.expr import INT, Expr, const, make, uniform
from ....ir.tensor import Plane
from .vector_shuffles import sign_extended
from .vector_text import REGISTER, SIGNED, SLICE, Vector, VectorText, joined, shuffled


class Windows(NamedTuple):
    """The payload of a `pick`, whose operands are a row's start and one index from there, or a `pair` of them.

    `lowest` is the least index that a lane reads in this row, and up to `sharing` lanes fit one window.
    """

    plane: Plane
    lowest: Expr
    sharing: int


def lanes_to_a_window(plane: Plane, indices: Array) -> int:
    """Returns how many neighbouring lanes always fit a window, or 0. `indices` has the axes read, vector, lane."""
    room = SLICE // plane.element.itemsize
    if plane.domain.width * plane.channels < room:
        return 0
    for sharing in (16, 8, 4, 2):
        if sharing <= indices.shape[2]:
            groups = indices.reshape(len(indices), -1, sharing)
            if np.ptp(groups, axis=(0, 2)).max() < room:
                return sharing
    return 0


def least_of_each(text: VectorText, values: str, count: int) -> Vector:
    """Gives each group of `count` lanes its least value."""
    while count := count // 2:
        other = text.vector(INT, shuffled(values, values, (lane ^ count for lane in range(text.lanes)))).name
        values = text.vector(INT, f"{values} < {other} ? {values} : {other}").name
    return Vector(values, INT)


def _order(offsets: Sequence[Expr], element: int, size: int) -> Expr:
    """Returns the shuffle indices for a lane of `size` bytes that holds the elements at `offsets`, zero-padded."""
    share = size // len(offsets)
    fixed = bytes(byte if byte < element else 0x80 for byte in range(share)) * len(offsets)
    spread = element * int.from_bytes(b"\1" * element, "little")
    moving = total(offset * (spread << 8 * share * place) for place, offset in enumerate(offsets))
    return moving + const(int.from_bytes(fixed, "little"), INT)


def picked(text: VectorText, pick: Expr, line: str, use: int, keep: Callable[[Expr, DType], str]) -> Vector:
    """Renders a `pick` from `line`, in lanes of `use` bytes if possible.

    `keep` precomputes a value for each column, and returns its address.
    """
    plane, lowest, sharing = pick.value
    element, indices = plane.element, pick.args[1:]
    size = 4 if len(indices) > 1 else max(use, element.itemsize, REGISTER // text.lanes)
    per_half = SLICE // size
    sharing = min(sharing, per_half)
    last = uniform(plane.domain.width * plane.channels - SLICE // element.itemsize)
    start = minimum(make("least", (lowest,), INT, lowest.bounds, sharing), last)
    starts = keep(start, INT)
    order = keep(_order([index - start for index in indices], element.itemsize, size), SIGNED[size])
    orders = [
        text.declare(text.body, "chars32", f"__builtin_astype({part}, chars32)")
        for part in text.registers(text.read(SIGNED[size], order))
    ]

    def window(lane: int) -> str:
        return text.bytes(SLICE, f"*(__global const window*)({line} + ({starts})[{lane}])")

    count = text.lanes * size
    turns = []  # each is right in the lanes of its own windows
    for first in range(0, per_half, sharing):
        lanes = range(first, text.lanes, 2 * per_half)
        parts = [
            f"pick_bytes({window(lane)}, {window(lane + per_half)}, {part})"
            for lane, part in zip(lanes, orders, strict=True)
        ]
        turns.append(text.bytes(count, f"__builtin_astype({joined(parts, REGISTER)}, bytes{count})"))
    result = text.shuffle(turns, [(byte % SLICE // (sharing * size), byte) for byte in range(count)])
    return sign_extended(
        text, text.from_bytes(result, element if size == element.itemsize else SIGNED[size]), element
    )
