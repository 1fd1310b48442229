"""Turns messages into frames."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ...graph.errors import GraphError, brief
from ...graph.formats import Coding
from ...graph.keypoints import looks_like_keypoints, may_be_keypoints
from ...graph.protocols import ReadContext
from ...graph.records import Array
from ...graph.spec import Spec, describe
from ...graph.values import Capture, Datum
from ...system.warning_limiter import WarningLimiter
from .arrays import BadMessage, array_from_lists, text_keys, text_of
from .encoder import MAX_TEXT, META, VERSION
from .parser import Parser

_describe = lru_cache(maxsize=64)(describe)


class IncompatibleMessage(BadMessage):
    """Raised for a well-formed message that this reader cannot use: it is too new, or lacks a needed value."""


def _is_text(value: object) -> bool:
    return isinstance(value, str) and 0 < len(value) <= MAX_TEXT


def _is_ratio(value: object) -> bool:
    return type(value) is list and len(value) == 2 and all(type(v) is int and 0 < v < 1 << 31 for v in value)


_VALID: dict[str, tuple[Callable[[Any], bool], str]] = {
    "version": (lambda v: type(v) is int and v >= 1, "a whole number from 1 up"),
    "index": (lambda v: type(v) is int and v >= 0, "a whole number from 0 up"),
    "time": (lambda v: type(v) in (int, float) and math.isfinite(v), "a number of seconds"),
    "source": (_is_text, f"text of 1 to {MAX_TEXT} characters"),
    "formats": (
        lambda v: type(v) is dict and all(each is None or _is_text(text_of(each)) for each in v.values()),
        "a map from names to text such as 'bgr'",
    ),
    "discontinuity": (lambda v: type(v) is bool, "true or false"),
    "error": (_is_text, "text"),
    "aspects": (
        lambda v: type(v) is dict and all(map(_is_ratio, v.values())),
        "a map from names to a pixel's width and height, such as [16, 11]",
    ),
}


class Meta(NamedTuple):
    """The validated `meta` of a message. The fields before `token` are in the order of `_VALID`."""

    version: int | None = None
    number: int | None = None  # the index
    time: float | None = None
    source: str | None = None
    formats: dict[Any, Any] | None = None
    discontinuity: bool | None = None
    error: str | None = None
    aspects: dict[Any, Any] | None = None
    token: bytes | None = None

    @classmethod
    def taken_from(cls, message: dict[Any, Any]) -> Meta:
        """Removes `meta` from a message and returns it, or raises `BadMessage` if it is not valid."""
        given = message.pop(META, message.pop(META.encode(), None))
        if given is None:
            return cls()
        if not isinstance(given, dict):
            raise BadMessage(f"its meta must be a map, not {type(given).__name__}")
        given = text_keys(given)
        if type(version := given.get("version")) is int and version > VERSION:
            raise IncompatibleMessage(
                f"it is of version {version}, and this aclflow reads version {VERSION}; upgrade it"
            )
        fields: list[Any] = []
        for key, (is_valid, valid) in _VALID.items():
            if (value := given.get(key)) is not None and not is_valid(value := text_of(value)):
                raise BadMessage(f"its {key} is {brief(value)}; use {valid}")
            fields.append(value)
        token = token.encode() if isinstance(token := given.get("token"), str) else token
        return cls._make([*fields, token if isinstance(token, bytes) else None])


class FrameReader:
    """Reads the messages of one connection or file as frames.

    An array of a size that the previous frame had is read straight into pooled memory. Any other is copied there
    once it has fully arrived, so that a peer cannot fill a pool merely by declaring lengths.

    A well-formed message that lacks what the graph reads raises `BadMessage`. With `of_client` it becomes a frame
    with an `error` instead, since the client may be waiting for an answer.
    """

    def __init__(self, parser: Parser, context: ReadContext, limit: int, *, of_client: bool = False) -> None:
        self._of_client, self._warnings = of_client, WarningLimiter()
        self._parser, self._context, self._limit = parser, context, limit
        self._expected: list[Spec] = []
        self._allocated: list[Array] = []
        parser.allocate = self._allocate

    def _allocate(self, size: int) -> Array | None:
        for position, spec in enumerate(self._expected):
            if spec.nbytes == size:
                self._allocated.append(self._context.allocate(self._expected.pop(position)))
                return self._allocated[-1]
        return None

    def read(self) -> tuple[Meta, Capture | None]:
        """Returns the next message's `meta` and its frame, which is None if the message has nothing but `meta`."""
        try:
            message = self._parser.message(self._limit)
            is_empty_request = self._of_client and not message
            meta = Meta.taken_from(message)
            return meta, self._capture(text_keys(message), meta) if message or is_empty_request else None
        except MemoryError:
            raise BadMessage("there is no memory for it") from None
        finally:
            self._allocated.clear()

    def _capture(self, message: dict[str, Any], meta: Meta) -> Capture:
        time = None if meta.time is None else float(meta.time)
        capture = Capture(
            {}, time, source=meta.source, index=meta.number, discontinuity=bool(meta.discontinuity)
        )
        try:
            capture.values = self._values(message, meta)
        except BadMessage as error:
            if not self._of_client:
                raise
            capture.error = GraphError(f"the frame was refused, as {error}")
        if meta.error is not None and not self._of_client:
            self._warnings.warn(f"a frame has no values, as its sender could not process it: {meta.error}")
        return capture

    def _values(self, message: dict[str, Any], meta: Meta) -> dict[str, Datum]:
        formats, values = text_keys(meta.formats or {}), {}
        for name in filter(None, self._context.wanted):
            if name not in message:
                raise IncompatibleMessage(f"it has no {name!r}, only {brief(list(message))}")
            if (value := message[name]) is not None:
                try:
                    values[name] = self._datum(value, text_of(formats.get(name)), meta.formats is None)
                except GraphError as error:
                    raise BadMessage(f"in {name!r}, {error}") from None
                spec = values[name].spec
                if spec and may_be_keypoints(spec) and formats.get(name) is None:
                    # aclflow states its version, and the format of every picture.
                    is_thorough = meta.version is not None and meta.formats is not None
                    if is_thorough or looks_like_keypoints(values[name].data):
                        values[name].spec = replace(spec, format=None)
        for name, ratio in text_keys(meta.aspects or {}).items():
            if (image := values.get(name)) and image.spec and image.spec.format:
                image.spec = replace(image.spec, aspect=Fraction(*ratio))
        self._expected = [each.spec for each in values.values() if each.spec and not each.spec.records]
        return values

    def _datum(self, value: Any, format: Any, guess: bool) -> Datum:
        if type(value) is list and value and type(value[0]) is list and (format or guess):
            array = array_from_lists(value, Coding.parse(format or "").bits)
            value = value if array is None else array
        if isinstance(value, np.ndarray) and any(value is each for each in self._allocated):
            return Datum(value, _describe(value.shape, value.dtype, format))
        return self._context.adopt(value, format) if format or isinstance(value, np.ndarray) else Datum(value)
