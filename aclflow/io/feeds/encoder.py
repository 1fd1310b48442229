"""Turns a frame's values into a message, without copying its arrays."""

from __future__ import annotations

import datetime
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import PurePath
from typing import Any, TypeAlias

import msgpack
import numpy as np

from ...graph.errors import SinkError, brief
from ...graph.masks import Masks
from ...graph.values import Datum, FrameInfo
from .arrays import ArrayLayout, array_bytes, array_fields, masks_fields
from .parser import MAX_NESTING

Parts: TypeAlias = list[bytes | memoryview]  # one message, to be written in order

VERSION = 1
META = "meta"
MAX_TEXT = 256  # characters of a text in `meta`; every reader of version 1 refuses more
_COPIED_BYTES = 1 << 16  # below this a copy costs less than another write
_SCALARS = {bool, int, float, str, bytes, type(None), msgpack.ExtType, msgpack.Timestamp}


def control_message(**meta: object) -> Parts:
    """Returns a message that has only `meta`, and is not a frame."""
    return [msgpack.packb({META: {"version": VERSION, **meta}})]


@lru_cache(maxsize=64)
def _array_header(layout: ArrayLayout, size: int) -> bytes:
    """Returns an array's packed map up to its bytes. It is packed with nil as the data, and the nil is cut off."""
    packed: bytes = msgpack.packb({**array_fields(layout), b"data": None})
    return packed[:-1] + b"\xc6" + size.to_bytes(4)


class Encoder:
    """Encodes each frame's values as one message, under `names`. With `lists`, arrays become nested lists."""

    def __init__(self, names: Sequence[str], *, lists: bool) -> None:
        self._names, self._lists = names, lists

    def refusal(self, info: FrameInfo, reason: str) -> Parts:
        """Returns the answer to a frame that was not processed, with nil for each name."""
        error = reason if len(reason) <= MAX_TEXT else reason[: MAX_TEXT - 3] + "..."
        return self.encode(info, [None] * len(self._names), error)

    def encode(self, info: FrameInfo, values: Sequence[Datum | None], error: str | None = None) -> Parts:
        """Returns the message for one frame. Large arrays are referenced, not copied."""
        named = list(zip(self._names, values, strict=True))
        formats = {name: v.spec.coding.text() for name, v in named if v and v.spec and v.spec.format}
        meta: dict[str, Any] = {
            "version": VERSION,
            "index": info.index % (1 << 64),  # a client may count from the largest that msgpack holds
            "time": info.time,
            "source": info.source[:MAX_TEXT],
        }
        if error is not None:
            meta["error"] = error
        elif info.discontinuity:
            meta["discontinuity"] = True
        meta["formats"] = formats
        shaped = ((name, v.spec.aspect) for name, v in named if v and v.spec and v.spec.aspect != 1)
        if aspects := {name: [aspect.numerator, aspect.denominator] for name, aspect in shaped}:
            meta["aspects"] = aspects
        packer = msgpack.Packer(autoreset=False, unicode_errors="replace", buf_size=1 << 12)
        packer.pack_map_header(1 + len(named))
        packer.pack(META)
        packer.pack(meta if type(info.time) is float else self._plain(meta, 1))
        parts: Parts = []
        for name, value in named:
            packer.pack(name)
            data: Any = value and value.data
            if self._is_packed_array(data) and _COPIED_BYTES <= data.nbytes < 1 << 32:
                layout, payload = array_bytes(data)
                parts += [packer.bytes() + _array_header(layout, len(payload)), payload]
                packer.reset()
                continue
            try:
                packer.pack(self._plain(data, 1))
            except (TypeError, ValueError, OverflowError) as error:
                raise SinkError(f"cannot write {name!r}, {brief(data)}, as msgpack: {error}") from None
        return [*parts, rest] if (rest := packer.bytes()) else parts

    def _is_packed_array(self, value: object) -> bool:
        return isinstance(value, np.ndarray) and value.ndim > 0 and not (self._lists or value.dtype.hasobject)

    def _plain(self, value: Any, depth: int) -> Any:
        """Converts `value` to types that msgpack can pack. `depth` is the number of containers round it."""
        if type(value) in _SCALARS:
            return value
        if depth >= MAX_NESTING and isinstance(value, Mapping | list | tuple | np.ndarray):
            raise ValueError(f"it is nested more than {MAX_NESTING} deep")
        if self._is_packed_array(value):
            layout, payload = array_bytes(value)
            return self._plain({**array_fields(layout), b"data": payload}, depth)
        if isinstance(value, np.ndarray | np.generic):
            return self._listed(value, depth)
        if isinstance(value, Mapping):  # an Unpacker takes only text and bytes as keys
            return {
                k if isinstance(k, bytes) else str(k): self._plain(v, depth + 1) for k, v in value.items()
            }
        if isinstance(value, list | tuple | set | frozenset):
            return [self._plain(item, depth + 1) for item in value]
        if isinstance(value, Masks):
            return self._plain(value.run_lengths() if self._lists else masks_fields(value), depth)
        if isinstance(value, complex):
            return [value.real, value.imag] if self._lists else {b"complex": True, b"data": repr(value)}
        if isinstance(value, PurePath | datetime.date | datetime.timedelta):
            return str(value)
        if isinstance(value, int | float | str | bytes | bytearray | memoryview):
            return value
        raise TypeError(
            f"it holds a {type(value).__name__}; give numbers, text, bytes, arrays, lists or dicts"
        )

    def _listed(self, value: Any, depth: int) -> Any:
        """Converts a NumPy array or scalar to lists and Python numbers. Records become maps."""
        if value.dtype.names is not None:
            return self._plain(list(value) if value.ndim else {k: value[k] for k in value.dtype.names}, depth)
        if value.dtype.kind in "fc":
            value = value.astype(float if value.dtype.kind == "f" else complex)
        return value.tolist() if value.dtype.kind in "biuf" else self._plain(value.tolist(), depth)
