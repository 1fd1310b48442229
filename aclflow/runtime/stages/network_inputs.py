"""What the host does for a frame before a network runs: its steps on single numbers, and the check of its ranges."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...compiler.network.program import Net
from ...compiler.network.ranges import Verdict
from ...graph.errors import GraphError, wrapping_errors
from ...graph.records import Array
from ...ir.intervals import Interval
from ...ir.network import Symbol
from ..session import Session
from ..ticket import ON_DEVICE, Ticket, Value
from .crossing import fetch_all


@dataclass(slots=True)
class RangedValue(Value):
    """A network's int64 output, with the range that it was proved to lie in. The next network starts from that."""

    interval: Interval | None = None

    @classmethod
    def of(cls, value: Value, interval: Interval | None) -> Value:
        return (
            value
            if interval is None
            else cls(value.data, value.spec, tensors=value.tensors, interval=interval)
        )


async def run_host_steps(net: Net, ticket: Ticket, session: Session) -> None:
    """Compute the inputs that the network derives from single numbers, and add them to the ticket."""
    ports = [net.ports[each] for each in net.host.inputs]
    await fetch_all(ports, ticket, session)
    values: dict[Symbol, Array] = {
        each: np.asarray(ticket.values[net.ports[each]].data, each.dtype) for each in net.host.inputs
    }
    for step in net.host.steps:
        with wrapping_errors(net.owner(step.serial), GraphError):
            net.host.run(step, values)
    for each in net.host.results:
        ticket.values[net.ports[each]] = Value(values[each], net.inputs[net.ports[each]])


def verdict_for(net: Net, ticket: Ticket) -> Verdict:
    """Return whether 32 bits are enough for this frame. Its values are looked at only if their types leave doubt."""
    ranges = net.ranges
    if ranges.for_any_input.obstacle is None and not ranges.for_any_input.outputs:
        return ranges.for_any_input
    known = {}
    for symbol in ranges.inputs:
        value = ticket.values[net.ports[symbol]]
        if isinstance(value, RangedValue) and value.interval is not None:
            known[symbol] = value.interval
        elif value.data is not ON_DEVICE and _is_worth_measuring(symbol, ranges.for_any_input):
            known[symbol] = Interval.of_array(np.asarray(value.data, symbol.dtype))
    return ranges.verdict(known)


def _is_worth_measuring(symbol: Symbol, verdict: Verdict) -> bool:
    """Pictures of 8 or 16 bits are large and fill their range. Else an int64 output's range may help the next stage."""
    return symbol.dtype.itemsize >= 4 and (verdict.obstacle is not None or symbol.dtype.kind != "f")
