"""Converts arrays to and from msgpack-numpy's layout and nested lists.

msgpack-numpy itself is not used, because it unpickles whatever a peer declares to be an object array.
"""

from __future__ import annotations

import itertools
import math
import re
import sys
from functools import lru_cache
from typing import Any, TypeAlias

import msgpack
import numpy as np

from ...graph.errors import GraphError, brief
from ...graph.limits import MAX_BYTES
from ...graph.masks import Masks
from ...graph.records import Array, DType

ArrayLayout: TypeAlias = tuple[tuple[int, ...], DType]

_TYPE = re.compile(r"[<>|=]?[A-Zb-z?][A-Za-z]{0,9}\d{0,9}(\[([1-9]\d{0,8})?[A-Za-z]{1,2}\])?")
_MAX_AXES, _MAX_TYPE_TEXT = 32, 8192
_MAX_EMPTY_ROWS = 1 << 16  # empty rows take no bytes to send, but take memory once converted to lists


class BadMessage(Exception):
    """Raised for a message that cannot be accepted.

    Its text is a clause with the reason, such as "it is cut short".
    """


def text_of(value: object) -> object:
    """Decodes bytes as text, and returns other values unchanged. Some encoders write text as msgpack's bin type."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def text_keys(pairs: dict[Any, Any]) -> dict[Any, Any]:
    return {(k if type(k) is str else text_of(k)): value for k, value in pairs.items()}


def array_bytes(array: Array) -> tuple[ArrayLayout, memoryview]:
    """Returns an array's layout and its bytes, which are copied only if they are not contiguous or are records."""
    if array.dtype.names is not None:
        from numpy.lib.recfunctions import repack_fields

        array = repack_fields(array, recurse=True)  # padding would come back as a field
    return (array.shape, array.dtype), np.asarray(array).ravel().view(np.uint8).data


def array_fields(layout: ArrayLayout) -> dict[bytes, Any]:
    """Returns the msgpack map of an array without its last key, `data`."""
    shape, dtype = layout
    void = dtype.kind == "V"
    kind = b"V" if void else b""
    return {b"nd": True, b"type": dtype.descr if void else dtype.str, b"kind": kind, b"shape": shape}


def _sides(given: object, least: int) -> tuple[int, ...]:
    if (
        not isinstance(given, list)
        or len(given) > _MAX_AXES
        or not all(type(side) is int and side >= least for side in given)
    ):
        raise BadMessage(f"{brief(given)} is no shape; use up to {_MAX_AXES} whole numbers from {least} up")
    return tuple(given)


def _record_type(given: list[Any]) -> DType:
    if len(repr(given)) > _MAX_TYPE_TEXT:
        raise BadMessage(f"its record type takes over {_MAX_TYPE_TEXT:,} characters to describe")
    fields = [(text_of(name), _dtype(kind), _sides(shape, 1)) for name, kind, shape in map(_field, given)]
    # NumPy lets the sum wrap round, and its fields would then lie outside the array.
    if sum(kind.itemsize * math.prod(shape) for _, kind, shape in fields) > MAX_BYTES:
        raise BadMessage("its record type is too large; a record must be under 2 GiB")
    return np.dtype(fields)


def _field(given: list[Any]) -> list[Any]:
    return [*given, []] if len(given) == 2 else given


def _dtype(given: object) -> DType:
    given, dtype = text_of(given), None
    try:
        if isinstance(given, str) and _TYPE.fullmatch(given):
            dtype = np.dtype(given)
        elif isinstance(given, list):
            dtype = _record_type(given)
    except (TypeError, ValueError, OverflowError):
        pass
    if dtype is not None and dtype.hasobject:
        raise BadMessage("it holds an array of object dtype, which is never unpickled; send numbers")
    if dtype is None or dtype.itemsize <= 0 or (dtype.kind in "Mm" and "[" not in dtype.str):
        raise BadMessage(f"{brief(given)} is no array type; use one such as '|u1' or '<f4'")
    return dtype


def is_array(pairs: dict[Any, Any]) -> bool:
    return b"nd" in pairs or ("nd" in pairs and "type" in pairs and "data" in pairs)


def is_complex(pairs: dict[Any, Any]) -> bool:
    return pairs.get(b"complex") is True and isinstance(pairs.get(b"data"), str)


def masks_fields(masks: Masks) -> dict[bytes, Any]:
    """Returns the map that encodes masks, still packed."""
    return {b"masks": True, b"size": list(masks._size), b"regions": masks._regions, b"words": masks._words}


def is_masks(pairs: dict[Any, Any]) -> bool:
    return pairs.get(b"masks") is True and b"regions" in pairs


def masks_from(pairs: dict[Any, Any]) -> Masks:
    """Returns the masks that a map encodes, once the arrays within it have been restored."""
    try:
        return Masks._checked(pairs.get(b"size"), pairs[b"regions"], pairs.get(b"words"))
    except GraphError as error:
        raise BadMessage(f"it holds masks that are not valid: {error}") from None


def _layout(fields: dict[Any, Any], size: int) -> ArrayLayout:
    dtype = _dtype("O" if text_of(fields.get("kind")) == "O" else fields.get("type"))
    shape = _sides(fields.get("shape"), 0) if fields["nd"] else ()
    if size != (needed := math.prod(shape) * dtype.itemsize):
        raise BadMessage(
            f"shape and bytes disagree: {brief(shape)} of {dtype} is {needed:,} bytes, not {size:,}"
        )
    if size > MAX_BYTES:
        raise BadMessage(f"an array of {size:,} bytes is too large; it must be under 2 GiB")
    if not size and math.prod(shape[: shape.index(0)]) > _MAX_EMPTY_ROWS:
        raise BadMessage(f"an empty array of shape {brief(shape)} has over {_MAX_EMPTY_ROWS:,} rows")
    return shape, dtype


@lru_cache(maxsize=64)
def declared_layout(fields: bytes, size: int) -> ArrayLayout | None:
    """Returns the layout that an array's header declares, or None if `fields` is not such a header.

    `fields` is the packed map up to its last value, `data`, which has `size` bytes.
    """
    try:
        pairs = msgpack.unpackb(fields + b"\xc4\x00")
    except (ValueError, msgpack.UnpackException):
        return None
    if len(pairs) != fields[0] & 15 or not is_array(pairs):
        return None
    key, value = pairs.popitem()
    return _layout(text_keys(pairs), size) if (text_of(key), value) == ("data", b"") else None


def _check_text(array: Array) -> None:
    """Raises `BadMessage` if a text array holds invalid code points, which NumPy accepts and Python cannot hold."""
    for name in array.dtype.names or ():
        if array.dtype[name].base.kind in "UV":
            _check_text(array[name])
    if array.dtype.kind == "U" and array.size:
        codes = np.frombuffer(array.tobytes(), f"{array.dtype.str[0]}u4")
        if codes.max() > sys.maxunicode:
            raise BadMessage(f"its text holds {codes.max():#x}, which is no character")


def with_layout(data: bytes | Array, layout: ArrayLayout) -> Any:
    """Returns `data` viewed as an array with this layout, or as a Python scalar if the shape is empty."""
    shape, dtype = layout
    if isinstance(data, np.ndarray) and (data.shape, data.dtype) == layout:
        return data
    try:
        array = np.ndarray(shape, dtype, data)
    except ValueError:
        raise BadMessage(f"no array can have the shape {brief(shape)}") from None
    if dtype.kind in "UV":
        _check_text(array)
    return array if shape else array.item()


def array_from(pairs: dict[Any, Any]) -> Any:
    """Returns the array or number that a map encodes. Its data is bytes, or the array that they were read into."""
    fields = text_keys(pairs)
    if not isinstance(data := fields.get("data"), bytes | np.ndarray):
        raise BadMessage(f"an array's data must be bin, not {type(data).__name__}")
    return with_layout(data, _layout(fields, len(data) if isinstance(data, bytes) else data.nbytes))


def leaves(rows: list[Any]) -> tuple[int, list[Any], set[type]]:
    """Flattens nested lists.

    It returns the number of levels that hold only lists, the items below, and their types.
    """
    levels = 1
    while (kinds := set(map(type, rows))) == {list}:
        rows, levels = list(itertools.chain.from_iterable(rows)), levels + 1
    return levels, rows, kinds


def array_from_lists(rows: list[Any], bits: int | None = None) -> Array | None:
    """Returns nested lists as an array, or None if they are ragged or hold anything but numbers.

    Lists state no type, so it is the first of bool, uint8, uint16, int32 and float32 that fits.
    """
    _, numbers, kinds = leaves(rows)
    if not kinds or not kinds <= {bool, int, float}:
        return None
    dtype: Any = np.bool_ if kinds == {bool} else np.float32
    if kinds == {int}:
        low, high = min(numbers), max(numbers)
        whole = (np.uint8, np.uint16, np.int32)[(bits or 8) > 8 :]
        dtype = next((t for t in whole if np.iinfo(t).min <= low and high <= np.iinfo(t).max), dtype)
    try:
        with np.errstate(over="ignore"):
            return np.array(rows, dtype)
    except ValueError:  # the rows differ in length
        return None
