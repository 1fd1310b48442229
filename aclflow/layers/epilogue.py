"""The element-wise layers that a convolution or a matrix product applies to its sums before it stores them.

An epilogue is a `Pointwise` layer. Its inputs are the sums, and then the step's inputs from position `first` on.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ..graph.records import DType
from ..ir.network import Application, Placed, Shape, Symbol, Work
from .pointwise import Pointwise, is_scalar

_MAX_EXTRAS = 3  # buffers that an epilogue may read, which leaves five of eight for operands and scratch
_MAX_TERMS = 16


class OutputCode(NamedTuple):
    """The source of the kernel functions that turn a sum into an output, and the scalars that they need."""

    source: str
    scalars: dict[str, float]


def is_along(operand: Symbol, shape: Shape, axis: int) -> bool:
    """Returns whether `operand` has one value, or one for each index along `axis` of an output of `shape`."""
    sides = (1,) * (len(shape) - operand.ndim) + operand.shape
    return operand.size == 1 or (len(shape) > 1 and operand.size == sides[axis])


def extended(
    epilogue: Pointwise | None, own: Application, first: int, reader: Application
) -> tuple[Pointwise, list[Symbol]] | None:
    """Returns the epilogue of `own` followed by the element-wise `reader`, and the step's new inputs, if they fit."""
    [result] = own.outputs
    assert isinstance(reader.layer, Pointwise)
    longer, (_, *extras) = (epilogue or Pointwise(())).then(
        [Symbol(result.shape, result.dtype), *own.inputs[first:]], result, reader.layer, reader.inputs
    )
    fits = sum(not is_scalar(each) for each in extras) <= _MAX_EXTRAS and len(longer.terms) <= _MAX_TERMS
    return (longer, [*own.inputs[:first], *extras]) if fits else None


def read_by_channel(name: str, operand: Symbol) -> str:
    """Returns the source that reads an operand with a value for each channel, or with only one."""
    return f"{name}_get({'frame' if operand.value is None else 0}, {'channel' if operand.size > 1 else 0})"


def epilogue_code(
    epilogue: Pointwise | None,
    work: Work,
    first: int,
    sum_type: DType,
    read: Callable[[str, Placed], str | None],
    *,
    native: bool = False,
) -> tuple[OutputCode, str]:
    """Returns the code of an epilogue, and the expression that gives element `i` of a `frame` from its sum, `total`.

    `read` may return the source that reads an operand, where the kernel has a quicker way than to divide `i`.
    """
    if epilogue is None:
        return OutputCode("", {}), "total"
    shape = work.outputs[0].shape
    extras = {f"in{number}": each for number, each in enumerate(work.inputs) if number >= first}
    reads = {name: None if is_scalar(each.symbol) else read(name, each) for name, each in extras.items()}
    source, scalars = epilogue.function(
        "epilogue",
        [Symbol(shape, sum_type), *(each.symbol for each in extras.values())],
        [None, *(None if text else name for name, text in reads.items())],
        shape,
        native=native,
    )
    return OutputCode(
        source, scalars
    ), f"epilogue({', '.join(['frame, i, total', *filter(None, reads.values())])})"
