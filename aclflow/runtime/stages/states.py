"""The tensors that a device stage carries from one frame of a source to the next."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...compiler.program import Carried
from ...devices.backend import Completion, DeviceTensor
from ...graph.spec import Spec
from ...ir.state import Counter
from ..context import RunContext
from ..memory import Device
from ..records import SourceState

_CHUNK_SOURCES, _CHUNK_BYTES = 256, 256 << 20
_SPARE_BYTES = (
    16 << 20
)  # for sources that may join later, since a batch needs launches for each chunk that it spans


@dataclass(eq=False)
class _Chunk:
    """The buffers of one state for several sources. They are allocated together, so that one launch reaches all."""

    device: Device
    nbytes: int  # of one buffer
    count: int
    free: list[tuple[DeviceTensor, DeviceTensor]] = field(default_factory=list)

    @property
    def total_bytes(self) -> int:
        return 2 * self.count * self.nbytes


@dataclass(eq=False)
class StateBuffers:
    """The two buffers of one state for one source. A frame reads the first, and writes the second unless in place.

    `epoch` is that of the frame that wrote last, or None if the contents are not to be trusted. `last_write` is
    that frame's job, and `writing` counts the frames whose jobs have not ended.
    """

    spec: Spec
    chunk: _Chunk
    tensors: tuple[DeviceTensor, DeviceTensor]
    epoch: int | None = None
    last_write: Completion | None = None
    writing: int = 0


class States:
    """The buffers of each state of one stage, for each source."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._buffers: dict[SourceState, dict[Hashable, StateBuffers]] = {}
        self._chunks: dict[Hashable, list[_Chunk]] = {}

    def find(
        self, source: SourceState, states: Sequence[Carried], device: Device
    ) -> list[StateBuffers] | None:
        """Returns the source's buffers for these states, or None if some must be allocated first."""
        own, found = self._buffers.get(source, {}), []
        for carried in states:
            buffers, spec = own.get(carried.key), carried.state.storage.spec
            if (
                buffers is None
                or buffers.chunk.device is not device
                or (buffers.spec is not spec and buffers.spec != spec)
            ):
                return None
            found.append(buffers)
        return found

    async def allocate(self, source: SourceState, states: Sequence[Carried], device: Device) -> None:
        """Gives the source the buffers that it lacks. A counter's are filled with the value that it had reached."""
        memory, own = self._context.memory, self._buffers.setdefault(source, {})
        await memory.job_ended.until(lambda: not any(buffers.writing for buffers in own.values()))
        for carried in [each for each in states if self.find(source, [each], device) is None]:
            if carried.key in own:
                self._free(carried.key, own.pop(carried.key))
            spec = carried.state.storage.spec
            chunk = await self._chunk_with_room(carried.key, spec.nbytes, device)
            buffers = own[carried.key] = StateBuffers(spec, chunk, chunk.free.pop())
            if isinstance(carried.state, Counter):
                value = np.array([self._context.counters.of(source.name).get(carried.key, 0)], np.int32)
                view = await memory.run(device.create_view, value.nbytes, value)
                await device.transfer(uploads=[(view, tensor) for tensor in buffers.tensors])

    async def _chunk_with_room(self, key: Hashable, nbytes: int, device: Device) -> _Chunk:
        for chunk in self._chunks.get(key, ()):
            if chunk.free and chunk.device is device and chunk.nbytes == nbytes:
                return chunk
        count = 1
        if device.packs_tensors and not device.allocator.shares_memory and device.limit is None:
            unserved = self._context.window.sources - sum(key in own for own in self._buffers.values())
            wanted = max(unserved, _SPARE_BYTES // (2 * nbytes) if self._context.window.sources > 1 else 0)
            count = max(1, min(wanted, _CHUNK_SOURCES, _CHUNK_BYTES // (2 * nbytes)))
        chunk = _Chunk(device, nbytes, count)
        device.charge(chunk.total_bytes)
        try:
            tensors = await self._context.memory.run(device.create_tensors, nbytes, 2 * count)
        except BaseException:
            device.refund(chunk.total_bytes)
            raise
        chunk.free += zip(tensors[::2], tensors[1::2], strict=True)
        self._chunks.setdefault(key, []).append(chunk)
        return chunk

    def _free(self, key: Hashable, buffers: StateBuffers) -> None:
        chunk = buffers.chunk
        chunk.free.append(buffers.tensors)
        if len(chunk.free) == chunk.count:
            self._chunks[key].remove(chunk)
            chunk.device.refund(chunk.total_bytes)

    def nbytes(self, device: Device) -> int:
        return sum(
            each.total_bytes for chunks in self._chunks.values() for each in chunks if each.device is device
        )

    def forget(self, source: SourceState) -> None:
        for key, buffers in self._buffers.pop(source, {}).items():
            self._free(key, buffers)

    def release(self) -> None:
        for source in list(self._buffers):
            self.forget(source)
