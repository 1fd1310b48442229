"""Record types, and the layout of a bounded array of them on a device."""

from __future__ import annotations

import sys
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from .errors import GraphError

_DLPACK_CPU = 1

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]

KEYPOINT = np.dtype(
    [
        ("x", "<f4"),
        ("y", "<f4"),
        ("strength", "<f4"),
        ("scale", "<f4"),
        ("orientation", "<f4"),
        ("tracking_status", "<i4"),
        ("error", "<f4"),
    ]
)
COORDINATES = np.dtype([("x", "<i4"), ("y", "<i4")])
DETECTION = np.dtype(
    [
        ("x", "<f4"),
        ("y", "<f4"),
        ("width", "<f4"),
        ("height", "<f4"),
        ("idx_class", "<i4"),
        ("score", "<f4"),
        ("track_id", "<i4"),
    ]
)
SIZE = np.dtype([("width", "<i4"), ("height", "<i4")])

RECORD_NAMES: dict[DType, str] = {
    KEYPOINT: "KEYPOINT",
    COORDINATES: "COORDINATES",
    DETECTION: "DETECTION",
    SIZE: "SIZE",
}

# A packed array starts with four words: the true total, the number stored, and two spare.
HEADER_WORDS = 4
HEADER_BYTES = 4 * HEADER_WORDS


def type_name(dtype: DType) -> str:
    return RECORD_NAMES.get(dtype) or str(dtype)


def packed_words(dtype: DType, capacity: int) -> int:
    return HEADER_WORDS + -(-capacity * dtype.itemsize // 4)


def pack_records(records: Array, total: int, packed: Array) -> None:
    """Writes the header and `records` into the byte array `packed`. `total` includes records that did not fit."""
    packed[:HEADER_BYTES].view(np.int32)[:] = total, len(records), 0, 0
    packed[HEADER_BYTES : HEADER_BYTES + records.nbytes].view(records.dtype)[:] = records


def unpack_records(packed: Array, dtype: DType) -> tuple[Array, int]:
    """Returns a copy of the records in the byte array `packed`, and the total including any that did not fit."""
    total, stored = packed[:8].view(np.int32).tolist()
    return packed[HEADER_BYTES : HEADER_BYTES + stored * dtype.itemsize].copy().view(dtype), total


def keep_strongest(strengths: Array, capacity: int) -> Array:
    """Returns the indices of the `capacity` largest strengths, in ascending order. The earlier one wins a tie."""
    return np.sort(np.argsort(-strengths.astype(np.float64), kind="stable")[:capacity])


def _exportable(tensor: Any) -> Any:
    """Returns the values of a PyTorch tensor in a form that PyTorch exports and NumPy has a type for."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    return tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor


def from_foreign(value: Any) -> Any:
    """Returns another library's array as NumPy's, if it has DLPack or the array interface, and else `value` itself."""
    if isinstance(value, np.ndarray | np.generic | type):
        return value
    if hasattr(type(value), "__dlpack__"):
        try:
            if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
                value = _exportable(value)
            # Only an array that is on a device is asked for a copy, since older exporters take no such argument.
            is_on_host = value.__dlpack_device__()[0] == _DLPACK_CPU
            return np.from_dlpack(value) if is_on_host else np.from_dlpack(value, device="cpu")
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            if not hasattr(value, "__array_interface__"):
                raise GraphError(
                    f"a {type(value).__name__} cannot be read through DLPack: {error}"
                ) from error
    return np.asarray(value) if getattr(value, "__array_interface__", None) else value


def as_array(value: object) -> Array:
    """Returns a copy of a user's value as an array.

    A ragged list, a stream or the like gives one of type `object`.
    """
    try:
        return np.array(from_foreign(value))
    except (TypeError, ValueError):
        return np.array(None)
