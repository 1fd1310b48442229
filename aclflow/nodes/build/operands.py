"""Declares which kinds of stream a node accepts, and reads settings that have a value for each channel.

A stream is checked as the graph is built if its type is known by then, and otherwise when the node is compiled.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial

import numpy as np

from ...graph.bounds import type_bounds
from ...graph.errors import GraphError, brief, one_of
from ...graph.records import DType, type_name
from ...graph.stream import Known
from ...ir.arithmetic import working_type
from ...ir.expr import FLOAT, Expr
from ...ir.settings import current, derived
from ...ir.tensor import Tensor
from ..algorithms.colour import as_presented, is_colour_video, to_format
from . import checks as check
from .construction import StreamOperand, known_from


def types(*names: str) -> tuple[DType, ...]:
    """Returns the NumPy types with these names, for the `dtypes` of an operand."""
    return tuple(map(np.dtype, names))


BYTES = types("uint8")
FLOATS = types("float16", "float32", "float64")
PIXELS = (*types("uint8", "int8", "uint16", "int16"), *FLOATS)
NUMBERS = (*types("uint8", "int8", "uint16", "int16", "int32", "uint32", "int64"), *FLOATS)
ANY = (*NUMBERS, np.dtype(bool))
_ENCODED = "yuv", "bayer"  # families whose arrays do not hold one colour at each position
_KINDS = {
    "array": "an array",
    "number": "one number",
    "records": "records",
    "text": "text",
    "masks": "objects' masks",
}


def _operand(
    value: object,
    needs: str,
    kinds: Collection[str],
    dtypes: Collection[DType],
    adapt: Callable[[Tensor], Tensor],
) -> StreamOperand:
    def verify(known: Known) -> None:
        if known.kind is not None and known.kind not in kinds:
            hint = ""
            if "records" in kinds:
                hint = f"; in Python, start from np.zeros(count, aclflow.{type_name(next(iter(dtypes)))})"
            raise GraphError(f"it takes {needs}, not {known.spec or _KINDS[known.kind]}{hint}")
        if known.dtype is not None and known.dtype not in dtypes:
            hint = "" if known.kind == "records" else "; change it with n.cast"
            raise GraphError(f"it takes {one_of(map(type_name, dtypes))}, not {type_name(known.dtype)}{hint}")

    def prepare(tensor: Tensor) -> Tensor:
        spec = tensor.spec
        verify(known_from(spec.at_depth(8) if is_colour_video(spec) else spec))
        return adapt(tensor)

    verify(check.stream(value)._known)
    return StreamOperand(check.stream(value), prepare)


def _spatial(tensor: Tensor, *, tensors: bool) -> Tensor:
    if not (tensor.spec.is_image or (tensors and len(tensor.spec.shape) > 3)):
        also = " or an NCHW tensor" if tensors else ""
        raise GraphError(
            f"it takes an (H, W) or (H, W, C) image of up to 4 channels{also}, not {tensor.spec}"
        )
    return tensor


def _single_channel(tensor: Tensor) -> Tensor:
    if tensor.spec.family in _ENCODED or tensor.spec.decoded:
        return to_format(tensor, "gray")
    if _spatial(tensor, tensors=False).spec.channels != 1:
        raise GraphError(f'it takes one channel, not {tensor.spec}; use n.convert(s, "gray") first')
    return tensor


def values(s: object, dtypes: Collection[DType] = NUMBERS) -> StreamOperand:
    """Wraps `s` as an operand that accepts any array or a single number. Video, YUV and Bayer become RGB."""
    return _operand(s, "an array or a number", ("array", "number"), dtypes, as_presented)


def planes(s: object, dtypes: Collection[DType] = PIXELS) -> StreamOperand:
    """Wraps `s` as an operand that accepts an image, or an NCHW tensor that is treated as a stack of images.

    Video, YUV and Bayer are converted to RGB.
    """
    return _operand(s, "an image", ("array",), dtypes, lambda t: _spatial(as_presented(t), tensors=True))


def image(s: object, dtypes: Collection[DType] = PIXELS) -> StreamOperand:
    """Wraps `s` as an operand that accepts an image of up to four channels. Video, YUV and Bayer become RGB."""
    return _operand(s, "an image", ("array",), dtypes, lambda t: _spatial(as_presented(t), tensors=False))


def raw_image(s: object, dtypes: Collection[DType] = PIXELS) -> StreamOperand:
    """Returns an operand that accepts an image in any format, and does not convert it."""
    return _operand(s, "an image", ("array",), dtypes, partial(_spatial, tensors=False))


def gray(s: object, dtypes: Collection[DType] = PIXELS) -> StreamOperand:
    """Wraps `s` as an operand that accepts a single-channel image. Video, YUV and Bayer are converted to gray."""
    return _operand(s, "an image", ("array",), dtypes, _single_channel)


def records(s: object, *dtypes: DType) -> StreamOperand:
    """Returns an operand that accepts records of one of `dtypes`."""
    return _operand(
        s, f"{one_of(map(type_name, dtypes))} records", ("records",), dtypes, lambda tensor: tensor
    )


def check_count(name: str, setting: object, count: int) -> int:
    """Returns the number of values in `setting`, which must be 1 or `count`."""
    given = np.size(current(setting))
    if given not in (1, count):
        raise GraphError(
            f"{name}={brief(setting)} has {given} values; give one, or one for each of {count} channels"
        )
    return given


def each_channel(name: str, setting: object, count: int, dtype: DType = FLOAT) -> list[Expr]:
    """Returns an expression for each of `count` channels, from a setting of one number or of `count` numbers.

    The setting may be a `Param`. For an integer `dtype`, the numbers are rounded and saturated to it. `name` is
    the argument's name, for errors.
    """
    given = check_count(name, setting, count)
    wide = working_type(dtype)
    low, high = type_bounds(dtype)

    def element(number: int, value: object) -> float:
        picked: float = np.asarray(value).item(number % given)
        return picked if wide.kind == "f" else round(min(max(picked, low), high)) if picked == picked else 0

    return [derived(setting, partial(element, number), wide, (low, high)) for number in range(count)]


def matching(first: Tensor, second: Tensor) -> list[Expr]:
    """Returns the value of `second` that goes with each channel of `first`.

    That is the same channel of the same pixel, or the only value of `second` if it is a single number.
    """
    count = len(first.channels)
    if second.spec.shape == ():
        return [second.channels[0].at(0, 0)] * count
    if first.spec.family == second.spec.family == "rgb" and first.spec.shape == second.spec.shape:
        second = to_format(second, str(first.spec.format))
    if first.spec.layouts != second.spec.layouts:
        raise GraphError(f"its inputs must have the same shape, and are {first.spec} and {second.spec}")
    return [channel.here for channel in second.channels]
