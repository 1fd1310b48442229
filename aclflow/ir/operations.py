"""The kinds of work that run on a device, each defined on symbolic values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..graph.operations import Operation
from ..graph.records import Array
from .network import Symbol
from .routine import Target
from .tensor import Tensor


@dataclass(frozen=True)
class Compute(Operation):
    """Device work. `define` gets the node's operands, with a tensor in place of each stream.

    `prepare` checks or converts those tensors first, one function for each stream. A definition that depends on
    the device has the class `Target` for an operand, and gets the device's. What it gives must not depend on it.
    """

    define: Callable[..., Tensor | Sequence[Tensor]]
    prepare: tuple[Callable[[Tensor], Tensor], ...]

    def arguments(self, operands: Sequence[object], target: Target) -> list[object]:
        steps = iter(self.prepare)
        return [
            next(steps)(operand) if isinstance(operand, Tensor) else target if operand is Target else operand
            for operand in operands
        ]

    def results(self, arguments: Sequence[object]) -> list[Tensor]:
        results = self.define(*arguments)
        return [results] if isinstance(results, Tensor) else list(results)


@dataclass(frozen=True)
class Fallback:
    """Another library's way to run a network, and what aclflow lacks to run it itself.

    `start` is told how many threads, of at most `workers`, will call the function that it makes. It is
    quick the second time, and raises `DeviceError` if the library is absent or refuses the network.
    `stop` lets go of what has threads of its own; they end with the last function that uses them.
    """

    name: str
    start: Callable[[int], Callable[..., Sequence[Array]]]
    stop: Callable[[], None]
    workers: int = 1
    missing: Sequence[str] = ()


@dataclass(frozen=True)
class Network(Operation):
    """Device work that frames may share as a batch. `define` gets a symbol in place of each stream."""

    define: Callable[..., Symbol | Sequence[Symbol]]
    fallback: Fallback | None = None

    def results(self, arguments: Sequence[object]) -> list[Symbol]:
        results = self.define(*arguments)
        return [results] if isinstance(results, Symbol) else list(results)
