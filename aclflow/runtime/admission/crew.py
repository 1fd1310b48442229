"""A source's reader, together with the readers that it spawns."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection
from typing import Protocol

from ...graph.errors import Error
from ...graph.operations import Read
from ...graph.stream import Node
from ...system.warning_limiter import WarningLimiter
from ..caller import CallerLoop
from ..reports.trace import Trace
from .account import Account, Member
from .clock import LiveClock
from .intake import Shelf
from .lobby import Lobby
from .mailbox import Arrival
from .reader import Reader

_MAX_LINGERING = 64
_POLL_SECONDS = 0.05


class Outlet(Protocol):
    """Where a reader's frames go."""

    def put(self, arrival: Arrival) -> None: ...

    def close(self, account: Account) -> None: ...


class Site:
    """What all the readers of a run share."""

    def __init__(self, lobby: Lobby, shelf: Shelf, caller: CallerLoop, trace: Trace | None) -> None:
        self.lobby, self.shelf, self.caller, self.trace = lobby, shelf, caller, trace
        self.clock = LiveClock()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()

    def launch(self, serve: Callable[[], None], name: str) -> None:
        thread = threading.Thread(target=serve, name=f"aclflow {name}", daemon=True)
        thread.start()
        with self._lock:
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def join(self, deadline: float) -> None:
        """A source that is stuck in a read is left behind; it cleans up when the read returns."""
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))


class Crew:
    """`on_done` is called once: when the first reader fails, or else when all have ended."""

    def __init__(
        self,
        site: Site,
        member: Member,
        node: Node,
        source: Read,
        outlet: Outlet,
        on_done: Callable[[Error | None], None],
        wanted: Collection[str],
        *,
        leads: bool = True,
    ) -> None:
        self.site, self.member, self.outlet, self.wanted = site, member, outlet, wanted
        self.leads = leads
        self.prefix = "" if member.name is None else f"{member.name}/"
        self.place = node if member.name is None else f"{node}, as the source {member.name!r}"
        self.warning_limiter, self._kind = WarningLimiter(), node.name
        self._on_done: Callable[[Error | None], None] | None = on_done
        self._lock, self._stopping = threading.Lock(), threading.Event()
        own = member.name if leads else None
        self._first = Reader(self, source, own or self.prefix + source.label, keeps_name=own is not None)
        self._readers = {self._first}

    @property
    def live(self) -> bool:
        return self._first.live

    def start(self) -> None:
        self._first.start(self._kind)

    def stop(self) -> None:
        with self._lock:
            self._stopping.set()
            readers = list(self._readers)
        for reader in readers:
            reader.stop()

    def spawn(self, source: Read) -> None:
        while self.site.lobby.lingering >= _MAX_LINGERING and not self._stopping.wait(_POLL_SECONDS):
            pass
        reader = Reader(self, source, self.prefix + source.label, spawned=True)
        with self._lock:
            self._readers.add(reader)
        if self._stopping.is_set():
            reader.stop()
        reader.start(self._kind)

    def on_end(self, reader: Reader, error: Error | None) -> None:
        with self._lock:
            self._readers.discard(reader)
            fatal = error if reader is self._first else None
            on_done = self._on_done if fatal or not self._readers else None
            self._on_done = None if on_done else self._on_done
        if fatal:
            self.stop()
        elif error:
            self.warning_limiter.warn(f"the source {reader.name!r} failed: {error}")
        if on_done:
            on_done(fatal)
