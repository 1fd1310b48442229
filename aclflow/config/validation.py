"""Holds the tables of a site file to the schema, and words pydantic's errors for the person who wrote them."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from typing import Any, get_args, get_origin

from pydantic import ValidationError

from ..graph.errors import one_of
from .problems import Key, Problems, nearest, spelled
from .schema import Camera, Config, Table

_KINDS: dict[type, str] = {str: "this text", list: "this list", dict: "this table"}
# What a required key is taken to be while the rest of its table is checked.
_STAND_INS: dict[str, object] = {"pipeline": "?", "cameras": {}, "url": "?", "path": "?"}


def validated(tables: dict[str, Any], problems: Problems) -> Config:
    """Returns the valid part of a file, and notes the problems of the rest.

    A required key that is missing or not valid gets a stand-in, so the caller must ask `problems` about it.
    """
    tables = copy.deepcopy(tables)
    while True:
        try:
            return Config.model_validate(tables)
        except ValidationError as failure:
            errors = failure.errors()
        faults = {}
        for error in errors:
            key, table, advice = _place(error["loc"])
            faults[key] = table
            if error["type"] == "extra_forbidden":
                problems.add(key, f"unknown key; {_advice_on_unknown(key, table)}")
            elif error["type"] == "missing":
                problems.add(key, f"it is missing; give {advice}")
            else:
                problems.add(key, f"{_shown(error['input'])} is not valid; use {advice}")
        for (*parents, last), table in faults.items():
            holder = tables
            for part in parents:
                holder = holder[part]
            holder.pop(last, None)
            if table and last in table.model_fields and table.model_fields[last].is_required():
                holder[last] = _STAND_INS[last]


def _shown(value: object) -> str:
    """Describes a bad value. Text is never quoted, since it may be a password under the wrong key."""
    if isinstance(value, bool):
        return str(value).lower()
    return "empty text" if value == "" else _KINDS.get(type(value), "this value")


def _table_in(annotation: object) -> type[Table] | None:
    choices = (annotation, *get_args(annotation))
    return next((each for each in choices if isinstance(each, type) and issubclass(each, Table)), None)


def _place(location: Sequence[str | int]) -> tuple[Key, type[Table] | None, str]:
    """Returns the key that an error is in, the table that has it as a field if any does, and what is valid there."""
    table: type[Table] = Config
    key, rest = list[str](), list(map(str, location))
    while True:
        key.append(name := rest.pop(0))
        if (field := table.model_fields.get(name)) is None:
            return tuple(key), table, ""
        inner, holder = _table_in(field.annotation), table
        has_names = dict in map(get_origin, (field.annotation, *get_args(field.annotation)))
        if is_named := has_names and bool(rest):
            key.append(rest.pop(0))
        if inner is None or not rest:
            keys = one_of(inner.model_fields) if inner else ""
            advice = field.description or f"the table [{spelled(key)}], with keys such as {keys}"
            return tuple(key), None if is_named else holder, advice
        table = inner


def _homes(name: str) -> Iterator[str]:
    """Yields the places where a key of this name is valid."""
    if name in Config.model_fields:
        yield "at the top of the file, before any table"
    for section, field in Config.model_fields.items():
        if (table := _table_in(field.annotation)) and name in table.model_fields and section != "password":
            yield "under [cameras.NAME]" if table is Camera else f"under [{section}]"


def _advice_on_unknown(key: Key, table: type[Table] | None) -> str:
    assert table is not None
    advice, homes = nearest(key[-1], table.model_fields), list(_homes(key[-1]))
    return f"it belongs {one_of(homes)}. Here, {advice}" if homes else advice
