"""The accounts of one reader, which may carry the frames of several cameras."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING

from ...graph.errors import Error
from .account import Account, Status
from .mailbox import Mailbox

if TYPE_CHECKING:
    from .crew import Crew

_KEPT_NAMES = 256


class Book:
    """Frames that name no camera have the reader's `name`. With `keeps_name`, so has the first camera."""

    def __init__(
        self,
        crew: Crew,
        name: str,
        status: Status,
        mailbox: Mailbox,
        expel: Callable[[Error], None] | None,
        *,
        keeps_name: bool,
        listed: bool,
    ) -> None:
        self._crew, self._lobby, self._name, self._keeps_name = crew, crew.site.lobby, name, keeps_name
        self._status, self._mailbox, self._expel = status, mailbox, expel
        self._accounts: OrderedDict[str | None, Account] = OrderedDict()
        self._accounts[None] = self._open(name, listed=listed)

    @property
    def mailboxes(self) -> set[Mailbox]:
        return {self._mailbox, *(account.mailbox for account in self._accounts.values())}

    def account(self, camera: str | None) -> Account:
        accounts = self._accounts
        if camera in accounts:
            accounts.move_to_end(camera)
            return accounts[camera]
        if None in accounts and not accounts[None].arrivals:
            if self._keeps_name:
                return accounts.setdefault(camera, accounts.pop(None))
            self._lobby.withdraw(accounts.pop(None))
        if len(accounts) >= _KEPT_NAMES:
            _, oldest = accounts.popitem(last=False)
            if self._mailbox.live:
                self._lobby.empty(oldest.mailbox)
            self._crew.outlet.close(oldest)
        name = self._name if camera is None else self._crew.prefix + camera
        return accounts.setdefault(camera, self._open(name, listed=True))

    def _open(self, name: str, *, listed: bool) -> Account:
        """Live cameras each keep their newest frame. Others share a mailbox, which keeps their order."""
        mailbox = self._mailbox
        if mailbox.live and self._accounts:
            mailbox = Mailbox(live=True, max_age=mailbox.max_age, room=mailbox.room)
        account = self._lobby.open(name, self._crew.member, self._status, mailbox)
        account.expel = self._expel
        if listed:
            self._lobby.show(account)
        return account

    def close(self, *, failed: bool) -> None:
        for account in self._accounts.values():
            if failed:
                self._lobby.show(account)
            self._crew.outlet.close(account)
