"""The tensors that a device stage carries from one frame of a source to the next."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from ...compiler.program import Carried
from ...devices.backend import Backend, Completion, DeviceTensor, HostView
from ...graph.errors import GraphError
from ...graph.spec import Spec
from ...ir.state import Counter
from ...system.waking import result_of
from ..counts import Counts
from ..device_use import DeviceUse
from ..ticket import Ticket
from .residence import Workspace, fill


@dataclass(eq=False)
class Memory:
    """The two buffers of one state for one source: a frame reads the first and writes the second."""

    spec: Spec
    device: DeviceUse
    buffers: tuple[DeviceTensor, DeviceTensor]
    epoch: int | None = None
    last_write: Completion | None = None
    writer: int = 0  # the ticket of that write


@dataclass(eq=False)
class Reading:
    """A counter's value on its way to the host. It is in `view` once `work` has succeeded."""

    key: tuple[Hashable, str]
    counter: Counter
    view: HostView
    work: Completion

    @property
    def count(self) -> int:
        return int(self.view.memory[:4].view(np.int32)[0])


def counter_downloads(states: Sequence[Carried], workspace: Workspace) -> list[tuple[HostView, DeviceTensor]]:
    """Return the downloads that bring a frame's counters to the host.

    Every frame makes them, because nothing can be read from a device after it has failed.
    """
    counters = [each.after for each in states if isinstance(each.state, Counter)]
    return [(workspace.views[storage], workspace.tensors[storage]) for storage in counters]


class States:
    """The memory of each state of one stage, for each source."""

    def __init__(self, counts: Counts) -> None:
        self._memories: dict[tuple[Hashable, str], Memory] = {}
        self._counts = counts
        self._unread: dict[int, list[Reading]] = {}  # by the number of their ticket, while it is at work

    async def memory(self, carried: Carried, device: DeviceUse, ticket: Ticket) -> Memory:
        key, spec = (carried.key, ticket.info.source), carried.state.storage.spec
        memory = self._memories.get(key)
        if memory is not None and memory.device is device and (memory.spec is spec or memory.spec == spec):
            return memory
        if memory is not None:
            self._drop(key)
        create = partial(device.backend.create_tensor, spec.nbytes)
        buffers = await device.allocate(2 * spec.nbytes, 2, lambda: (create(), create()))
        if isinstance(carried.state, Counter):
            try:
                await self._restore(key, buffers, device, ticket.slot)
            except BaseException:
                device.refund(2 * spec.nbytes)
                raise
        return self._memories.setdefault(key, Memory(spec, device, buffers))

    async def _restore(
        self, key: tuple[Hashable, str], buffers: Sequence[DeviceTensor], device: DeviceUse, slot: int
    ) -> None:
        """Fill a counter's new buffers with the value that it had reached."""
        counter, source = key
        # Frames that used its former buffers may still be at work.
        for number, readings in list(self._unread.items()):
            for reading in (each for each in readings if each.key == key):
                with suppress(Exception):  # that frame reports its own failure
                    await result_of(reading.work)
                    if number in self._unread:  # or else it is recorded, and its view may be another frame's
                        self._counts.advance(counter, source, reading.count)
        view = await device.allocate(0, 1, partial(device.host_view, 4))
        fill(view, np.int32(self._counts.of(source).get(counter, 0)))
        for buffer in buffers:
            await result_of(device.transfer(slot, view, buffer, upload=True))

    def expect(
        self, states: Sequence[Carried], workspace: Workspace, ticket: Ticket, work: Completion
    ) -> None:
        """Note that `work` has the ticket's `counter_downloads`. Call `record` or `discard` when it ends."""
        self._unread[ticket.number] = [
            Reading((each.key, ticket.info.source), each.state, workspace.views[each.after], work)
            for each in states
            if isinstance(each.state, Counter)
        ]

    def record(self, ticket: Ticket) -> None:
        """Keep the ticket's counters on the host. It raises `GraphError` if one has passed its limit."""
        for reading in self._unread.pop(ticket.number, ()):
            self._counts.advance(*reading.key, reading.count)
            if reading.count > reading.counter.limit:
                raise GraphError(reading.counter.problem)

    def discard(self, ticket: Ticket) -> None:
        self._unread.pop(ticket.number, None)

    def written_by(self, ticket: Ticket) -> list[Memory]:
        return [memory for memory in self._memories.values() if memory.writer == ticket.number]

    def nbytes(self, backend: Backend) -> int:
        return sum(2 * each.spec.nbytes for each in self._memories.values() if each.device.backend is backend)

    def forget(self, source: str) -> None:
        for key in [key for key in self._memories if key[1] == source]:
            self._drop(key)

    def release(self) -> None:
        self._unread.clear()
        for key in list(self._memories):
            self._drop(key)

    def _drop(self, key: tuple[Hashable, str]) -> None:
        memory = self._memories.pop(key)
        memory.device.refund(2 * memory.spec.nbytes)
