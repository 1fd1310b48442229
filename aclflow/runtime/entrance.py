"""Admission: a frame enters the graph only with a ticket, and there are `depth` of them."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from ..graph.datum import Moment
from ..graph.operations import Input, Source
from ..graph.spec import Spec
from ..graph.stream import Port
from .device_stage import DeviceStage
from .device_use import DeviceUse
from .intake import Intake
from .mailbox import Arrival
from .parameters import Parameters
from .reader import Reader
from .session import Session
from .stage import Links
from .ticket import Ticket, Value
from .waking import Bell


class Entrance:
    def __init__(
        self,
        session: Session,
        source: Source,
        device: DeviceUse,
        parameters: Parameters,
        stages: Sequence[DeviceStage],
    ) -> None:
        blueprint = session.blueprint
        self.links, self._bell = Links(), Bell()
        # A GPU is through a frame sooner than a thread wakes, so frames must be waiting when tickets return.
        lead = session.depth + (session.depth if device.backend.is_gpu else 1)
        intake = Intake(device, lead + 2)
        self.reader = Reader(blueprint.origin, source, intake, session.caller, lead, self._bell)
        self._session, self._parameters, self._stages = session, parameters, stages
        self._ports = [
            (node.operation.name if isinstance(node.operation, Input) else "", Port(node))
            for node in blueprint.inputs or [blueprint.origin]
        ]
        self._epoch = self._fitted_at = 0
        self._specs: dict[Port, Spec] = {}
        self._window = session.depth
        self._measuring = True

    def retire(self, ticket: Ticket) -> None:
        """Hand a ticket back, from any one thread at a time. Tickets return in the order they left."""
        ticket.values.clear()
        ticket.retired = True
        self.reader.retired += 1
        self._session.retired += 1
        self._session.retirement.ring()
        self._bell.ring()
        self.reader.room.ring()

    def _in_flight_under(self, count: int) -> Callable[[], bool]:
        return lambda: self._session.admitted - self.reader.retired < count

    def _is_ready(self) -> bool:
        reader = self.reader
        return (
            self._session.admitted - reader.retired < self._window if reader.mailbox.waiting else reader.ended
        )

    async def run(self) -> None:
        reader, mailbox = self.reader, self.reader.mailbox
        reader.start()
        while True:
            await self._bell.until(self._is_ready)
            if reader.ended and not mailbox.waiting:
                return self.links.close()
            if not self._in_flight_under(self._window)():
                continue
            dropped = mailbox.dropped
            if (arrival := mailbox.take(time.perf_counter())) is not None:
                await self._admit(arrival)
                del arrival
            if mailbox.dropped != dropped:
                reader.room.ring()

    async def _admit(self, arrival: Arrival) -> None:
        capture, source = arrival.capture, self.reader.source
        values = {}
        for name, port in self._ports:
            datum = capture.values[name]
            values[port] = datum if isinstance(datum, Value) else Value(datum.data, datum.spec)
        images = {port: value.spec for port, value in values.items() if value.spec and value.spec.is_image}
        changed = any(
            (old := self._specs.get(port, spec)) is not spec and old != spec for port, spec in images.items()
        )
        self._specs.update(images)
        self._epoch += changed
        session = self._session
        stale = changed or self._measuring or session.crowded_until > self._fitted_at
        if stale and session.options.memory_limit is not None:
            await self._fit_window(changed)
        moment = Moment(source.label, arrival.number, arrival.time, capture.tag, self._epoch, changed)
        started = arrival.arrived if source.live else time.perf_counter()
        params = self._parameters.snapshot(source.label)
        number = session.admitted = session.admitted + 1
        self.links.forward(
            Ticket(number, number % self._window, moment, params, values, started, capture.reply)
        )

    async def _fit_window(self, changed: bool) -> None:
        """One frame at a time until every stage has shown what it needs; then as many as fit the limit."""
        await self._bell.until(self._in_flight_under(1))
        self._fitted_at = self._session.admitted
        if changed:
            for stage in self._stages:
                stage.forget_latest()
        self._measuring = not all(stage.latest for stage in self._stages)
        self._window = 1 if self._measuring else self._session.depth
        for backend, device in list(self._session.devices.items()):
            held = [each for stage in self._stages for each in stage.latest if each.device is device]
            fixed = sum(each.shared_bytes for each in held) + sum(
                s.state_bytes(backend) for s in self._stages
            )
            if device.limit is not None and (per_slot := sum(each.slot_bytes for each in held)):
                self._window = max(1, min(self._window, int(device.limit - fixed) // per_slot))
