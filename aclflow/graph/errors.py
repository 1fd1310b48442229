"""The exceptions that aclflow raises, and how they name the place that caused them."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Self

from .addresses import hide_secrets

# An address in quotes ends with them, and may hold spaces. Any other ends before a space and its punctuation.
_ADDRESS = re.compile(
    r"""(?<=(['"]))\w+://(?:\\.|(?!\1)[^\\\n])*(?=\1(?![^\s,.:;)\]}]))|://\S*[^\s'",.:;)]"""
)
_NUMBERED = re.compile(r"(.*)#\d+")
_WROTE_TO_INPUT = re.compile(r"(?:array|destination) is read-only|array marked as readonly")  # NumPy, OpenCV
_REDACTED_LENGTH = 4096  # the time to redact grows with its square
_NAMES_SHOWN = 20
_PACKAGE = Path(__file__).parent.parent
_GRAPH_BUILDING_CODE = tuple(str(_PACKAGE / part) for part in ("graph", "ir", "nodes", "_facade.py"))


def _redact_address(match: re.Match[str]) -> str:
    # Sources of one name are told apart by `#2`, `#3` and so on, after an address that is already hidden.
    numbered = _NUMBERED.fullmatch(address := match[0])
    return address if numbered and hide_secrets(numbered[1]) == numbered[1] else hide_secrets(address)


def redact(text: str) -> str:
    """Returns `text` with the secrets of every address in it hidden, as `hide_secrets` hides them."""
    return _ADDRESS.sub(_redact_address, text) if "://" in text else text


def printable(value: object) -> str:
    """Text that stays on its line, in a log or on a terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(value))


def one_of(choices: Iterable[object]) -> str:
    """Spell out alternatives: `a, b or c`."""
    *first, last = (str(choice) for choice in choices)
    return f"{', '.join(first)} or {last}" if first else last


def brief(value: object) -> str:
    """A user's value, short enough for a one-line message."""
    if getattr(value, "ndim", 0) and not isinstance(value, type):
        return f"an array of shape {getattr(value, 'shape', '?')}"
    if isinstance(value, str | bytes | list):  # it may be a client's, and huge
        value = value[:_REDACTED_LENGTH]
    text = " ".join(redact(repr(value)[:_REDACTED_LENGTH]).split())
    return text if len(text) <= 60 else text[:57] + "..."


def call_site() -> str:
    """`file:line` of the user's code that is building a node."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_GRAPH_BUILDING_CODE):
        frame = frame.f_back
    file = frame.f_code.co_filename
    return "built in" if Path(file).is_relative_to(_PACKAGE) else f"{file}:{frame.f_lineno}"


class Error(Exception):
    """The base of every error that aclflow raises."""

    _located = False

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))

    def _at(self, place: object) -> Self:
        """Lead the message with the node at fault. The innermost claim stands."""
        if not self._located:
            self._located = True
            self.args = (redact(f"{place}: {self.args[0]}"),)
        return self


class GraphError(Error):
    """A wrong graph or argument."""


class WrongUse(GraphError, TypeError):
    """Where Python would raise a `TypeError`, which code that probes an object expects."""


class SourceError(Error):
    """A source could not be opened or read."""


class SinkError(Error):
    """A sink could not be opened or written."""


class DeviceError(Error):
    """A device is missing, cannot run a node, or failed."""


class NodeError(Error):
    """A user's function failed. Its exception is the `__cause__`."""


def wrap_error(place: object, error: BaseException, kind: type[Error]) -> Error:
    """`error` as an aclflow error that names `place`; a foreign one becomes the cause of a `kind`."""
    if isinstance(error, Error) and kind is not NodeError:
        return error._at(place)
    message = f"{type(error).__name__}: {error}"
    if kind is NodeError and _WROTE_TO_INPUT.search(message):
        message = f"{message.rstrip()}; inputs are read-only, so change a copy"
    wrapped = kind(message)._at(place)
    wrapped.__cause__ = error
    return wrapped


@contextmanager
def wrapping_errors(place: object, kind: type[Error]) -> Iterator[None]:
    """Raises whatever fails in its block as `wrap_error` gives it."""
    try:
        yield
    except Exception as error:
        failure = wrap_error(place, error, kind)
        raise failure from failure.__cause__


def unknown_source(name: object, names: Iterable[str]) -> GraphError:
    """Returns the error for a source that a run does not have. It lists the first few of `names`."""
    known = list(names)
    more = f" and {len(known) - _NAMES_SHOWN} more" if len(known) > _NAMES_SHOWN else ""
    return GraphError(f"no source is named {brief(name)}; this run has {known[:_NAMES_SHOWN]}{more}")
