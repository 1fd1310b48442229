"""The exceptions that aclflow raises, and helpers for writing their messages."""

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
    """Returns `value` as text with its control characters escaped, so that it stays on one line of a log."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(value))


def one_of(choices: Iterable[object]) -> str:
    """Returns the alternatives as a phrase, such as `a, b or c`."""
    *first, last = (str(choice) for choice in choices)
    return f"{', '.join(first)} or {last}" if first else last


def brief(value: object) -> str:
    """Returns a description of a user's value that is short enough for a one-line message, with secrets hidden."""
    if getattr(value, "ndim", 0) and not isinstance(value, type):
        return f"an array of shape {getattr(value, 'shape', '?')}"
    if isinstance(value, str | bytes | list):  # it may be a client's, and huge
        value = value[:_REDACTED_LENGTH]
    text = " ".join(redact(repr(value)[:_REDACTED_LENGTH]).split())
    return text if len(text) <= 60 else text[:57] + "..."


def call_site() -> str:
    """Returns the `file:line` of the user's code that is building a node, or "built in" if aclflow is."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_GRAPH_BUILDING_CODE):
        frame = frame.f_back
    file = frame.f_code.co_filename
    return "built in" if Path(file).is_relative_to(_PACKAGE) else f"{file}:{frame.f_lineno}"


class Error(Exception):
    """The base class of every error that aclflow raises. Passwords and tokens in its message are hidden."""

    _located = False

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))

    def _at(self, place: object) -> Self:
        """Prefixes the message with the node or line at fault, and returns the error. Only the first call counts."""
        if not self._located:
            self._located = True
            self.args = (redact(f"{place}: {self.args[0]}"),)
        return self


class GraphError(Error):
    """Raised when a graph or an argument is not valid."""


class WrongUse(GraphError, TypeError):
    """A `GraphError` that is also a `TypeError`, which code that tries an operation on an object expects."""


class SourceError(Error):
    """Raised when a source cannot be opened or read."""


class SinkError(Error):
    """Raised when a sink cannot be opened or written."""


class DeviceError(Error):
    """Raised when a device is missing, cannot run a node, or fails."""


class NodeError(Error):
    """Raised when one of your functions raises an exception. The original exception is its `__cause__`."""


def wrap_error(place: object, error: BaseException, kind: type[Error]) -> Error:
    """Returns `error` as an aclflow error whose message names `place`.

    Any other exception becomes the cause of a new error of class `kind`. So does an aclflow error when `kind` is
    `NodeError`, since it then came from the user's function.
    """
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
    """Passes any exception from the block through `wrap_error`, and raises the result."""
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
