"""Replays jobs on OpenGL ES."""

from __future__ import annotations

from dataclasses import dataclass
from types import SimpleNamespace

from ..backend import Completion, Context, Job, TracedJob
from ..dispatching import scalar_bytes
from ..tracing import pieces
from . import gl as constants
from .gl import Gl
from .llvmpipe import LoopWatch
from .memory import PlainMemory
from .thread import GlThread
from .tracing import Fences, TimerQueries


@dataclass(eq=False)
class Program:
    """A compiler drops uniforms that turn out unused, and setting them is then an error."""

    glo: int
    has_scalars: bool


class Commands(Context):
    """All slots share the context's one stream of commands, which orders them as they were submitted."""

    def __init__(self, gl: Gl, thread: GlThread, memory: PlainMemory, watch: LoopWatch | None) -> None:
        self._gl, self._thread, self._memory, self._watch = gl, thread, memory, watch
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
            self._memory.upload(view, tensor)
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
                gl.barrier(gl.buffer_barriers)
        for view, tensor in job.downloads:
            self._memory.download(view, tensor)
        if self._watch is not None:
            self._watch.check()


class TracedCommands(Commands):
    def timed_by(self, timer: TimerQueries | Fences) -> Context:
        self._timer, self.clock = timer, timer.name
        return self

    def close(self) -> None:
        super().close()
        self._thread.call(self._timer.collect)

    def _issue(self, job: Job) -> None:
        if isinstance(job, TracedJob) and not self._closed:
            every = pieces(job, lambda function: [SimpleNamespace(compiled=[c]) for c in function.compiled])
            moving = [each for each in every if not (self._memory.shares_memory and _is_in_place(each.job))]
            self._timer.measure(moving, super()._issue)


def _is_in_place(job: Job) -> bool:
    moves = (*job.uploads, *job.downloads)
    return any(view.block and view.block.handle.buffer is tensor.buffer for view, tensor in moves)
