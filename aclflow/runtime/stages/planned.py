"""The plans of a stage on a device: one for each description of its inputs, kept while it is in use."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeAlias, TypeVar

from ...compiler import registry
from ...compiler.network.ranges import Obstacle
from ...compiler.stages import Stage, imports
from ...graph.errors import GraphError
from ...graph.spec import Spec
from ...graph.stream import Port
from ...system.waking import result_of
from ..placement import cheapest, is_movable
from ..planner import UNUSED_SECONDS
from ..session import Session
from ..ticket import Ticket
from .crossing import describe_value
from .residence import Residence
from .segments import plan_segments
from .stage import StageTask

T = TypeVar("T")
_KEPT_PLANS = 256
# The descriptions of a stage's inputs, and then any reason why a network needs 64 bits for the frame.
Key: TypeAlias = tuple[Spec | Obstacle, ...]


class PlannedStage(StageTask):
    def __init__(self, stage: Stage, session: Session) -> None:
        super().__init__(stage, session)
        self.plans: dict[Key, list[Residence]] = {}
        self.latest: list[Residence] = []
        self._backend, self._imports = session.homes.of(stage.nodes[0]), imports(stage.nodes)
        self.device = self._backend.name
        self._latest_key: Key | None = None

    def start_over(self) -> None:
        """Drop all plans, and take the tickets in flight again on what is now the stage's device."""
        plans, self.plans, self.latest, self._latest_key = self.plans, {}, [], None
        for residence in itertools.chain(*plans.values()):
            self._discard(residence)
        self._backend = self.session.homes.of(self.stage.nodes[0])
        self.device, self.seen = self._backend.name, 0

    def _key(self, ticket: Ticket) -> tuple[Spec, ...]:
        return tuple([ticket.values[port].spec or self._describe(ticket, port) for port in self._imports])

    def _describe(self, ticket: Ticket, port: Port) -> Spec:
        try:
            return describe_value(ticket.values[port], port)
        except GraphError as error:
            raise error._at(next(node for node in self.stage.nodes if port in node.needs)) from None

    async def _change_plan(self, key: Key) -> None:
        self.latest, self._latest_key = self.plans.get(key) or await self._plan(key), key
        for residence in self.latest:
            residence.device.tenants[residence] = residence.device.tenants.pop(residence, None)

    async def _plan(self, key: Key) -> list[Residence]:
        plan: list[Residence] = await result_of(self.session.builder.submit(self._residences, key))
        self._drop_unused()
        self.plans[key] = plan
        return plan

    def _drop_unused(self) -> None:
        """A new size may have taken the place of an old one."""
        stale = time.perf_counter() - UNUSED_SECONDS
        for key, plan in sorted(self.plans.items(), key=lambda item: item[1][0].used_at):
            if plan[0].idle and (plan[0].used_at < stale or len(self.plans) >= _KEPT_PLANS):
                for residence in self.plans.pop(key):
                    self._discard(residence)

    def _specs(self, key: Key) -> dict[Port, Spec]:
        return {port: spec for port, spec in zip(self._imports, key, strict=False) if isinstance(spec, Spec)}

    def _residences(self, key: Key) -> list[Residence]:
        session, specs = self.session, self._specs(key)
        stage, backend, tuner = self.stage, self._backend, session.tuner
        registered = tuple(registry.candidates(node.name, backend.kind) for node in stage.nodes)
        segments = self._remembered(
            specs, partial(plan_segments, stage, backend, dict(specs), session.homes.moves, tuner), registered
        )
        if not session.homes.handovers and is_movable(stage, session.options):
            segments = self._remembered(specs, partial(cheapest, stage, specs, segments, tuner), *segments)
        return [Residence(segment, session.use(segment.backend)) for segment in segments]

    def _remembered(self, specs: Mapping[Port, Spec], make: Callable[[], T], *facts: object) -> T:
        session, backend = self.session, self._backend
        key = self.stage, backend, backend.affinity, tuple(specs.values()), session.homes.moves, *facts
        return session.blueprint.planner.remembered(key, make, session.tuner)

    def _discard(self, residence: Residence) -> None:
        residence.release()
