"""Collects what is wrong with a site file, so that all of it is reported at once."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from ..graph.errors import Error, GraphError, one_of, printable, redact

Key: TypeAlias = tuple[str, ...]


class ConfigError(GraphError):
    """Raised when a site file is not valid or cannot be applied. `lines` has a message for each problem."""

    def __init__(self, *lines: str) -> None:
        self.lines = [printable(redact(line)) for line in lines]
        super().__init__("\n".join(self.lines))


def spelled(key: Sequence[str]) -> str:
    """Returns a key as TOML writes it, such as `cameras."front door".url`."""
    return ".".join(
        part if re.fullmatch(r"[A-Za-z0-9_-]+", part) else json.dumps(part, ensure_ascii=False)
        for part in key
    )


def nearest(word: str, valid: Collection[str]) -> str:
    """Returns advice on a word that is not among the `valid` ones: the nearest of them, and then the whole list."""
    close = difflib.get_close_matches(word.lower(), valid, n=1)
    guess = f"did you mean {close[0]}? Use" if close else "use"
    return f"{guess} {one_of(valid)}" if valid else "there is none to choose from"


class Problems:
    """The problems found so far in one file, each with the key that it concerns."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._found: dict[Key, str] = {}

    def __len__(self) -> int:
        return len(self._found)

    def add(self, key: Key, message: str) -> None:
        """Notes a problem. Only the first is kept for each key, since later ones tend to follow from it."""
        self._found.setdefault(key, message)

    def concern(self, *key: str) -> bool:
        """Returns whether there is a problem with this key, or with one within it."""
        return any(each[: len(key)] == key for each in self._found)

    @contextmanager
    def at(self, *key: str) -> Iterator[None]:
        """Notes an error from the block as a problem with this key, and goes on after the block."""
        try:
            yield
        except Error as error:
            # The key says where the fault is, better than the name of a built-in node does.
            self.add(key, re.sub(r"^\w+ \(built in\): ", "", " ".join(str(error).splitlines())))

    def raise_any(self) -> None:
        if self._found:
            raise ConfigError(*(f"{self._file}: {spelled(key)}: {text}" for key, text in self._found.items()))
