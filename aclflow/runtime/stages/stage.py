"""What all stages have in common: they take batches of frames from a channel, and pass each on when it is done."""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Protocol

import trio

from ...compiler.stages import Stage, imports
from ...observe.explain import StageReport
from ...observe.stats import StageStats
from ...observe.trace import Span
from ..context import RunContext
from ..records import ON_DEVICE, InFlightFrame, SourceQueue, SourceState, Value


class Receiver(Protocol):
    def receive(self, frames: Sequence[InFlightFrame]) -> None: ...


class Join:
    """Lets a frame through once it has come from each of several stages."""

    def __init__(self, inputs: int) -> None:
        self._inputs, self._arrivals = inputs, dict[InFlightFrame, int]()

    def add(self, frames: Sequence[InFlightFrame]) -> list[InFlightFrame]:
        complete = []
        for frame in frames:
            if (count := self._arrivals.pop(frame, 0) + 1) == self._inputs:
                complete.append(frame)
            else:
                self._arrivals[frame] = count
        return complete


class StageTask(ABC):
    """The trio task that runs one stage.

    Every frame passes every stage, even where it is skipped or has failed. A subclass implements `start`, and calls
    `finish` for each frame that it was given, at any time and in any order. The frames of one `SourceQueue` then go
    on in their own order, and never wait for those of another. `bit` is the stage's mark in `InFlightFrame.visited`.
    """

    stalled = 0.0  # the seconds for which a sink has been blocked
    compiled_at = 0.0  # when frames last stopped waiting for the compiler

    def __init__(self, stage: Stage, context: RunContext, number: int) -> None:
        self.stage, self.context, self.bit = stage, context, 1 << number
        self.device = "host"
        self.outputs: list[Receiver] = []
        self._gates = tuple(stage.nodes[0].gates) if stage.nodes else ()
        self._reads = imports(stage.nodes) if stage.device is None else []  # on the host
        self._join = Join(len(stage.upstream)) if len(stage.upstream) > 1 else None
        # The window bounds what a channel holds, so a send never has to wait.
        self._sender, self._receiver = trio.open_memory_channel[Sequence[InFlightFrame]](math.inf)
        self._unread = 0
        self._early: dict[tuple[SourceQueue, int], InFlightFrame] = {}  # finished before an earlier frame
        self._frames = self._in_hand = 0
        self._busy = self._busy_since = self._reported_busy = self._last_call = 0.0
        self._began: dict[InFlightFrame, float] = {}  # for a trace

    @abstractmethod
    def start(self, frames: list[InFlightFrame]) -> None:
        """Begins the work on frames that have all of the stage's gates open. It must not wait."""

    async def open(self) -> None:  # noqa: B027
        """Does what must succeed before the run's block is entered."""

    def tick(self, now: float) -> None:  # noqa: B027
        """Does the stage's periodic work. The scheduler calls it about ten times a second."""

    def forget(self, source: SourceState) -> None:  # noqa: B027
        """Releases what is kept for a source whose last frame has left the stages."""

    def commit_or_roll_back(self, source: SourceState, *, undo: bool) -> None:  # noqa: B027
        """Keeps or undoes the restart of state that a client's latest frame caused, now that its outcome is known."""

    def restart(self, marked: Sequence[InFlightFrame]) -> None:  # noqa: B027
        """Prepares for a hand-over, after which the `marked` frames are the first of their sources."""

    async def complete(self) -> None:  # noqa: B027
        """Finishes what outlasts the frames, after all sources have ended by themselves."""

    def stop(self) -> None:  # noqa: B027
        """Has the stage's threads begin to end, after its task has ended."""

    def close(self, deadline: float) -> None:  # noqa: B027
        """Waits for the stage's threads. A user's code is left behind at `deadline`, on the monotonic clock."""

    def release(self) -> None:
        """Drops the frames and the memory of a run that has ended."""
        self._receiver.close()
        self._join, self._early, self._began = None, {}, {}

    def receive(self, frames: Sequence[InFlightFrame]) -> None:
        """Takes a batch from the scheduler or from an earlier stage."""
        if complete := self._join.add(frames) if self._join else frames:
            self._unread += 1
            self._sender.send_nowait(complete)

    async def run(self) -> None:
        while True:
            frames = [*await self._receiver.receive()]
            for _ in range(self._unread - 1):
                frames += self._receiver.receive_nowait()
            self._unread = 0
            if self._reads and self.context.pools.has_device_arrays:
                await self._download(frames)
            self._accept(frames)
            del frames

    async def _download(self, frames: Sequence[InFlightFrame]) -> None:
        for frame in frames:
            for port in self._reads:
                if (value := frame.values.get(port)) is not None and value.data is ON_DEVICE:
                    break
            else:
                continue
            if frame.error is None and all(gate in frame.values for gate in self._gates):
                try:
                    await self.context.memory.download(self.read_on_host(frame))
                except Exception as error:
                    self.context.failures.fail_download(frame, error)

    def read_on_host(self, frame: InFlightFrame) -> Iterable[Value | None]:
        """Returns the values of a frame whose data the stage reads on the host."""
        return map(frame.values.get, self._reads)

    def _accept(self, frames: Sequence[InFlightFrame]) -> None:
        wanted, passed = [], []
        bit, cutoff = self.bit, self.context.failures.cutoff
        for frame in frames:
            if frame.number < cutoff and not frame.visited & bit and frame.error is None:
                frame.visited |= bit
                for gate in self._gates:
                    if gate not in frame.values:
                        break
                else:
                    wanted.append(frame)
                    continue
            passed.append(frame)
        if passed:
            self._forward(passed)
        if wanted:
            self._begin_work(wanted)
            self.start(wanted)

    def _begin_work(self, frames: Sequence[InFlightFrame]) -> None:
        if not self._in_hand:
            self._busy_since = time.perf_counter()
        self._in_hand += len(frames)
        if self.context.trace is not None:
            self._began.update(dict.fromkeys(frames, time.perf_counter()))

    def _end_work(self, frames: Sequence[InFlightFrame]) -> None:
        now = time.perf_counter()
        self._busy, self._busy_since = self._busy + now - self._busy_since, now
        self._frames, self._in_hand = self._frames + len(frames), self._in_hand - len(frames)
        if (trace := self.context.trace) is not None:
            group = f"stage {self.stage.name}"
            for frame in frames:
                trace.add(Span(self._began.pop(frame), now, group, None, None, (frame.source, frame.index)))

    def finish(self, frames: Sequence[InFlightFrame]) -> None:
        """Passes on frames whose work has ended, well or not."""
        self._end_work(frames)
        self._forward(frames)

    def _forward(self, frames: Sequence[InFlightFrame]) -> None:
        in_order, early = [], self._early
        for frame in frames:
            queue, sequence = frame.queue, frame.sequence
            if sequence != queue.forwarded.get(self.bit, 0):
                early[queue, sequence] = frame
                continue
            in_order.append(frame)
            while early and (queue, sequence + 1) in early:
                sequence += 1
                in_order.append(early.pop((queue, sequence)))
            queue.forwarded[self.bit] = sequence + 1
        if in_order:
            for output in self.outputs:
                output.receive(in_order)

    # Any thread may call the rest.

    def holds(self, frame: InFlightFrame) -> bool:
        """Returns whether an unfinished frame has reached the stage, and is still waiting for it."""
        return bool(frame.visited & self.bit) and frame.queue.forwarded.get(self.bit, 0) <= frame.sequence

    def running(self, now: float) -> float:
        """Returns the seconds for which the oldest unfinished call has run."""
        return now - self._busy_since if self._in_hand else 0.0

    def is_compiling(self, now: float) -> bool:
        return False

    def stats(self, now: float, elapsed: float) -> StageStats:
        busy = self._busy + (max(0.0, now - self._busy_since) if self._in_hand else 0.0)
        # The scheduler may be about to record that the work ended a moment before `now`.
        busy = self._reported_busy = max(busy, self._reported_busy)
        return StageStats(
            self.device,
            self._frames,
            busy,
            max(0.0, elapsed - busy),
            running=max(0.0, self.running(now)),
            compiling=self.is_compiling(now),
            last_call=self._last_call,
        )

    def report(self) -> StageReport:
        return StageReport(self.stage, self.device)
