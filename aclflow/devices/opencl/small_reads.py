"""Downloads the small results of a batch with one command for each span of a buffer, not one for each result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import repeat
from operator import add, attrgetter, itemgetter
from typing import TypeAlias

from ..backend import HostBlock, HostView
from .memory import Memory

Transfer: TypeAlias = tuple[HostView, Memory]
LEAST_TRANSFERS = 4
_SMALL_BYTES = 1 << 14
_BYTES_PER_COMMAND = 1 << 16  # The bus carries about this much in the time that a command costs the host.
_STAGING_BYTES = 2 << 20
_PLACE = attrgetter("serial", "offset")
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
        spans: list[list[Transfer]] = []
        combined, used, serial, end = [], 0, 0, 0
        places = map(_PLACE, map(itemgetter(1), downloads))
        for _, transfer in sorted(zip(places, downloads, strict=True), key=itemgetter(0)):
            view, tensor = transfer
            if view.memory.nbytes > _SMALL_BYTES:
                combined.append(transfer)
                continue
            if tensor.serial != serial or tensor.offset > end + _BYTES_PER_COMMAND:
                spans.append([])
            spans[-1].append(transfer)
            serial, end = tensor.serial, tensor.offset + view.memory.nbytes
        for span in spans:
            views, tensors = zip(*span, strict=True)
            offsets, targets = list(map(_OFFSET, tensors)), list(map(_BYTES, views))
            size = max(map(add, offsets, map(len, targets))) - offsets[0]
            if len(span) == 1 or used + size > _STAGING_BYTES:
                combined += span
                continue
            block = self._block = self._block or self._allocate(_STAGING_BYTES)
            self._copies += zip(targets, map(add, offsets, repeat(used - offsets[0])), strict=True)
            combined.append((HostView(block.memory[used : used + size], block, used), tensors[0]))
            self.user, used = user, used + size
        return combined

    def copy_out(self) -> None:
        """Fills the targets of the downloads, which must have ended."""
        if self._block is not None:
            staged = self._block.memory.data
            for target, start in self._copies:  # Unlike NumPy, a memoryview keeps the GIL for a copy.
                target[:] = staged[start : start + len(target)]
        self._copies, self.user = [], None
