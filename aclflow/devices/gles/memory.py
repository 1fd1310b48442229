"""Buffers of OpenGL ES, and the ways in which bytes travel between them and the host."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..backend import Allocator, HostBlock, HostView, page_aligned
from . import gl as constants
from .gl import Gl
from .thread import GlThread

_READ, _WRITE = constants.COPY_READ_BUFFER, constants.COPY_WRITE_BUFFER


@dataclass(eq=False)
class Buffer:
    """The name of a buffer, which is deleted when this object is collected."""

    glo: int


class Range(NamedTuple):
    """A tensor: some bytes of a buffer."""

    buffer: Buffer
    offset: int
    nbytes: int


def whole_words(nbytes: int) -> int:
    return -(-nbytes // 4) * 4


class PlainMemory(Allocator):
    """The allocator for OpenGL ES 3.1 with no extension, where a download blocks until the kernels have ended.

    Every method but `allocate_host` must be called on the context's thread.
    """

    def __init__(self, gl: Gl, thread: GlThread, context: Any) -> None:
        self._gl, self._thread, self._context = gl, thread, context

    def allocate_host(self, nbytes: int) -> HostBlock:
        return HostBlock(page_aligned(nbytes), self)

    def create(self, nbytes: int, flags: int = 0) -> Range:
        # moderngl owns the name. The storage is replaced, since it cannot make an immutable one.
        self._gl.check(doing := f"allocating {nbytes:,} bytes")
        owned = self._context.buffer(reserve=4)
        buffer = Buffer(owned.glo)
        self._thread.on_collection(buffer, owned.release)
        self._gl.bind_buffer(_WRITE, buffer.glo)
        self._reserve(nbytes, flags)
        self._gl.check(doing)
        return Range(buffer, 0, nbytes)

    def _reserve(self, nbytes: int, flags: int) -> None:
        self._gl.buffer_data(_WRITE, nbytes, None, constants.DYNAMIC_COPY)

    def upload(self, view: HostView, tensor: Range) -> None:
        self._gl.bind_buffer(_WRITE, tensor.buffer.glo)
        self._gl.write(_WRITE, tensor.offset, len(view.memory), view.memory.ctypes.data)

    def download(self, view: HostView, tensor: Range) -> None:
        self._gl.bind_buffer(_READ, tensor.buffer.glo)
        if address := self._gl.map_range(_READ, tensor.offset, len(view.memory), constants.MAP_READ):
            view.memory[:] = np.asarray(_Mapping(tensor, address))[: len(view.memory)]
            self._gl.unmap(_READ)


class MappedMemory(PlainMemory):
    """The allocator for GL_EXT_buffer_storage. Host memory is a buffer that stays mapped, so no transfer waits."""

    def __init__(self, gl: Gl, thread: GlThread, context: Any, shares_memory: bool) -> None:
        super().__init__(gl, thread, context)
        self.shares_memory = shares_memory

    def allocate_host(self, nbytes: int) -> HostBlock:
        return self._thread.call(self._create_mapped, whole_words(nbytes))

    def _create_mapped(self, nbytes: int) -> HostBlock:
        tensor = self.create(nbytes, constants.MAP_PERSISTENTLY | constants.CLIENT_STORAGE)
        address = self._gl.map_range(_WRITE, 0, nbytes, constants.MAP_PERSISTENTLY)
        self._gl.check(f"mapping {nbytes:,} bytes", succeeded=address)
        return HostBlock(np.asarray(_Mapping(tensor, address)), self, tensor)

    def _reserve(self, nbytes: int, flags: int) -> None:
        self._gl.buffer_storage(_WRITE, nbytes, None, flags)

    def upload(self, view: HostView, tensor: Range) -> None:
        assert view.block is not None
        self._copy(view.block.handle, view.offset, tensor, 0, len(view.memory))

    def download(self, view: HostView, tensor: Range) -> None:
        assert view.block is not None
        self._copy(tensor, 0, view.block.handle, view.offset, len(view.memory))

    def _copy(self, source: Range, start: int, target: Range, place: int, nbytes: int) -> None:
        if source.buffer is not target.buffer:
            self._gl.bind_buffer(_READ, source.buffer.glo)
            self._gl.bind_buffer(_WRITE, target.buffer.glo)
            self._gl.copy(_READ, _WRITE, source.offset + start, target.offset + place, nbytes)


class _Mapping:
    """The base of a mapped buffer's array, which keeps the buffer alive."""

    def __init__(self, tensor: Range, address: int) -> None:
        self._tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "shape": (tensor.nbytes,),
            "typestr": "|u1",
            "data": (address, False),
        }
