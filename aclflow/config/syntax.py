"""Reads a file of TOML, and explains the mistakes of syntax that editors and people commonly make."""

from __future__ import annotations

import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from ..io.text import read_text
from .problems import ConfigError

_PLACE = re.compile(r"(.*) \(at (?:line (\d+), column (\d+)|end of document)\)", re.DOTALL)
_CURLY_QUOTES = "\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"
BACKSLASHES = "a backslash between double quotes starts an escape; write / in a path, or use 'single quotes'"


def read_toml(file: Path) -> dict[str, Any]:
    """Returns the file's tables. An error gives the line and the cause, but never the line's text."""
    return parse_toml(read_text(file), file)


def parse_toml(text: str, file: Path) -> dict[str, Any]:
    """Returns the tables in the text of a file, which may have any line endings."""
    text = re.sub(r"\r+\n|\r", "\n", text)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        place = _PLACE.fullmatch(str(error))
    except RecursionError:
        raise ConfigError(f"{file}: its lists are nested too deeply") from None
    assert place is not None
    lines = text.split("\n")
    number = int(place[2] or len(lines))
    cause = _cause(place[1], lines[number - 1], int(place[3] or len(lines[-1]) + 1) - 1)
    raise ConfigError(f"{file}: line {number}: {cause}")


def _cause(complaint: str, line: str, column: int) -> str:
    rest = line[column:]
    if complaint.startswith(("Unescaped", "Invalid hex", "Escaped character")):
        return BACKSLASHES
    if complaint.startswith(("Cannot declare", "Cannot overwrite", "Cannot redefine", "Duplicate")):
        return "this table or key is given twice; give it once, and give each camera a name of its own"
    if complaint.startswith(("Illegal character '\\n'", "Unterminated", 'Expected "')):
        curly = ", and a curly quote does not close it" if set(line) & set(_CURLY_QUOTES) else ""
        return f'a quote is not closed{curly}; put text between two straight quotes (")'
    if rest and rest[0] in _CURLY_QUOTES:
        return 'it has a curly quote; put text between straight quotes (")'
    if rest and not rest[0].isprintable():
        name = unicodedata.name(rest[0], "control character").lower()
        return f"column {column + 1} has an invisible character, a {name}; delete it, or type a plain space"
    if rest.startswith("```"):
        return "it is the fence of a block of code in Markdown; delete this line and the one that closes the block"
    if complaint.startswith("Invalid value"):
        return "this is no value; put text in quotes, a list in [brackets], and true or false in lower case"
    if re.match(r",\d", rest):
        return "a number has a comma; write it as 0.5 or 1000"
    if complaint.startswith(("Expected '='", "Expected ']'", "Invalid statement", "Invalid initial")):
        return (
            "it is neither `key = value` nor a [table]; put # before a remark, and quotes round a name that has "
            'spaces or accents, as in [cameras."front door"]'
        )
    if complaint.startswith("Expected newline"):
        return f"more follows the value, at column {column + 1}; put text in quotes, and # before a remark"
    return f"{complaint[0].lower()}{complaint[1:]}, at column {column + 1}"
