"""The memory in which a network's batches run: weights once, and scratch for each batch in flight."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ...devices.backend import Completion, DeviceTensor, HostView
from ...ir.settings import Table
from ...ir.tensor import Storage
from ...system.waking import result_of
from ..device_use import DeviceUse, uploaded
from .network_plans import BatchPlan
from .residence import fill


@dataclass(eq=False)
class Lane:
    """Runs one batch at a time. Plans of all sizes share its blocks, which grow to the largest."""

    device: DeviceUse
    work: Completion | None = None
    blocks: list[DeviceTensor] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    bound: dict[BatchPlan, tuple[list[Any], dict[Storage, DeviceTensor]]] = field(default_factory=dict)

    @property
    def idle(self) -> bool:
        return self.work is None or self.work.done()

    async def reserve(self, sizes: list[int]) -> None:
        for number, size in enumerate(sizes):
            if number == len(self.sizes):
                self.blocks.append(None)
                self.sizes.append(0)
            if size > self.sizes[number]:
                self.bound.clear()
                self.device.refund(self.sizes[number])
                self.blocks[number], self.sizes[number] = None, 0
                create = partial(self.device.backend.create_tensor, size)
                self.blocks[number], self.sizes[number] = await self.device.allocate(size, 1, create), size

    async def bind(self, plan: BatchPlan, slot: int) -> tuple[list[Any], dict[Storage, DeviceTensor]]:
        """The plan's kernels, and its scratch and weights."""
        await self.reserve(plan.memory.blocks)
        tensors = {each: await _weights(each, self.device, slot) for each in plan.weights}

        def instantiate() -> list[Any]:
            for storage, (block, offset) in plan.memory.places.items():
                tensors[storage] = self.device.backend.create_subtensor(
                    self.blocks[block], offset, storage.spec.nbytes
                )
            return list(
                map(self.device.instantiate, plan.functions, (step.name for step in plan.batch.steps))
            )

        self.bound[plan] = await self.device.allocate(0, 0, instantiate), tensors
        return self.bound[plan]


async def _weights(storage: Storage, device: DeviceUse, slot: int) -> DeviceTensor:
    copies, size = uploaded.setdefault(storage, {}), storage.spec.nbytes
    if storage not in device.weights:
        await device.allocate(size, 0, tuple)
        device.weights.add(storage)
    if device.backend not in copies:
        table = storage.origin
        assert isinstance(table, Table)

        def prepare() -> tuple[HostView, DeviceTensor]:
            fill(view := device.host_view(size), table.derive())
            shared = device.allocator.share(view)
            return view, device.backend.create_tensor(size) if shared is None else shared

        view, tensor = await device.allocate(0, 1, prepare)
        await result_of(device.transfer(slot, view, tensor, upload=True))
        copies[device.backend] = tensor, view if device.allocator.shares_memory else None
    return copies[device.backend][0]


def room_for(plan: BatchPlan, device: DeviceUse, budget: int) -> int:
    """How many frames a batch may hold, given the plan for one."""
    per_frame = sum(plan.memory.blocks) + sum(each.spec.nbytes for each in plan.batch.members[0].values())
    if device.limit is not None:
        budget = min(budget, device.spare // 4)
    return max(1, math.floor(min(budget, device.backend.target.max_buffer_bytes) / per_frame))
