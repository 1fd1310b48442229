"""Decides which failure of a source, if any, the caller hears of when the run ends."""

from __future__ import annotations

from ...graph.errors import Error

_KEPT_FAILURES = 256


class Outcomes:
    """The ways in which a run's sources have ended. A camera that has died is no error if another source has not."""

    def __init__(self) -> None:
        self._failures: dict[str | None, tuple[Error, bool]] = {}  # with whether the source was live
        self._successes = 0

    def succeeded(self) -> None:
        self._successes += 1

    def failed(self, name: str | None, error: Error, *, live: bool, had_succeeded: bool = False) -> None:
        """Records a failure. A source that was read to its end `had_succeeded` until one of its frames failed."""
        self._successes -= had_succeeded
        if len(self._failures) < _KEPT_FAILURES:
            self._failures.setdefault(name, (error, live))

    def failure_of(self, name: str) -> Error | None:
        return self._failures[name][0] if name in self._failures else None

    def forget(self, name: str) -> None:
        self._failures.pop(name, None)

    def error(self) -> Error | None:
        errors = (error for error, live in self._failures.values() if not (live and self._successes))
        return next(errors, None)
