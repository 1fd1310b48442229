"""The parts of a frame's job that come from its stage's own memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...compiler.hoisting import HostExpression
from ...devices.backend import DeviceTensor, HostView
from ...devices.pool import host_view
from ...graph.params import Param
from ...graph.stream import Port
from ...ir.settings import Argument
from ...ir.state import State
from ..ticket import ON_DEVICE, Ticket, Value
from .residence import Residence, Workspace, fill


async def workspace_for(residence: Residence, slot: int) -> Workspace:
    """With an array to spare for each result."""
    workspace = residence.workspaces.get(slot) or await residence.open(slot)
    for pool in residence.pools.values():
        if pool.empty:  # the caller is keeping results, whose memory is theirs and not the run's
            await residence.device.allocate(0, 1, pool.grow)
    return workspace


def outputs_of(
    residence: Residence, workspace: Workspace
) -> tuple[list[tuple[Port, Value, HostView | None]], list[tuple[HostView, DeviceTensor]]]:
    segment, device, tensors = residence.segment, residence.device, workspace.tensors
    outputs, downloads = [], []
    for port, (storage, spec) in segment.program.outputs.items():
        data, small = ON_DEVICE, None
        if port in segment.to_host:
            if pool := residence.pools.get(port):
                view = host_view(data := pool.lease())
            else:
                view = small = workspace.views[storage]
            if device.allocator.shares_memory:
                tensors[storage] = device.allocator.share(view)
            else:
                device.downloads += 1
            downloads.append((view, tensors[storage]))
        outputs.append((port, Value(data, spec, None, {segment.backend: tensors[storage]}), small))
    return outputs, downloads


def changed_tables(residence: Residence, workspace: Workspace, ticket: Ticket) -> list[tuple[HostView, Any]]:
    uploads = []
    for storage, table in residence.segment.program.tables.items():
        if table.params:
            fill(workspace.views[storage], table.derive(*(ticket.params[param] for param in table.params)))
            uploads.append((workspace.views[storage], workspace.tensors[storage]))
    workspace.params = ticket.params
    return uploads


def arguments_for(residence: Residence, ticket: Ticket, fresh: set[State]) -> Mapping[Argument, float]:
    """Return the frame's scalars. It is the very same mapping as before if nothing can have changed."""
    known, ports = residence.arguments, residence.segment.program.numbers
    if known is None or known[0] is not ticket.params or known[1] != fresh or ports:
        numbers: dict[Port | Param, Any] = {port: ticket.values[port].data for port in ports}
        numbers.update(ticket.params.items())

        def value_of(source: object) -> object:
            if isinstance(source, HostExpression):
                return numbers
            return ticket.params[source] if isinstance(source, Param) else source in fresh

        arguments = {
            each: each.derive(value_of(each.source))
            for function in residence.segment.functions
            for each in function.arguments
        }
        known = residence.arguments = ticket.params, fresh, arguments
    return known[2]
