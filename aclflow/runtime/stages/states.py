"""The tensors that a device stage carries from one frame of a source to the next."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

from ...compiler.program import Carried
from ...devices.backend import Backend, Completion, DeviceTensor
from ...graph.spec import Spec
from ..device_use import DeviceUse
from ..ticket import Ticket


@dataclass(eq=False)
class Memory:
    """The two buffers of one state for one source: a frame reads the first and writes the second."""

    spec: Spec
    device: DeviceUse
    buffers: tuple[DeviceTensor, DeviceTensor]
    epoch: int | None = None
    last_write: Completion | None = None
    writer: int = 0  # the ticket of that write


class States:
    def __init__(self) -> None:
        self._memories: dict[tuple[Hashable, str], Memory] = {}

    async def memory(self, carried: Carried, device: DeviceUse, ticket: Ticket) -> Memory:
        key, spec = (carried.key, ticket.moment.source), carried.state.storage.spec
        memory = self._memories.get(key)
        if memory is not None and memory.device is device and (memory.spec is spec or memory.spec == spec):
            return memory
        if memory is not None:
            self._drop(key)
        create = partial(device.backend.create_tensor, spec.nbytes)
        buffers = await device.allocate(2 * spec.nbytes, 2, lambda: (create(), create()))
        return self._memories.setdefault(key, Memory(spec, device, buffers))

    def written_by(self, ticket: Ticket) -> list[Memory]:
        return [memory for memory in self._memories.values() if memory.writer == ticket.number]

    def nbytes(self, backend: Backend) -> int:
        return sum(2 * each.spec.nbytes for each in self._memories.values() if each.device.backend is backend)

    def forget(self, source: str) -> None:
        for key in [key for key in self._memories if key[1] == source]:
            self._drop(key)

    def release(self) -> None:
        for key in list(self._memories):
            self._drop(key)

    def _drop(self, key: tuple[Hashable, str]) -> None:
        memory = self._memories.pop(key)
        memory.device.refund(2 * memory.spec.nbytes)
