"""The stage that runs a network. Frames that are waiting when the device has room run as one batch."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import trio

from ...compiler.network.batch import PRESENT
from ...compiler.network.program import Net
from ...compiler.network.ranges import Obstacle
from ...compiler.stages import Stage
from ...devices.backend import Backend, Job
from ...graph.stream import Port
from ...ir.intervals import Interval
from ...system.waking import result_of
from ..placement import warn_of_move
from ..session import Session
from ..ticket import Ticket
from .crossing import claim, stage_inputs, submit_with_uploads, upload_elsewhere
from .device import DeviceStage
from .jobs import outputs_of, workspace_for
from .lanes import Lane, room_for
from .network_inputs import RangedValue, run_host_steps, verdict_for
from .network_plans import BatchPlan, NetworkPlan
from .planned import Key
from .residence import Residence

# A batch is planned for the next of these sizes, so that few plans are made and little work is idle.
_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_MOST_ON_CPU = 4
_LANES = 2  # one batch is copied while another computes
_LANE_BYTES = 1 << 29
_ARGUMENTS = [{PRESENT: count} for count in range(_SIZES[-1] + 1)]


@dataclass(eq=False)
class _Waiting:
    """`key` describes the inputs, and is None if the frame is skipped. `work` is set once it has started.

    `ranges` are those of the frame's int64 outputs.
    """

    ticket: Ticket
    key: Key | None = None
    ranges: Mapping[Port, Interval] = field(default_factory=dict)
    began: float = 0.0
    work: Any = None


class NetworkStage(DeviceStage):
    def __init__(self, stage: Stage, session: Session) -> None:
        super().__init__(stage, session)
        self.networks: dict[Residence, NetworkPlan] = {}
        self._most: dict[Residence, int] = {}
        self._lanes: dict[Backend, deque[Lane]] = {}
        self._nets: dict[Key, Net] = {}

    def _net(self, key: Key) -> Net:
        specs = self._specs(key)
        return self._remembered(specs, partial(Net, self.stage.nodes, specs, list(self.stage.exports)), Net)

    def _residences(self, key: Key) -> list[Residence]:
        session, net = self.session, self._net(key)
        obstacle = key[-1] if isinstance(key[-1], Obstacle) else None

        def make() -> NetworkPlan:
            made = NetworkPlan(self.stage, self._backend, net, obstacle, session.homes.moves, session.tuner)
            if not self.plans:
                made.compile_for_any_rows(session.tuner)
            return made

        plan = self._remembered(self._specs(key), make, net, obstacle)
        for node, reason in plan.edges.moved.items():
            warn_of_move(node, session.options, plan.edges.backend.name, reason)
        residence = Residence(plan.edges, session.use(plan.edges.backend))
        self.networks[residence] = plan
        return [residence]

    async def _start_all(self, started: trio.MemorySendChannel[tuple[Ticket, float, Any]]) -> None:
        waiting: deque[_Waiting] = deque()
        while waiting or await self._take(waiting):
            if (first := waiting[0]).key is not None and not first.began:
                await self._start_batch(first, waiting)
            elif first.ticket.account is None:
                self.forget(first.ticket.info.source)
            waiting.popleft()
            started.send_nowait((first.ticket, first.began, first.work))
            del first

    async def _take(self, waiting: deque[_Waiting]) -> bool:
        if (ticket := await self.links.next()) is None:
            return False
        taken = _Waiting(ticket)
        if self.seen < ticket.number < self.session.paused_at:
            self.seen = ticket.number
            try:
                if self.session.is_wanted(ticket) and ticket.has(self._gates):
                    await self._examine(taken)
            except Exception as error:
                self.fail(ticket, error)
        waiting.append(taken)
        return True

    async def _examine(self, frame: _Waiting) -> None:
        """Do the host's part of the network for `frame`, and set the key of the plan that does the rest."""
        ticket = frame.ticket
        key: Key = self._key(ticket)
        if (net := self._nets.get(key)) is None:
            net = await result_of(self.session.builder.submit(self._net, key))
            in_use = {plan.net for plan in self.networks.values()}
            self._nets = {**{k: each for k, each in self._nets.items() if each in in_use}, key: net}
        if net.host.steps:
            await run_host_steps(net, ticket, self.session)
        if self._backend.target.language != "numpy":
            obstacle, ranges = verdict_for(net, ticket)
            frame.ranges = {
                port: ranges[net.symbol(port)] for port in net.outputs if net.symbol(port) in ranges
            }
            key = key if obstacle is None else (*key, obstacle)
        frame.key = key

    async def _start_batch(self, first: _Waiting, waiting: deque[_Waiting]) -> None:
        members = [first]
        first.began = time.perf_counter()
        try:
            assert first.key is not None
            [residence] = await self._prepare(first.ticket, first.key)
            lane = await self._free_lane(residence)
            while self.links.ready and await self._take(waiting):
                pass
            if not self._goes_singly:
                members += [each for each in waiting if each.key == first.key and not each.began]
            plan = await self._batch_plan(residence, lane, len(members))
            del members[len(plan.batch.members) :]
            await self._launch_batch(residence, lane, plan, members)
        except Exception as error:
            for member in members:
                self.fail(member.ticket, error)
        for member in members:
            member.began = first.began

    async def _free_lane(self, residence: Residence) -> Lane:
        lanes = self._lanes.setdefault(residence.device.backend, deque())
        if not lanes or (len(lanes) < _LANES and residence.device.limit is None and not lanes[0].idle):
            lanes.appendleft(Lane(residence.device))
        lanes.rotate(-1)
        if (work := lanes[-1].work) is not None:
            await self.wait_for(work)
        return lanes[-1]

    async def _batch_plan(self, residence: Residence, lane: Lane, count: int) -> BatchPlan:
        network, device = self.networks[residence], residence.device
        if count == 1:
            return network.batches[1]
        if residence not in self._most:
            most = min(_SIZES[-1] if device.backend.is_gpu else _MOST_ON_CPU, self.session.depth)
            most = min(most, room_for(network.batches[1], device, _LANE_BYTES))
            self._most[residence] = max(size for size in _SIZES if size <= most)
        while True:
            size = next(size for size in _SIZES if size >= min(count, self._most[residence]))
            plan: BatchPlan | None = network.batches.get(size) or await result_of(
                self.session.builder.submit(network.for_frames, size, self.session.tuner)
            )
            if plan is not None:
                return plan
            self._most[residence] = _SIZES[_SIZES.index(size) - 1]

    async def _launch_batch(
        self, residence: Residence, lane: Lane, plan: BatchPlan, members: list[_Waiting]
    ) -> None:
        device, program, slot = residence.device, residence.segment.program, members[0].ticket.slot
        residence.ticket = max(members[-1].ticket, residence.ticket or members[-1].ticket, key=_number)
        functions, tensors = lane.bound.get(plan) or await lane.bind(plan, slot)
        arriving, downloads, notes = [], [], []
        for member in members:
            workspace = await workspace_for(residence, self._workspace_slot(member.ticket))
            arriving += await stage_inputs(residence, workspace, member.ticket, self.session)
            outputs, leaving = outputs_of(residence, workspace)
            downloads += leaving
            notes.append([(p, RangedValue.of(v, member.ranges.get(p)), view) for p, v, view in outputs])
        inputs = [member.ticket.values[port] for member in members for port in program.inputs]
        while work := upload_elsewhere(inputs, slot):
            await self.wait_for(work)

        uploads, uploaded = claim(arriving, device)
        for member, buffers, outputs in zip(members, plan.batch.members, notes, strict=False):
            values = {port: member.ticket.values[port] for port in program.inputs}
            values.update((port, value) for port, value, _ in outputs)
            tensors.update((buffers[port], value.tensors[device.backend]) for port, value in values.items())
        last = plan.batch.members[len(members) - 1]
        for buffers in plan.batch.members[len(members) :]:
            tensors.update({storage: tensors[last[port]] for port, storage in buffers.items()})
        job = Job(uploads, functions, tensors, _ARGUMENTS[len(members)], downloads)
        lane.work = submit_with_uploads(device, slot, job, uploaded)
        for member, outputs in zip(members, notes, strict=True):
            member.work = lane.work, outputs
        device.launches += plan.launches

    def _discard(self, residence: Residence) -> None:
        super()._discard(residence)
        self._most.pop(residence, None)
        for plan in self.networks.pop(residence).batches.values():
            for lane in self._lanes.get(residence.device.backend, ()):
                lane.bound.pop(plan, None)

    def state_bytes(self, backend: Backend) -> int:
        lanes = self._lanes.get(backend, ())
        weights = {each for lane in lanes for plan in lane.bound for each in plan.weights}
        return sum(sum(lane.sizes) for lane in lanes) + sum(each.spec.nbytes for each in weights)

    def release(self) -> None:
        for lanes in self._lanes.values():
            for lane in lanes:
                lane.device.refund(sum(lane.sizes))
        self._lanes.clear()


def _number(ticket: Ticket) -> int:
    return ticket.number
