"""The stages that run on the host: decisions, users' functions, and networks that another library runs."""

from __future__ import annotations

import inspect
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from typing import Any, Generic, TypeVar

import numpy as np

from ...compiler.network.program import result_spec
from ...compiler.stages import Stage
from ...graph.errors import GraphError, NodeError, brief, wrap_error
from ...graph.keypoints import looks_like_keypoints, may_be_keypoints
from ...graph.operations import Control, Map
from ...graph.params import Param
from ...graph.records import Array, from_foreign
from ...graph.spec import SQUARE, Spec
from ...graph.stream import Port, Stream
from ...graph.values import Datum
from ...ir.operations import Fallback
from ...observe.explain import StageReport
from ...system.warning_limiter import WarningLimiter
from ...system.workers import Workers
from ..context import RunContext
from ..host_pools import HostAllocator
from ..records import InFlightFrame, SourceState, Value
from .feedback import Feedback
from .stage import StageTask

Item = TypeVar("Item")
_QUICK_SECONDS = 0.001  # Work that ends sooner than this is reported together with what follows it.


class HostStage(StageTask):
    """A stage of one node on the host, which may keep a callable with state for each source."""

    def __init__(self, stage: Stage, context: RunContext, number: int) -> None:
        super().__init__(stage, context, number)
        self.node = stage.nodes[0]
        self._callables: dict[SourceState, tuple[int, Callable[..., Any]]] = {}  # with the epoch of each
        # A client's frame has restarted these. They are put back if that frame fails.
        self._replaced: dict[SourceState, tuple[int, Callable[..., Any]]] = {}

    def operands(self, frame: InFlightFrame, *, may_keep: bool = True) -> list[Any]:
        """Returns a `Datum` for each of the node's operands, or None for a stream that is skipped."""
        operands: list[Datum | None] = []
        for operand in self.node.operands:
            if not isinstance(operand, Stream):
                operands.append(Datum(frame.params[operand] if isinstance(operand, Param) else operand))
            elif (value := frame.read(operand)) is None:
                operands.append(None)
            else:
                value.shared |= may_keep
                operands.append(Datum(value.data, value.spec, value.total))
        return operands

    def callable_for(
        self, frame: InFlightFrame, start: Callable[[], Callable[..., Any]], *, restarts: bool
    ) -> Callable[..., Any]:
        known = self._callables.get(frame.origin)
        if known is None or (restarts and known[0] != frame.epoch):
            if known and frame.may_roll_back and frame.discontinuity:
                self._replaced[frame.origin] = known
            known = self._callables[frame.origin] = frame.epoch, start()
        return known[1]

    def commit_or_roll_back(self, source: SourceState, *, undo: bool) -> None:
        if (replaced := self._replaced.pop(source, None)) and undo:
            self._callables[source] = replaced

    def restart(self, marked: Sequence[InFlightFrame]) -> None:
        """Has each source's callable restart after a hand-over, unless it has already seen the marked frame.

        A hand-over raises the epoch of every frame by one. A callable that has seen the marked frame is given the
        raised epoch too, so it goes on. Any other is given -1, which matches no frame, so it restarts.
        """
        for frame in marked:
            if known := self._callables.get(frame.origin):
                self._callables[frame.origin] = known[0] + 1 if frame.visited & self.bit else -1, known[1]

    def forget(self, source: SourceState) -> None:
        self._callables.pop(source, None)

    def release(self) -> None:
        super().release()
        self._callables, self._replaced = {}, {}


class ControlStage(HostStage):
    """Makes a quick decision for each frame, on the scheduler's thread."""

    def __init__(self, stage: Stage, context: RunContext, number: int, operation: Control) -> None:
        super().__init__(stage, context, number)
        self._operation, self._port, self._streams = operation, Port(self.node), self.node.streams

    def read_on_host(self, frame: InFlightFrame) -> Iterable[Any]:
        reads = self._operation.reads
        return super().read_on_host(frame) if reads is None else reads(frame, *map(frame.read, self._streams))

    def start(self, frames: list[InFlightFrame]) -> None:
        operation, failures = self._operation, self.context.failures
        for frame in frames:
            try:
                decide = self.callable_for(frame, operation.start, restarts=operation.restarts)
                if operation.chooses:
                    if (chosen := decide(frame, *map(frame.read, self._streams))) is not None:
                        frame.values[self._port] = chosen
                elif (datum := decide(frame, *self.operands(frame))) is not None:
                    frame.values[self._port] = Value(datum.data, datum.spec, datum.total, True)
            except Exception as error:
                failures.fail(frame, wrap_error(self.node, error, GraphError))
        self.finish(frames)


class SharedControlStage(ControlStage):
    """A `ControlStage` whose one callable serves all the sources."""

    def __init__(self, stage: Stage, context: RunContext, number: int, operation: Control) -> None:
        super().__init__(stage, context, number, operation)
        self._shared: Any = operation.start()

    def callable_for(
        self, frame: InFlightFrame, start: Callable[[], Callable[..., Any]], *, restarts: bool
    ) -> Callable[..., Any]:
        frame.live = frame.queue.is_live
        shared: Callable[..., Any] = self._shared
        return shared

    def forget(self, source: SourceState) -> None:
        if self._shared is not None:
            self._shared.end_source(source.name)

    def release(self) -> None:
        super().release()
        self._shared = None


class ResultDownloadStage(StageTask):
    """Brings to the host the values that are results just as a source gave them, if it gave them on a device."""

    def __init__(self, context: RunContext, number: int, ports: Sequence[Port]) -> None:
        super().__init__(Stage("download", None), context, number)
        self._reads = list(ports)

    def _accept(self, frames: Sequence[InFlightFrame]) -> None:
        self.start(list(frames))

    def start(self, frames: list[InFlightFrame]) -> None:
        self._forward(frames)


class WorkerStage(HostStage, Generic[Item]):
    """A stage that does its work on threads of its own, which report to the scheduler's inbox.

    `queue` hands a frame and its `Item` to the threads. `work` is called there with up to `batch` of them.
    """

    def __init__(self, stage: Stage, context: RunContext, number: int, threads: int, batch: int = 1) -> None:
        super().__init__(stage, context, number)
        self.workers, self._batch = Workers(self.node.name, min(threads, context.window.most)), batch
        self.is_stopping = False
        self._queued: deque[tuple[InFlightFrame, Item]] = deque()
        self._done: deque[tuple[InFlightFrame, Sequence[Value]]] = deque()
        self._reported_at = 0.0
        self._calls: dict[InFlightFrame, float] = {}  # when each began, by its first frame

    @abstractmethod
    def work(self, items: Sequence[tuple[InFlightFrame, Item]]) -> Sequence[Sequence[Value]]:
        """Returns the values of each frame. It records failures itself, and must not raise."""

    def is_wanted(self, frame: InFlightFrame) -> bool:
        return frame.error is None and frame.number < self.context.failures.failed_at and not self.is_stopping

    def queue(self, items: Sequence[tuple[InFlightFrame, Item]]) -> None:
        self._queued += items
        for _ in items:
            self.workers.post(self._work_once)

    def _work_once(self) -> None:
        items: list[tuple[InFlightFrame, Item]] = []
        try:
            while len(items) < self._batch:
                items.append(self._queued.popleft())
        except IndexError:
            if not items:
                return
        inbox, first = self.context.inbox, items[0][0]
        began = self._calls[first] = time.perf_counter()
        results = self.work(items)
        self._last_call = (now := time.perf_counter()) - began
        del self._calls[first]
        for (frame, _), values in zip(items, results, strict=True):
            self._done.append((frame, values))
        if (trace := self.context.trace) is not None:
            trace.add_host_work(self.node.name, began, first)
        if not inbox.is_closed:
            inbox.messages.append((self._collect,))
        if now - self._reported_at > _QUICK_SECONDS or not self._queued:
            self._reported_at = now
            inbox.wake()

    def _collect(self) -> None:
        frames = []
        while self._done:
            frame, values = self._done.popleft()
            for number, value in enumerate(values):
                frame.values[Port(self.node, number)] = value
            frames.append(frame)
        if frames:
            self.on_worked(frames)

    def on_worked(self, frames: Sequence[InFlightFrame]) -> None:
        self.finish(frames)

    def running(self, now: float) -> float:
        return now - min(self._calls.copy().values(), default=now)

    def stop(self) -> None:
        self.is_stopping = True
        self.workers.shut_down()

    def close(self, deadline: float) -> None:
        self.workers.close(deadline)

    def release(self) -> None:
        super().release()
        self._queued.clear()
        self._done.clear()


class MapStage(WorkerStage[list[Datum]]):
    """Calls a user's function."""

    def __init__(self, stage: Stage, context: RunContext, number: int, operation: Map) -> None:
        super().__init__(stage, context, number, operation.workers, operation.batch or 1)
        self._operation, self._allocator, self._warnings = (
            operation,
            HostAllocator(context.pools),
            WarningLimiter(),
        )
        self._is_stream = [isinstance(operand, Stream) for operand in self.node.operands]

    def start(self, frames: list[InFlightFrame]) -> None:
        self.queue([(frame, self.operands(frame)) for frame in frames])

    def forget(self, source: SourceState) -> None:
        """Drops the source's callable on a worker, so that its finalizer may take its time."""
        if source in self._callables:
            self.workers.post(super().forget, source)

    def work(self, items: Sequence[tuple[InFlightFrame, list[Datum]]]) -> list[Sequence[Value]]:
        if len(items) == 1:
            return self._call(items) if self.is_wanted(items[0][0]) else [()]
        # One call has one value for each param, so it takes only frames that agree on those.
        groups: dict[object, list[tuple[InFlightFrame, list[Datum]]]] = {}
        for item in items:
            if self.is_wanted(item[0]):
                key = tuple(id(each.data) for each, s in zip(item[1], self._is_stream, strict=True) if not s)
                groups.setdefault(key, []).append(item)
        values = {
            frame: each
            for group in groups.values()
            for (frame, _), each in zip(group, self._call(group), strict=True)
        }
        return [values.get(frame, ()) for frame, _ in items]

    def _call(self, items: Sequence[tuple[InFlightFrame, list[Datum]]]) -> list[Sequence[Value]]:
        operation, (first, operands) = self._operation, items[0]
        try:
            function = self.callable_for(first, operation.start, restarts=operation.restarts)
            arguments: list[Any] = [read_only(operand.data) for operand in operands]
            for place, is_stream in enumerate(self._is_stream) if operation.batch else ():
                if is_stream:
                    arguments[place] = [read_only(each[place].data) for _, each in items]
            result = function(*arguments)
            if inspect.isawaitable(result):
                result = self.context.caller.spawn(result).result()
            if operation.batch is not None:
                result = _by_frame(result, operation.outputs)
        except BaseException as error:
            # Each frame is tried alone, so that a failure reaches only the one that caused it.
            if len(items) > 1:
                return [self.work([item])[0] for item in items]
            self._on_error(first, error)
            return [()]
        results = [result] if operation.batch is None else result
        if not _has_length(results, len(items)):
            problem = (
                f"with batch=, it must return a list of {len(items)}, one for each frame, not {brief(result)}"
            )
            for frame, _ in items:
                self.context.failures.fail(frame, GraphError(problem)._at(self.node))
            return [()] * len(items)
        return [self._values(*item, each) for item, each in zip(items, results, strict=True)]

    def _on_error(self, frame: InFlightFrame, error: BaseException) -> None:
        if not (self._operation.skips_errors and isinstance(error, Exception)):
            self.context.failures.fail(
                frame, wrap_error(f"{self.node}, on frame {frame.index}", error, NodeError)
            )
        elif not self.context.caller.cancelled:
            self._warnings.warn(wrap_error(f"{self.node} skipped frame {frame.index}", error, NodeError))

    def _values(self, frame: InFlightFrame, operands: Sequence[Datum], result: Any) -> list[Value]:
        count, like = self._operation.outputs, operands[self._is_stream.index(True)].spec
        try:
            if count is None:
                return [self._value(result, like, operands)]
            if not (isinstance(result, tuple | list) and len(result) == count):
                raise GraphError(
                    f"with outputs={count}, it must return a tuple of {count}, not {brief(result)}"
                )
            return [self._value(each, like, operands) for each in result]
        except Exception as error:
            self.context.failures.fail(frame, wrap_error(self.node, error, GraphError))
            return []

    def _value(self, result: object, like: Spec | None, operands: Sequence[Datum]) -> Value:
        format = self._operation.format
        value = self._allocator.adopt(result, format)
        if format is None and value.spec and _is_keypoints(value, operands):
            value.spec = replace(value.spec, format=None)
        if format is None and like and value.spec and like.format and _is_like(value.spec, like):
            value.spec = replace(like.typed(value.spec.dtype), shape=value.spec.shape)
        if like and like.aspect != 1 and value.spec and value.spec.format:
            value.spec = replace(value.spec, aspect=_aspect_of(value.spec, like))
        return value

    def close(self, deadline: float) -> None:
        super().close(deadline)
        self._allocator.close()


class FallbackStage(WorkerStage[list[Any]]):
    """Runs a network with another library, for the given `reason`. About `callers` frames run at once."""

    def __init__(
        self, stage: Stage, context: RunContext, number: int, fallback: Fallback, reason: str, callers: int
    ) -> None:
        super().__init__(stage, context, number, fallback.workers)
        self._note = f"runs on {fallback.name}, as {reason}"
        self._run: Callable[..., Sequence[Array]] | None = fallback.start(min(fallback.workers, callers))

    def start(self, frames: list[InFlightFrame]) -> None:
        self.queue([(frame, self.inputs(frame)) for frame in frames])

    def inputs(self, frame: InFlightFrame) -> list[Any]:
        return [frame.values[stream._port].data for stream in self.node.streams]

    def results(self, run: Callable[..., Sequence[Array]], item: list[Any]) -> Sequence[Array]:
        """Runs the network on what was queued for one frame."""
        return run(*item)

    def work(self, items: Sequence[tuple[InFlightFrame, list[Any]]]) -> list[Sequence[Value]]:
        [(frame, item)] = items
        try:
            if (run := self._run) and self.is_wanted(frame):
                return [[_network_result(each) for each in self.results(run, item)]]
        except BaseException as error:
            self.context.failures.fail(frame, wrap_error(self.node, error, GraphError))
        return [()]

    def close(self, deadline: float) -> None:
        super().close(deadline)
        self._run = None

    def report(self) -> StageReport:
        return StageReport(self.stage, note=self._note)


class RecurrentFallbackStage(FallbackStage):
    """Runs a recurrent network with another library. Sources run side by side, and the frames of each in turn.

    What it queues for a frame is a list of the inputs to try: with the source's state, and then with the initial
    state if the source's may no longer fit.
    """

    def __init__(
        self, stage: Stage, context: RunContext, number: int, fallback: Fallback, reason: str, callers: int
    ) -> None:
        super().__init__(stage, context, number, fallback, reason, callers)
        self._feedback = Feedback(stage, context.memory)
        self._waiting: dict[SourceState, deque[InFlightFrame]] = {}

    def start(self, frames: list[InFlightFrame]) -> None:
        for frame in frames:
            if self._feedback.begin_turn(frame):
                states = [self._feedback.values_of(frame)]
                if self._feedback.may_be_stale(frame):
                    states.append(self._feedback.initial_values())
                attempts = [
                    [*self.inputs(frame), *(value.data for value in each.values())] for each in states
                ]
                self.queue([(frame, attempts)])
            else:
                self._waiting.setdefault(frame.origin, deque()).append(frame)

    def results(self, run: Callable[..., Sequence[Array]], item: list[Any]) -> Sequence[Array]:
        for inputs in item[:-1]:
            with suppress(GraphError):
                return run(*inputs)
        return run(*item[-1])

    def on_worked(self, frames: Sequence[InFlightFrame]) -> None:
        for frame in frames:
            self._feedback.end_turn(frame)
            if waiting := self._waiting.get(frame.origin):
                self.start([waiting.popleft()])
        self.finish(frames)

    def restart(self, marked: Sequence[InFlightFrame]) -> None:
        self._feedback.release()  # Some of the frames that it has seen are sent again.

    def forget(self, source: SourceState) -> None:
        self._feedback.forget(source)
        self._waiting.pop(source, None)

    def release(self) -> None:
        super().release()
        self._feedback.release()
        self._waiting = {}


def read_only(data: Any) -> Any:
    if isinstance(data, np.ndarray):
        data = data.view()
        data.flags.writeable = False
    return data


def _by_frame(result: Any, outputs: int | None) -> Any:
    """Returns a batch's results with the frames along the first axis, even if each output came as one array."""
    if outputs is not None and isinstance(result, tuple) and len(result) == outputs:
        stacks = [from_foreign(each) for each in result]
        if all(isinstance(each, np.ndarray) and each.ndim and len(each) == len(stacks[0]) for each in stacks):
            return [tuple(map(_plain, each)) for each in zip(*stacks, strict=True)]
    stack = from_foreign(result)
    return list(map(_plain, stack)) if isinstance(stack, np.ndarray) and stack.ndim == 1 else stack


def _plain(row: Any) -> Any:
    """Returns a row of a stacked array, as a Python number if it is a single number."""
    return row.item() if isinstance(row, np.number | np.bool_) else row


def _has_length(results: Any, count: int) -> bool:
    """Returns whether a batch's results are a list, a tuple or an array with one entry for each frame."""
    return (isinstance(results, list | tuple) or getattr(results, "ndim", 0) > 0) and len(results) == count


def _network_result(result: Array) -> Value:
    """Describes a result as aclflow's own layers would, if they could have given it."""
    if not isinstance(result, np.ndarray):
        return Value(result)
    if not result.ndim:
        return Value(result.item())
    try:
        return Value(result, result_spec(result.shape, result.dtype))
    except GraphError:
        return Value(result)


def _is_keypoints(result: Value, operands: Sequence[Datum]) -> bool:
    """Returns whether a function's result, which was taken for an RGB picture by its shape, is keypoints instead."""
    if result.spec is None or not may_be_keypoints(result.spec) or not isinstance(result.data, np.ndarray):
        return False
    size, described = result.spec.shape[:2], [(each.spec, each.data) for each in operands if each.spec]
    if any(spec.format and (spec.height, spec.width) == size for spec, _ in described):
        return False
    has_row_each = any(spec.records and len(data) == size[0] for spec, data in described)
    return has_row_each or looks_like_keypoints(result.data)


def _is_like(result: Spec, source: Spec) -> bool:
    """Returns whether a function's result is taken to have the format of its first input."""
    if source.family == "bayer":  # A mosaic and a gray mask made from it have the same shape.
        return False
    if source.family == "yuv":
        return (result.shape, result.dtype) == (source.shape, source.dtype)
    return result.format is not None and result.shape[2:] == source.shape[2:]


def _aspect_of(result: Spec, source: Spec) -> Fraction:
    """Infers the pixel aspect ratio of a function's result from its size and its first input.

    A result in the proportions in which the input is shown has been made square, and one with the sides
    swapped has been turned. Any other is taken to be a part of the input, or all of it scaled evenly.
    """
    if (result.height, result.width) == (source.height, source.width):
        return source.aspect
    if (result.width, result.height) == (source.height, source.width):
        return 1 / source.aspect
    return SQUARE if source.scaled_aspect(result.height, result.width) == 1 else source.aspect
