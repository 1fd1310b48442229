"""Moves values between the host and a device."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from numbers import Integral, Real
from typing import TypeAlias

import numpy as np

from ...devices.backend import Completion, DeviceTensor, HostView, Job
from ...devices.pool import host_view
from ...graph.errors import GraphError, brief
from ...graph.records import pack_records, unpack_records
from ...graph.spec import Spec, describe, plain_spec
from ...graph.stream import Port
from ...system.waking import result_of
from ..device_use import DeviceUse
from ..session import Session
from ..ticket import ON_DEVICE, Ticket, Value
from .residence import Residence, Workspace, fill

_QUICK_BYTES = 1 << 18  # copying this much takes less time than handing it to a thread

Arriving: TypeAlias = tuple[Value, HostView, DeviceTensor, bool]


def describe_value(value: Value, port: Port) -> Spec:
    """Describe what Python made, now that a device is to read it. Python's numbers keep their 64 bits."""
    data = value.data
    if isinstance(data, np.ndarray):
        value.spec = describe(data.shape, data.dtype)
    elif isinstance(data, Real | np.bool_):
        value.spec = plain_spec((), _number_type(data, port))
    else:
        raise GraphError(f"it needs an array, and {port.node} gave {brief(data)}")
    return value.spec


def _number_type(number: Real | np.bool_, port: Port) -> type[np.generic]:
    if isinstance(number, bool | np.bool_):
        return np.int32
    if not isinstance(number, Integral):
        return np.float64
    whole = int(number)
    if -(1 << 63) <= whole < 1 << 63:
        return np.int64
    if whole.bit_length() < 1024 and float(whole) == whole:
        return np.float64
    raise GraphError(
        f"{port.node} gave a whole number of {whole.bit_length()} bits, which neither int64 nor float64 holds; "
        "round it with float(), or compute with it in n.map"
    )


def receive_small(value: Value, view: HostView) -> None:
    """Copy a value out of memory that is about to be used again."""
    assert value.spec is not None
    spec = value.spec
    if spec.records:
        value.data, value.total = unpack_records(view.memory, spec.dtype)
    else:
        array = view.memory[: spec.nbytes].view(spec.dtype).reshape(spec.shape)
        value.data = array.copy() if spec.shape else array.item()


def _pack(value: Value, view: HostView) -> None:
    assert value.spec is not None
    if value.spec.records:
        pack_records(value.data, len(value.data) if value.total is None else value.total, view.memory)
    else:
        fill(view, np.asarray(value.data, value.spec.dtype))


async def fetch(value: Value, ticket: Ticket, session: Session) -> None:
    """Bring a value to the host from the device where it was left for its readers."""
    assert value.spec is not None
    backend, tensor = next(iter(value.tensors.items()))
    device = session.devices[backend]
    view = await device.allocate(0, 1, partial(device.host_view, value.spec.nbytes))
    await result_of(device.transfer(ticket.slot, view, tensor, upload=False))
    device.downloads += 1
    receive_small(value, view)


async def fetch_all(ports: Iterable[Port], ticket: Ticket, session: Session) -> None:
    """Make sure that the host has the frame's values for `ports`."""
    for port in ports:
        if (value := ticket.values[port]).data is ON_DEVICE:
            await fetch(value, ticket, session)


async def stage_inputs(
    residence: Residence, workspace: Workspace, ticket: Ticket, session: Session
) -> list[Arriving]:
    """For each input not yet on the device: host memory that it can take, its tensor, and if that is a copy."""
    device, arriving = residence.device, []
    for port, storage in residence.segment.program.inputs.items():
        value, size = ticket.values[port], storage.spec.nbytes
        if device.backend in value.tensors:
            continue
        if value.data is ON_DEVICE:
            await fetch(value, ticket, session)
        view = host_view(value.data) if storage.spec.shape and not storage.spec.records else None
        if view is None or not device.allocator.owns(view):
            if storage not in workspace.views:
                await residence.add_view(workspace, storage)
            view = workspace.views[storage]
            if size <= _QUICK_BYTES or storage.spec.records:
                _pack(value, view)
            else:
                await result_of(session.builder.submit(_pack, value, view))
        tensor = device.allocator.share(view)
        if tensor is None and storage not in workspace.inlets:
            create = partial(device.backend.create_tensor, size)
            workspace.inlets[storage] = await residence.extend(workspace, size, create)
        arriving.append(
            (value, view, workspace.inlets[storage] if tensor is None else tensor, tensor is None)
        )
    return arriving


def upload_elsewhere(values: Iterable[Value], slot: int) -> Completion | None:
    """An unfinished upload that a job in `slot` would not wait for by itself, as a batch's may be."""
    for value in values:
        for work, other in value.uploads:
            if other != slot and not work.done():
                return work
    return None


def submit_with_uploads(device: DeviceUse, slot: int, job: Job, uploaded: Sequence[Value]) -> Completion:
    work = device.context.submit(slot, job)
    for value in uploaded:
        value.uploads += ((work, slot),)
    return work


def claim(
    arriving: Sequence[Arriving], device: DeviceUse
) -> tuple[list[tuple[HostView, DeviceTensor]], list[Value]]:
    """The uploads that no other stage has begun, and their values. Submit them with no wait in between."""
    uploads, values = [], []
    for value, view, tensor, copied in arriving:
        if device.backend not in value.tensors:
            value.tensors[device.backend] = tensor
            uploads.append((view, tensor))
            values.append(value)
            device.uploads += copied
    return uploads, values
