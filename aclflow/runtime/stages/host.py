"""The stages that run on the host: decisions and users' functions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from dataclasses import replace
from fractions import Fraction
from typing import Any, Generic, TypeVar

import numpy as np

from ...compiler.stages import Stage
from ...devices.backend import Completion
from ...graph.errors import Error, GraphError, NodeError, wrap_error
from ...graph.operations import Control, Map
from ...graph.params import Param
from ...graph.spec import SQUARE, Spec
from ...graph.stream import Port, Stream
from ...graph.values import Datum
from ...system.warning_limiter import WarningLimiter
from ..admission.intake import Intake, Shelf
from ..depth import depth_for_size
from ..device_use import DeviceUse
from ..session import Session
from ..ticket import Ticket, Value
from .stage import StageTask

Kind = TypeVar("Kind")


class HostStage(StageTask, Generic[Kind]):
    def __init__(self, stage: Stage, session: Session, operation: Kind) -> None:
        super().__init__(stage, session)
        self._node, self._operation = stage.nodes[0], operation
        self._steps: dict[str, tuple[int, Callable[..., Any]]] = {}
        self._replaced: dict[str, tuple[int, Callable[..., Any]]] = {}

    def _operands(self, ticket: Ticket, *, may_keep: bool = True) -> list[Datum | None]:
        operands: list[Datum | None] = []
        for operand in self._node.operands:
            if not isinstance(operand, Stream):
                operands.append(Datum(ticket.params[operand] if isinstance(operand, Param) else operand))
            elif (value := ticket.read(operand)) is None:
                operands.append(None)
            else:
                value.shared |= may_keep
                operands.append(Datum(value.data, value.spec, value.total))
        return operands

    def _step(
        self, ticket: Ticket, start: Callable[[], Callable[..., Any]], restarts: bool
    ) -> Callable[..., Any]:
        """Returns the callable that holds this node's state for the frame's source.

        If a client's frame restarts the state and then fails, the client's epoch goes back. So the callable
        that such a frame replaces is kept until the next.
        """
        info = ticket.info
        if (replaced := self._replaced.pop(info.source, None)) and replaced[0] == info.epoch:
            self._steps[info.source] = replaced
        known = self._steps.get(info.source)
        if known is None or (restarts and (known[0] != info.epoch or (replaced and info.discontinuity))):
            if known and ticket.is_owed_answer:
                is_second_try = replaced and known[0] == info.epoch
                self._replaced[info.source] = replaced if replaced and is_second_try else known
            known = self._steps[info.source] = info.epoch, start()
        return known[1]

    def _drop_step(self, source: str) -> None:
        self._steps.pop(source, None)
        self._replaced.pop(source, None)

    def carry_on(self, sources: Collection[str]) -> None:
        """It has had their frames that a hand-over marks, and must not start afresh on one that is unmarked."""
        for source in self._steps.keys() & sources:
            epoch, step = self._steps[source]
            self._steps[source] = epoch + 1, step


class ControlStage(HostStage[Control]):
    async def start(self, ticket: Ticket) -> None:
        step = self._step(ticket, self._operation.start, True)
        if self._operation.chooses:
            if (chosen := step(ticket.info, *map(ticket.read, self._node.streams))) is not None:
                ticket.values[Port(self._node)] = chosen
        elif (datum := step(ticket.info, *self._operands(ticket))) is not None:
            ticket.values[Port(self._node)] = Value(datum.data, datum.spec, datum.total, shared=True)

    def forget(self, source: str) -> None:
        self._drop_step(source)

    def wrap_error(self, error: BaseException) -> Error:
        return wrap_error(self._node, error, GraphError)


class FunctionStage(HostStage[Map]):
    def __init__(self, stage: Stage, session: Session, operation: Map, device: DeviceUse) -> None:
        super().__init__(stage, session, operation)
        self._workers = session.workers(self._node.name, min(operation.workers, session.depth))
        self.shelf = Shelf(device, lambda size: depth_for_size(session, device.backend, size) + 1)
        self._intake, self._warnings = Intake(self.shelf), WarningLimiter()

    async def start(self, ticket: Ticket) -> tuple[Completion, None]:
        return self._workers.submit(self._call, ticket, self._operands(ticket)), None

    def forget(self, source: str) -> Completion:
        """The worker does it, after the calls that still need the state, so a finalizer may take its time."""
        return self._workers.submit(self._drop_step, source)

    def _call(self, ticket: Ticket, operands: list[Datum]) -> Value | None:
        operation, info = self._operation, ticket.info
        if not self.session.is_wanted(ticket):
            return None
        try:
            function = self._step(ticket, operation.start, operation.restarts)
            result = function(*[_read_only(operand.data) for operand in operands])
            if inspect.isawaitable(result):
                result = self.session.caller.spawn(result).result()
        except BaseException as error:
            if not (operation.skips_errors and isinstance(error, Exception)):
                self.session.fail(
                    ticket, wrap_error(f"{self._node}, on frame {info.index}", error, NodeError)
                )
            elif not self.session.caller.cancelled:
                self._warnings.warn(wrap_error(f"{self._node} skipped frame {info.index}", error, NodeError))
            return None
        value = self._intake.adopt(result, operation.format)
        like = operands[self._node.operands.index(self._node.streams[0])].spec
        if operation.format is None and like and value.spec and like.format and _is_like(value.spec, like):
            value.spec = replace(like.typed(value.spec.dtype), shape=value.spec.shape)
        if like and like.aspect != 1 and value.spec and value.spec.format:
            value.spec = replace(value.spec, aspect=_aspect_of(value.spec, like))
        return value

    def finish(self, ticket: Ticket, result: Value | None, note: None) -> None:
        if result is not None:
            ticket.values[Port(self._node)] = result

    def wrap_error(self, error: BaseException) -> Error:
        return wrap_error(self._node, error, GraphError)

    def close(self, deadline: float) -> None:
        self._workers.close(deadline)
        self._intake.close()


def _is_like(result: Spec, source: Spec) -> bool:
    """Whether a function's result is taken to have the format of its first input."""
    if source.family == "bayer":  # a mosaic and a gray mask made from it have one shape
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


def _read_only(data: Any) -> Any:
    if isinstance(data, np.ndarray):
        data = data.view()
        data.flags.writeable = False
    return data
