"""Device memory that one driver owns and another imports, as when OpenCL reads what a video decoder wrote."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from .records import Array


@dataclass(frozen=True)
class ForeignMemory:
    """A block of `nbytes` bytes that another driver allocated on the GPU identified by `uuid`.

    `kind` says what `handle` is. The only kind is "opaque_fd", a file descriptor that CUDA has exported. The creator
    keeps ownership of the handle, so a backend must duplicate it if its driver takes ownership.
    """

    kind: str
    handle: int
    nbytes: int
    uuid: bytes


class ExportedMemory(Protocol):
    """An allocation of an `Exporter`, whose own driver knows it by `address`. It is freed when it is dropped."""

    @property
    def address(self) -> int: ...

    @property
    def foreign(self) -> ForeignMemory: ...


class Exporter(Protocol):
    """A driver that writes frames into memory which a backend can import. Any thread may call it.

    It carries out its writes and reads in the order in which they were asked for, so memory may be given to
    another frame while a write to it is pending. Its methods raise `DeviceError`.
    """

    @property
    def granularity(self) -> int:
        """The number of bytes of which each allocation is a multiple."""

    def allocate(self, nbytes: int) -> ExportedMemory: ...

    def synchronize(self) -> None:
        """Waits for all the writes so far, after which an importer can read them."""

    def read(self, address: int, target: Array) -> None:
        """Fills a contiguous array from device memory. It works even if the importer has failed."""
