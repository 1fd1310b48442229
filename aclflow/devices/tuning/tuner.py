"""Looks up tuning results for a run and, if it has a mode, searches for those that are missing."""

from __future__ import annotations

import hashlib
import logging
import os
import threading
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

from ...compiler.choices import Choice, Chooser, S, Tunable
from ...system.forking import fork_safe
from ..backend import Backend
from . import file as tuning_file
from .file import Entry, Key
from .progress import progress_bar
from .search import MODES, Search, Stopped

_POLL_SECONDS = 0.05
_one_search = fork_safe(threading.Lock())  # two at once would time each other
_log = logging.getLogger("aclflow")


def spell(choice: Choice) -> str:
    return ", ".join(f"{knob} {option}" for knob, option in choice.items()) or "the default"


@lru_cache(maxsize=64)
def _warn_once(message: str) -> None:
    _log.warning("%s", message)


class Tuner:
    """One run's access to the tuning file. `used` has the results that the run's plans have looked up."""

    def __init__(self, mode: str | None, path: Path | None) -> None:
        if path is None and (named := os.environ.get("ACLFLOW_TUNING_FILE")):
            path = Path(os.path.expanduser(named))  # noqa: PTH111, which raises for an unknown user
        self._mode, self._is_named = mode, path is not None
        self.path = path.absolute() if path else tuning_file.default_path()
        self.used: dict[Key, Entry] = {}
        self.unsaved: dict[Key, Entry] = {}
        self._found: dict[Key, Entry] = {}
        self._stamp = tuning_file.stamp(self.path)
        self._stopping = False

    @property
    def key(self) -> object:
        """A value that is equal for runs whose tuning lets them share plans."""
        return self._mode, self.path, self._stamp

    @property
    def searches(self) -> bool:
        """Whether the run tunes, as opposed to only looking up results."""
        return self._mode is not None

    @cached_property
    def _entries(self) -> ChainMap[Key, Entry]:
        return ChainMap(self._found, dict(tuning_file.load(self.path, self._stamp)))

    def stop(self) -> None:
        self._stopping = True

    def check(self) -> None:
        """Raises if the run is ending."""
        if self._stopping:
            raise Stopped

    @contextmanager
    def holding(self, lock: threading.Lock) -> Iterator[None]:
        """Holds `lock`, or raises if the run ends first. Another run may hold it for as long as it tunes."""
        while not lock.acquire(timeout=_POLL_SECONDS):
            self.check()
        try:
            yield
        finally:
            lock.release()

    def tuned(self, backend: Backend, tunable: Tunable[S], *, validates: bool = True) -> S | None:
        """Returns the step as tuning chose it, or None for the default.

        Without `validates`, the caller must check that the device can run the step.
        """
        if backend.target.language == "numpy" or not self._entries:
            return None
        if (entry := self._entries.get(key := _key(backend, tunable))) is None:
            self._warn_if_foreign(key)
            return None
        step = None
        if entry.choice and (step := _made(backend if validates else None, tunable, entry.choice)) is None:
            self.used.pop(key, None)
            return None
        self.used[key] = entry
        mode = entry.mode if entry.mode in MODES else "interrupted"
        tunable.note = f"tuned ({mode}): {spell(entry.choice)}"
        return step

    def _warn_if_foreign(self, key: Key) -> None:
        if self._is_named and self._mode is None and all(other[:2] != key[:2] for other in self._entries):
            _warn_once(
                f"aclflow is ignoring the tuning file {str(self.path)!r}: it has nothing for {key.device} "
                f"with the driver {key.driver}"
            )

    def search(self, backend: Backend, tunables: Iterable[Tunable[Any]]) -> bool:
        """Tunes the steps that have not been tuned as thoroughly before, and returns whether there were any."""
        if self._mode is None or backend.target.language == "numpy":
            return False
        keyed = {_key(backend, tunable): tunable for tunable in tunables}
        if not (
            wanted := {key: each for key, each in keyed.items() if not self._is_done(backend, key, each)}
        ):
            return False
        with self.holding(_one_search), progress_bar(backend.name, len(wanted)) as show:
            for done, (key, tunable) in enumerate(wanted.items()):
                self.check()
                self._search(backend, key, tunable, partial(show, done))
        return True

    def _is_done(self, backend: Backend, key: Key, tunable: Tunable[Any]) -> bool:
        entry = self._entries.get(key)
        if entry is None or _rank(entry.mode) < _rank(self._mode):
            return False
        return not entry.choice or _made(backend, tunable, entry.choice) is not None

    def _search(self, backend: Backend, key: Key, tunable: Tunable[Any], show: Callable[[str], None]) -> None:
        assert self._mode is not None
        show(tunable.name)
        try:
            search = Search(backend, tunable, MODES[self._mode], self.check)
            if not search.has_options:
                return
            try:
                search.run(lambda choice: show(f"{tunable.name}: {spell(choice)}"))
            except Stopped:
                if search.choice and key not in self._entries:
                    self._keep(key, tunable, search, "interrupted")
                raise
        except Exception as error:  # if the step itself is at fault, planning it will say so
            _log.warning("aclflow could not tune %s on %s: %s", tunable.name, backend.name, error)
        else:
            self._keep(key, tunable, search, self._mode)

    def _keep(self, key: Key, tunable: Tunable[Any], search: Search, mode: str) -> None:
        times = (float(f"{each:.4g}") for each in (search.default_seconds, search.seconds))
        theirs = tuning_file.load(self.path, tuning_file.stamp(self.path)).get(key)
        if theirs and theirs != self._entries.get(key) and _rank(theirs.mode) > _rank(mode):
            self._found[key] = theirs  # another process has searched further meanwhile
            return
        self._found[key] = self.unsaved[key] = Entry(tunable.name, mode, dict(search.choice), *times)
        if problem := tuning_file.add(self.path, self.unsaved):
            _warn_once(f"aclflow cannot save tuning results in {str(self.path)!r}: {problem}")
        else:
            self.unsaved.clear()


def _rank(mode: str | None) -> int:
    """Returns how thorough a search was. An interrupted one ranks lowest."""
    return list(MODES).index(mode) if mode in MODES else -1


def _key(backend: Backend, tunable: Tunable[Any]) -> Key:
    target = backend.target
    facts = repr((target.language, target.schedule, target.cores, tunable.facts()))
    return Key(backend.description, backend.driver, hashlib.sha256(facts.encode()).hexdigest()[:24])


def _made(backend: Backend | None, tunable: Tunable[S], choice: Choice) -> S | None:
    """Returns the step made with `choice`, or None if that is not valid for it, or on `backend` if given."""
    with suppress(Exception):
        step = tunable.make(chooser := Chooser(choice))
        if chooser.honoured and (backend is None or backend.validate(step) is None):
            return step
    return None
