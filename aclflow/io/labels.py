"""Reads files of class names, in the forms in which people and training tools save them."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path

from ..graph.errors import GraphError, brief
from .text import read_text

Labels = list[str] | dict[int, str]
"""Names in the order of their classes, or by the number that a file gives each."""

_NUMBER_FIRST = re.compile(r'"?(\d{1,9})"?(?:(\s*[:,;=|)\t]|\.(?!\d)|\s+[-\u2013]\s)\s*|\s+)(\S.*)')
_NUMBER_LAST = re.compile(r'(\S.*?)\s*[:,;=\t]\s*"?(\d{1,9})"?')
_YAML_START = re.compile(r"names\s*:|- |\{|\[(?!.*\]\s*\w)|---$")
_MOST_TITLE_LINES = 3
_LIST_KEYS = ("names", "id2label", "label_names", "labels", "classes", "categories")
_NUMBER_COLUMN = re.compile(r"(?i)(class|label|category)?[ _]?(id|index|idx|number|no\.|#)")
_NAME_COLUMN = re.compile(r"(?i)(class|label|category|display)?[ _]?(name|label|class|category)s?")


def read_labels(path: Path) -> Labels:
    """Returns the names in a plain, numbered, CSV, JSON or YAML file, or raises a `GraphError`.

    Blank lines and comments that start with `#` are left out.
    """
    text = read_text(path)
    lines = [line.strip() for line in text.splitlines()]
    lines = [line for line in lines if line.strip(",;") and not re.match(r"#.", line)]
    try:
        if not lines:
            raise ValueError("it has no names")
        is_yaml = _YAML_START.match(lines[0]) or any(re.match(r"names\s*:", line) for line in lines)
        if is_yaml or path.suffix.lower() in (".json", ".yaml", ".yml"):
            return labels_in(_parsed(text))
        return _from_table(lines) or _from_lines(lines)
    except (csv.Error, ValueError) as error:
        raise GraphError(f"cannot read class names from {str(path)!r}: {error}") from None


def _parsed(text: str) -> object:
    import yaml

    with suppress(RecursionError, ValueError):
        return json.loads(text)
    try:
        # This loader keeps every scalar as text, so a class named `no` or `007` stays as it was written.
        return yaml.load(text, yaml.BaseLoader)
    except (RecursionError, yaml.YAMLError) as error:
        raise ValueError(f"it is neither JSON nor YAML ({' '.join(str(error).split())[:200]})") from None


def labels_in(document: object) -> Labels:
    """Returns the names in a parsed JSON or YAML document, or raises a `ValueError` that says why not."""
    if isinstance(document, dict):
        lists = (document[key] for key in _LIST_KEYS if isinstance(document.get(key), dict | list))
        document = next(lists, document)
    if isinstance(document, list) and document:
        if all(isinstance(each, dict) and "id" in each for each in document):
            return _by_number((each["id"], each) for each in document)
        return [_name(each) for each in document]
    if isinstance(document, dict) and document:
        if all(map(_is_number, document)):
            return _by_number(document.items())
        if all(map(_is_number, document.values())):
            return _by_number((number, name) for name, number in document.items())
    raise ValueError(
        "it must hold a list of names or a mapping from numbers to names, alone or under `names`"
    )


def _is_number(value: object) -> bool:
    return isinstance(value, int | str) and re.fullmatch(r"\d{1,9}", str(value)) is not None


def _name(entry: object) -> str:
    match entry:
        case str() | int() | float():
            return str(entry)
        case [str(), str(name)] | {"name": str(name)}:  # ImageNet's class index, and COCO's categories
            return name
    raise ValueError("each class must have one name, as text")


def _by_number(pairs: Iterable[tuple[object, object]]) -> dict[int, str]:
    names: dict[int, str] = {}
    for number, entry in pairs:
        if not _is_number(number):
            raise ValueError(f"the class {brief(_name(entry))} has no number")
        if (key := int(str(number))) in names:
            raise ValueError(
                f"the number {key} is given to both {brief(names[key])} and {brief(_name(entry))}"
            )
        names[key] = _name(entry)
    return names


def _from_table(lines: Sequence[str]) -> Labels | None:
    """Returns the names in a table whose header has a column of numbers and one of names, or None if it is none."""
    for start, delimiter in product(range(min(len(lines), _MOST_TITLE_LINES + 1)), ",;\t"):
        header = [cell.strip() for cell in next(csv.reader([lines[start]], delimiter=delimiter))]
        # pandas leaves its column of numbers without a heading.
        numbers = [k for k, cell in enumerate(header) if _NUMBER_COLUMN.fullmatch(cell) or not (k or cell)]
        names = [k for k, cell in enumerate(header) if _NAME_COLUMN.fullmatch(cell)]
        if numbers and names:
            rows = list(csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True))
            if not rows or any(len(row) <= max(numbers[0], names[-1]) for row in rows):
                raise ValueError("its header must be followed by rows that each have a number and a name")
            return _by_number(
                (row[numbers[0]].strip().removesuffix(".0"), row[names[-1]].strip()) for row in rows
            )
    return None


def _from_lines(lines: Sequence[str]) -> Labels:
    if len(lines) == 1 and not _numbered(lines):
        return [_bare(name) for name in lines[0].strip(",").split(",")]
    if numbered := _numbered(lines):
        return numbered
    if len(lines) > 2 and (titled := _numbered(lines[1:])) and 0 in titled:
        return titled
    if len(pairs := [match for line in lines if (match := _NUMBER_LAST.fullmatch(line))]) == len(lines):
        numbers = sorted(int(match[2]) for match in pairs)
        if numbers[0] <= 1 and numbers == list(range(numbers[0], numbers[0] + len(lines))):
            return _by_number((match[2], _bare(match[1])) for match in pairs)
    return [_bare(line) for line in lines]


def _numbered(lines: Sequence[str]) -> dict[int, str] | None:
    """Returns the names by their numbers, or None if the lines are names, some of which may begin with digits."""
    matches = [match for line in lines if (match := _NUMBER_FIRST.fullmatch(line))]
    if not matches or len(matches) != len(lines):
        return None
    numbers, names = [int(match[1]) for match in matches], [_bare(match[3]) for match in matches]
    if min(numbers) > 1:
        return None
    if not all(match[2] for match in matches):
        # With only a space after them, the numbers may be amounts: "1 euro", "2 euros", "50 cents".
        units = {name.casefold().removesuffix("s") for name in names}
        is_sparse = min(numbers) == 1 and max(numbers) > 2 * len(lines)
        if 2 * len(units) <= len(lines) or is_sparse or len(set(numbers)) <= len(lines) / 2:
            return None
        if min(numbers) == 1 and len(units) < len(lines) and len(set(numbers)) < len(lines):
            return None
    return _by_number(zip(numbers, names, strict=True))


def _bare(name: str) -> str:
    """Returns a name without the quotes and the empty cells that a spreadsheet or a pasted list leaves round it."""
    name = name.rstrip(",;").strip()
    return name[1:-1] if len(name) > 1 and name[0] == name[-1] and name[0] in "'\"" else name
