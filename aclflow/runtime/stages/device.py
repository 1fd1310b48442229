"""The stage that runs fused nodes on a device. Each frame replays a plan that was bound once."""

from __future__ import annotations

import time
from typing import Any

import trio

from ...compiler.stages import Stage
from ...devices.backend import Backend, Completion, HostView, Job
from ...graph.errors import DeviceError, Error, wrap_error
from ...graph.stream import Port
from ...system.waking import completed, result_of
from ..device_use import OverLimit
from ..session import Session
from ..ticket import FrameOverLimit, Ticket, Value
from .crossing import claim, fetch_all, receive_small, stage_inputs, submit_with_uploads, upload_elsewhere
from .jobs import arguments_for, changed_tables, outputs_of, workspace_for
from .planned import Key, PlannedStage
from .residence import Residence
from .states import States, counter_downloads


class _Paused(Exception):
    """The run paused while a frame was waiting for its turn."""


class DeviceStage(PlannedStage):
    def __init__(self, stage: Stage, session: Session) -> None:
        super().__init__(stage, session)
        self.in_use: dict[str, list[Residence]] = {}  # under a memory limit, each source's latest plan
        self._states = States(session.counts)
        self._goes_singly = False  # the frame being started; decided once, as crowding can begin at any wait

    def start_over(self) -> None:
        self.release()
        self.in_use = {}
        super().start_over()

    def wrap_error(self, error: BaseException) -> Error:
        refusal = FrameOverLimit(str(error)) if isinstance(error, OverLimit) else error
        return wrap_error(self.stage.nodes[-1], refusal, DeviceError)

    def fail(self, ticket: Ticket, error: BaseException) -> None:
        self._states.discard(ticket)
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
        if not isinstance(failure := self.wrap_error(error), DeviceError) or not homes.may_leave(
            self._backend
        ):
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

    async def _prepare(self, ticket: Ticket, key: Key) -> list[Residence]:
        session = self.session
        if key != self._latest_key:
            await self._change_plan(key)
        source = ticket.info.source
        if session.options.memory_limit is not None and self.in_use.get(source) is not self.latest:
            if self.in_use:
                session.crowded_until = session.admitted
            self.in_use[source] = self.latest
        self._goes_singly = ticket.number <= session.crowded_until
        if self._goes_singly:
            number = ticket.number
            await session.retirement.until(
                lambda: session.retired == number - 1 or session.paused_at < number
            )
            if session.paused_at < number:
                raise _Paused
        return self.latest

    def _workspace_slot(self, ticket: Ticket) -> int:
        """Frames that go singly share one workspace."""
        return 0 if self._goes_singly else ticket.slot

    async def _launch(self, residence: Residence, ticket: Ticket) -> tuple[Completion, Any]:
        segment, device = residence.segment, residence.device
        program, backend = segment.program, segment.backend
        residence.ticket = ticket
        workspace = await workspace_for(residence, self._workspace_slot(ticket))
        ticket.has_changed_state |= bool(program.states)
        states = [await self._states.memory(carried, device, ticket) for carried in program.states]
        arriving = await stage_inputs(residence, workspace, ticket, self.session)
        await fetch_all(program.numbers, ticket, self.session)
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
            if memory.epoch != ticket.info.epoch:
                fresh.add(carried.state)
        outputs, downloads = outputs_of(residence, workspace)
        if counters := counter_downloads(program.states, workspace):
            downloads += counters
            device.downloads += 0 if device.allocator.shares_memory else len(counters)
        job = Job(
            uploads, workspace.functions, tensors, arguments_for(residence, ticket, fresh), downloads, after
        )
        completion = submit_with_uploads(device, ticket.slot, job, uploaded)
        for carried, memory in zip(program.states, states, strict=True):
            memory.epoch, memory.last_write, memory.writer = ticket.info.epoch, completion, ticket.number
            if not carried.in_place:
                memory.buffers = memory.buffers[::-1]
        if counters:
            self._states.expect(program.states, workspace, ticket, completion)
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
        self._states.record(ticket)
        for port, value, small in note:
            if small is not None:
                receive_small(value, small)
            ticket.values.setdefault(port, value)  # one that was read before a hand-over stays

    def release(self) -> None:
        self._states.release()
