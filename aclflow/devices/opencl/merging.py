"""Merges the jobs of a batch, so that they cost the launches of one frame.

A merged launch stacks its frames along the grid's third axis, and finds their tensors in the frame table. That has
a row for each job and a column for each of the plan's storages, and holds the tensors' positions as 64-bit integers.
Further columns hold the frames' indices and times, if a kernel reads them.
"""

from __future__ import annotations

import struct
from array import array
from collections.abc import Mapping, Sequence
from itertools import chain, count, filterfalse
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, TypeAlias

from ...ir.clock import CLOCK
from ...ir.settings import Argument
from ...ir.tensor import Storage
from ..backend import Job
from .kernels import Kernel

# The kernels to launch, their tensors and arguments, and the number of frames that each launch covers.
Replay: TypeAlias = tuple[list[Kernel], Mapping[Storage, Any], Mapping[Argument, float], int]

_STORAGES, _ARGUMENTS = attrgetter("storages"), attrgetter("arguments")
_MOST_FRAMES, _NBYTES = attrgetter("most_frames"), attrgetter("nbytes")
_CLOCK = frozenset(CLOCK)
_BASE, _POSITION = attrgetter("base_serial"), attrgetter("position")


def merge(jobs: Sequence[Job], cache_bytes: int | None) -> tuple[list[Replay], bytes, int]:
    """Returns the replays that carry out the functions of `jobs`, their frame table, and its number of columns.

    Jobs merge if their arguments are equal, the clock aside, and each storage has the same base in all of them. A
    CPU passes `cache_bytes`, the most memory that the frames of a merged replay may touch together: beyond that,
    what one kernel has written is out of the cache before the next reads it.
    """
    replays: list[Replay] = []
    kernels = list(chain.from_iterable(jobs[0].functions))
    most = min(map(_MOST_FRAMES, kernels), default=1) if len(jobs) > 1 else 1
    if most > 1 and cache_bytes is not None and len(kernels) > 1:
        most = min(most, cache_bytes // max(max(map(_NBYTES, kernels)), 1))
    if most <= 1:
        for job in jobs:
            replays.append((list(chain.from_iterable(job.functions)), job.tensors, job.arguments, 1))
        return replays, b"", 0

    storages = list(dict.fromkeys(chain.from_iterable(map(_STORAGES, kernels))))
    needed = list(chain.from_iterable(map(_ARGUMENTS, kernels)))
    if clock := () if _CLOCK.isdisjoint(needed) else CLOCK:
        needed = list(filterfalse(_CLOCK.__contains__, needed))
    groups: dict[tuple[object, ...], list[tuple[Job, list[Any]]]] = {}
    arguments, values = None, b""
    for job in jobs:
        if job.arguments is not arguments:
            arguments = job.arguments
            values = struct.pack(f"{len(needed)}d", *map(arguments.__getitem__, needed))
        row = list(map(job.tensors.__getitem__, storages))
        groups.setdefault((values, *map(_BASE, row)), []).append((job, row))

    table = array("q")
    for group in groups.values():
        for start in range(0, len(group), most):
            members = group[start : start + most]
            job, row = members[0]
            tensors, arguments = job.tensors, job.arguments
            if len(members) > 1:
                # The kernel gets each base in place of the buffer, and an index into the table as its offset.
                tensors = {}
                for index, (storage, tensor) in enumerate(zip(storages, row, strict=True), len(table)):
                    tensors[storage] = SimpleNamespace(
                        buffer=tensor.base, serial=tensor.base_serial, offset=index
                    )
                if clock:
                    arguments = {**arguments, **dict(zip(clock, count(len(table) + len(storages))))}
                for member, row in members:
                    table.extend(map(_POSITION, row))
                    if clock:
                        table.extend(map(int, map(member.arguments.__getitem__, clock)))
            replays.append((list(chain.from_iterable(job.functions)), tensors, arguments, len(members)))
    return replays, table.tobytes(), len(storages) + len(clock)
