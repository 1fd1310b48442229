"""Sends the frames in flight through the graph again, after a device has failed or memory has run short.

A stage pauses the run at the ticket that it could not do. That one and all later ones pass the other stages
untouched and gather here, so nothing is at work while devices change.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from ..graph.errors import DeviceError, wrap_error
from ..graph.operations import Map, Write
from ..graph.stream import Node
from ..system.waking import result_of
from .admission.account import Account
from .admission.intake import Shelf
from .admission.lobby import Lobby
from .session import Session
from .stages.crossing import fetch
from .stages.device import DeviceStage
from .stages.host import HostStage
from .stages.links import Links
from .stages.stage import StageTask
from .ticket import ON_DEVICE, Ticket


class Recovery:
    def __init__(
        self,
        session: Session,
        tasks: Sequence[StageTask],
        shelves: Sequence[Shelf],
        lobby: Lobby,
        entrance: Links,
    ) -> None:
        self._session, self._shelves, self._lobby, self._entrance = session, shelves, lobby, entrance
        self._tasks = tasks
        self._on_devices = [task for task in tasks if isinstance(task, DeviceStage)]
        self._on_host = [task for task in tasks if isinstance(task, HostStage)]

    async def resume(self, first: Ticket, outbox: Links) -> None:
        """`first` is the ticket at which the run paused, and the others will follow it through `outbox`."""
        session, held = self._session, [first]
        await self._gather(held, outbox)
        hands_over = bool(session.homes.failing)
        await (self._hand_over() if hands_over else self._make_room(held))
        await self._gather(held, outbox)  # more may have entered
        if hands_over:
            self._rewind(held)
            self._mark(held)
        session.resume()
        for ticket in held:
            for value in ticket.values.values():
                value.tensors, value.uploads = {}, ()
            self._entrance.forward(ticket)

    async def _gather(self, held: list[Ticket], outbox: Links) -> None:
        while held[-1].number < self._session.admitted and (ticket := await outbox.next()):
            held.append(ticket)

    async def _make_room(self, held: Sequence[Ticket]) -> None:
        """What later frames hold on the devices moves to the host. State stays, so no frame can tell."""
        for ticket in held:
            for port, value in ticket.values.items():
                try:
                    if value.data is ON_DEVICE:
                        await fetch(value, ticket, self._session)
                except Exception as error:
                    self._session.fail(ticket, wrap_error(port.node, error, DeviceError))
        for device in self._session.devices.values():
            device.vacate()

    async def _hand_over(self) -> None:
        session = self._session
        failed = [use for backend, use in session.devices.items() if backend in session.homes.failing]

        def change_devices() -> None:
            for device in failed:
                with suppress(Exception):  # it has failed already
                    device.close()
            session.homes.leave_failing()
            following = session.open(session.homes.auto)
            for shelf in self._shelves:
                if shelf.device in failed:
                    shelf.move_to(following)

        await result_of(session.builder.submit(change_devices))
        for stage in self._on_devices:
            stage.start_over()
        for device in failed:
            device.abandon()

    def _rewind(self, held: Sequence[Ticket]) -> None:
        """All is computed again, but for users' functions and sinks, which see no frame twice.

        What they have read stays too, if it is on the host, so that a frame's results agree with each other.
        """
        kept: dict[Node, int] = defaultdict(int)  # the last ticket whose values stay
        for task in reversed(self._tasks):
            for node in reversed(task.stage.nodes):
                if isinstance(task, DeviceStage):
                    pass  # it has started over
                elif isinstance(node.operation, Map | Write) or kept[node] >= held[0].number:
                    kept[node] = task.seen
                else:
                    task.seen = 0
                for port in node.needs:
                    kept[port.node] = max(kept[port.node], kept[node])
        computed = {node for task in self._tasks for node in task.stage.nodes}
        for ticket in held:
            for port, value in list(ticket.values.items()):
                if port.node in computed and (ticket.number > kept[port.node] or value.data is ON_DEVICE):
                    del ticket.values[port]

    def _mark(self, held: Sequence[Ticket]) -> None:
        """The next frame of each source is a discontinuity, whether it is among these or yet to enter."""
        firsts: dict[Account, Ticket] = {}
        for ticket in held:
            if ticket.account is not None and ticket.error is None:
                firsts.setdefault(ticket.account, ticket)
                ticket.info.epoch += 1
        self._lobby.breaks += 1
        for account, ticket in firsts.items():
            ticket.info.discontinuity = True
            account.epoch += 1
            account.breaks_seen += 1
        for stage in self._on_host:
            stage.carry_on({account.name for account, first in firsts.items() if first.number <= stage.seen})
