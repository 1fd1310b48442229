"""The sources' names, and their turns at the entrance. Frames are dropped here and never further in."""

from __future__ import annotations

import threading
from collections import deque

from ...graph.joins import unused_name
from ...graph.values import FrameInfo
from ...observe.stats import SourceStats
from ...system.waking import Notifier
from ..parameters import Parameters, Snapshot
from .account import Account, Member, Status
from .answers import Answers
from .mailbox import Arrival, Mailbox

_KEPT_ENDED = 256
_LEAST_SHARE, _AMPLE_SHARE = 2, 8


class Lobby:
    """Mailboxes with a frame queue up and go to the back after each, so a turn costs the same for any number.

    A source stays within `lead` frames of the caller, and all share that many places to wait in.
    `departed` has the names whose state the stages must forget, before any later frame enters.
    """

    def __init__(
        self, lead: int, parameters: Parameters, bell: Notifier, sources: int, answers: Answers | None = None
    ) -> None:
        self.answers = answers or Answers()
        self.ready: deque[Mailbox] = deque()
        self.departed: deque[str] = deque()
        self.dropped = 0
        self.breaks = 0  # hand-overs, each a discontinuity of every source that was there
        self.lingering = 0  # sources that have ended and still have frames waiting
        self.lock = threading.RLock()
        self.in_use: dict[str, Account] = {}
        self.listed: dict[str, Account] = {}
        self._ended: dict[str, Account] = {}
        self._kept = max(_KEPT_ENDED, sources)
        self.lead = self._share = lead
        self._parameters, self._bell = parameters, bell

    def open(self, name: str, member: Member, status: Status, mailbox: Mailbox) -> Account:
        """A name that is in use gets a number, so that two sources never share state."""
        with self.lock:
            name = unused_name(name, self.in_use)
            account = Account(name, member, status, mailbox, closed=member.removed, breaks_seen=self.breaks)
            if not account.closed:
                self.unlist(name)
                self.in_use[name] = account
                self._share_out()
            return account

    def show(self, account: Account) -> None:
        """List it in the statistics."""
        with self.lock:
            if not account.closed:
                self.listed[account.name] = account

    def withdraw(self, account: Account) -> None:
        """Close one that was never used, as if it had never been."""
        with self.lock:
            if not account.closed:
                self.unlist(account.name)
                self.close(account)

    def unlist(self, name: str) -> None:
        self._ended.pop(name, None)
        self.listed.pop(name, None)

    def close(self, account: Account) -> None:
        """No more frames will come. The name is free once those that wait have entered."""
        with self.lock:
            if not account.closed:
                account.closed = True
                self.lingering += 1
                if not account.waiting:
                    self._depart(account)
        self._bell.notify()

    def dismiss(self, member: Member) -> None:
        """Drop the frames that wait, and free the member's names at once."""
        with self.lock:
            member.removed = True
            for account in [each for each in self.in_use.values() if each.member is member]:
                self.empty(account.mailbox)
                self.close(account)
            for name in [name for name, each in self.listed.items() if each.member is member]:
                self.unlist(name)

    def empty(self, mailbox: Mailbox) -> None:
        with self.lock:
            while mailbox.waiting:
                self._drop_oldest(mailbox)
            if mailbox.queued:
                mailbox.queued = False
                self.ready.remove(mailbox)

    def _depart(self, account: Account) -> None:
        name = account.name
        del self.in_use[name]
        self.lingering -= 1
        self._share_out()
        self._parameters.forget(name)
        if account.entered:
            self.departed.append(name)
        if name in self.listed:
            self._ended[name] = account
            if len(self._ended) > self._kept:
                self.unlist(next(iter(self._ended)))

    def shorten(self, lead: int) -> None:
        with self.lock:
            self.lead = lead
            self._share_out()

    def _share_out(self) -> None:
        """Where frames are cheap enough for a long lead, each source may read several for one wake-up."""
        ample = min(_AMPLE_SHARE, self.lead // _AMPLE_SHARE)
        self._share = max(_LEAST_SHARE, ample, self.lead // max(1, len(self.in_use)))

    def has_room(self, mailbox: Mailbox) -> bool:
        extra = mailbox.lookahead
        return mailbox.ahead < self.lead + extra and len(mailbox.waiting) < self._share + extra

    def offer_room(self, mailbox: Mailbox) -> None:
        """Waking a thread costs more than a small frame does, so wait until it can read several."""
        least = self.lead // 4 if mailbox.waiting else 0
        has_several = self.lead - mailbox.ahead > least and 2 * len(mailbox.waiting) < self._share
        if has_several or mailbox.lookahead:
            mailbox.room.notify()

    def put(self, arrival: Arrival) -> None:
        account = arrival.account
        mailbox = account.mailbox
        with self.lock:
            if account.closed:
                return self.drop(arrival)
            while mailbox.live and mailbox.waiting and arrival.supersedes(mailbox.waiting[0]):
                self._drop_oldest(mailbox)
            account.waiting += 1
            mailbox.waiting.append(arrival)
            if mailbox.queued:
                return None
            mailbox.queued = True
            self.ready.append(mailbox)
        return self._bell.notify()

    def take(self, now: float) -> tuple[Arrival, Snapshot] | str | None:
        """A name that has departed, or else the frame whose turn it is, unless that one is too old."""
        with self.lock:
            if self.departed or not self.ready:
                return self.departed.popleft() if self.departed else None
            mailbox, taken = self.ready.popleft(), None
            if mailbox.is_stale(mailbox.waiting[0], now):
                self._drop_oldest(mailbox)
            else:
                arrival = mailbox.waiting.popleft()
                taken = arrival, self._parameters.snapshot(arrival.account.name)
                arrival.account.entered = True
                self._leave(arrival.account)
            mailbox.queued = bool(mailbox.waiting)
            if mailbox.queued:
                self.ready.append(mailbox)
        self.offer_room(mailbox)
        return taken

    def drop(self, arrival: Arrival) -> None:
        if self.answers.is_owed(metadata := arrival.capture.metadata):
            info = FrameInfo(arrival.account.name, arrival.number, arrival.time, None, 0, False, metadata)
            self.answers.refuse(info, "the frame was dropped, as the graph is behind")
        with self.lock:
            self.count_dropped(arrival.account)
            arrival.account.mailbox.dropped += 1

    def count_dropped(self, account: Account) -> None:
        with self.lock:
            self.dropped += 1
            account.dropped += 1

    def _drop_oldest(self, mailbox: Mailbox) -> None:
        self.drop(arrival := mailbox.waiting.popleft())
        self._leave(arrival.account)

    def _leave(self, account: Account) -> None:
        account.waiting -= 1
        if account.closed and not account.waiting:
            self._depart(account)

    def stats(self, now: float) -> tuple[int, dict[str, SourceStats]]:
        """The frames dropped in all, and each listed source."""
        with self.lock:
            return self.dropped, {name: account.stats(now) for name, account in self.listed.items()}
