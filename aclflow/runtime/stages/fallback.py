"""The stage of a network that another library runs on the host."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

import numpy as np

from ...compiler.network.program import result_spec
from ...compiler.stages import Stage
from ...devices.backend import Completion
from ...graph.errors import DeviceError, Error, GraphError, wrap_error
from ...graph.records import Array
from ...graph.stream import Node, Port
from ...ir.operations import Fallback, Network
from ..placement import warn_of_move
from ..session import Session
from ..ticket import Ticket, Value
from .stage import StageTask

_log = logging.getLogger("aclflow")


def fallback_of(node: Node) -> Fallback | None:
    return node.operation.fallback if isinstance(node.operation, Network) else None


def reason_to_fall_back(node: Node, session: Session) -> str | None:
    """Returns why another library is to run the node, or None if its device is to run it.

    A warning gives the same reason if the user has named the node's device.
    """
    if (fallback := fallback_of(node)) is None:
        return None
    backend = session.homes.of(node)
    if fallback.missing:
        reason = f"aclflow lacks {'; '.join(fallback.missing)}"
        if session.options.strict:
            raise DeviceError(f"{reason}. Drop strict=True to run it on {fallback.name}")._at(node)
    elif (node.device or session.options.device) == "auto" and not backend.is_gpu:
        reason = "there is no GPU"
    else:
        return None
    try:
        fallback.start(min(fallback.workers, session.depth))
    except DeviceError as error:
        if fallback.missing:
            raise DeviceError(f"{reason}, and {error}")._at(node) from error.__cause__
        _log.info("%s stays on %s, as %s", node, backend.name, error)
        return None
    warn_of_move(node, session.options, fallback.name, reason)
    return reason


def stop_fallbacks(session: Session) -> None:
    if session.blueprint.inputs and session.depth == 1:
        return  # `apply` is such a run, and its next call must not have to load the model again
    for fallback in filter(None, map(fallback_of, session.blueprint.nodes)):
        fallback.stop()


class FallbackStage(StageTask):
    def __init__(self, stage: Stage, session: Session, reason: str) -> None:
        super().__init__(stage, session)
        [self._node] = stage.nodes
        fallback = fallback_of(self._node)
        assert fallback is not None
        self.explanation = f"runs on {fallback.name}, as {reason}"
        threads = min(fallback.workers, session.depth)
        self._call: Callable[..., Sequence[Array]] | None = fallback.start(threads)
        self._workers = session.workers(self._node.name, threads)

    async def start(self, ticket: Ticket) -> tuple[Completion, None]:
        inputs = [ticket.values[stream._port].data for stream in self._node.streams]
        return self._workers.submit(self._run, ticket, inputs), None

    def _run(self, ticket: Ticket, inputs: Sequence[object]) -> Sequence[Array]:
        return call(*inputs) if (call := self._call) and self.session.is_wanted(ticket) else ()

    def finish(self, ticket: Ticket, result: Sequence[Array], note: None) -> None:
        for number, array in enumerate(result):
            ticket.values[Port(self._node, number)] = _value(array)

    def wrap_error(self, error: BaseException) -> Error:
        return wrap_error(self._node, error, GraphError)

    def close(self, deadline: float) -> None:
        self._workers.close(deadline)
        self._call = None


def _value(result: Array) -> Value:
    """Described as aclflow's own layers describe it, if they could have given it."""
    if not isinstance(result, np.ndarray):
        return Value(result)
    if not result.ndim:
        return Value(result.item())
    try:
        return Value(result, result_spec(result.shape, result.dtype))
    except GraphError:
        return Value(result)
