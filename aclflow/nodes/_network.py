"""Makes the nodes of networks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import numpy.typing as npt

from ..compiler.network_program import input_symbol, output_spec
from ..graph.errors import GraphError, brief
from ..graph.network import Symbol, constant
from ..graph.operations import Fallback, Network
from ..graph.stream import Known, Stream
from ._build import add_node, known_from, output

Definition = Callable[..., Symbol | Sequence[Symbol]]


def tensor(name: str, value: Stream | npt.ArrayLike) -> Stream | Symbol:
    """A stream, or a copy of some numbers as a constant: of 32 bits, unless the array has fewer."""
    if isinstance(value, Stream):
        return value
    try:
        array = np.array(value)
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise GraphError(f"{name} must be a Stream or an array of numbers, not {brief(value)}")
    return constant(array, np.float32 if array.dtype == np.float64 else array.dtype.newbyteorder("="))


def network_many(
    define: Definition, *operands: object, count: int, device: str | None, fallback: Fallback | None = None
) -> tuple[Stream, ...]:
    """A network node with `count` outputs. `define` gets `operands`, with a symbol in place of each stream."""
    if not any(isinstance(each, Stream) for each in operands):
        raise GraphError("at least one of its inputs must be a Stream")
    operation = Network(define, fallback)
    given = [e._presented() if isinstance(e, Stream) and not e._padded else e for e in operands]
    made = add_node(operation, given, device=device)
    gives = [Known()] * count
    if fallback is None and all(each._known.spec is not None for each in made.streams):
        symbols = {e: input_symbol(e._known.spec) for e in made.streams if e._known.spec is not None}
        results = operation.results([symbols[e] if isinstance(e, Stream) else e for e in made.operands])
        gives = [known_from(output_spec(result)) for result in results]
    outputs = tuple(output(made, known, number) for number, known in enumerate(gives))
    if (padded := next((each for each in made.streams if each._padded), None)) is None:
        return outputs
    return tuple(replace(each, _present=padded._present, _padded=True) for each in outputs)


def network(define: Definition, *operands: object, device: str | None) -> Stream:
    return network_many(define, *operands, count=1, device=device)[0]
