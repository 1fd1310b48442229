"""The channels that join a run's tasks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import trio

from ..reports.traced import SlotWatcher
from ..ticket import Ticket

T = TypeVar("T")


async def receive(channel: trio.MemoryReceiveChannel[T]) -> T:
    """Without a turn through the scheduler if an item is there. `depth` bounds how long that can go on."""
    try:
        return channel.receive_nowait()
    except trio.WouldBlock:
        return await channel.receive()


class Links:
    """The channels into and out of a task. Each carries every ticket and has room for all of them."""

    def __init__(self) -> None:
        self.inputs: list[trio.MemoryReceiveChannel[Ticket]] = []
        self.outputs: list[trio.MemorySendChannel[Ticket] | SlotWatcher] = []

    def follow(self, upstream: Sequence[Links], depth: int) -> None:
        for links in upstream:
            sender, receiver = trio.open_memory_channel[Ticket](depth)
            links.outputs.append(sender)
            self.inputs.append(receiver)

    @property
    def ready(self) -> bool:
        return all(channel.statistics().current_buffer_used for channel in self.inputs)

    async def next(self) -> Ticket | None:
        """The next ticket, once every input has it; None once every input has ended."""
        ticket: Ticket | None = None
        for channel in self.inputs:
            try:
                ticket = await receive(channel)
            except trio.EndOfChannel:
                ticket = None
        return ticket

    def forward(self, ticket: Ticket) -> None:
        for channel in self.outputs:
            channel.send_nowait(ticket)

    def close(self) -> None:
        for channel in self.outputs:
            channel.close()

    def release(self) -> None:
        """Let go of the tickets that were on their way when the run ended."""
        self.inputs, self.outputs = [], []
