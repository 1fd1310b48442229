"""The sources of a run: starting, adding, removing and stopping them."""

from __future__ import annotations

import logging
import traceback
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from ...graph.errors import Error, GraphError, brief, printable
from ...graph.joins import Merge, SourceNames, Sync, check_member, source_of
from ...graph.operations import Input, Read
from ...graph.params import Param
from ...graph.stream import Node, Port, Stream
from ...system.waking import Notifier
from ..depth import depth_for_size, lead_for
from ..device_use import DeviceUse
from ..parameters import Parameters
from ..session import Session
from .account import Member, Status
from .answers import Answers
from .crew import Crew, Site
from .intake import Shelf
from .lobby import Lobby
from .matching import Matcher
from .outcomes import Outcomes

_log = logging.getLogger("aclflow")
_NAMES_SHOWN = 20


def unknown_source(name: object, names: Iterable[str]) -> GraphError:
    known = list(names)
    more = f" and {len(known) - _NAMES_SHOWN} more" if len(known) > _NAMES_SHOWN else ""
    return GraphError(f"no source is named {brief(name)}; this run has {known[:_NAMES_SHOWN]}{more}")


def _chain(error: Error) -> Iterable[BaseException]:
    """A failure may be kept for months, and the tracebacks of these hold pictures."""
    return filter(None, (error, error.__cause__, error.__context__))


def _reject(reference: weakref.ref[Roster], member: Member, status: Status, error: Error) -> None:
    """A cycle would keep a run's memory until a collection."""
    status.report("failed", error)
    if roster := reference():
        roster.reject(member, error)


class Roster:
    """`is_spent` once no source is left to read. The lobby's lock guards it too."""

    def __init__(
        self, session: Session, source: Read, device: DeviceUse, parameters: Parameters, answers: Answers
    ) -> None:
        self.label, self.bell = source.label, Notifier()
        self.merge = source if isinstance(source, Merge) else None
        self.is_spent, self.outcomes = False, Outcomes()
        members = self.merge.members if self.merge else {}
        self.backend = backend = device.backend
        self.lobby = Lobby(lead_for(session.depth, backend), parameters, self.bell, len(members), answers)

        def reserve(nbytes: int) -> int:
            depth = depth_for_size(session, backend, nbytes)
            return (depth if self.merge else lead_for(depth, backend)) + 2

        self.shelf = Shelf(device, reserve)
        self._site = Site(self.lobby, self.shelf, session.caller, session.trace)
        self._blueprint, self._trace, self._parameters = session.blueprint, session.options.trace, parameters
        self._running: dict[str | None, tuple[Member, Crew | Matcher]] = {}
        self._started = self._sealed = False
        self._names = SourceNames()
        if self.merge is None:
            self._enrol(Member(None, self._own_ports(source)), self._blueprint.origin, source)
        for name, streams in members.items():
            self._enrol_member(self._names.add(name, members), streams)

    def _own_ports(self, source: Read) -> list[tuple[str, Port]]:
        blueprint = self._blueprint
        if blueprint.inputs:
            return [(n.operation.name, Port(n)) for n in blueprint.inputs if isinstance(n.operation, Input)]
        ports = [(name, Port(blueprint.origin, number)) for number, name in enumerate(source.outputs)]
        return [(name, port) for name, port in ports if port in blueprint.used_ports or not name]

    def _enrol_member(self, name: str, streams: Sequence[Stream]) -> Crew | Matcher:
        origin, node = self._blueprint.origin, streams[0]._origin
        source = source_of(node)
        ports = [(source.outputs[s._port.output], Port(origin, place)) for place, s in enumerate(streams)]
        marks = [Port(origin, len(streams) + place) for place, s in enumerate(streams) if s._present]
        return self._enrol(Member(name, ports, marks, partial(_reject, weakref.ref(self))), node, source)

    def _enrol(self, member: Member, node: Node, source: Read) -> Crew | Matcher:
        site, on_done = self._site, partial(self._on_done, member)
        crew: Crew | Matcher
        if isinstance(source, Sync):
            crew = Matcher(site, member, source, on_done)
        else:
            crew = Crew(site, member, node, source, self.lobby, on_done, {name for name, _ in member.ports})
        self._running[member.name] = member, crew
        self.is_spent = False
        return crew

    def _on_done(self, member: Member, error: Error | None) -> None:
        if error is not None and self.merge and not member.removed:
            _log.warning("%s", printable(error))
            for each in _chain(error):
                traceback.clear_frames(each.__traceback__)
        with self.lobby.lock:
            if member.removed:
                return
            _, crew = self._running.pop(member.name)
            self.is_spent, member.was_live = not self._running, crew.live
            self.outcomes.ended(member, error)
        self.bell.notify()

    def reject(self, member: Member, error: Error) -> None:
        """End a source whose frame the graph cannot take. It may have been read to its end already."""
        with self.lobby.lock:
            if member.removed or member.failed:
                return
            running, crew = self._running.get(member.name, (None, None))
            if crew is not None and running is member:
                member.was_live = crew.live
            else:
                crew = None
            self.outcomes.failed(member, error, had_ended=crew is None)
        _log.warning("%s", printable(error))
        for each in _chain(error):
            each.__traceback__ = None  # clearing its frames would end the stage's coroutines
        if crew is not None:
            crew.stop()

    def start(self) -> None:
        with self.lobby.lock:
            self._started = True
            crews = [crew for _, crew in self._running.values()]
        for crew in crews:
            crew.start()

    def seal(self) -> bool:
        """Take no more sources, unless one has just been added."""
        with self.lobby.lock:
            self._sealed = self.is_spent and not self.lobby.ready
            return self._sealed

    def _merge(self, action: str) -> Merge:
        if self.merge is None:
            raise GraphError(
                f"this graph reads from {self._blueprint.origin}; build it on n.merge({{name: source}}) to {action}"
            )
        return self.merge

    def add(self, name: str, source: object) -> None:
        try:
            streams = check_member(name, source, self._merge("add sources").width)
            self._blueprint.check_files(self._trace, {name: streams[0]._origin})
            with self.lobby.lock:
                if self._sealed:
                    raise GraphError(
                        "the run has ended; add sources while it still has one, or before reading"
                    )
                name = self._names.add(name, self.lobby.listed)
                if name in self._running or name in self.lobby.in_use:
                    raise GraphError(
                        f"a source is already named {brief(name)}; remove it, or use another name"
                    )
                self.outcomes.forget(name)
                crew, started = self._enrol_member(name, streams), self._started
        except Error as error:
            raise error._at("add_source") from None
        if started:
            crew.start()

    def remove(self, name: str) -> None:
        merge, lobby = self._merge("remove sources"), self.lobby
        with lobby.lock:
            name = self._names.find(name)
            accounts = *lobby.listed.values(), *lobby.in_use.values()
            members = {each.member for each in accounts if each.member.name == name}
            if not members and self.outcomes.failure_of(name) is None:
                raise unknown_source(name, {str(each.member.name): None for each in accounts})
            _, crew = self._running.pop(name, (None, None))
            self.outcomes.forget(name)
            self._names.remove(name)
            for member in members:
                lobby.dismiss(member)
            if crew is not None:
                self.is_spent = not self._running and bool(merge.members)
        if crew is not None:
            crew.stop()
        self.bell.notify()

    def set(self, values: Mapping[Param, Any], name: str) -> None:
        with self.lobby.lock:
            name = self._names.find(name)
            if not isinstance(name, str) or name not in self.lobby.listed:
                raise unknown_source(name, self.lobby.listed)
            self._parameters.set(values, name)
            if name not in self.lobby.in_use:  # it has ended
                self._parameters.forget(name)

    def stop(self) -> None:
        with self.lobby.lock:
            self._sealed = True
            crews = [crew for _, crew in self._running.values()]
        for crew in crews:
            crew.stop()

    def close(self, deadline: float) -> None:
        self._site.join(deadline)
        with self.lobby.lock:
            while self.lobby.ready:
                mailbox = self.lobby.ready.pop()
                mailbox.queued = False
                mailbox.waiting.clear()
