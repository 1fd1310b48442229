"""What the tasks of one run share."""

from __future__ import annotations

import math

from ..devices.backend import Backend
from ..devices.tuning.tuner import Tuner
from ..graph.errors import DeviceError, Error, redact, wrap_error
from ..system.waking import Notifier
from ..system.workers import Workers
from .blueprint import Blueprint
from .caller import CallerLoop
from .counts import Counts
from .device_use import DeviceUse
from .homes import Homes
from .options import Options
from .reports.trace import Trace
from .reports.traced import TracedWorkers
from .ticket import Ticket


class Session:
    """`builder` is the thread on which the run waits for drivers and compilers."""

    def __init__(
        self,
        blueprint: Blueprint,
        options: Options,
        homes: Homes,
        depth: int,
        caller: CallerLoop,
        builder: Workers,
        trace: Trace | None,
    ):
        self.blueprint, self.options, self.depth = blueprint, options, depth
        self.homes, self.caller, self.builder = homes, caller, builder
        self.devices: dict[Backend, DeviceUse] = {}
        self.trace, self.counts = trace, Counts()
        self.tuner = Tuner(options.tune, options.tuning_file)
        self.complete = False  # the source ended, and every frame got through
        self.admitted = self.passed = self.retired = (
            0  # tickets that left the entrance, the stages, the outbox
        )
        self.passage, self.retirement = Notifier(), Notifier()
        self.paused_at = math.inf  # tickets from this one on pass the stages untouched, and are sent again
        self.resumed_until = 0  # the last ticket that was
        # Under a memory limit, tickets up to this one entered before a stage's needs changed, so go singly.
        self.crowded_until = 0
        self._first_failure = math.inf

    def use(self, backend: Backend) -> DeviceUse:
        """Call it on the builder."""
        if backend not in self.devices:
            self.devices[backend] = DeviceUse(
                backend, self.depth, self.options.memory_limit, self.builder, self.trace
            )
        return self.devices[backend]

    def open(self, backend: Backend) -> DeviceUse:
        """Like `use`, but a device that refuses hands over if it may."""
        try:
            return self.use(backend)
        except Exception as error:
            failure = wrap_error(backend.name, error, DeviceError)
            if not self.homes.may_leave(backend):
                raise failure from failure.__cause__
            self.homes.failing[backend] = str(failure)
        self.homes.leave_failing()
        return self.open(self.homes.auto)

    def pause(self, ticket: Ticket) -> None:
        self.paused_at = min(self.paused_at, ticket.number)
        self.retirement.notify()  # a stage may be waiting for this very ticket

    def resume(self) -> None:
        self.paused_at, self.resumed_until = math.inf, self.admitted
        if self.options.memory_limit is not None:
            self.crowded_until = self.admitted

    def workers(self, name: str, count: int = 1) -> Workers:
        return TracedWorkers(self.trace, name, name, count) if self.trace else Workers(name, count)

    def fail(self, ticket: Ticket, error: Error) -> None:
        """A submitted frame or a client's fails alone; otherwise no later frame is worked on."""
        if ticket.error is None and ticket.account and (ticket.account.member.name or ticket.account.expel):
            error.args = (redact(f"{error} (for the source {ticket.account.name!r})"),)
        ticket.error = ticket.error or error
        if not ticket.fails_alone:
            self._first_failure = min(self._first_failure, ticket.number)

    def is_wanted(self, ticket: Ticket) -> bool:
        return ticket.error is None and ticket.account is not None and ticket.number < self._first_failure
