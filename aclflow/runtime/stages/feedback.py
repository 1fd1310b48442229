"""The state of a recurrent network: the outputs of each source's last frame, which its next frame reads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ...compiler.network.program import initial_specs
from ...compiler.stages import Stage, imports
from ...devices.backend import DeviceTensor
from ...graph.stream import Port
from ...ir.operations import feedback_ports
from ...plans.segments import Segment
from ..memory import Device, Memory
from ..records import InFlightFrame, SourceState, Value


class _Buffer(NamedTuple):
    device: Device
    nbytes: int
    tensor: DeviceTensor


@dataclass(eq=False)
class _Record:
    """The state of one source. `frame` is the one whose turn it is.

    `values` are what the last good frame left, by the ports that gave them. `epoch` and `shapes` are that frame's
    epoch and the shapes of its other inputs. `buffers` has the device memory for each of those ports.
    """

    frame: InFlightFrame | None = None
    epoch: int | None = None
    shapes: list[object] = field(default_factory=list)
    values: dict[Port, Value] = field(default_factory=dict)
    buffers: dict[Port, list[_Buffer]] = field(default_factory=dict)

    def is_current(self, port: Port, buffer: _Buffer) -> bool:
        return port in self.values and self.values[port].tensor is buffer.tensor

    def drop_spares(self, port: Port) -> None:
        """Frees the port's buffers, but for one that holds the state."""
        buffers = self.buffers.get(port, [])
        self.buffers[port] = [each for each in buffers if self.is_current(port, each)]
        for each in buffers:
            if not self.is_current(port, each):
                each.device.refund(each.nbytes)


class Feedback:
    """Keeps the state of the one node of a stage, for each source.

    The frames of a source take turns. For the length of its turn, a frame has the state among its values, under
    ports that only this stage reads. It writes the new state elsewhere, and that replaces the old one only if the
    frame has succeeded. So a state that stays on a device has two buffers, which swap.
    """

    def __init__(self, stage: Stage, memory: Memory) -> None:
        self._ports, self._inputs, self._memory = feedback_ports(stage.nodes), imports(stage.nodes), memory
        self._specs = initial_specs(stage.nodes) if stage.device else {}
        self._records: dict[SourceState, _Record] = {}

    def begin_turn(self, frame: InFlightFrame) -> bool:
        """Gives a frame its source's state, unless it has that already. Returns False if another frame has it."""
        if (record := self._records.get(frame.origin)) is None:
            record = self._records[frame.origin] = _Record()
        if record.frame is None:
            record.frame = frame
            if record.epoch == frame.epoch:
                frame.values.update({each.before: record.values[each.after] for each in self._ports})
            else:
                frame.values.update(self.initial_values())
        return record.frame is frame

    def initial_values(self) -> dict[Port, Value]:
        return {each.before: Value(each.initial, self._specs.get(each.before)) for each in self._ports}

    def values_of(self, frame: InFlightFrame) -> dict[Port, Value]:
        """Returns the state that a frame has during its turn."""
        return {each.before: frame.values[each.before] for each in self._ports}

    def may_be_stale(self, frame: InFlightFrame) -> bool:
        """Returns whether a frame has the state that inputs of other shapes left, which may not fit its own."""
        record, first = self._records[frame.origin], self._ports[0]
        is_carried = frame.values[first.before] is record.values.get(first.after)
        return is_carried and record.shapes != self._shapes(frame)

    def _shapes(self, frame: InFlightFrame) -> list[object]:
        return [
            getattr((value := frame.values[port]).spec or value.data, "shape", ()) for port in self._inputs
        ]

    def end_turn(self, frame: InFlightFrame) -> None:
        """Keeps the new state if the frame has succeeded, and lets the source's next frame begin."""
        if (record := self._records.get(frame.origin)) is None or record.frame is not frame:
            return
        record.frame, made = None, {}
        for each in self._ports:
            frame.values.pop(each.before, None)
            if (value := frame.values.pop(each.after, None)) is not None:
                made[each.after] = value
        has_succeeded = frame.error is None and len(made) == len(self._ports)
        if has_succeeded:
            record.epoch, record.shapes, record.values = frame.epoch, self._shapes(frame), made
            frame.has_changed_state = True
        for port, buffers in record.buffers.items():
            # A job that has failed may still be writing to its buffer.
            if not has_succeeded or (buffers[:1] and buffers[0].nbytes != buffers[-1].nbytes):
                record.drop_spares(port)

    def targets(
        self, source: SourceState, segment: Segment, device: Device
    ) -> Mapping[Port, DeviceTensor] | None:
        """Returns the tensors to which the source's frame is to write, or None if some must be allocated first."""
        record, found = self._records[source], {}
        for port in segment.kept_on_device:
            wanted = device, segment.outputs[port].spec.nbytes
            for each in record.buffers.get(port, ()):
                if (each.device, each.nbytes) == wanted and not record.is_current(port, each):
                    found[port] = each.tensor
        return found if len(found) == len(segment.kept_on_device) else None

    async def allocate(self, source: SourceState, segment: Segment, device: Device) -> None:
        """Gives the source two buffers for each state that this segment keeps on the device."""
        record = self._records[source]
        for port in segment.kept_on_device if self.targets(source, segment, device) is None else ():
            record.drop_spares(port)
            nbytes, buffers = segment.outputs[port].spec.nbytes, record.buffers[port]
            while sum((each.device, each.nbytes) == (device, nbytes) for each in buffers) < 2:
                device.charge(nbytes)
                try:
                    [tensor] = await self._memory.run(device.create_tensors, nbytes, 1)
                except BaseException:
                    device.refund(nbytes)
                    raise
                buffers.append(_Buffer(device, nbytes, tensor))

    def nbytes(self, device: Device) -> int:
        lists = (buffers for record in self._records.values() for buffers in record.buffers.values())
        return sum(each.nbytes for buffers in lists for each in buffers if each.device is device)

    def forget(self, source: SourceState) -> None:
        if (record := self._records.pop(source, None)) is not None:
            record.values = {}
            for port in record.buffers:
                record.drop_spares(port)

    def release(self) -> None:
        for source in list(self._records):
            self.forget(source)
