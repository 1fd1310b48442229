"""The `@kernel` decorator, which makes a node from a user's function of one pixel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, overload

import numpy as np
import numpy.typing as npt

from ...graph.errors import Error, GraphError, NodeError, call_site
from ...graph.params import Param
from ...graph.records import DType
from ...graph.spec import MAX_CHANNELS, Spec, describe
from ...graph.stream import Known, Stream
from ...ir.expr import BOOL, DOUBLE, INT, Expr, convert, where
from ...ir.settings import is_wide_number, one_value, real
from ...ir.tensor import Tensor, blank, computed
from ..build import checks as check
from ..build.borders import BorderOptions
from ..build.construction import compute
from ..build.operands import ANY, each_channel, values
from ._tracing import TracedNumber, TracedPixel, TracedValue, has_32_bit_integers, trace_branches

NodeFunction = Callable[..., Stream]


class _ChannelTrace(NamedTuple):
    """The results of tracing the function for one channel, and whether it unpacked a pixel into its channels."""

    results: list[Expr]
    unpacked: bool


def _gives_whole_pixels(channels: list[_ChannelTrace]) -> bool:
    """Returns whether the function computes a whole pixel, rather than one channel at a time.

    Such a function gives the same results whichever channel it is traced for. A constant does so too, but does
    not count.
    """
    results, unpacked = channels[0]
    reads = unpacked or len(results) > 1 or bool(results[0].varies)
    return reads and all(each.results == results for each in channels)


def _main_tensor(operands: Sequence[object]) -> Tensor:
    """Returns the tensor that decides the result's shape, which is the first of those with the most axes."""
    return max((each for each in operands if isinstance(each, Tensor)), key=lambda t: len(t.spec.shape))


def _argument(
    operand: object, number: int, first: Tensor, types: set[DType], borders: BorderOptions
) -> object:
    """Returns what the user's function receives for one operand, while channel `number` is traced.

    `types` are the types of the kernel's images.
    """
    if isinstance(operand, Param):
        return TracedNumber(each_channel("a Param", operand, len(first.channels), DOUBLE)[number], types)
    if not isinstance(operand, Tensor):
        return operand
    if operand.spec.shape == () != first.spec.shape:
        return (
            TracedNumber(one_value(operand), types)
            if is_wide_number(operand.spec)
            else TracedValue(real(operand))
        )
    channels = operand.channels
    if operand.planes[0].domain != first.planes[0].domain or len(channels) not in (1, len(first.channels)):
        raise GraphError(f"its inputs must have the same size, and are {first.spec} and {operand.spec}")
    return TracedPixel(channels[number % len(channels)], borders.for_tensor(operand))


def _result_spec(spec: Spec, channels: int) -> Spec:
    if channels == spec.channels or not spec.is_image:
        return spec
    if not 1 <= channels <= MAX_CHANNELS:
        raise GraphError(f"it returned {channels} channels; return 1 to {MAX_CHANNELS}")
    shape = (spec.height, spec.width, channels)[: 2 if channels == 1 else 3]
    return replace(describe(shape, spec.dtype), bits=spec.bits)


def _make_node(function: Callable[..., Any], dtype: DType | None, borders: BorderOptions) -> NodeFunction:
    def trace(names: list[str], operands: Sequence[object], number: int) -> _ChannelTrace:
        first = _main_tensor(operands)
        types = {
            e.spec.dtype for e in operands if isinstance(e, Tensor) and (e.spec.shape or not first.spec.shape)
        }
        if dtype is not None and dtype.itemsize > 4:
            types.add(dtype)
        given = [_argument(operand, number, first, types, borders) for operand in operands]
        positional = len(operands) - len(names)
        try:
            results = trace_branches(
                lambda: function(*given[:positional], **dict(zip(names, given[positional:], strict=True))),
                # With pixels of 32 bits almost any result could overflow, and no kernel would stay on a device.
                wraps=dtype == INT or has_32_bit_integers(types),
            )
        except Error:
            raise
        except Exception as error:
            raise NodeError(f"{type(error).__name__}: {error}") from error
        return _ChannelTrace(results, any(isinstance(each, TracedPixel) and each._unpacked for each in given))

    def define(names: list[str], *operands: object) -> Tensor:
        # With fusion the operands' ranges are narrower, which removes branches from the trace. The result's type
        # and channels must not depend on that, so they come from a trace on tensors with unknown values.
        unknown = [blank(each.spec) if isinstance(each, Tensor) else each for each in operands]
        first = _main_tensor(operands)
        general = [trace(names, unknown, number) for number in range(len(first.channels))]
        if first.spec.is_image and _gives_whole_pixels(general):
            kinds, results = general[0].results, trace(names, operands, 0).results
        elif any(len(each.results) > 1 for each in general):
            raise GraphError("to return several channels, read the input's with `r, g, b = p`")
        else:
            kinds = [each.results[0] for each in general]
            results = [trace(names, operands, number).results[0] for number in range(len(general))]
        results = [convert(result, kind.dtype) for result, kind in zip(results, kinds, strict=True)]
        spec = _result_spec(first.spec, len(results))
        if all(result.dtype == BOOL for result in results) and dtype is None:
            return computed(spec.typed(np.uint8), [where(result, 255, 0) for result in results])
        return computed(spec.typed(spec.dtype if dtype is None else dtype), results)

    @functools.wraps(function)
    def build(*args: object, device: str | None = None, **named: object) -> Stream:
        name = getattr(function, "__name__", "kernel")
        try:
            operands = [
                values(each, ANY) if isinstance(each, Stream) else each for each in (*args, *named.values())
            ]
            if not any(isinstance(each, Stream) for each in (*args, *named.values())):
                check.stream(args[0] if args else None)
            definition = functools.partial(define, list(named))
            return compute(definition, *operands, gives=Known(None, dtype), device=device, name=name)
        except Error as error:
            raise error._at(f"{name} ({call_site()})") from error.__cause__

    return build


@overload
def kernel(function: Callable[..., Any], /) -> NodeFunction: ...
@overload
def kernel(
    *, dtype: npt.DTypeLike | None = None, border: str = "reflect", value: float = 0
) -> Callable[[Callable[..., Any]], NodeFunction]: ...
def kernel(
    function: Callable[..., Any] | None = None,
    /,
    *,
    dtype: npt.DTypeLike | None = None,
    border: str = "reflect",
    value: float = 0,
) -> Any:
    """Decorates a function that computes one pixel, and turns it into a node.

    The node runs on every device, and is fused with neighbouring nodes. Its result is rounded and saturated to `dtype`,
    which defaults to the type of the first stream. If the function returns a comparison, the default is instead a uint8
    mask of 0 and 255. `border` and `value` say what is read beyond the edges of the image. See
    [the guide to kernels](kernels.md) for examples.
    """
    make = functools.partial(
        _make_node,
        dtype=None if dtype is None else check.data_type(dtype, ANY),
        borders=BorderOptions(border, value),
    )
    if function is None:
        return make
    check.function("a kernel", function)
    return make(function)
