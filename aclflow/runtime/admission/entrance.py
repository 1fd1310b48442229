"""Admission: a frame enters the graph only with a ticket, and there are `depth` of them."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...graph.spec import Spec
from ...graph.stream import Port
from ...graph.values import FrameInfo
from ..depth import Throttle, depth_for_size, lead_for
from ..parameters import Snapshot
from ..session import Session
from ..stages.device import DeviceStage
from ..stages.links import Links
from ..ticket import Ticket, Value
from .account import Account
from .mailbox import Arrival
from .roster import Roster


class _Trial(NamedTuple):
    """A client's frame that changed its account, and what the account had before."""

    ticket: Ticket
    specs: dict[Port, Spec]
    breaks: int  # that the frame took
    was_discontinuity: bool


class Entrance:
    def __init__(self, session: Session, roster: Roster, stages: Sequence[DeviceStage]) -> None:
        self.links = Links()
        self._session, self._roster, self._stages = session, roster, stages
        self._lobby, self._bell = roster.lobby, roster.bell
        self._trials: dict[str, _Trial] = {}
        self._fitted_at = 0
        self._window = self._depth = session.depth
        self._throttle = Throttle(session, roster.backend)
        self._measuring = True
        self._demanded = False
        self.waited = self._admitted_at = 0.0  # `waited` is the seconds in which some frame was waiting

    def retire(self, ticket: Ticket) -> None:
        """Hand a ticket back, from any one thread at a time. Tickets return in the order they left."""
        ticket.values.clear()
        ticket.info.metadata, ticket.info.synced_metadata = None, ()
        ticket.retired = True
        self._throttle.observe(ticket.finished - ticket.started)
        self._session.retired += 1
        self._session.retirement.notify()
        if self._has_news() or self._session.options.memory_limit is not None:
            self._bell.notify()
        if ticket.account is not None:
            if ticket.error and ticket.account.expel:
                self._lobby.count_dropped(ticket.account)
            ticket.account.mailbox.retired += 1
            self._lobby.offer_room(ticket.account.mailbox)

    def on_demand(self, demanded: bool) -> None:
        self._demanded = demanded
        if demanded and self._roster.is_spent:
            self._bell.notify()

    def _in_flight_under(self, count: int) -> Callable[[], bool]:
        return lambda: self._session.admitted - self._session.retired < count

    def _is_over(self) -> bool:
        """A merge lasts until the caller asks for more, since a source may be added after any frame."""
        roster, lobby = self._roster, self._lobby
        if not roster.is_spent or lobby.ready:
            return False
        return roster.merge is None or (not lobby.departed and self._in_flight_under(1)() and self._demanded)

    def _may_admit(self) -> bool:
        session, lobby = self._session, self._lobby
        in_flight = session.admitted - session.retired
        return bool(lobby.ready or lobby.departed) and in_flight < min(self._window, self._throttle.allowed)

    def _has_news(self) -> bool:
        return self._may_admit() or self._is_over()

    async def run(self) -> None:
        while True:
            await self._bell.until(self._has_news)
            if self._is_over() and self._roster.seal():
                return await self._close()
            taken = self._lobby.take(time.perf_counter()) if self._may_admit() else None
            if isinstance(taken, str):
                number = self._session.admitted = self._session.admitted + 1
                self._measuring = True
                self._trials.pop(taken, None)
                self.links.forward(Ticket(number, 0, FrameInfo(taken, 0, 0, None, 0, False), {}, {}, 0, None))
            elif taken is not None:
                await self._admit(*taken)
            del taken

    async def _close(self) -> None:
        """Not while a pause could send tickets through the links again."""
        session = self._session
        await session.passage.until(lambda: session.passed == session.admitted)
        self.links.close()

    async def _admit(self, arrival: Arrival, params: Snapshot) -> None:
        capture, account, session = arrival.capture, arrival.account, self._session
        if trial := self._trials.pop(account.name, None):
            await self._conclude(trial, account)
        values, images = {}, {}
        for name, port in account.member.ports:
            if (datum := capture.values.get(name)) is not None:
                values[port] = (
                    datum if isinstance(datum, Value) else Value(datum.data, datum.spec, datum.total)
                )
                if datum.spec and datum.spec.is_image:
                    images[port] = datum.spec
        for port in account.member.marks:
            values[port] = Value(True)
        is_new = not account.specs and bool(images)
        if account.specs != images or not session.admitted:
            await self._fit_depth(sum(each.spec.nbytes for each in values.values() if each.spec))
        is_owed = self._lobby.answers.is_owed(capture.metadata)
        specs_before = dict(account.specs) if is_owed else account.specs
        changed = _update(account.specs, images)
        if session.options.memory_limit is not None and (
            is_new or changed or self._measuring or session.crowded_until > self._fitted_at
        ):
            await self._fit_window(is_new, changed)
        breaks = arrival.breaks + self._lobby.breaks - account.breaks_seen
        broken = changed or breaks != 0
        account.breaks_seen += breaks
        account.epoch += broken
        identity = account.name, arrival.number, arrival.time, capture.tag
        info = FrameInfo(*identity, account.epoch, broken, capture.metadata, arrival.synced_metadata)
        now, arrived = time.perf_counter(), arrival.arrived
        self.waited += now - (arrived if arrived > self._admitted_at else self._admitted_at)
        self._admitted_at, started = now, arrived if account.mailbox.live else now
        number = session.admitted = session.admitted + 1
        ticket = Ticket(number, number % self._window, info, params, values, started, account, capture.reply)
        if is_owed:
            ticket.is_owed_answer = True
            if broken or specs_before != account.specs:
                self._trials[account.name] = _Trial(ticket, specs_before, breaks, broken)
            if capture.error is not None:
                session.fail(ticket, capture.error)
        self.links.forward(ticket)

    async def _conclude(self, trial: _Trial, account: Account) -> None:
        """Waits for a frame's outcome. If it failed, its shape must not restart its client's state."""
        session, ticket = self._session, trial.ticket
        await session.passage.until(lambda: session.passed >= ticket.number)
        if ticket.error is None:
            return
        account.specs = trial.specs
        account.breaks_seen -= trial.breaks
        if not ticket.has_changed_state:
            account.epoch -= trial.was_discontinuity
        elif trial.was_discontinuity:
            account.breaks_seen -= 1  # the old state is gone, and the next frame says so

    async def _fit_depth(self, nbytes: int) -> None:
        backend = self._roster.backend
        if (depth := depth_for_size(self._session, backend, nbytes)) < self._depth:
            await self._bell.until(self._in_flight_under(1))
            self._depth, self._window = depth, min(depth, self._window)
            self._lobby.shorten(lead_for(depth, backend))

    async def _fit_window(self, is_new: bool, changed: bool) -> None:
        """One frame at a time until every stage has shown what it needs; then as many as fit the limit."""
        await self._bell.until(self._in_flight_under(1))
        self._fitted_at = self._session.admitted
        self._measuring = is_new or changed or not all(stage.in_use for stage in self._stages)
        self._window = 1 if self._measuring else self._depth
        used = {each for stage in self._stages for plan in stage.in_use.values() for each in plan}
        for backend, device in list(self._session.devices.items()):
            held = [each for each in used if each.device is device]
            states = sum(stage.state_bytes(backend) for stage in self._stages)
            if is_new and device.spare < states:  # its state may need what the slots hold
                for each in held:
                    each.release()
            if device.limit is not None and (per_slot := sum(each.needs[1] for each in held)):
                spare = int(device.limit) - states - sum(each.needs[0] for each in held)
                self._window = max(1, min(self._window, spare // per_slot))
        for each in [] if self._measuring else used:
            if max(each.workspaces, default=0) >= self._window:  # other plans need those slots' memory
                each.release()


def _update(known: dict[Port, Spec], specs: dict[Port, Spec]) -> bool:
    """Whether any of `specs` differs from the one that it replaces."""
    if specs == known:
        return False
    changed = any(known.get(port, spec) != spec for port, spec in specs.items())
    known.update(specs)
    return changed
