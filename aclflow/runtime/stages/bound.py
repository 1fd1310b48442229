"""A compiled segment together with its memory: a prepared job for each frame that may be in flight."""

from __future__ import annotations

import struct
import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...compiler.hoisting import HostExpression
from ...devices.backend import DeviceTensor, HostView, Job
from ...devices.mapped_pool import as_mapped_now
from ...devices.pool import SPARE_BYTES, Lease, Pool, host_view
from ...graph.errors import GraphError
from ...graph.params import Param
from ...graph.records import pack_records, unpack_records
from ...graph.spec import Spec
from ...graph.stream import Node, Port
from ...ir import clock
from ...ir.settings import Argument, Table
from ...ir.state import Counter, State
from ...ir.tensor import Storage
from ...plans.segments import PixelSegment, Segment
from ..host_pools import is_small
from ..memory import Device, fill
from ..records import ON_DEVICE, Counters, InFlightFrame, Value
from .states import StateBuffers

_INT32 = struct.Struct("i").unpack_from


class InputNeeds(NamedTuple):
    """The inputs that each slot must copy to transferable host memory, and those that it must copy to the device."""

    staged: frozenset[Port] = frozenset()
    uploaded: frozenset[Port] = frozenset()

    def including(self, frame: InFlightFrame, segment: Segment, device: Device) -> InputNeeds:
        """Returns these needs together with those of a frame whose inputs are on the host or on this device."""
        staged, uploaded, allocator = set(self.staged), set(self.uploaded), device.allocator
        for port, storage in segment.inputs.items():
            if (value := frame.values[port]).backend is device.backend:
                continue
            view = host_view(value.data) if _is_array(storage.spec) else None
            if view and device.maps_memory and allocator.share(view) is not None:
                continue
            if view is None or not allocator.owns(view):
                staged.add(port)
            if not allocator.shares_memory or (view and port not in staged and allocator.share(view) is None):
                uploaded.add(port)
        return InputNeeds(frozenset(staged), frozenset(uploaded))


def _is_array(spec: Spec) -> bool:
    return bool(spec.shape) and not spec.records


def _tables(segment: Segment) -> dict[Storage, Table]:
    return segment.program.tables if isinstance(segment, PixelSegment) else {}


def _counters(segment: Segment) -> list[Any]:
    states = segment.program.states if isinstance(segment, PixelSegment) else ()
    return [carried for carried in states if isinstance(carried.state, Counter)]


def _checks(segment: Segment) -> dict[Storage, Node]:
    return segment.program.checks if isinstance(segment, PixelSegment) else {}


def shared_bytes(segment: Segment) -> int:
    """Returns the size of the tables that all slots of a plan share."""
    return sum(storage.spec.nbytes for storage, table in _tables(segment).items() if not table.params)


def slot_bytes(segment: Segment, device: Device, needs: InputNeeds) -> int:
    """Returns the memory that one frame in flight takes in a plan, including the array for each of its results."""
    sizes = [segment.inputs[port].spec.nbytes for ports in needs for port in ports]
    for port, (_, spec) in segment.outputs.items():
        if port not in segment.kept_on_device:
            sizes.append(
                spec.nbytes * (2 if port in segment.to_host and not device.allocator.shares_memory else 1)
            )
    if isinstance(segment, PixelSegment):
        sizes += segment.code.scratch.blocks
        sizes += [
            2 * storage.spec.nbytes for storage, table in segment.program.tables.items() if table.params
        ]
        sizes += [carried.after.spec.nbytes for carried in _counters(segment)]
        sizes += [2 * storage.spec.nbytes for storage in segment.program.checks]
    return sum(sizes)


@dataclass(slots=True)
class PreparedJob(Job):
    """A job that is submitted again and again, and is changed in place between submissions."""

    uploads: list[tuple[HostView, DeviceTensor]]
    tensors: dict[Storage, DeviceTensor]
    downloads: list[tuple[HostView, DeviceTensor]]


@dataclass(eq=False)
class Slot:
    """The memory and the prepared job of one frame in flight.

    `views` has the slot's own host memory, and `inputs` its tensors for inputs that must be copied to the device.
    """

    plan: BoundPlan
    job: PreparedJob
    views: dict[Storage, HostView] = field(default_factory=dict)
    inputs: dict[Storage, DeviceTensor] = field(default_factory=dict)
    params: object = None  # those from which its tables were made
    frame: Any = None
    states: Sequence[StateBuffers] = ()
    outputs: list[tuple[Port, Value, HostView | None]] = field(default_factory=list)
    on_device: list[Value] = field(default_factory=list)  # the values that later stages read from this slot

    def release(self) -> None:
        self.plan.release([self])


class BoundPlan:
    """A segment with the memory for `capacity` frames. Replaying it only changes the jobs of its slots in place.

    Making it allocates that memory and waits for the driver, and `constant_uploads` must then be transferred.
    Its `nbytes` must have been charged to the device, and it refunds them once it is closed and its last slot has
    been released. `reread` has the ports that a later stage may read where this plan leaves them on the device.
    """

    def __init__(
        self,
        segment: Segment,
        device: Device,
        capacity: int,
        needs: InputNeeds,
        reread: Collection[Port],
        spare_results: int,
    ) -> None:
        self.segment, self.device, self.capacity, self.needs = segment, device, capacity, needs
        self.nbytes = self.size(segment, device, capacity, needs, spare_results)
        self.slots = [Slot(self, PreparedJob([], [], {}, {}, [])) for _ in range(capacity)]
        self.free = list(self.slots)
        self.constant_uploads: list[tuple[HostView, DeviceTensor]] = []
        self.pools: list[Pool] = []
        self.has_launched = self.is_closed = False
        self._shares_memory = device.allocator.shares_memory
        # A result is mapped for writing, since the caller may change it, and a kernel cannot then read it.
        self._mapped = {
            port
            for port, (_, spec) in (segment.outputs.items() if device.maps_memory else ())
            if port in segment.to_host and port not in reread and not is_small(spec)
        }
        self._inputs = [(port, s, _is_array(s.spec), port in reread) for port, s in segment.inputs.items()]
        self._outputs: list[tuple[Port, Storage, Spec, Pool | None, bool, bool]] = []
        self._param_tables = [(storage, table) for storage, table in _tables(segment).items() if table.params]
        self._counters, self._checks = _counters(segment), _checks(segment)
        program = segment.program if isinstance(segment, PixelSegment) else None
        self.states = program.states if program else []
        self.numbers = program.numbers if program else set()
        self._reads_clock = isinstance(segment, PixelSegment) and any(
            each in clock.CLOCK for function in segment.code.functions for each in function.arguments
        )
        self._arguments: dict[int, tuple[object, Mapping[Argument, float]]] = {}  # by the id of the params
        self._allocate_inputs()
        self._allocate_outputs(reread, spare_results)
        if program is not None:
            self._allocate_workspace()
        # These are cleared after each frame, so that an idle slot keeps no memory but its own alive.
        borrowed = [
            *segment.inputs.values(),
            *(segment.outputs[port].storage for port in segment.kept_on_device),
            *(s for each in self.states for s in (each.state.storage, each.after)),
        ]
        borrowed += [storage for _, storage, _, pool, _, _ in self._outputs if pool and self._shares_memory]
        borrowed += [segment.outputs[port].storage for port in self._mapped]
        self._borrowed = dict.fromkeys(borrowed)
        self._own_downloads = len(self.free[0].job.downloads)
        self._copies_out = (
            0
            if self._shares_memory
            else self._own_downloads - len(self._checks) + len(self.pools) + len(self._counters)
        ) - len(self._mapped)

    @staticmethod
    def size(segment: Segment, device: Device, capacity: int, needs: InputNeeds, spare_results: int) -> int:
        results = [
            v.spec.nbytes
            for port, v in segment.outputs.items()
            if port in segment.to_host and not is_small(v.spec)
        ]
        return (
            shared_bytes(segment)
            + capacity * slot_bytes(segment, device, needs)
            + spare_results * sum(results)
        )

    def _tensors(self, nbytes: int) -> list[tuple[Slot, DeviceTensor]]:
        tensors = self.device.create_tensors(nbytes, self.capacity)
        return list(zip(self.free, tensors, strict=True))

    def _allocate_views(self, storage: Storage) -> None:
        for slot, view in zip(
            self.free, self.device.create_views(storage.spec.nbytes, self.capacity), strict=True
        ):
            slot.views[storage] = view

    def _allocate_inputs(self) -> None:
        for port, storage in self.segment.inputs.items():
            if port in self.needs.staged:
                self._allocate_views(storage)
            for slot, tensor in self._tensors(storage.spec.nbytes) if port in self.needs.uploaded else ():
                slot.inputs[storage] = tensor

    def _allocate_outputs(self, reread: Collection[Port], spare_results: int) -> None:
        device = self.device
        for port, (storage, spec) in self.segment.outputs.items():
            if port in self.segment.kept_on_device:
                continue
            to_host, pool = port in self.segment.to_host, None
            is_in_place = (to_host and self._shares_memory) or port in self._mapped
            for slot, tensor in () if is_in_place else self._tensors(spec.nbytes):
                slot.job.tensors[storage] = tensor
            if to_host and is_small(spec):
                self._download_to_views(storage)
            elif to_host:
                pool = Pool(
                    device.allocator, spec.shape, spec.dtype, SPARE_BYTES if device.limit is None else 0
                )
                pool.grow(self.capacity + spare_results, reserve=True)
                device.allocations += pool.reserved
                self.pools.append(pool)
            self._outputs.append((port, storage, spec, pool, to_host, port in reread or not to_host))

    def _download_to_views(self, storage: Storage) -> None:
        """Has every job bring a small buffer to its slot's own host memory."""
        self._allocate_views(storage)
        for slot in self.free:
            if self._shares_memory:
                slot.job.tensors[storage] = self.device.allocator.share(slot.views[storage])
            slot.job.downloads.append((slot.views[storage], slot.job.tensors[storage]))

    def _allocate_workspace(self) -> None:
        device, code = self.device, self.segment.code
        for storage in self._checks:
            for slot, tensor in () if self._shares_memory else self._tensors(storage.spec.nbytes):
                slot.job.tensors[storage] = tensor
            self._download_to_views(storage)
        for storage, table in _tables(self.segment).items():
            size = storage.spec.nbytes
            if table.params:
                self._allocate_views(storage)
                tensors = self._tensors(size)
            else:
                [constant] = device.create_tensors(size, 1)
                self.constant_uploads.append((device.create_view(size, np.asarray(table.derive())), constant))
                tensors = [(slot, constant) for slot in self.free]
            for slot, tensor in tensors:
                slot.job.tensors[storage] = tensor
        for carried in self._counters:
            self._allocate_views(carried.after)
        blocks = [dict(self._tensors(size)) for size in code.scratch.blocks]
        functions: list[Any] = []
        for slot in self.free:
            for storage, (block, offset) in code.scratch.places.items():
                part = device.backend.create_subtensor(blocks[block][slot], offset, storage.spec.nbytes)
                slot.job.tensors[storage] = part
            if not functions or not all(function.shares_instance for function in code.functions):
                functions = list(map(device.instantiate, code.functions, code.names))
            slot.job.functions = functions

    def load(self, frame: InFlightFrame, states: Sequence[StateBuffers]) -> Slot | None:
        """Takes a free slot and makes its job ready for the frame. The job must then be submitted without a wait.

        It returns None, and changes nothing that matters, if the frame needs memory or a transfer first.
        """
        for results in self.pools:
            if not results.idle:
                return None
        slot, values, device = self.free[-1], frame.values, self.device
        job, backend, allocator = slot.job, device.backend, device.allocator
        tensors, uploads, copies, rereads = job.tensors, job.uploads, 0, []
        view: HostView | None
        uploads.clear()
        for port in self.numbers:
            if values[port].data is ON_DEVICE:
                return None
        for port, storage, is_array, is_reread in self._inputs:
            value = values[port]
            if value.backend is backend:
                if value.is_uploading:
                    return None
                tensors[storage] = value.tensor
                continue
            if value.data is ON_DEVICE:
                return None
            if is_array and type(lease := value.data.base) is Lease and lease.block.allocator is allocator:
                view, _, _, tensor = lease.block
            elif (view := self._transferable(slot, storage, value, is_array)) is None:
                return None
            else:
                tensor = allocator.share(view)
            if tensor is None:
                if storage not in slot.inputs:
                    return None
                tensor, copies = slot.inputs[storage], copies + 1
                if is_reread:
                    rereads.append((value, tensor))
            tensors[storage] = tensor
            uploads.append((view, tensor))
        if self._param_tables and slot.params is not frame.params:
            self._load_tables(slot, frame)
        fresh: tuple[State, ...] = ()
        for carried, buffers in zip(self.states, states, strict=True) if states else ():
            if buffers.epoch != frame.epoch:
                fresh += (carried.state,)
        known = self._arguments.get(id(frame.params))
        job.arguments = self._derive_arguments(frame, fresh) if known is None or fresh else known[1]
        if self._reads_clock:
            micros = int(frame.time // 1) * 1_000_000 + int(frame.time % 1 * 1e6)
            dating = clock.ARRIVAL_TIME if frame.request is None else clock.SUBMIT_TIME
            job.arguments = {
                **job.arguments,
                clock.INDEX: frame.index & clock.CLOCK_MASK,
                clock.TIME_LOW: micros & clock.CLOCK_MASK,
                clock.TIME_HIGH: micros >> clock.CLOCK_BITS & clock.CLOCK_MASK,
                clock.DATING: dating if frame.counter == frame.arrived else clock.OWN_TIME,
            }

        # Nothing can fail from here on.
        self.free.pop()
        slot.frame, slot.states = frame, states
        for value, tensor in rereads:
            if value.backend is None:
                value.backend, value.tensor, value.is_uploading = backend, tensor, True
                slot.on_device.append(value)
        for carried, buffers in zip(self.states, states, strict=True) if states else ():
            tensors[carried.state.storage] = buffers.tensors[0]
            tensors[carried.after] = buffers.tensors[not carried.in_place]
            job.after = buffers.last_write or job.after
            buffers.epoch, buffers.writing, frame.has_changed_state = frame.epoch, buffers.writing + 1, True
            if not carried.in_place:
                buffers.tensors = buffers.tensors[::-1]
        # Every frame brings its counters to the host, because nothing can be read from a device that has failed.
        for carried in self._counters:
            job.downloads.append((slot.views[carried.after], tensors[carried.after]))
        for port, storage, spec, pool, to_host, is_reread in self._outputs:
            value, small = Value(ON_DEVICE, spec), None
            if pool is not None:
                value.data = pool.lease()
                block = value.data.base.block
                if self._shares_memory:
                    tensors[storage] = block.tensor
                elif self._mapped and port in self._mapped:
                    tensors[storage] = block.view.block.handle
                job.downloads.append((block.view, tensors[storage]))
            elif to_host:
                small = slot.views[storage]
            if is_reread:
                value.backend, value.tensor = backend, tensors[storage]
                slot.on_device.append(value)
            slot.outputs.append((port, value, small))
        device.uploads += copies
        device.downloads += self._copies_out
        return slot

    def write_to(self, slot: Slot, targets: Mapping[Port, DeviceTensor]) -> None:
        """Has the job of a loaded slot write the outputs that are `kept_on_device` to these tensors."""
        for port, tensor in targets.items():
            storage, spec = self.segment.outputs[port]
            slot.job.tensors[storage] = tensor
            slot.outputs.append(
                (port, Value(ON_DEVICE, spec, backend=self.device.backend, tensor=tensor), None)
            )

    def _transferable(self, slot: Slot, storage: Storage, value: Value, is_array: bool) -> HostView | None:
        """Returns the value in host memory that the device can take, or None if the slot has none to copy it to."""
        if is_array and self.device.allocator.owns(view := host_view(value.data)):
            return view
        if (staging := slot.views.get(storage)) is None:
            return None
        if storage.spec.records:
            pack_records(value.data, len(value.data) if value.total is None else value.total, staging.memory)
        else:
            fill(staging, np.asarray(value.data, storage.spec.dtype))
        return staging

    def _load_tables(self, slot: Slot, frame: InFlightFrame) -> None:
        for storage, table in self._param_tables:
            fill(
                slot.views[storage], np.asarray(table.derive(*(frame.params[each] for each in table.params)))
            )
            slot.job.uploads.append((slot.views[storage], slot.job.tensors[storage]))

    def _derive_arguments(self, frame: InFlightFrame, fresh: Collection[State]) -> Mapping[Argument, float]:
        """Returns the frame's scalars. Frames for which they cannot differ get the very same mapping."""
        numbers: dict[Port | Param, Any] = {port: frame.values[port].data for port in self.numbers}
        numbers.update(frame.params.items())

        def value_of(source: object) -> object:
            if isinstance(source, HostExpression):
                return numbers
            return frame.params[source] if isinstance(source, Param) else source in fresh

        functions = self.segment.code.functions if isinstance(self.segment, PixelSegment) else ()
        arguments = {
            each: each.derive(value_of(each.source)) for function in functions for each in function.arguments
        }
        if not (fresh or self.numbers):
            # The params may be large arrays, so the entry goes when they do, before their id can be reused.
            key = id(frame.params)
            self._arguments[key] = weakref.ref(frame.params, partial(self._arguments.pop, key)), arguments
        return arguments

    def unload(
        self, slots: Sequence[Slot], counters: Counters | None
    ) -> list[tuple[InFlightFrame, GraphError]]:
        """Gives their results to the frames of jobs that have ended. `counters` is None if the jobs have failed.

        It returns the frames that failed a check or took a counter past its limit. A slot is released unless a later
        stage reads it.
        """
        released, failed = [], []
        for slot in slots:
            frame = slot.frame
            for buffers in slot.states:
                buffers.writing -= 1
                if counters is None:
                    buffers.epoch = None
                if not buffers.writing:
                    buffers.last_write = None
            if counters is None:
                slot.params = None
                for value in slot.on_device:
                    value.backend, value.tensor, value.is_uploading = None, None, False
                released.append(slot)
                continue
            slot.params = frame.params
            for storage, node in self._checks.items():
                if (code := _INT32(slot.views[storage].memory.data)[0]) and storage.check:
                    failed.append((frame, storage.check(code)._at(node)))
            for carried in self._counters:
                [count] = _INT32(slot.views[carried.after].memory.data)
                counters.advance(carried.key, frame.source, count)
                if count > carried.state.limit:
                    failed.append((frame, GraphError(carried.state.problem)))
            for port, value, small in slot.outputs:
                if small is not None:
                    _copy_out(value, small)
                elif self._mapped and port in self._mapped:
                    value.data = as_mapped_now(value.data)
                frame.values.setdefault(port, value)  # One that a function read before a hand-over stays.
            if slot.on_device:
                for value in slot.on_device:
                    value.is_uploading = False
                frame.slots += (slot,)
            else:
                released.append(slot)
        self.release(released)
        return failed

    def release(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            job, slot.frame, slot.states = slot.job, None, ()
            job.tensors |= self._borrowed
            job.after = None
            del job.downloads[self._own_downloads :]
            job.uploads.clear()
            slot.outputs.clear()
            slot.on_device.clear()
        self.free += slots
        if self.is_closed and slots:
            self._free_if_unused()

    def close(self) -> None:
        """Frees the plan's memory, as soon as no frame is using it."""
        if not self.is_closed:
            self.is_closed = True
            self.device.pools.difference_update(self.pools)
            for pool in self.pools:
                pool.close()
            self._free_if_unused()

    def _free_if_unused(self) -> None:
        if len(self.free) == self.capacity:
            self.device.refund(self.nbytes)
            self.slots, self.free, self._outputs = [], [], []


def _copy_out(value: Value, view: HostView) -> None:
    """Copies a small value out of a slot's memory, which the next frame will use."""
    spec = value.spec
    assert spec is not None
    if spec.records:
        value.data, value.total = unpack_records(view.memory, spec.dtype)
    else:
        array = np.ndarray(spec.shape, spec.dtype, view.memory)
        value.data = array.copy() if spec.shape else array.item()
