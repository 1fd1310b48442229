"""The kinds of work that run on a device, each defined on symbolic values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..graph.operations import Operation
from ..graph.records import Array
from ..graph.stream import Node, Port
from .network import Symbol
from .routine import Target
from .tensor import Tensor


@dataclass(frozen=True)
class Compute(Operation):
    """An operation on pixels that runs on a device.

    `define` is called with the node's operands, with a tensor in place of each stream. `prepare` has one function
    for each stream, which checks or converts its tensor first.

    A definition that depends on the device lists the class `Target` among its operands, and receives the device's
    target in its place. Its results must be the same on every device.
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
    """A way to run a network with another library. `missing` lists what aclflow lacks to run the network itself.

    `start` returns a function that runs the network. Its argument is the number of threads that will call that
    function, at most `workers`. It is quick on later calls, and raises `DeviceError` if the library is absent or
    refuses the network.

    `stop` releases whatever has threads of its own. Those threads end once no function from `start` uses them.
    A fallback that `is_required` is the user's own choice, so it runs the network whatever the device is.
    """

    name: str
    start: Callable[[int], Callable[..., Sequence[Array]]]
    stop: Callable[[], None]
    workers: int = 1
    missing: Sequence[str] = ()
    is_required: bool = False


@dataclass(frozen=True)
class Network(Operation):
    """An operation that runs on a device and can process several frames as a batch.

    `define` is called with the node's operands, with a symbol in place of each stream. `for_matrix_units` takes
    the outputs of a whole network, and returns those of its fused form for a device with matrix units. With
    `checks_overflow`, a frame fails if the node stores a value that float16 cannot hold.

    A recurrent network has the first value of each of its states in `initial_state`. Its `define` and its fallback
    take the states after the operands, and give their next values after the node's `count` outputs.
    """

    define: Callable[..., Symbol | Sequence[Symbol]]
    for_matrix_units: Callable[[Sequence[Symbol]], list[Symbol]]
    fallback: Fallback | None = None
    checks_overflow: bool = False
    count: int = 1
    initial_state: Sequence[Array] = ()

    def results(self, arguments: Sequence[object]) -> list[Symbol]:
        results = self.define(*arguments)
        return [results] if isinstance(results, Symbol) else list(results)


class FeedbackPorts(NamedTuple):
    """The ports from which a recurrent network reads one state and to which it writes it, and its first value."""

    before: Port
    after: Port
    initial: Array


def feedback_ports(nodes: Iterable[Node]) -> list[FeedbackPorts]:
    """Returns the ports of the states of the recurrent networks among `nodes`. No stream has these ports."""
    return [
        FeedbackPorts(Port(node, number + len(operation.initial_state)), Port(node, number), initial)
        for node in nodes
        if isinstance(operation := node.operation, Network)
        for number, initial in enumerate(operation.initial_state, operation.count)
    ]
