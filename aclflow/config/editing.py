"""Changes values in the text of a TOML file, and leaves the rest of the text as it is.

tomlkit edits one statement at a time. Given a whole document, it may reorder tables or lose the prefix of a dotted
key, and a statement that it never sees cannot change.
"""

from __future__ import annotations

import json
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

from .problems import Key

_ENDING = re.compile(r"\r+\n|\r|\n")
_LINE = re.compile(r"[^\r\n]*(?:\r+\n|\r|\n)|[^\r\n]+")
_KEY = re.compile(r"""(?:[^"'=]|"(?:[^"\\]|\\.)*"|'[^']*')*=[ \t]*""")


@dataclass
class _Statement:
    """The lines of a key with its value, of a table's header, or of a comment. `key` is the whole key, if any."""

    text: str
    table: Key
    key: Key = ()
    is_header: bool = False


def _within(key: Key, outer: Key) -> bool:
    return key[: len(outer)] == outer


def _plain(text: str) -> str:
    return _ENDING.sub("\n", text)


def _key_in(text: str) -> Key:
    """Returns the only key of a header, or of a statement whose value is no table."""
    key, tables = [], tomllib.loads(text)
    while isinstance(tables, dict) and tables:
        ((part, tables),) = tables.items()
        key.append(part)
    return tuple(key)


def _split(text: str) -> tuple[str, str]:
    """Returns what comes before a statement's value, and the value with all that follows it."""
    match = _KEY.match(text)
    assert match is not None
    return match[0], text[match.end() :]


def _statements(text: str) -> Iterator[_Statement]:
    table: Key = ()
    pending = ""
    for line in _LINE.findall(text):
        pending += line
        try:
            is_blank = not tomllib.loads(plain := _plain(pending))
        except tomllib.TOMLDecodeError:
            continue  # The value goes on in the next line.
        if is_blank:
            yield _Statement(pending, table)
        elif plain.lstrip().startswith("["):
            table = _key_in(plain)
            yield _Statement(pending, table, table, is_header=True)
        else:
            yield _Statement(pending, table, table + _key_in(_split(plain)[0] + "0"))
        pending = ""


def put(tables: dict[str, Any], key: Key, value: Any) -> None:
    """Sets a key in nested dicts, or with None removes it."""
    for part in key[:-1]:
        if value is None and part not in tables:
            return
        tables = tables.setdefault(part, {})
    if value is None:
        tables.pop(key[-1], None)
    else:
        tables[key[-1]] = value


class Editor:
    """The text of a valid TOML file. With `escapes`, new names and strings are written in ASCII alone."""

    def __init__(self, text: str, *, escapes: bool = False) -> None:
        self._escapes = escapes
        self._ending = match[0] if (match := _ENDING.search(text)) else "\n"
        self._is_unended = not text.endswith(("\n", "\r"))
        self._statements = list(_statements(text + self._ending * self._is_unended))

    @property
    def text(self) -> str:
        text = "".join(each.text for each in self._statements)
        return text.removesuffix(self._ending) if self._is_unended else text

    def set(self, key: Key, value: Any) -> None:
        """Gives a key its value, in the style that the file has there. None removes the key."""
        found = [each for each in self._statements if each.key and _within(each.key, key)]
        values = (each for each in self._statements if each.key and not each.is_header)
        holder = next((each for each in values if _within(key, each.key)), None)
        if holder and (value is not None or holder.key != key):
            self._edit(holder, key[len(holder.key) :], value)
        elif value is None:
            for each in found:
                self._remove(each)
        elif not isinstance(value, Mapping):
            self._insert(key, value)
        else:
            if not value and not any(each.key == key for each in found):
                self._insert(key, {})
            stale = {each.key[len(key)]: None for each in found if each.key != key}
            for name, inner in {**value, **{name: None for name in stale if name not in value}}.items():
                self.set((*key, name), inner)

    def _remove(self, statement: _Statement) -> None:
        """Removes a statement, and leaves its comments on lines of their own."""
        text = _plain(statement.text)
        indent = text[: len(text) - len(text.lstrip())]
        # Strings are matched first, so that a # within one is passed over.
        pieces = re.finditer(
            r""""{3}(?:[^\\]|\\.)*?"{3,5}|'{3}.*?'{3,5}|"(?:[^"\\]|\\.)*"|'[^']*'|(#[^\n]*)""",
            text,
            re.DOTALL,
        )
        statement.text = "".join(indent + each[1] + self._ending for each in pieces if each[1])
        statement.key, statement.is_header = (), False

    def _insert(self, key: Key, value: Any) -> None:
        """Adds a statement to the innermost table that has a header, after the key that is most like its own."""
        statements = self._statements
        headers = (each.key for each in statements if each.is_header and _within(key[:-1], each.key))
        table = max(headers, key=len, default=())
        neighbours = [
            (sum(_within(each.key, key[:length]) for length in range(len(key) + 1)), place)
            for place, each in enumerate(statements)
            if each.key and each.table == table
        ]
        place = max(neighbours)[1] + 1 if neighbours else 0
        before = statements[place - 1].text if place else ""
        indent = before[: len(before) - len(before.lstrip())]
        text = (
            f"{indent}{'.'.join(map(self._name, key[len(table) :]))} = {self._written(value)}{self._ending}"
        )
        statements.insert(place, _Statement(text, table, key))

    def _edit(self, statement: _Statement, inner: Key, value: Any) -> None:
        """Changes a statement's value, or a key within its inline table."""
        start, rest = _split(_plain(statement.text))
        old, new = tomllib.loads(f"v = {rest}"), tomllib.loads(f"v = {rest}")
        put(new, ("v", *inner), value)
        if new == old:
            return
        text = ""
        with suppress(TOMLKitError, tomllib.TOMLDecodeError):
            document = tomlkit.parse(f"v = {rest}")
            self._update(document, "v", old["v"], new["v"])
            text = document.as_string() if tomllib.loads(document.as_string()) == new else ""
        if not text:  # tomlkit has failed on dotted keys within an inline table, so that is written afresh.
            document = tomlkit.parse(f"v = {rest}")
            document["v"] = tomlkit.value(self._written(new["v"]))
            text = document.as_string()
        ending = match[0] if (match := _ENDING.search(statement.text)) else self._ending
        statement.text = (start + _split(text)[1]).replace("\n", ending)

    def _update(self, holder: Any, place: str | int, old: Any, new: Any) -> None:
        """Changes only the parts of a value that differ, so that the layout and the comments of the others stay."""
        if old == new and isinstance(old, bool) == isinstance(new, bool):
            return
        item = holder[place]
        if isinstance(old, dict) and isinstance(new, dict) and old and new:
            for name, each in new.items():
                if name in old:
                    self._update(item, name, old[name], each)
                else:
                    key = tomlkit.parse(f"{self._name(name)} = 0").body[0][0]
                    item[key] = tomlkit.value(self._written(each))
            for name in old.keys() - new.keys():
                del item[name]
        elif isinstance(old, list) and isinstance(new, list) and old and new:
            for at, pair in enumerate(zip(old, new, strict=False)):
                self._update(item, at, *pair)
            for each in new[len(old) :]:
                item.append(tomlkit.value(self._written(each)))
            for at in reversed(range(len(new), len(old))):
                del item[at]
        else:
            holder[place] = tomlkit.value(self._written(new))

    def _name(self, name: str) -> str:
        return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else self._written(name)

    def _written(self, value: Any) -> str:
        if isinstance(value, str):
            return "".join(
                letter
                if letter.isprintable() and (letter.isascii() or not self._escapes)
                else f"\\u{ord(letter):04X}"
                if ord(letter) <= 0xFFFF
                else f"\\U{ord(letter):08X}"
                for letter in json.dumps(value, ensure_ascii=False)
            )
        if isinstance(value, Mapping):
            pairs = ", ".join(f"{self._name(name)} = {self._written(each)}" for name, each in value.items())
            return f"{{ {pairs} }}" if pairs else "{}"
        if isinstance(value, list):
            return f"[{', '.join(map(self._written, value))}]"
        return str(tomlkit.item(value).as_string())
