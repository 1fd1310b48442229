"""What the backends that compile source have in common."""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Generic, TypeVar

import cachetools

from ..compiler.dialect import Dispatch
from ..graph.limits import MAX_BYTES
from ..ir.expr import Expr
from ..ir.settings import Argument
from .backend import PAGE, Function

Compiled = TypeVar("Compiled")
_CACHE_BYTES = 256 << 20
# Drivers do not tell what a program takes, so that is estimated from the length of its source.
_BYTES_PER_PROGRAM, _BYTES_PER_CHARACTER = 128 << 10, 16


def usable_group(*limits: int) -> int:
    """Returns the largest power of two within `limits`, since kernels halve their groups."""
    return 1 << min(limits).bit_length() - 1


def usable_bytes(limit: int) -> int:
    """Returns the size of the largest tensor that is within `limit` even when rounded up to whole pages."""
    return min(limit // PAGE * PAGE, MAX_BYTES)


class ProgramCache(Generic[Compiled]):
    """Compiled programs by source. Beyond `max_bytes`, the least recently used are dropped.

    A build holds up only the threads that want the same program.
    """

    def __init__(self, build: Callable[..., Compiled], max_bytes: int = _CACHE_BYTES) -> None:
        self._programs: cachetools.LRUCache[str, tuple[Compiled, int]] = cachetools.LRUCache(
            max_bytes, itemgetter(1)
        )

        @cachetools.cached(self._programs, key=lambda source, *_: source, condition=threading.Condition())
        def sized(source: str, *arguments: object) -> tuple[Compiled, int]:
            return build(source, *arguments), _BYTES_PER_PROGRAM + _BYTES_PER_CHARACTER * len(source)

        self._sized = sized

    def __contains__(self, source: object) -> bool:
        return source in self._programs

    def __getitem__(self, source: str) -> Compiled:
        return self.get(source)

    def get(self, source: str, *arguments: object) -> Compiled:
        """Returns the program for `source`. If that has to be built, `build` is also given the `arguments`."""
        return self._sized(source, *arguments)[0]


class Dispatches(Function, Generic[Compiled]):
    """A configured step that is a list of launches. `compiled` pairs each `Dispatch` with its program."""

    def __init__(self, dispatches: Sequence[Dispatch], programs: ProgramCache[Compiled]) -> None:
        self.compiled = [(dispatch, programs[dispatch.source]) for dispatch in dispatches]
        self.storages = [storage for dispatch in dispatches for storage in dispatch.storages]
        self.arguments = [s.value for dispatch in dispatches for s in dispatch.scalars if s.op == "argument"]
        self.launches = len(dispatches)


def scalar_bytes(scalar: Expr, arguments: Mapping[Argument, float]) -> bytes:
    """Returns the 32 bits that a kernel gets for `scalar`."""
    value = arguments[scalar.value] if scalar.op == "argument" else scalar.value
    if scalar.is_float:
        return struct.pack("f", value)
    return struct.pack("I", int(value) & 0xFFFFFFFF)
