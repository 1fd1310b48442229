"""Downloads the small results of a batch with one command for each buffer, where each would cost a command."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import repeat
from operator import add, attrgetter
from typing import TypeAlias

from ..backend import HostBlock, HostView
from .memory import Memory

Transfer: TypeAlias = tuple[HostView, Memory]
LEAST_TRANSFERS = 4
_SMALL_BYTES = 1 << 14
_BYTES_PER_COMMAND = 1 << 16  # The bus carries about this much in the time that a command costs the host.
_STAGING_BYTES = 2 << 20
_OFFSET, _BYTES = attrgetter("offset"), attrgetter("memory.data")


class SmallReads:
    """Pinned memory into which a queue reads the span of several tensors, and from which they are then copied out.

    It serves one batch at a time, which is its `user`. The rest of a span may be other frames' tensors, which other
    queues are writing, and is never looked at.
    """

    def __init__(self, allocate: Callable[[int], HostBlock]) -> None:
        self.user: object = None
        self._allocate = allocate
        self._block: HostBlock | None = None
        self._copies: list[tuple[memoryview, int]] = []

    def combine(self, user: object, downloads: Sequence[Transfer]) -> list[Transfer]:
        """Returns fewer downloads that do the work of these, once `copy_out` has followed them."""
        groups: dict[int, list[Transfer]] = {}
        combined, used = [], 0
        for transfer in downloads:
            if transfer[0].memory.nbytes <= _SMALL_BYTES:
                groups.setdefault(transfer[1].serial, []).append(transfer)
            else:
                combined.append(transfer)
        for group in groups.values():
            views, tensors = zip(*group, strict=True)
            offsets, targets = list(map(_OFFSET, tensors)), list(map(_BYTES, views))
            start = min(offsets)
            size = max(map(add, offsets, map(len, targets))) - start
            room = min(len(group) * _BYTES_PER_COMMAND, _STAGING_BYTES - used)
            if len(group) < LEAST_TRANSFERS or size > room:
                combined += group
                continue
            block = self._block = self._block or self._allocate(_STAGING_BYTES)
            self._copies += zip(targets, map(add, offsets, repeat(used - start)), strict=True)
            combined.append(
                (HostView(block.memory[used : used + size], block, used), tensors[offsets.index(start)])
            )
            self.user, used = user, used + size
        return combined

    def copy_out(self) -> None:
        """Fills the targets of the downloads, which must have ended."""
        if self._block is not None:
            staged = self._block.memory.data
            for target, start in self._copies:  # Unlike NumPy, a memoryview keeps the GIL for a copy.
                target[:] = staged[start : start + len(target)]
        self._copies, self.user = [], None
