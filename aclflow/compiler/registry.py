"""Hand-written implementations that replace an operation's own on one kind of device."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ..graph.errors import DeviceError, GraphError, wrapping_errors
from ..graph.params import Param
from ..graph.records import Array
from ..graph.spec import Spec
from ..graph.stream import Node
from ..ir.routine import Launch, Target, routine
from ..ir.settings import real
from ..ir.tensor import Tensor


@dataclass(frozen=True)
class Call:
    """Describes one use of an operation to a registered implementation.

    Each item of `inputs` and `outputs` has a `shape`, a `dtype`, a `format` (None if it is not an image) and `nbytes`.
    `options` contains the node's other arguments, and `target` describes the device.
    """

    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    options: Mapping[str, Any]
    target: Target


Implementation: TypeAlias = Callable[[Call], "Launch | Sequence[Launch] | Callable[..., Any] | None"]

_registered: dict[tuple[str, str], tuple[Implementation, ...]] = {}


def add(operation: str, kind: str, implementation: Implementation) -> None:
    _registered[operation, kind] = (implementation, *_registered.get((operation, kind), ()))


def remove(operation: str, kind: str, implementation: Implementation) -> None:
    others = (other for other in _registered.get((operation, kind), ()) if other is not implementation)
    _registered[operation, kind] = tuple(others)


def candidates(operation: str, kind: str) -> tuple[Implementation, ...]:
    """Returns the implementations of an operation for one kind of device, the most recently registered first."""
    return _registered.get((operation, kind), ())


def registered_for(operations: Container[str]) -> list[tuple[str, str, Implementation]]:
    """Returns the arguments of the calls of `add` for these operations, in an order that has the same effect."""
    return [
        (operation, kind, implementation)
        for (operation, kind), implementations in _registered.items()
        if operation in operations
        for implementation in reversed(implementations)
    ]


def substitute(
    node: Node, kind: str, target: Target, inputs: Sequence[Tensor], outputs: list[Tensor]
) -> list[Tensor]:
    """Returns the outputs of the first registered implementation that accepts the call, or else `outputs`."""
    call = Call(tuple(t.spec for t in inputs), tuple(t.spec for t in outputs), node.options, target)
    offers = (implementation(call) for implementation in candidates(node.name, kind))
    with wrapping_errors(node, DeviceError):  # a failing implementation counts as a failing device
        offer = next((offer for offer in offers if offer is not None), None)
    if offer is None:
        return outputs
    if callable(offer) != (target.language == "numpy"):
        expected = "a function of arrays" if target.language == "numpy" else "a Launch or a list of them"
        raise GraphError(f"the implementation registered for {kind} must give {expected}")
    launches = [] if callable(offer) else [offer] if isinstance(offer, Launch) else list(offer)
    return routine(
        f"{node.name} (registered)",
        {f"in{number}": tensor for number, tensor in enumerate(inputs)},
        {f"out{number}": spec for number, spec in enumerate(call.outputs)},
        scalars={name: real(value) for name, value in node.options.items() if isinstance(value, Param)},
        numpy=_writing_outputs(offer, call) if callable(offer) else None,
        launches=lambda _: launches,
    )


def _writing_outputs(function: Callable[..., Any], call: Call) -> Callable[..., None]:
    """Adapts a function that returns arrays to a routine's convention of writing into its outputs."""

    def fill(**named: Array) -> None:
        inputs = [named.pop(f"in{number}") for number in range(len(call.inputs))]
        outputs = [named.pop(f"out{number}") for number in range(len(call.outputs))]
        results = function(*inputs, **named)
        for output, result in zip(outputs, results if len(outputs) > 1 else [results], strict=True):
            np.copyto(output, result)

    return fill
