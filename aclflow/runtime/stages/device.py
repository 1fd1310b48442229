"""The stage that runs fused nodes on a device. Each frame replays a plan that was bound once."""

from __future__ import annotations

import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import trio

from ...compiler.program import Carried
from ...compiler.stages import Stage, imports
from ...devices.backend import Backend, Completion, DeviceTensor, HostView, Job
from ...devices.pool import host_view
from ...graph.errors import DeviceError, Error, GraphError, blame
from ...graph.params import Param
from ...graph.settings import Argument
from ...graph.spec import Spec
from ...graph.state import State
from ...graph.stream import Port
from ..device_use import DeviceUse
from ..placement import cheapest
from ..session import Session
from ..ticket import ON_DEVICE, Ticket, Value
from ..waking import completed, result_of
from .crossing import (
    claim,
    describe_value,
    receive_small,
    stage_inputs,
    submit_with_uploads,
    upload_elsewhere,
)
from .residence import Residence, Workspace, fill
from .stage import StageTask

_KEPT_PLANS = 256


@dataclass(eq=False)
class _Memory:
    """The two buffers of one state for one source: a frame reads the first and writes the second."""

    spec: Spec
    device: DeviceUse
    buffers: tuple[DeviceTensor, DeviceTensor]
    epoch: int | None = None
    last_write: Completion | None = None
    writer: int = 0  # the ticket of that write


class DeviceStage(StageTask):
    def __init__(self, stage: Stage, session: Session, backend: Backend) -> None:
        super().__init__(stage, session)
        self.plans: dict[tuple[Spec | None, ...], list[Residence]] = {}
        self.in_use: dict[str, list[Residence]] = {}  # under a memory limit, each source's latest plan
        self.latest: list[Residence] = []
        self.is_movable = False  # to a device where it costs less
        self._backend, self._imports = backend, imports(stage.nodes)
        self._latest_key: tuple[Spec | None, ...] | None = None
        self._states: dict[tuple[Hashable, str], _Memory] = {}
        self._arguments: dict[Residence, tuple[object, set[State], Mapping[Argument, float]]] = {}

    def blame(self, error: BaseException) -> Error:
        return blame(self.stage.nodes[-1], error, DeviceError)

    def fail(self, ticket: Ticket, error: BaseException) -> None:
        super().fail(ticket, error)
        for memory in self._states.values():
            if memory.writer == ticket.number:  # what it left is not to be trusted
                memory.epoch = None

    def forget(self, source: str) -> None:
        self.in_use.pop(source, None)
        for key in [key for key in self._states if key[1] == source]:
            memory = self._states.pop(key)
            memory.device.refund(2 * memory.spec.nbytes)

    def state_bytes(self, backend: Backend) -> int:
        return sum(2 * m.spec.nbytes for m in self._states.values() if m.device.backend is backend)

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
            await session.retirement.until(lambda: session.retired == ticket.number - 1)
        return self.latest

    def _describe(self, ticket: Ticket, port: Port) -> Spec:
        try:
            return describe_value(ticket.values[port], port)
        except GraphError as error:
            raise error._at(next(node for node in self.stage.nodes if port in node.needs)) from None

    async def _plan(self, key: tuple[Spec, ...]) -> list[Residence]:
        specs = dict(zip(self._imports, key, strict=True))
        plan: list[Residence] = await result_of(self.session.builder.submit(self._residences, specs))
        oldest = next(iter(self.plans), None)
        if oldest is not None and len(self.plans) >= _KEPT_PLANS and self.plans[oldest][0].idle:
            for residence in self.plans.pop(oldest):
                self._discard(residence)
        self.plans[key] = plan
        return plan

    def _residences(self, specs: dict[Port, Spec]) -> list[Residence]:
        session = self.session
        segments = session.blueprint.planner.plan(
            self.stage, self._backend, specs, session.tuner, strict=session.options.strict
        )
        if self.is_movable:
            segments = session.blueprint.planner.remembered(
                (self.stage, *segments),
                partial(cheapest, self.stage, specs, segments, session.tuner),
                session.tuner,
            )
        return [Residence(segment, session.use(segment.backend)) for segment in segments]

    def _discard(self, residence: Residence) -> None:
        residence.release()
        self._arguments.pop(residence, None)

    async def _workspace(self, residence: Residence, ticket: Ticket) -> Workspace:
        """The ticket's own, with an array to spare for each result."""
        slot = ticket.slot if ticket.number > self.session.crowded_until else 0
        workspace = residence.workspaces.get(slot) or await residence.open(slot)
        for pool in residence.pools.values():
            if pool.empty:  # the caller is keeping results, whose memory is theirs and not the run's
                await residence.device.allocate(0, 1, pool.grow)
        return workspace

    async def _launch(self, residence: Residence, ticket: Ticket) -> tuple[Completion, Any]:
        segment, device = residence.segment, residence.device
        program, backend = segment.program, segment.backend
        residence.ticket = ticket
        workspace = await self._workspace(residence, ticket)
        states = [await self._memory(carried, residence, ticket) for carried in program.states]
        arriving = await stage_inputs(residence, workspace, ticket, self.session)
        inputs = [ticket.values[port] for port in program.inputs]
        while work := upload_elsewhere(inputs, ticket.slot):
            await self.wait_for(work)

        tensors, fresh, after = workspace.tensors, set(), None
        uploads, uploaded = claim(arriving, device)
        for value, storage in zip(inputs, program.inputs.values(), strict=True):
            tensors[storage] = value.tensors[backend]
        if workspace.params is not ticket.params:
            uploads += self._changed_tables(residence, workspace, ticket)
        for carried, memory in zip(program.states, states, strict=True):
            tensors[carried.state.storage] = memory.buffers[0]
            tensors[carried.after] = memory.buffers[not carried.in_place]
            after = memory.last_write or after
            if memory.epoch != ticket.moment.epoch:
                fresh.add(carried.state)
        outputs, downloads = self._outputs(residence, workspace)
        job = Job(
            uploads, workspace.functions, tensors, self._resolve(residence, ticket, fresh), downloads, after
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
            ticket.values[port] = value

    @staticmethod
    def _outputs(
        residence: Residence, workspace: Workspace
    ) -> tuple[list[tuple[Port, Value, HostView | None]], list[tuple[HostView, DeviceTensor]]]:
        segment, device, tensors = residence.segment, residence.device, workspace.tensors
        outputs, downloads = [], []
        for port, (storage, spec) in segment.program.outputs.items():
            data, small = ON_DEVICE, None
            if port in segment.to_host:
                if pool := residence.pools.get(port):
                    view = host_view(data := pool.lease())
                else:
                    view = small = workspace.views[storage]
                if device.allocator.shares_memory:
                    tensors[storage] = device.allocator.share(view)
                else:
                    device.downloads += 1
                downloads.append((view, tensors[storage]))
            outputs.append((port, Value(data, spec, None, {segment.backend: tensors[storage]}), small))
        return outputs, downloads

    @staticmethod
    def _changed_tables(
        residence: Residence, workspace: Workspace, ticket: Ticket
    ) -> list[tuple[HostView, Any]]:
        uploads = []
        for storage, table in residence.segment.program.tables.items():
            if table.params:
                fill(
                    workspace.views[storage], table.derive(*(ticket.params[param] for param in table.params))
                )
                uploads.append((workspace.views[storage], workspace.tensors[storage]))
        workspace.params = ticket.params
        return uploads

    def _resolve(self, residence: Residence, ticket: Ticket, fresh: set[State]) -> Mapping[Argument, float]:
        """The frame's scalars: the very same mapping as before if nothing has changed."""
        known = self._arguments.get(residence)
        if known is None or known[0] is not ticket.params or known[1] != fresh:
            arguments = {
                each: each.derive(
                    ticket.params[each.source] if isinstance(each.source, Param) else each.source in fresh
                )
                for function in residence.segment.functions
                for each in function.arguments
            }
            known = self._arguments[residence] = ticket.params, fresh, arguments
        return known[2]

    async def _memory(self, carried: Carried, residence: Residence, ticket: Ticket) -> _Memory:
        key, spec, device = (carried.key, ticket.moment.source), carried.state.storage.spec, residence.device
        memory = self._states.get(key)
        if memory is not None and memory.device is device and (memory.spec is spec or memory.spec == spec):
            return memory
        if memory is not None:
            memory.device.refund(2 * self._states.pop(key).spec.nbytes)
        create = partial(device.backend.create_tensor, spec.nbytes)
        buffers = await device.allocate(2 * spec.nbytes, 2, lambda: (create(), create()))
        return self._states.setdefault(key, _Memory(spec, device, buffers))

    def release(self) -> None:
        self._states.clear()
