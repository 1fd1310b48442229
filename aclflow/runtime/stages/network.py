"""What a device stage needs for networks: the host's part of each frame, and the memory in which batches run."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest

import numpy as np

from ...compiler.network.batch import PRESENT
from ...compiler.network.overflow import FLAG_STEP
from ...compiler.network.program import Net
from ...compiler.network.ranges import Verdict
from ...devices.backend import DeviceTensor
from ...graph.errors import GraphError, wrapping_errors
from ...graph.records import Array
from ...graph.stream import Node, Port
from ...ir.intervals import Interval
from ...ir.network import Symbol
from ...ir.tensor import Storage
from ...plans.networks import BatchCode, NetworkSegment
from ..memory import Device, Memory
from ..records import ON_DEVICE, InFlightFrame, Value
from .bound import PreparedJob, Slot
from .weights import upload_weights

# A batch runs the code for the next of these sizes, so that few plans are made and little work is wasted.
BATCH_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_MOST_ON_CPU = 4
_SCRATCH_SETS = 2  # One batch is copied while another computes.
_SCRATCH_BYTES = 1 << 29
_ARGUMENTS = [{PRESENT: count} for count in range(BATCH_SIZES[-1] + 1)]


def host_inputs(net: Net) -> list[Port]:
    """Returns the ports of the single numbers that the network computes with on the host."""
    return [net.ports[each] for each in net.host.inputs]


def run_host_steps(net: Net, frame: InFlightFrame) -> None:
    """Computes the inputs that the network derives from single numbers, and adds them to the frame."""
    values: dict[Symbol, Array] = {
        each: np.asarray(frame.values[net.ports[each]].data, each.dtype) for each in net.host.inputs
    }
    for step in net.host.steps:
        with wrapping_errors(net.owner(step.serial), GraphError):
            net.host.run(step, values)
    for each in net.host.results:
        frame.values[net.ports[each]] = Value(values[each], net.inputs[net.ports[each]])


def depends_on_values(net: Net) -> bool:
    """Returns whether the host must look at each frame, to compute inputs or to see whether 32 bits are enough."""
    verdict = net.ranges.for_any_input
    return bool(net.host.steps or verdict.obstacle is not None or verdict.outputs)


def verdict_for(net: Net, frame: InFlightFrame) -> Verdict:
    """Returns whether 32 bits are enough for this frame. Its values are looked at only if their types leave doubt."""
    ranges = net.ranges
    if ranges.for_any_input.obstacle is None and not ranges.for_any_input.outputs:
        return ranges.for_any_input
    known = {}
    for symbol in ranges.inputs:
        value = frame.values[net.ports[symbol]]
        if value.interval is not None:
            known[symbol] = value.interval
        elif value.data is not ON_DEVICE and _is_worth_measuring(symbol, ranges.for_any_input):
            known[symbol] = Interval.of_array(np.asarray(value.data, symbol.dtype))
    return ranges.verdict(known)


def _is_worth_measuring(symbol: Symbol, verdict: Verdict) -> bool:
    """Returns whether to find the least and greatest value of this input on each frame.

    Inputs of 8 or 16 bits are left out, since they are usually large pictures that fill their range. If the network
    already fits in 32 bits, only integers are measured, since they may narrow an int64 output for the next stage.
    """
    return symbol.dtype.itemsize >= 4 and (verdict.obstacle is not None or symbol.dtype.kind != "f")


def largest_batch(segment: NetworkSegment, limit: int | None) -> int:
    """Returns the most frames that a batch of this network may hold."""
    backend, code = segment.backend, segment.batches[1]
    budget = min(_SCRATCH_BYTES, backend.target.max_buffer_bytes)
    if limit is not None:
        budget = min(budget, (int(limit) - sum(each.spec.nbytes for each in code.constants)) // 4)
    per_frame = sum(code.scratch.blocks) + sum(each.spec.nbytes for each in code.members[0].values())
    most = min(BATCH_SIZES[-1] if backend.is_gpu else _MOST_ON_CPU, budget // per_frame)
    return max(size for size in BATCH_SIZES if size <= max(1, most))


def size_for(frames: int, most: int) -> int:
    """Returns the smallest size of batch that holds this many frames, or the largest that is within `most`."""
    fitting = [size for size in BATCH_SIZES if size <= most]
    return next((size for size in fitting if size >= frames), fitting[-1])


def substitute_size(waiting: int, compiled: Collection[int]) -> int:
    """Returns which of the `compiled` sizes serves the frames that wait, while their own size has no code.

    A batch costs as much as a full one, so a larger size is taken only if it would be at least half full.
    """
    larger = [size for size in compiled if waiting <= size <= 2 * waiting]
    return min(larger) if larger else max(size for size in compiled if size <= waiting)


class OverflowFlags:
    """The memory in which the steps of a batch report that float16 has overflowed, and its copy on the host."""

    def __init__(self, device: Device) -> None:
        nbytes = 4 * FLAG_STEP * BATCH_SIZES[-1]
        [self.tensor], self._view = device.create_tensors(nbytes, 1), device.create_view(nbytes)
        self._zeros = device.create_view(nbytes, np.zeros(nbytes, np.uint8))
        self._flags, self._is_clear = self._view.memory.view(np.int32)[::FLAG_STEP], False

    def add_transfers(self, job: PreparedJob) -> None:
        """Has the job bring the flags to the host. It clears them first only if one may be set."""
        if not self._is_clear:
            job.uploads.append((self._zeros, self.tensor))
        job.downloads.append((self._view, self.tensor))
        self._is_clear = False

    def errors(self, code: BatchCode, frames: Sequence[InFlightFrame]) -> dict[InFlightFrame, GraphError]:
        """Returns the errors of the `frames` of a job that has ended well."""
        self._is_clear = not self._flags.any()
        return {
            frame: GraphError(
                f"a result of its layer {code.names[number - 1]!r} is not a number, or is beyond the 65,504 that "
                "float16 holds; check the input's scale, or drop float16=True"
            )._at(code.owners[number - 1])
            for frame, number in zip(frames, () if self._is_clear else self._flags.tolist(), strict=False)
            if number and not _has_no_rows(code.owners[number - 1], frame)
        }


def _has_no_rows(node: Node, frame: InFlightFrame) -> bool:
    """Returns whether the node reads the crops of no boxes, so that all it has computed is a spare row."""
    return any(each._padded and not len(frame.values[each._padded].data) for each in node.streams)


@dataclass(eq=False)
class BatchScratch:
    """The scratch memory of one batch at a time, and a prepared job for each code that has been bound to it.

    All sizes of input and of batch share its blocks, which grow to the largest.
    """

    device: Device
    is_busy: bool = False
    blocks: list[DeviceTensor] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    jobs: dict[BatchCode, PreparedJob] = field(default_factory=dict)
    flags: OverflowFlags | None = None

    def load(self, segment: NetworkSegment, code: BatchCode, slots: Sequence[Slot]) -> PreparedJob:
        """Returns the job that runs the frames of these slots as one batch. `unload` must follow its end."""
        job, self.is_busy = self.jobs[code], True
        singles, last = segment.batches[1].members[0].items(), len(slots) - 1
        for place, member in enumerate(code.members):
            tensors = slots[min(place, last)].job.tensors  # A batch that is not full repeats its last frame.
            for port, single in singles:
                job.tensors[member[port]] = tensors[single]
        for slot in slots:
            job.uploads += slot.job.uploads
            job.downloads += slot.job.downloads
        if code.overflow_flags and self.flags:
            self.flags.add_transfers(job)
        job.arguments = _ARGUMENTS[len(slots)]
        return job

    def unload(
        self, code: BatchCode, job: PreparedJob, done: Sequence[InFlightFrame]
    ) -> Mapping[InFlightFrame, GraphError]:
        """Frees the memory for another batch, and returns the errors of single frames. None is `done` if it failed."""
        self.is_busy = False
        del job.uploads[:], job.downloads[:]
        for member in code.members:
            job.tensors.update(dict.fromkeys(member.values()))
        return self.flags.errors(code, done) if code.overflow_flags and self.flags and done else {}

    def free(self) -> None:
        self.device.refund(sum(self.sizes))
        self.blocks, self.sizes, self.jobs, self.flags = [], [], {}, None


def _job(scratch: BatchScratch, code: BatchCode, weights: Mapping[Storage, DeviceTensor]) -> PreparedJob:
    device, tensors = scratch.device, dict(weights)
    for storage, (block, offset) in code.scratch.places.items():
        tensors[storage] = device.backend.create_subtensor(scratch.blocks[block], offset, storage.spec.nbytes)
    if code.overflow_flags is not None:
        scratch.flags = scratch.flags or OverflowFlags(device)
        tensors[code.overflow_flags] = scratch.flags.tensor
    functions = list(map(device.instantiate, code.functions, code.names))
    varying = frozenset(storage for member in code.members for storage in member.values())
    return PreparedJob([], functions, tensors, {}, [], varying=varying)


class NetworkMemory:
    """The weights and the scratch memory of one network stage."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._scratch: dict[Device, list[BatchScratch]] = {}
        self._weights: dict[BatchCode, tuple[Device, Mapping[Storage, DeviceTensor]]] = {}

    def idle_scratch(self, device: Device, code: BatchCode) -> BatchScratch | None:
        """Returns scratch memory that no batch is using, by preference one to which `code` is bound."""
        sets = self._scratch.setdefault(device, [])
        idle = [each for each in sets if not each.is_busy]
        if not idle and len(sets) < (_SCRATCH_SETS if device.limit is None else 1):
            sets.append(BatchScratch(device))
            return sets[-1]
        return next((each for each in idle if code in each.jobs), idle[0] if idle else None)

    async def bind(self, device: Device, code: BatchCode) -> None:
        """Binds `code` to idle scratch memory, if there is any."""
        if code not in self._weights:
            self._weights[code] = device, await self._charge_and_upload(device, code)
        if (scratch := self.idle_scratch(device, code)) is None or code in scratch.jobs:
            return
        scratch.is_busy = True
        try:
            await self._reserve(scratch, code.scratch.blocks)
            scratch.jobs[code] = await self._memory.run(_job, scratch, code, self._weights[code][1])
        finally:
            scratch.is_busy = False

    async def _reserve(self, scratch: BatchScratch, wanted: Sequence[int]) -> None:
        device = scratch.device
        for number, size in enumerate(wanted):
            if number == len(scratch.sizes):
                scratch.blocks.append(None)
                scratch.sizes.append(0)
            if size > scratch.sizes[number]:
                device.charge(size - scratch.sizes[number])
                scratch.jobs, scratch.blocks[number], scratch.sizes[number] = {}, None, size
                try:
                    [scratch.blocks[number]] = await self._memory.run(device.create_tensors, size, 1)
                except BaseException:
                    scratch.free()
                    raise

    async def bind_in_background(
        self, device: Device, code: BatchCode, is_wanted: Callable[[], bool]
    ) -> None:
        """Binds `code` to all scratch memory while batches go on using it, unless its plan has been freed meanwhile.

        Blocks that must grow are replaced, so both exist for a while. The device must therefore have no limit.
        """
        await upload_weights(self._memory, device, code.constants)
        if not is_wanted():
            return
        if code not in self._weights:
            self._weights[code] = device, await self._charge_and_upload(device, code)
        sets = self._scratch.setdefault(device, [])
        sets += [BatchScratch(device) for _ in range(_SCRATCH_SETS - len(sets))]
        for scratch in sets:
            await self._extend(scratch, code)

    async def _extend(self, scratch: BatchScratch, code: BatchCode) -> None:
        """Prepares a copy of `scratch` to which `code` is bound too, and then puts its parts in place all at once."""
        device, blocks = scratch.device, scratch.blocks
        sizes = [max(pair) for pair in zip_longest(scratch.sizes, code.scratch.blocks, fillvalue=0)]
        grows, copy = sizes != scratch.sizes, replace(scratch)
        codes = [*scratch.jobs, code] if grows else [code]
        weights = {each: self._weights[each][1] for each in codes if each in self._weights}

        def prepare() -> dict[BatchCode, PreparedJob]:
            copy.blocks = [device.create_tensors(size, 1)[0] for size in sizes] if grows else blocks
            return {each: _job(copy, each, tensors) for each, tensors in weights.items()}

        jobs = await self._memory.run(prepare)
        if scratch.blocks is blocks and code in self._weights:  # Otherwise it has been freed meanwhile.
            device.charge(sum(sizes) - sum(scratch.sizes))
            scratch.blocks, scratch.sizes, scratch.flags = copy.blocks, sizes, copy.flags
            scratch.jobs = {each: job for each, job in (scratch.jobs | jobs).items() if each in self._weights}

    async def _charge_and_upload(self, device: Device, code: BatchCode) -> dict[Storage, DeviceTensor]:
        device.charge_weights(code.constants)
        try:
            return await upload_weights(self._memory, device, code.constants)
        except BaseException:
            device.refund_weights(code.constants)
            raise

    def unbind(self, segment: NetworkSegment) -> None:
        """Frees what the segment's codes hold, and all idle scratch memory that no other code is bound to."""
        for code in segment.batches.copy().values():
            if code in self._weights:
                self._weights.pop(code)[0].refund_weights(code.constants)
            for scratch in (each for sets in self._scratch.values() for each in sets):
                scratch.jobs.pop(code, None)
                if not (scratch.jobs or scratch.is_busy):
                    scratch.free()

    def release(self) -> None:
        for scratch in (each for sets in self._scratch.values() for each in sets):
            scratch.free()
        self._scratch = {}
