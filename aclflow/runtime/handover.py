"""Moves a run to the next device after one has failed.

The stage that meets the failure pauses the run at that frame. That frame and all later ones pass through the
stages untouched and gather in the scheduler, so nothing is at work while the devices change. They are then
sent through the stages again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

from ..graph.operations import Map, Write
from ..graph.stream import Node
from .context import RunContext
from .records import ON_DEVICE, InFlightFrame, SourceState
from .stages.stage import StageTask


async def hand_over(
    context: RunContext,
    stages: Sequence[StageTask],
    frames: Sequence[InFlightFrame],
    sources: Iterable[SourceState],
) -> None:
    """Changes devices, and prepares `frames`, which are in the order of their admission, to be sent again."""
    memory, failures = context.memory, context.failures
    failed = [device for backend, device in memory.devices.items() if backend in failures.devices]
    _rewind(stages, frames)
    for frame in frames:
        try:
            # Only values that a source made on a device are left.
            await memory.download(frame.values.values())
        except Exception as error:
            failures.fail_download(frame, error)
        for value in frame.values.values():
            value.backend, value.tensor, value.lease, value.is_uploading = None, None, None, False

    def change_devices() -> None:
        for device in failed:
            with suppress(Exception):  # It has failed already.
                device.close()
        following = memory.open_or_hand_over(context.placement.hand_over(failures.devices))
        if context.pools.device in failed:
            context.pools.clear(following)

    async with memory.lock:  # A stage may be uploading weights in the background.
        await memory.run(change_devices)
        for device in failed:
            device.forget_weights()
        firsts = _mark_discontinuity(frames, sources)
        for stage in stages:
            stage.restart(firsts)
    for frame in reversed(frames):
        frame.queue.forwarded = {stage.bit: frame.sequence for stage in stages}
    failures.resume()


def _rewind(stages: Sequence[StageTask], frames: Sequence[InFlightFrame]) -> None:
    """Has every stage work on the frames again, except users' functions and sinks, which see no frame twice.

    What those have read stays too, if it is on the host, so that a frame's results agree with each other.
    """
    kept: dict[Node, set[InFlightFrame]] = defaultdict(set)  # the frames that keep the node's values
    for stage in reversed(stages):
        for node in reversed(stage.stage.nodes):
            if stage.stage.device is None and (isinstance(node.operation, Map | Write) or kept[node]):
                kept[node] = {frame for frame in frames if frame.visited & stage.bit}
            else:
                for frame in frames:
                    frame.visited &= ~stage.bit
            for port in node.needs:
                kept[port.node] |= kept[node]
    computed = {node for stage in stages for node in stage.stage.nodes}
    for frame in frames:
        for port, value in list(frame.values.items()):
            if port.node in computed and (frame not in kept[port.node] or value.data is ON_DEVICE):
                del frame.values[port]


def _mark_discontinuity(
    frames: Sequence[InFlightFrame], sources: Iterable[SourceState]
) -> list[InFlightFrame]:
    """Marks the next frame of every source as a discontinuity. Returns those of them that are among `frames`."""
    firsts: dict[SourceState, InFlightFrame] = {}
    for frame in frames:
        if frame.error is None:
            firsts.setdefault(frame.origin, frame)
            frame.epoch += 1
    for source, frame in firsts.items():
        frame.discontinuity = True
        source.epoch += 1
    for source in sources:
        source.must_restart |= source not in firsts
    return list(firsts.values())
