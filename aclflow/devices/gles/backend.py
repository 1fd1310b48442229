"""The OpenGL ES backend: compute shaders on storage buffers."""

from __future__ import annotations

import ctypes
import re
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import moderngl
import numpy as np

from ...compiler.kernel import Step
from ...compiler.memory import Affinity, MemoryManager
from ...compiler.render.step import render
from ...graph.errors import DeviceError
from ...graph.routine import Target
from ...graph.spec import MAX_BYTES
from ..backend import (
    DISCRETE_OPERATIONS,
    RANK_EMULATED,
    RANK_GLES_GPU,
    Allocator,
    Backend,
    Completion,
    Context,
    Function,
    HostBlock,
    Job,
    TracedJob,
)
from ..dispatching import Dispatches, ProgramCache, scalar_bytes
from ..tracing import pieces
from . import gl as constants
from .egl import Egl
from .gl import Gl
from .thread import GlThread
from .tracing import EXTENSION, Fences, TimerQueries

# OpenGL ES cannot be asked either of these, so they are told from the renderer's name.
_EMULATED = re.compile("llvmpipe|softpipe|SwiftShader")
_INTEGRATED = re.compile(f"{_EMULATED.pattern}|Mali|Adreno|V3D|PowerVR|Tegra|Intel(?!.*Arc)")


def _open(egl: Egl, display: ctypes.c_void_p) -> Any:
    egl.make_current(display)
    moderngl.init_context(egl)
    context = moderngl.get_context()
    context.gc_mode = None
    info = context.info  # these ask desktop-only questions too, which leave errors behind
    extensions = context.extensions
    while context.error != "GL_NO_ERROR":
        pass
    return context, info["GL_RENDERER"], extensions


def list_devices() -> list[tuple[str, int]]:
    """The description and rank of each device. This loads every installed driver."""
    try:
        egl = Egl()
    except OSError:
        return []
    devices = []
    for display in egl.displays():
        try:
            renderer = _open(egl, display)[1]
        except DeviceError:
            renderer = ""
        devices.append(
            (renderer, RANK_EMULATED if not renderer or _EMULATED.search(renderer) else RANK_GLES_GPU)
        )
    return devices


@dataclass(eq=False)
class _Buffer:
    """A buffer, which is deleted when this dies."""

    glo: int


@dataclass(eq=False)
class _Program:
    """A compiler drops uniforms that turn out unused, and setting them is then an error."""

    glo: int
    has_scalars: bool


class _Range(NamedTuple):
    buffer: _Buffer
    offset: int
    nbytes: int


def _whole_words(nbytes: int) -> int:
    return -(-nbytes // 4) * 4


class GlesBackend(Backend):
    """A tensor is a range of a buffer. `shares_memory` overrides what the renderer's name suggests."""

    def __init__(self, index: int, description: str, rank: int, shares_memory: bool | None = None) -> None:
        self.name, self.description, self.rank = f"gles:{index}", description or "unknown device", rank
        self._index = index
        self._shares_memory = (
            bool(_INTEGRATED.search(description)) if shares_memory is None else shares_memory
        )

    def initialize(self) -> None:
        egl = self._egl = Egl()
        self._gl = Gl(egl, emulated=bool(_EMULATED.search(self.description)))
        self._thread = GlThread(self._gl, self.name)
        self._thread.call(self._open, egl)
        self._allocator = _Allocator(self, self._shares_memory)
        self._programs = ProgramCache(self._build)

    def _open(self, egl: Egl) -> None:
        self._context, _, extensions = _open(egl, egl.displays()[self._index])
        if "GL_EXT_buffer_storage" not in extensions:
            raise DeviceError("its driver lacks GL_EXT_buffer_storage; install a newer one")
        self._has_timer = EXTENSION in extensions
        self.driver = self._context.info["GL_VERSION"]
        limit = self._gl.limit
        self._alignment = max(256, limit(constants.OFFSET_ALIGNMENT))
        self.target = Target(
            "glsl",
            max_group=min(limit(constants.MAX_INVOCATIONS), 1024),
            shared_bytes=min(limit(constants.MAX_SHARED_SIZE), 32768),
            max_buffers=min(limit(constants.MAX_STORAGE_BLOCKS), limit(constants.MAX_STORAGE_BINDINGS)),
            max_buffer_bytes=min(limit(constants.MAX_BLOCK_SIZE), MAX_BYTES),
            item_operations=self._item_operations(),
        )

    def _item_operations(self) -> int:
        if _EMULATED.search(self.description):
            return 0  # it takes seconds to compile what is unrolled
        return Target.item_operations if _INTEGRATED.search(self.description) else DISCRETE_OPERATIONS

    def setup_context(self, slots: int) -> Context:
        return _Context(self._gl, self._thread)

    def setup_tracing(self, slots: int) -> Context:
        queries = self._thread.call(TimerQueries, self._gl, self._egl) if self._has_timer else None
        return _TracedContext(
            self._gl, self._thread, queries if queries and queries.bits else Fences(self._gl)
        )

    def allocator(self) -> Allocator:
        return self._allocator

    def create_tensor(self, nbytes: int) -> _Range:
        return self._thread.call(self._create_buffer, _whole_words(nbytes), 0)

    def _create_buffer(self, nbytes: int, flags: int) -> _Range:
        # moderngl owns the name; the storage is replaced by an immutable one, which it cannot make.
        owned = self._context.buffer(reserve=4)
        buffer = _Buffer(owned.glo)
        self._thread.on_death(buffer, owned.release)
        self._gl.bind_buffer(constants.COPY_WRITE_BUFFER, buffer.glo)
        self._gl.buffer_storage(constants.COPY_WRITE_BUFFER, nbytes, None, flags)
        self._gl.check(f"allocating {nbytes:,} bytes")
        return _Range(buffer, 0, nbytes)

    def _create_mapped(self, nbytes: int) -> HostBlock:
        tensor = self._create_buffer(nbytes, constants.MAP_FOR_GOOD | constants.CLIENT_STORAGE)
        address = self._gl.map_range(constants.COPY_WRITE_BUFFER, 0, nbytes, constants.MAP_FOR_GOOD)
        self._gl.check(f"mapping {nbytes:,} bytes")
        return HostBlock(np.asarray(_Mapping(tensor, address)), self._allocator, tensor)

    def create_subtensor(self, parent: _Range, offset: int, nbytes: int) -> _Range:
        return _Range(parent.buffer, parent.offset + offset, _whole_words(nbytes))

    def create_memory_manager(self, affinity: Affinity) -> MemoryManager:
        return MemoryManager(affinity, self._alignment, self.target.max_buffer_bytes)

    def configure(self, step: Step) -> Function:
        return Dispatches(render(step, self.target), self._programs)

    def _build(self, source: str) -> _Program:
        glo = self._thread.call(self._gl.compile, source)
        program = _Program(glo, self._thread.call(self._gl.uniform_location, glo, b"scalars") >= 0)
        self._thread.on_death(program, self._gl.delete_program, program.glo)
        return program


class _Mapping:
    """The base of a mapped buffer's array, which keeps the buffer alive."""

    def __init__(self, tensor: _Range, address: int) -> None:
        self._tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "shape": (tensor.nbytes,),
            "typestr": "|u1",
            "data": (address, False),
        }


class _Allocator(Allocator):
    def __init__(self, backend: GlesBackend, shares_memory: bool) -> None:
        self._backend, self.shares_memory = backend, shares_memory

    def allocate_host(self, nbytes: int) -> HostBlock:
        return self._backend._thread.call(self._backend._create_mapped, _whole_words(nbytes))


class _Context(Context):
    """All slots share the context's one stream of commands, which orders them as they were submitted."""

    def __init__(self, gl: Gl, thread: GlThread) -> None:
        self._gl, self._thread = gl, thread
        self._closed = False

    def submit(self, slot: int, job: Job) -> Completion:
        return self._thread.fenced(self._issue, job)

    def close(self) -> None:
        self._closed = True
        self.submit(0, Job((), (), {}, {}, ())).result()

    def _issue(self, job: Job) -> None:
        if self._closed:
            return
        gl = self._gl
        for view, tensor in job.uploads:
            assert view.block is not None
            self._copy(view.block.handle, view.offset, tensor, 0, len(view.memory))
        for function in job.functions:
            for dispatch, program in function.compiled:
                gl.use_program(program.glo)
                for binding, storage in enumerate(dispatch.storages):
                    buffer, offset, nbytes = job.tensors[storage]
                    gl.bind_range(constants.STORAGE_BUFFER, binding, buffer.glo, offset, nbytes)
                if dispatch.scalars and program.has_scalars:
                    values = b"".join([scalar_bytes(scalar, job.arguments) for scalar in dispatch.scalars])
                    gl.uniforms(0, len(dispatch.scalars), values)
                gl.dispatch(*dispatch.groups)
                gl.barrier(constants.BUFFER_BARRIERS)
        for view, tensor in job.downloads:
            assert view.block is not None
            self._copy(tensor, 0, view.block.handle, view.offset, len(view.memory))

    def _copy(self, source: _Range, start: int, target: _Range, place: int, nbytes: int) -> None:
        if source.buffer is not target.buffer:
            read, write = constants.COPY_READ_BUFFER, constants.COPY_WRITE_BUFFER
            self._gl.bind_buffer(read, source.buffer.glo)
            self._gl.bind_buffer(write, target.buffer.glo)
            self._gl.copy(read, write, source.offset + start, target.offset + place, nbytes)


class _TracedContext(_Context):
    def __init__(self, gl: Gl, thread: GlThread, timer: TimerQueries | Fences) -> None:
        super().__init__(gl, thread)
        self._timer, self.clock = timer, timer.name

    def close(self) -> None:
        super().close()
        self._thread.call(self._timer.collect)

    def _issue(self, job: Job) -> None:
        if isinstance(job, TracedJob) and not self._closed:
            every = pieces(job, lambda function: [SimpleNamespace(compiled=[c]) for c in function.compiled])
            self._timer.measure([each for each in every if not _is_in_place(each.job)], super()._issue)


def _is_in_place(job: Job) -> bool:
    moves = (*job.uploads, *job.downloads)
    return any(view.block and view.block.handle.buffer is tensor.buffer for view, tensor in moves)
