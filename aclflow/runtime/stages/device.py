"""The stage that runs fused nodes on a device. Each frame replays a plan that was bound once."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import trio

from ...compiler import registry
from ...compiler.stages import Stage, imports
from ...devices.backend import Backend, Completion, HostView, Job
from ...graph.errors import DeviceError, Error, GraphError, blame
from ...graph.spec import Spec
from ...graph.stream import Port
from ..device_use import OverLimit
from ..placement import cheapest, is_movable
from ..planner import UNUSED_SECONDS
from ..session import Session
from ..ticket import Ticket, Value
from ..waking import completed, result_of
from .crossing import (
    claim,
    describe_value,
    receive_small,
    stage_inputs,
    submit_with_uploads,
    upload_elsewhere,
)
from .jobs import arguments_for, changed_tables, outputs_of, workspace_for
from .residence import Residence
from .segments import plan_segments
from .stage import StageTask
from .states import States

T = TypeVar("T")
_KEPT_PLANS = 256


class _Paused(Exception):
    """The run paused while a frame was waiting for its turn."""


class DeviceStage(StageTask):
    def __init__(self, stage: Stage, session: Session) -> None:
        super().__init__(stage, session)
        self.plans: dict[tuple[Spec | None, ...], list[Residence]] = {}
        self.in_use: dict[str, list[Residence]] = {}  # under a memory limit, each source's latest plan
        self.latest: list[Residence] = []
        self._backend, self._imports = session.homes.of(stage.nodes[0]), imports(stage.nodes)
        self.device = self._backend.name
        self._latest_key: tuple[Spec | None, ...] | None = None
        self._states = States()

    def start_over(self) -> None:
        """Drop all plans and state, and take the tickets in flight again on what is now the stage's device."""
        self.release()
        plans, self.plans, self.latest, self._latest_key = self.plans, {}, [], None
        for residence in itertools.chain(*plans.values()):
            self._discard(residence)
        self._backend = self.session.homes.of(self.stage.nodes[0])
        self.device, self.seen, self.in_use = self._backend.name, 0, {}

    def blame(self, error: BaseException) -> Error:
        refusal = DeviceError(str(error)) if isinstance(error, OverLimit) else error
        return blame(self.stage.nodes[-1], refusal, DeviceError)

    def fail(self, ticket: Ticket, error: BaseException) -> None:
        if self._will_retry(ticket, error):
            self.seen = min(self.seen, ticket.number - 1)
            return self.session.pause(ticket)
        for memory in self._states.written_by(ticket):  # what it left is not to be trusted
            memory.epoch = None
        return super().fail(ticket, error)

    def _will_retry(self, ticket: Ticket, error: BaseException) -> bool:
        session, homes = self.session, self.session.homes
        if isinstance(error, _Paused):
            return True
        if isinstance(error, OverLimit):
            slots = (tenant.slots for device in session.devices.values() for tenant in device.tenants)
            is_crowded = session.admitted > ticket.number or max(slots, default=0) > 1
            return (
                is_crowded and ticket.number > session.resumed_until and not self._states.written_by(ticket)
            )
        if not isinstance(failure := self.blame(error), DeviceError) or not homes.may_leave(self._backend):
            return False
        used = {each.device.backend for each in self.plans.get(self._key(ticket), ())}
        if not homes.may_leave(culprit := used.pop() if len(used) == 1 else self._backend):
            return False
        homes.failing.setdefault(culprit, str(failure))
        return True

    def forget(self, source: str) -> None:
        self.in_use.pop(source, None)
        self._states.forget(source)

    def state_bytes(self, backend: Backend) -> int:
        return self._states.nbytes(backend)

    async def start(self, ticket: Ticket) -> tuple[Completion, Any]:
        *earlier, last = await self._prepare(ticket, self._key(ticket))
        for residence in earlier:
            completion, note = await self._launch(residence, ticket)
            self.finish(ticket, await result_of(completion), note)
        return await self._launch(last, ticket)

    def _key(self, ticket: Ticket) -> tuple[Spec, ...]:
        return tuple([ticket.values[port].spec or self._describe(ticket, port) for port in self._imports])

    async def _prepare(self, ticket: Ticket, key: tuple[Spec, ...]) -> list[Residence]:
        session = self.session
        if key != self._latest_key:
            self.latest, self._latest_key = self.plans.get(key) or await self._plan(key), key
            for residence in self.latest:
                residence.device.tenants[residence] = residence.device.tenants.pop(residence, None)
        source = ticket.moment.source
        if session.options.memory_limit is not None and self.in_use.get(source) is not self.latest:
            if self.in_use:
                session.crowded_until = session.admitted
            self.in_use[source] = self.latest
        if ticket.number <= session.crowded_until:
            number = ticket.number
            await session.retirement.until(
                lambda: session.retired == number - 1 or session.paused_at < number
            )
            if session.paused_at < number:
                raise _Paused
        return self.latest

    def _describe(self, ticket: Ticket, port: Port) -> Spec:
        try:
            return describe_value(ticket.values[port], port)
        except GraphError as error:
            raise error._at(next(node for node in self.stage.nodes if port in node.needs)) from None

    async def _plan(self, key: tuple[Spec, ...]) -> list[Residence]:
        specs = dict(zip(self._imports, key, strict=True))
        plan: list[Residence] = await result_of(self.session.builder.submit(self._residences, specs))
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

    def _residences(self, specs: dict[Port, Spec]) -> list[Residence]:
        session = self.session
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

    async def _launch(self, residence: Residence, ticket: Ticket) -> tuple[Completion, Any]:
        segment, device = residence.segment, residence.device
        program, backend = segment.program, segment.backend
        residence.ticket = ticket
        workspace = await workspace_for(residence, ticket, self.session)
        states = [await self._states.memory(carried, device, ticket) for carried in program.states]
        arriving = await stage_inputs(residence, workspace, ticket, self.session)
        inputs = [ticket.values[port] for port in program.inputs]
        while work := upload_elsewhere(inputs, ticket.slot):
            await self.wait_for(work)

        tensors, fresh, after = workspace.tensors, set(), None
        uploads, uploaded = claim(arriving, device)
        for value, storage in zip(inputs, program.inputs.values(), strict=True):
            tensors[storage] = value.tensors[backend]
        if workspace.params is not ticket.params:
            uploads += changed_tables(residence, workspace, ticket)
        for carried, memory in zip(program.states, states, strict=True):
            tensors[carried.state.storage] = memory.buffers[0]
            tensors[carried.after] = memory.buffers[not carried.in_place]
            after = memory.last_write or after
            if memory.epoch != ticket.moment.epoch:
                fresh.add(carried.state)
        outputs, downloads = outputs_of(residence, workspace)
        job = Job(
            uploads, workspace.functions, tensors, arguments_for(residence, ticket, fresh), downloads, after
        )
        completion = submit_with_uploads(device, ticket.slot, job, uploaded)
        for carried, memory in zip(program.states, states, strict=True):
            memory.epoch, memory.last_write, memory.writer = ticket.moment.epoch, completion, ticket.number
            if not carried.in_place:
                memory.buffers = memory.buffers[::-1]
        device.launches += segment.launches
        return completion, outputs

    async def wait_for(self, work: Completion) -> None:
        give_up = time.perf_counter() + self._backend.poll_seconds
        while not work.done():
            if time.perf_counter() >= give_up:
                return await completed(work)
            await trio.lowlevel.checkpoint()
        return None

    def finish(self, ticket: Ticket, result: Any, note: list[tuple[Port, Value, HostView | None]]) -> None:
        for port, value, small in note:
            if small is not None:
                receive_small(value, small)
            ticket.values.setdefault(port, value)  # one that was read before a hand-over stays

    def release(self) -> None:
        self._states.release()
