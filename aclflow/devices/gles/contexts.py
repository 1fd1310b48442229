"""Replays jobs on OpenGL ES."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from ...compiler.dialect import Dispatch
from ...ir.settings import Argument
from ..backend import Completion, Context, Job, TracedJob
from ..dispatching import Dispatches, scalar_bytes
from ..tracing import commands_of
from . import gl as constants
from .gl import Gl
from .llvmpipe import LoopWatch
from .memory import PlainMemory
from .thread import GlThread
from .tracing import Fences, TimerQueries


@dataclass(eq=False)
class Program:
    """A linked shader. It has no scalars if the compiler dropped them as unused, and setting them is then an error."""

    glo: int
    has_scalars: bool


@dataclass(eq=False, slots=True)
class _Launch:
    """One launch of a program, with its scalars packed for the `arguments` that it last had."""

    dispatch: Dispatch
    program: Program
    arguments: Mapping[Argument, float] | None = None
    scalars: bytes = b""


class ShaderFunction(Dispatches[Program]):
    """A step on OpenGL ES. Its instance is a list of launches."""

    def instantiate(self) -> list[_Launch]:
        return [_Launch(dispatch, program) for dispatch, program in self.compiled]


class Commands(Context):
    """A run's use of the device. All slots share one stream of commands, which keeps the order of submission."""

    def __init__(self, gl: Gl, thread: GlThread, memory: PlainMemory, watch: LoopWatch | None) -> None:
        self._gl, self._thread, self._memory, self._watch = gl, thread, memory, watch
        self._closed = False

    def submit(self, slot: int, job: Job) -> Completion:
        return self.submit_batch(slot, (job,))[0]

    def submit_batch(self, slot: int, jobs: Sequence[Job]) -> Sequence[Completion]:
        return [self._thread.fenced(self._issue, tuple(jobs))] * len(jobs)

    def close(self) -> None:
        self._closed = True
        self.submit(0, Job((), (), {}, {}, ())).result()

    def _issue(self, jobs: Sequence[Job]) -> None:
        if self._closed:
            return
        gl = self._gl
        for job in jobs:
            for view, tensor in job.uploads:
                self._memory.upload(view, tensor)
        for job in jobs:
            for launch in chain.from_iterable(job.functions):
                dispatch, program = launch.dispatch, launch.program
                gl.use_program(program.glo)
                for binding, storage in enumerate(dispatch.storages):
                    buffer, offset, nbytes = job.tensors[storage]
                    gl.bind_range(constants.STORAGE_BUFFER, binding, buffer.glo, offset, nbytes)
                if dispatch.scalars and program.has_scalars:
                    if launch.arguments is not job.arguments:
                        launch.scalars = b"".join([scalar_bytes(s, job.arguments) for s in dispatch.scalars])
                        launch.arguments = job.arguments
                    gl.uniforms(0, len(dispatch.scalars), launch.scalars)
                gl.dispatch(*dispatch.groups)
                gl.barrier(gl.buffer_barriers)
        for job in jobs:
            for view, tensor in job.downloads:
                self._memory.download(view, tensor)
        if self._watch is not None:
            self._watch.check()


class TracedCommands(Commands):
    """Commands that are issued one at a time, with a timer around each."""

    def timed_by(self, timer: TimerQueries | Fences) -> Context:
        self._timer, self.clock = timer, timer.name
        return self

    def close(self) -> None:
        super().close()
        self._thread.call(self._timer.collect)

    def _issue(self, jobs: Sequence[Job]) -> None:
        issue = super()._issue
        for job in jobs:
            if isinstance(job, TracedJob) and not self._closed:
                every = commands_of(job, lambda launches: [[launch] for launch in launches])
                timed = [
                    each for each in every if not (self._memory.shares_memory and _is_in_place(each.job))
                ]
                self._timer.measure(timed, lambda command: issue([command]))


def _is_in_place(job: Job) -> bool:
    moves = (*job.uploads, *job.downloads)
    return any(view.block and view.block.handle.buffer is tensor.buffer for view, tensor in moves)
