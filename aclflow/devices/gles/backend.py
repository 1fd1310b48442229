"""The OpenGL ES backend: compute shaders on storage buffers."""

from __future__ import annotations

import ctypes
from dataclasses import replace
from typing import Any

import moderngl

from ...compiler.kernel import Step
from ...compiler.memory import Affinity, MemoryManager
from ...compiler.render.step import render
from ...graph.errors import DeviceError
from ...system.cores import limited_driver_threads
from ..backend import RANK_EMULATED, RANK_GLES_GPU, Allocator, Backend, Context, Function
from ..dispatching import ProgramCache
from . import gl as constants
from .contexts import Commands, Program, ShaderFunction, TracedCommands
from .egl import Egl
from .gl import Gl
from .limits import EMULATED, INTEGRATED, target_of
from .llvmpipe import LoopWatch
from .memory import MappedMemory, PlainMemory, Range, whole_words
from .thread import GlThread
from .tracing import EXTENSION, Fences, TimerQueries


def _open(egl: Egl, display: ctypes.c_void_p) -> Any:
    with limited_driver_threads("LP_NUM_THREADS"):
        egl.make_current(display)
    moderngl.init_context(egl)
    context = moderngl.get_context()
    context.gc_mode = None
    info = context.info  # these ask desktop-only questions too, which leave errors behind
    return context, info["GL_RENDERER"], context.extensions


def list_devices() -> list[tuple[str, int]]:
    """Returns the description and rank of each device. This loads every installed driver."""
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
            (renderer, RANK_EMULATED if not renderer or EMULATED.search(renderer) else RANK_GLES_GPU)
        )
    return devices


class GlesBackend(Backend):
    """One OpenGL ES device. `shares_memory` overrides what the renderer's name suggests."""

    def __init__(self, index: int, description: str, rank: int, shares_memory: bool | None = None) -> None:
        self.name, self.description, self.rank = f"gles:{index}", description or "unknown device", rank
        self._index = index
        self._shares_memory = bool(INTEGRATED.search(description)) if shares_memory is None else shares_memory

    def initialize(self) -> None:
        egl = self._egl = Egl()
        self._gl = Gl(egl, emulated=bool(EMULATED.search(self.description)))
        self._thread = GlThread(self._gl, self.name)
        self._thread.call(self._open, egl)
        self._watch = None
        if "llvmpipe" in self.description:
            self.target = replace(self.target, max_buffers=self.target.max_buffers - 1)
            self._watch = LoopWatch(self._gl, self._memory, binding=self.target.max_buffers)
            self._thread.call(self._watch.start)
        self._compiler = self._start_compiler()
        self._programs = ProgramCache(self._build)

    def _start_compiler(self) -> GlThread:
        """Returns a thread with a shared context, on which a compile holds up no frame, or else the main one."""
        thread = GlThread(self._gl, f"{self.name} compiler")
        try:
            thread.call(self._egl.make_current, *self._thread.call(self._egl.current))
        except DeviceError:
            return self._thread
        return thread

    def _open(self, egl: Egl) -> None:
        context, _, extensions = _open(egl, egl.displays()[self._index])
        gl = self._gl
        gl.attach(extensions)
        self._memory = (
            MappedMemory(gl, self._thread, context, self._shares_memory)
            if constants.BUFFER_STORAGE in extensions
            else PlainMemory(gl, self._thread, context)
        )
        self._has_timer = EXTENSION in extensions
        self.driver = context.info["GL_VERSION"]
        self._alignment = max(256, gl.limit(constants.OFFSET_ALIGNMENT))
        self.target = target_of(self.description, gl.limits())
        gl.check("asking for its limits")

    def setup_context(self, slots: int) -> Context:
        return Commands(self._gl, self._thread, self._memory, self._watch)

    def setup_tracing(self, slots: int) -> Context:
        queries = self._thread.call(TimerQueries, self._gl, self._egl) if self._has_timer else None
        timer = queries if queries and queries.bits else Fences(self._gl)
        return TracedCommands(self._gl, self._thread, self._memory, self._watch).timed_by(timer)

    def allocator(self) -> Allocator:
        return self._memory

    def create_tensor(self, nbytes: int) -> Range:
        return self._thread.call(self._memory.create, whole_words(nbytes))

    def create_subtensor(self, parent: Range, offset: int, nbytes: int) -> Range:
        return Range(parent.buffer, parent.offset + offset, whole_words(nbytes))

    def create_memory_manager(self, affinity: Affinity) -> MemoryManager:
        return MemoryManager(affinity, self._alignment, self.target.max_buffer_bytes)

    def configure(self, step: Step) -> Function:
        return ShaderFunction(render(step, self.target), self._programs)

    def _build(self, source: str) -> Program:
        program = self._compiler.call(self._compile, self._watch.watched(source) if self._watch else source)
        self._thread.on_collection(program, self._gl.delete_program, program.glo)
        return program

    def _compile(self, source: str) -> Program:
        glo = self._gl.compile(source)
        program = Program(glo, self._gl.uniform_location(glo, b"scalars") >= 0)
        self._gl.finish()  # Only then is another context sure to see it.
        return program
