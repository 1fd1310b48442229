"""The memory that one segment holds during a run: constants once, and a workspace for each slot."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ...devices.backend import DeviceTensor, HostView
from ...devices.pool import SPARE_BYTES, Pool
from ...graph.spec import Spec
from ...graph.stream import Port
from ...ir.settings import Argument
from ...ir.state import Counter
from ...ir.tensor import Storage
from ...system.waking import result_of
from ..device_use import DeviceUse
from ..ticket import Ticket
from .segments import Segment

T = TypeVar("T")
SMALL_BYTES = 1 << 14  # a result up to this size is copied out, which costs less than lending its memory
_HELD_BY_CALLER = 2  # a loop holds its last result while the next is handed over


def is_small(spec: Spec) -> bool:
    return spec.records or spec.nbytes <= SMALL_BYTES


@dataclass(eq=False)
class Workspace:
    """One slot's kernels and tensors. `views` are its own host memory, for small results and for staging."""

    functions: list[Any]
    tensors: dict[Storage, DeviceTensor]
    views: dict[Storage, HostView] = field(default_factory=dict)
    inlets: dict[Storage, DeviceTensor] = field(default_factory=dict)
    params: object = None  # those that its tables were made from
    nbytes: int = 0


class Residence:
    def __init__(self, segment: Segment, device: DeviceUse) -> None:
        self.segment, self.device = segment, device
        self.workspaces: dict[int, Workspace] = {}
        self.pools: dict[Port, Pool] = {}
        self.ticket: Ticket | None = None  # the latest to use it
        self.arguments: tuple[object, object, Mapping[Argument, float]] | None = None  # and what they follow
        self.shared_bytes = 0
        self._released = 0, 0  # what it needed when it last held anything
        self._constants: dict[Storage, DeviceTensor] | None = None

    @property
    def idle(self) -> bool:
        return self.ticket is None or self.ticket.retired

    @property
    def slots(self) -> int:
        return len(self.workspaces)

    @property
    def used_at(self) -> float:
        return 0.0 if self.ticket is None else self.ticket.started

    @property
    def extra_bytes(self) -> int:
        return sum(pool.extra_bytes for pool in list(self.pools.values()))

    @property
    def needs(self) -> tuple[int, int]:
        """The bytes that its slots share, and those of each."""
        sizes = [workspace.nbytes for workspace in self.workspaces.values()]
        return (self.shared_bytes, max(sizes)) if sizes else self._released

    def release(self) -> None:
        self._released, self.ticket = self.needs, None
        self.device.refund(self.shared_bytes + sum(each.nbytes for each in self.workspaces.values()))
        self.device.tenants.pop(self, None)
        for pool in self.pools.values():
            pool.close()
        self.workspaces, self.pools, self._constants, self.shared_bytes = {}, {}, None, 0

    async def extend(self, workspace: Workspace, nbytes: int, make: Callable[[], T], count: int = 1) -> T:
        made = await self.device.allocate(nbytes, count, make)
        workspace.nbytes += nbytes
        return made

    async def open(self, slot: int) -> Workspace:
        self.device.tenants[self] = None
        if self._constants is None:
            self._constants = await self._upload_constants(slot)
        workspace = Workspace([], dict(self._constants))
        try:
            await self._furnish(workspace)
        except BaseException:
            self.device.refund(workspace.nbytes)
            raise
        self.workspaces[slot] = workspace
        return workspace

    async def _upload_constants(self, slot: int) -> dict[Storage, DeviceTensor]:
        device, constants = self.device, {}
        for storage, table in self.segment.program.tables.items():
            if not table.params:
                size = storage.spec.nbytes
                constants[storage] = await device.allocate(
                    size, 1, partial(device.backend.create_tensor, size)
                )
                view = await device.allocate(0, 1, partial(device.host_view, size))
                self.shared_bytes += size
                fill(view, table.derive())
                await result_of(device.transfer(slot, view, constants[storage], upload=True))
        return constants

    async def _furnish(self, workspace: Workspace) -> None:
        segment, device = self.segment, self.device
        blocks = segment.memory.blocks
        await self.extend(workspace, sum(blocks), lambda: self._make_scratch(workspace), len(blocks))
        for storage, table in segment.program.tables.items():
            if table.params:
                await self._add_tensor(workspace, storage)
                await self.add_view(workspace, storage)
        for carried in segment.program.states:
            if isinstance(carried.state, Counter):
                await self.add_view(workspace, carried.after)
        for port, (storage, spec) in segment.program.outputs.items():
            if port not in segment.to_host or not device.allocator.shares_memory:
                await self._add_tensor(workspace, storage)
            if port in segment.to_host:
                await (
                    self.add_view(workspace, storage)
                    if is_small(spec)
                    else self._reserve(workspace, port, spec)
                )

    def _make_scratch(self, workspace: Workspace) -> None:
        backend, memory = self.device.backend, self.segment.memory
        blocks = [backend.create_tensor(size) for size in memory.blocks]
        for storage, (block, offset) in memory.places.items():
            workspace.tensors[storage] = backend.create_subtensor(blocks[block], offset, storage.spec.nbytes)
        workspace.functions = list(map(self.device.instantiate, self.segment.functions, self.segment.names))

    async def _add_tensor(self, workspace: Workspace, storage: Storage) -> None:
        size = storage.spec.nbytes
        workspace.tensors[storage] = await self.extend(
            workspace, size, lambda: self.device.backend.create_tensor(size)
        )

    async def add_view(self, workspace: Workspace, storage: Storage) -> None:
        size = storage.spec.nbytes
        workspace.views[storage] = await self.extend(workspace, size, lambda: self.device.host_view(size))

    async def _reserve(self, workspace: Workspace, port: Port, spec: Spec) -> None:
        """Each slot brings its share of the pool, so that a steady stream never has to grow it."""
        if port not in self.pools:
            spare = SPARE_BYTES if self.device.limit is None else 0
            self.pools[port] = Pool(self.device.allocator, spec.shape, spec.dtype, spare)
        grow = partial(self.pools[port].grow, reserve=True)
        await self.extend(workspace, spec.nbytes, grow)
        if not self.workspaces:  # these count as the caller's memory
            await self.device.allocate(0, _HELD_BY_CALLER, partial(grow, _HELD_BY_CALLER))


def fill(view: HostView, array: Any) -> None:
    view.memory[: array.nbytes] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
