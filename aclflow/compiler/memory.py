"""Lets buffers that are never needed at the same time share memory."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from ..ir.tensor import Storage

Affinity: TypeAlias = Literal["offset", "buffer"]


class Lifetime(NamedTuple):
    """The numbers of the first and the last step that use a buffer."""

    first: int
    last: int


@dataclass
class MemoryPlan:
    """The sizes of the blocks to allocate, and the block and byte offset of each buffer."""

    blocks: list[int] = field(default_factory=list)
    places: dict[Storage, tuple[int, int]] = field(default_factory=dict)


def lifetimes(steps: Iterable[Iterable[Storage]], supplied: Collection[Storage]) -> dict[Storage, Lifetime]:
    """Returns the lifetime of each buffer that `steps` use, except those in `supplied`."""
    found: dict[Storage, Lifetime] = {}
    for number, storages in enumerate(steps):
        for storage in storages:
            if storage not in supplied:
                found[storage] = Lifetime(found[storage].first if storage in found else number, number)
    return found


@dataclass(frozen=True)
class MemoryManager:
    """Assigns scratch buffers to blocks of memory. Buffers can share a block if they are never needed at the same time.

    With the affinity "offset", buffers are placed in one arena at multiples of `alignment`, and another arena is
    started if that one would exceed `max_block` bytes. With the affinity "buffer", every buffer starts at offset 0 of
    its block.
    """

    affinity: Affinity
    alignment: int = 256
    max_block: int = 1 << 62

    def plan(self, spans: dict[Storage, Lifetime]) -> MemoryPlan:
        """Returns `blocks`, the sizes in bytes to allocate, and `places`, the block and offset of each buffer.

        `spans` contains the `first` and `last` step that uses each buffer. Buffers whose spans do not overlap may share
        memory.
        """
        plan = MemoryPlan()
        alive: list[set[Storage]] = [
            set() for _ in range(max((s.last + 1 for s in spans.values()), default=0))
        ]
        for storage in sorted(spans, key=self._size, reverse=True):
            steps = alive[spans[storage].first : spans[storage].last + 1]
            taken = sorted((*plan.places[other], self._size(other)) for other in set().union(*steps))
            block, offset = plan.places[storage] = self._first_gap(self._size(storage), taken)
            if block == len(plan.blocks):
                plan.blocks.append(0)
            plan.blocks[block] = max(plan.blocks[block], offset + self._size(storage))
            for step in steps:
                step.add(storage)
        return plan

    def _size(self, storage: Storage) -> int:
        return -(-storage.spec.nbytes // self.alignment) * self.alignment

    def _first_gap(self, size: int, taken: Sequence[tuple[int, int, int]]) -> tuple[int, int]:
        block = offset = 0
        for other_block, start, length in taken:
            if other_block < block:
                continue
            if other_block > block or offset + size <= start:
                break
            offset = max(offset, start + length)
            if self.affinity == "buffer" or offset + size > self.max_block:
                block, offset = block + 1, 0
        return block, offset
