"""Creates network nodes, whose definitions apply layers to symbols."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import numpy.typing as npt

from ...compiler.network.program import input_symbol, output_spec
from ...graph.errors import GraphError, brief
from ...graph.operations import Control
from ...graph.params import Param
from ...graph.records import Array, DType, as_array
from ...graph.spec import plain_spec
from ...graph.stream import Known, Stream
from ...graph.values import Datum
from ...ir.network import Symbol, constant
from ...ir.operations import Fallback, Network
from ...layers.matrix import for_matrix_units
from .construction import add_node, known_from, output

NetworkDefinition = Callable[..., Symbol | Sequence[Symbol]]
_NO_STREAM = "at least one of its inputs must be a Stream"


def _check_whole(param: Param, dtype: DType, value: npt.ArrayLike) -> None:
    with np.errstate(invalid="ignore"):
        if not np.array_equal(np.asarray(value).astype(dtype), value):
            raise GraphError(f"{param!r} is an input of type {dtype}, which cannot hold {brief(value)}")


def param_stream(param: Param, dtype: npt.DTypeLike, beside: Iterable[object]) -> Stream:
    """Returns a stream of the value of `param`, with one value for each frame of the streams in `beside`."""
    if not (streams := [each for each in beside if isinstance(each, Stream)]):
        raise GraphError(_NO_STREAM)
    spec = plain_spec(np.shape(param.value), dtype)
    param._usage.note_node("integer" if np.dtype(dtype).kind in "iub" else "number")
    if np.dtype(dtype).kind in "iu":
        param._require(np.dtype(dtype), partial(_check_whole, param, np.dtype(dtype)))
    step = Control(lambda: lambda _, given: Datum(np.asarray(given.data, dtype), spec))
    return output(add_node(step, [param], follows=streams, name="param"), known_from(spec))


def tensor(
    name: str, value: Stream | Param | npt.ArrayLike, *, exact: bool = False
) -> Stream | Param | Symbol:
    """Returns a stream or a param unchanged, and any other numbers as a constant that holds a copy of them.

    float64 becomes float32 unless `exact` is set, which is for callers that cast it to another operand's type.
    """
    if isinstance(value, Stream | Param):
        return value
    array = as_array(value)
    if array.dtype.kind not in "biuf":
        raise GraphError(f"{name} must be a Stream or an array of numbers, not {brief(value)}")
    return constant(
        array, np.float32 if array.dtype == np.float64 and not exact else array.dtype.newbyteorder("=")
    )


def network_many(
    define: NetworkDefinition,
    *operands: object,
    count: int,
    device: str | None,
    fallback: Fallback | None = None,
    checks_overflow: bool = False,
    initial_state: Sequence[Array] = (),
) -> tuple[Stream, ...]:
    """Creates a network node with `count` outputs, and returns their streams.

    `define` receives `operands`, with a symbol in place of each stream or param. See `Network` for `initial_state`.
    """
    if not any(isinstance(each, Stream) for each in operands):
        raise GraphError(_NO_STREAM)
    operands = tuple(
        param_stream(e, np.float32 if np.ndim(e.value) else np.float64, operands)
        if isinstance(e, Param)
        else e
        for e in operands
    )
    operation = Network(define, for_matrix_units, fallback, checks_overflow, count, initial_state)
    given = [e._presented() if isinstance(e, Stream) and not e._padded else e for e in operands]
    made = add_node(operation, given, device=device)
    gives = [Known()] * count
    if fallback is None and not initial_state and all(each._known.spec is not None for each in made.streams):
        symbols = {e: input_symbol(e._known.spec) for e in made.streams if e._known.spec is not None}
        results = operation.results([symbols[e] if isinstance(e, Stream) else e for e in made.operands])
        gives = [known_from(output_spec(result)) for result in results]
    outputs = tuple(output(made, known, number) for number, known in enumerate(gives))
    if any(each._is_tiled for each in made.streams):
        outputs = tuple(replace(each, _is_tiled=True) for each in outputs)
    if (padded := next((each for each in made.streams if each._padded), None)) is None:
        return outputs
    return tuple(replace(each, _present=padded._present, _padded=padded._padded) for each in outputs)


def network(define: NetworkDefinition, *operands: object, device: str | None) -> Stream:
    """Creates a network node with one output, as `network_many` does."""
    return network_many(define, *operands, count=1, device=device)[0]
