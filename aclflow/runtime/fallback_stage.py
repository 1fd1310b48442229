"""The stage of a network that another library runs on the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from ..compiler.stages import Stage
from ..devices.backend import Backend, Completion
from ..devices.workers import Workers
from ..graph.errors import DeviceError, Error, GraphError, blame
from ..graph.operations import Fallback, Network
from ..graph.records import Array
from ..graph.stream import Node, Port
from .options import Options
from .session import Session
from .stage import StageTask
from .ticket import Ticket, Value
from .waking import result_of


def fallback_of(node: Node) -> Fallback | None:
    return node.operation.fallback if isinstance(node.operation, Network) else None


def reason_to_fall_back(node: Node, backend: Backend, options: Options) -> str | None:
    if (fallback := fallback_of(node)) is None:
        return None
    if fallback.missing:
        reason = f"aclflow lacks {'; '.join(fallback.missing)}"
        if options.strict:
            raise DeviceError(f"{reason}. Drop strict=True to run it on {fallback.name}")._at(node)
        return reason
    automatic = (node.device or options.device) == "auto"
    return "there is no GPU" if automatic and not backend.is_gpu else None


class FallbackStage(StageTask):
    def __init__(self, stage: Stage, session: Session, reason: str) -> None:
        super().__init__(stage, session)
        [self._node] = stage.nodes
        fallback = fallback_of(self._node)
        assert fallback is not None
        self.explanation = f"runs on {fallback.name}, as {reason}"
        self._fallback = fallback
        self._workers = Workers(self._node.name, min(fallback.workers, session.depth))
        self._call: Callable[..., Sequence[Array]] | None = None

    async def start(self, ticket: Ticket) -> tuple[Completion, None]:
        if self._call is None:
            threads = min(self._fallback.workers, self.session.depth)
            self._call = await result_of(self._workers.submit(self._fallback.start, threads))
        inputs = [ticket.values[stream._port].data for stream in self._node.streams]
        return self._workers.submit(self._call, *inputs), None

    def finish(self, ticket: Ticket, result: Sequence[Array], note: None) -> None:
        for number, array in enumerate(result):
            single = isinstance(array, np.ndarray) and not array.ndim
            ticket.values[Port(self._node, number)] = Value(array.item() if single else array)

    def blame(self, error: BaseException) -> Error:
        return blame(self._node, error, GraphError)

    def close(self, deadline: float) -> None:
        self._workers.close(deadline)
