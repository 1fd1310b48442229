"""How a run's sources have ended, and what the caller hears of that."""

from __future__ import annotations

from ...graph.errors import Error
from .account import Member

_KEPT_FAILURES = 256


class Outcomes:
    """The lobby's lock guards it."""

    def __init__(self) -> None:
        self._failures: dict[str | None, tuple[Error, bool]] = {}  # and whether the source was live
        self._successes = 0

    def ended(self, member: Member, error: Error | None) -> None:
        if error is not None:
            self.failed(member, error)
        self._successes += not member.failed

    def failed(self, member: Member, error: Error, *, had_ended: bool = False) -> None:
        """One that `had_ended` was taken for a success until now."""
        member.failed = True
        self._successes -= had_ended
        if len(self._failures) < _KEPT_FAILURES:
            self._failures.setdefault(member.name, (error, member.was_live))

    def failure_of(self, name: str) -> Error | None:
        return self._failures[name][0] if name in self._failures else None

    def forget(self, name: str) -> None:
        self._failures.pop(name, None)

    def error(self) -> Error | None:
        """A camera that died is no error while some source did not."""
        errors = (error for error, live in self._failures.values() if not (live and self._successes))
        return next(errors, None)
