"""The element-wise layers that a convolution or a matrix product applies to its sums before it stores them.

An epilogue is a `Pointwise` layer. Its inputs are the sums, and then the step's inputs from position `first` on.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ..graph.records import DType
from ..ir.network import Application, Shape, Symbol, Work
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


def epilogue_code(
    epilogue: Pointwise | None,
    work: Work,
    first: int,
    sum_type: DType,
    by_channel: Callable[[Symbol, Shape], bool],
    *,
    native: bool = False,
) -> OutputCode:
    """Returns the macro `finished(frame, i, channel, total)`, which gives element `i` of the output from its sum.

    `by_channel` says whether an operand has a value for each channel of an output of that shape.
    """
    head, shape = "#define finished(frame, i, channel, total)", work.outputs[0].shape
    if epilogue is None:
        return OutputCode(f"{head} (total)\n", {})
    extras = {f"in{number}": each.symbol for number, each in enumerate(work.inputs) if number >= first}
    # The kernel knows the channel, which spares it the divisions that would find it.
    direct = {name: each for name, each in extras.items() if not is_scalar(each) and by_channel(each, shape)}
    function, scalars = epilogue.function(
        "epilogue",
        [Symbol(shape, sum_type), *extras.values()],
        [None, *(None if name in direct else name for name in extras)],
        shape,
        native=native,
    )
    reads = "".join(
        f", {name}_get({'frame' if each.value is None else 0}, {'channel' if each.size > 1 else 0})"
        for name, each in direct.items()
    )
    body = f"    return epilogue(frame, i, total{reads});"
    return OutputCode(
        f"{function}out0_type finished(int frame, int i, int channel, SUM total) {{\n{body}\n}}\n", scalars
    )
