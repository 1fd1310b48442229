"""What the backends that compile source have in common."""

from __future__ import annotations

import struct
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, TypeVar

from ..compiler.dialect import Dispatch
from ..graph.limits import MAX_BYTES
from ..ir.expr import Expr
from ..ir.settings import Argument
from .backend import PAGE, Function

Compiled = TypeVar("Compiled")
_KEPT_PROGRAMS = 1024


def usable_group(*limits: int) -> int:
    """Kernels halve their groups, so they need a power of two."""
    return 1 << min(limits).bit_length() - 1


def usable_bytes(limit: int) -> int:
    """Buffers are rounded up, at most to whole pages."""
    return min(limit // PAGE * PAGE, MAX_BYTES)


class ProgramCache(Generic[Compiled]):
    """Compiled programs by source, the least recently used dropped first."""

    def __init__(self, build: Callable[[str], Compiled]) -> None:
        self._build = build
        self._programs: OrderedDict[str, Compiled] = OrderedDict()
        self._lock = threading.Lock()

    def __getitem__(self, source: str) -> Compiled:
        with self._lock:
            if source not in self._programs:
                self._programs[source] = self._build(source)
                if len(self._programs) > _KEPT_PROGRAMS:
                    self._programs.popitem(last=False)
            self._programs.move_to_end(source)
            return self._programs[source]


class Dispatches(Function, Generic[Compiled]):
    """A step as launches of compiled programs."""

    def __init__(self, dispatches: Sequence[Dispatch], programs: ProgramCache[Compiled]) -> None:
        self.compiled = [(dispatch, programs[dispatch.source]) for dispatch in dispatches]
        self.storages = [storage for dispatch in dispatches for storage in dispatch.storages]
        self.arguments = [s.value for dispatch in dispatches for s in dispatch.scalars if s.op == "argument"]
        self.launches = len(dispatches)


def scalar_bytes(scalar: Expr, arguments: Mapping[Argument, float]) -> bytes:
    value = arguments[scalar.value] if scalar.op == "argument" else scalar.value
    if scalar.is_float:
        return struct.pack("f", value)
    return struct.pack("I", int(value) & 0xFFFFFFFF)
