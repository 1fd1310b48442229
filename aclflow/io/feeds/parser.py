"""Parses msgpack messages from a stream of bytes, with limits on their size and depth.

The msgpack library parses every value that is complete in the buffer. It would collect a longer value in memory
of its own, whatever its declared length, so the headers of those are parsed here. Their length is checked first,
and an array's bytes go from the socket straight to where they will be used.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import msgpack
import numpy as np

from ...graph.records import Array
from .arrays import (
    BadMessage,
    array_from,
    declared_layout,
    is_array,
    is_complex,
    is_masks,
    leaves,
    masks_from,
    with_layout,
)

T = TypeVar("T", list[Any], dict[Any, Any])

MAX_NESTING = 32
_BUFFER_BYTES = 1 << 16
_FIRST_READ = 1 << 12  # small, since array bytes that arrive with a message's header must be copied
_STEP_BYTES = 1 << 23
_ITEM_BYTES, _CONTAINER_BYTES = 8, 64  # about what they take as Python objects
# By a value's first byte: its kind, and the width of the length that follows.
_HEADERS = {
    first + step: (kind, width)
    for kind, first, widths in [
        ("bin", 0xC4, (1, 2, 4)),
        ("ext", 0xC7, (1, 2, 4)),
        ("str", 0xD9, (1, 2, 4)),
        ("list", 0xDC, (2, 4)),
        ("map", 0xDE, (2, 4)),
    ]
    for step, width in enumerate(widths)
}
# The usual start of an array, up to its bytes.
_ARRAY = re.compile(rb"([\x84\x85](?:\xc4\x02|\xa2)nd.{1,96}?data)(?:\xc5(..)|\xc6(....))", re.DOTALL)
_ARRAY_BYTES = 2 * _CONTAINER_BYTES + 8 * _ITEM_BYTES
_DATA = "data", b"data"
_TOO_DEEP = f"it is nested more than {MAX_NESTING} deep"


class TruncatedMessage(BadMessage):
    """Raised when the stream ends within a message."""

    def __init__(self) -> None:
        super().__init__("it is cut short")


class _ParsedArray(NamedTuple):
    """Marks an array that is fully parsed, to tell it from an array that only holds the bytes of a bin."""

    array: Any


def _uninitialised(size: int) -> Array:
    """Returns a byte array whose pages take no memory until written, so a length that is only declared is free."""
    return np.empty(size, np.uint8)


class Parser:
    """An incremental parser for one stream of messages.

    `read_into(buffer, promised)` must fill the start of a buffer and return the number of bytes, which is 0 at
    the end of the stream. `promised` says that the message has declared enough bytes to fill the buffer.

    Two hooks may be assigned. `allocate(size)` returns an array to read that many bytes into, or None.
    `on_growth(size)` is called with the memory that the current message takes so far.
    """

    def __init__(self, read_into: Callable[[memoryview, bool], int]) -> None:
        self.allocate: Callable[[int], Array | None] = _uninitialised
        self.on_growth: Callable[[int], None] = lambda size: None
        self._read_into = read_into
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))
        self._start = self._end = self._size = self._limit = 0

    def has_more(self) -> bool:
        """Waits until a message begins and returns True, or returns False at the end of the stream."""
        if self._start == self._end:
            self._start, self._end = 0, self._read_into(self._buffer[:_FIRST_READ], False)
        return self._start < self._end

    def message(self, limit: int) -> dict[Any, Any]:
        """Returns the next message, or raises `BadMessage` if it is malformed or takes more than `limit` bytes."""
        self._size, self._limit = 0, limit
        self._fill(1)
        if (first := self._buffer[self._start]) >> 4 != 8 and first not in (0xDE, 0xDF):
            raise BadMessage(
                f"it is malformed: a message is a msgpack map, and none starts with {first:#04x}"
            )
        try:
            [message] = self._items(1, 0)
            return {key: _restored(value, 1) for key, value in message.items()}
        except msgpack.StackError:
            raise BadMessage(_TOO_DEEP) from None
        except (ValueError, TypeError, msgpack.UnpackException) as error:
            raise BadMessage(f"it is malformed: {str(error) or 'it is not msgpack'}") from None

    def _check(self, size: int) -> None:
        if self._size + size > self._limit:
            raise BadMessage(
                f"it is too large: {self._size + size:,} bytes or more, where the limit is {self._limit:,}"
            )

    def _count(self, size: int) -> None:
        self._check(size)
        self._size += size
        self.on_growth(self._size)

    def _counted(self, container: T) -> T:
        self._size += _CONTAINER_BYTES + _ITEM_BYTES * len(container)
        return container

    def _fill(self, size: int) -> None:
        """Waits until the buffer holds `size` bytes."""
        while (held := self._end - self._start) < size:
            self._buffer[:held] = self._buffer[self._start : self._end]
            if not (count := self._read_into(self._buffer[held:], False)):
                raise TruncatedMessage
            self._start, self._end = 0, held + count

    def _take(self, size: int) -> memoryview:
        self._fill(size)
        self._count(size)
        self._start += size
        return self._buffer[self._start - size : self._start]

    def _items(self, count: int, depth: int) -> list[Any]:
        items: list[Any] = []
        while len(items) < count:
            self._fill(1)
            items += self._whole(count - len(items))
            if len(items) < count and self._start < self._end:
                items += self._partial(depth)
        return items

    def _whole(self, most: int) -> list[Any]:
        """Returns up to `most` values that are complete in the buffer.

        They are counted by skipping over them, which allocates nothing whatever lengths they declare.
        """
        scanner = msgpack.Unpacker(max_buffer_size=self._end - self._start)
        scanner.feed(self._buffer[self._start : self._end])
        count = size = 0
        try:
            while count < most:
                scanner.skip()
                count, size = count + 1, scanner.tell()
        except msgpack.OutOfData:
            if not count:
                return []
        packed = b"\xdd" + count.to_bytes(4) + self._take(size)
        items: list[Any] = msgpack.unpackb(packed, list_hook=self._counted, object_hook=self._counted)
        self._count(-_CONTAINER_BYTES - _ITEM_BYTES * count)  # the temporary list is not counted
        return items

    def _partial(self, depth: int) -> list[Any]:
        """Reads a value of which only the start is in the buffer, and returns it in a list.

        For a short value it only reads more bytes into the buffer, and returns an empty list.
        """
        if depth == 1 and (array := self._array()):
            return [array]
        first = self._buffer[self._start]
        kind, width = _HEADERS.get(first) or ({8: "map", 9: "list"}.get(first >> 4), 0)
        if kind is None:
            self._fill(self._end - self._start + 1)
            return []
        header = bytes(self._take(1 + width))
        length = int.from_bytes(header[1:]) if width else first & 15
        if kind == "bin":
            return [self._payload(length, self.allocate)]
        if kind in ("str", "ext"):
            return [msgpack.unpackb(header + self._payload(length + (kind == "ext")).tobytes())]
        if depth >= MAX_NESTING:
            raise BadMessage(_TOO_DEEP)
        self._check(length * (1 + _ITEM_BYTES))
        if kind == "list":
            container: Any = self._items(length, depth + 1)
        else:
            items = self._items(2 * length, depth + 1)
            container = dict(zip(map(_key, items[::2]), items[1::2], strict=True))
        self._count(_CONTAINER_BYTES + _ITEM_BYTES * length)
        return [container]

    def _array(self) -> _ParsedArray | None:
        """Reads an array that starts with the usual header, or returns None if the buffer starts with anything else.

        The header is validated before the bytes are read. Frames repeat their headers, so that result is cached.
        """
        if (found := _ARRAY.match(self._buffer, self._start, self._end)) is None:
            return None
        size = int.from_bytes(found[2] or found[3])
        self._check(size)
        if (layout := declared_layout(found[1], size)) is None:
            return None
        self._count(found.end() - self._start + _ARRAY_BYTES)
        self._start = found.end()
        return _ParsedArray(with_layout(self._payload(size, self.allocate), layout))

    def _payload(self, size: int, allocate: Callable[[int], Array | None] = _uninitialised) -> Array:
        self._check(size)
        if (array := allocate(size)) is None:
            array = _uninitialised(size)
        target = array.ravel().view(np.uint8).data
        done = min(size, self._end - self._start)
        target[:done] = self._take(done)
        while done < size:
            if not (count := self._read_into(target[done : done + _STEP_BYTES], True)):
                raise TruncatedMessage
            done += count
            self._count(count)
        return array


def _key(key: object) -> str | bytes:
    if isinstance(key, np.ndarray):
        return key.tobytes()
    if not isinstance(key, str | bytes):
        raise ValueError(f"{type(key).__name__} is not allowed for map key")
    return key


def _restored(value: Any, depth: int) -> Any:
    """Returns `value` with the maps that encode arrays replaced by arrays.

    `depth` is the number of containers round it.
    """
    if type(value) is _ParsedArray:
        return value.array
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if type(value) is list:
        levels, _, kinds = leaves(value)
        if depth + levels > MAX_NESTING:
            raise BadMessage(_TOO_DEEP)
        return [_restored(item, depth + 1) for item in value] if kinds & {list, dict, np.ndarray} else value
    if type(value) is not dict:
        return value
    if depth >= MAX_NESTING:
        raise BadMessage(_TOO_DEEP)
    if is_complex(value):
        return complex(value[b"data"])
    holds_array = is_array(value)
    for key, item in value.items():
        if type(item) in (list, dict) or (type(item) is np.ndarray and not (holds_array and key in _DATA)):
            value[key] = _restored(item, depth + 1)
    if not holds_array:
        return masks_from(value) if is_masks(value) else value
    array = array_from(value)
    # A top-level array is copied to a pool later. Deeper ones reach the user as they are.
    return np.require(array, requirements="W") if depth > 1 and isinstance(array, np.ndarray) else array
