"""Gives the plans of a device stage their memory, within the run's limit."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from ...graph.spec import Spec
from ...graph.stream import Port
from ...plans.networks import NetworkSegment
from ...plans.segments import PixelSegment, Segment
from ..context import RunContext
from ..memory import Device, OverLimit
from ..records import InFlightFrame
from .bound import BoundPlan, InputNeeds, shared_bytes, slot_bytes
from .feedback import Feedback
from .network import NetworkMemory
from .states import States

LEAST_SLOTS, _SLOTS_BYTES = 4, 512 << 20
_HELD_BY_CALLER = 2  # A loop holds its last result while the next is handed over.


@dataclass(eq=False)
class Binding:
    """One segment of a plan in one run. `bound` is its memory, or None while it has none.

    `following` is the plan's next segment. `most_slots` and `most_frames` limit the slots and a network's
    batches, and `batch` is the largest batch that has been asked for. `starved_since` is the time from which
    frames have been waiting for slots that later stages hold. `running` counts the frames that are on the device,
    and `most_running` is the number that the device has shown that it can finish soon.
    """

    plan: StagePlan
    segment: Segment
    most_slots: int
    most_frames: int = 1
    following: Binding | None = None
    device: Device | None = None
    bound: BoundPlan | None = None
    needs: InputNeeds = field(default_factory=InputNeeds)
    batch: int = 1
    running: int = 0
    most_running: int = LEAST_SLOTS
    is_preparing: bool = False
    starved_since: float | None = None


@dataclass(eq=False)
class StagePlan:
    """A stage's plan for one description of its inputs.

    `users` counts the sources whose latest frame had these `specs`, and the frames that are on their way through
    the plan. Without any, it waits in the run's cache of idle plans, which calls `evict` to drop it. Unless it
    `depends_on_values`, it serves every frame that has these `specs`.
    """

    key: Hashable
    specs: list[Spec]
    on_evict: Callable[[StagePlan], None]
    bindings: list[Binding] = field(default_factory=list)
    users: int = 0
    depends_on_values: bool = False

    @property
    def nbytes(self) -> int:
        bound = [each.bound for each in self.bindings if each.bound]
        held = sum(each.nbytes + sum(pool.extra_bytes for pool in each.pools) for each in bound)
        code = [each.segment.code for each in self.bindings]
        return held + sum(each.overhead_bytes for each in code)

    def evict(self) -> None:
        self.on_evict(self)


class Binder:
    """Allocates all that one stage needs in order to launch a frame, and frees it again.

    `reread` has the ports that a later stage may read on the device. A plan first gets one slot, since many sizes
    are seen only once, and gets a slot for each frame of the window when it is used again. For submitted frames
    that happens only once several are waiting.
    """

    def __init__(self, context: RunContext, reread: Collection[Port], feedback: Feedback | None) -> None:
        self._feedback = feedback
        self.states, self.networks = States(context), NetworkMemory(context.memory)
        self._context, self._memory, self._window, self._reread = (
            context,
            context.memory,
            context.window,
            reread,
        )
        self._is_submitted = bool(context.graph.inputs)
        # These plans hold memory. They include closed ones that frames still use.
        self._bound: list[BoundPlan] = []

    def should_grow(self, binding: Binding, waiting: int) -> bool:
        """Returns whether a bound plan should be replaced by one with more slots, given the frames that wait for it."""
        bound = binding.bound
        assert bound is not None
        if bound.capacity >= self._window.capacity or bound.capacity >= binding.most_slots:
            return False
        return waiting > len(bound.free) or (bound.has_launched and not self._is_submitted)

    async def prepare(self, binding: Binding, frame: InFlightFrame, waiting: int, batch: int) -> None:
        """Makes the binding ready for `frame`, the first of those `waiting`, or raises `OverLimit`.

        If memory is short, it frees what is not in use, then all other plans, and then does with less itself.
        Another stage may take the memory back at the caller's next checkpoint, so launch before that.
        """
        memory, pools, segment = self._memory, self._context.pools, binding.segment
        numbers = segment.program.numbers if isinstance(segment, PixelSegment) else ()
        elsewhere = [port for port in segment.inputs if frame.values[port].backend is not segment.backend]
        await memory.download(frame.values[port] for port in (*numbers, *elsewhere))
        async with memory.lock:
            pools.may_grow = memory.limit is None
            try:
                for attempt in range(1 << 8):
                    # The limit may have fallen meanwhile, and only the code for one frame is sure to exist.
                    batch = batch if batch <= binding.most_frames else 1
                    try:
                        return await self._allocate(binding, frame, waiting, batch)
                    except OverLimit:
                        if attempt > 1 and not self._reduce(binding):
                            raise
                    memory.idle_plans.evict_all()
                    pools.clear()
                    if attempt:
                        await memory.reclaim()
            finally:
                pools.may_grow = True

    def _reduce(self, binding: Binding) -> bool:
        """Has the binding do with smaller batches or fewer slots. Returns False if it has the least of both."""
        if binding.batch > 1:
            binding.most_frames = binding.batch = 1
            return True
        slots = min(binding.most_slots, self._window.capacity)
        binding.most_slots = max(1, slots // 2)
        return slots > 1

    async def _allocate(self, binding: Binding, frame: InFlightFrame, waiting: int, batch: int) -> None:
        memory, segment = self._memory, binding.segment
        device = binding.device = binding.device or await memory.run(memory.open, segment.backend)
        if isinstance(segment, PixelSegment) and segment.program.states:
            await self.states.allocate(frame.origin, segment.program.states, device)
        if self._feedback is not None:
            await self._feedback.allocate(frame.origin, segment, device)
        binding.needs, binding.batch = (
            binding.needs.including(frame, segment, device),
            max(binding.batch, batch),
        )
        if not self._window.is_fixed:
            affordable = _SLOTS_BYTES // max(1, slot_bytes(segment, device, binding.needs))
            binding.most_slots = min(binding.most_slots, max(LEAST_SLOTS, affordable))
        memory.fit_window()
        bound = binding.bound
        if bound is None or self.should_grow(binding, waiting):
            await self._bind(binding, is_full=bound is not None or waiting > 1)
        elif bound.needs != binding.needs or (not bound.free and not binding.running):
            await self._bind(binding, is_full=bound.capacity > 1)
        assert binding.bound is not None
        for pool in binding.bound.pools:
            if not pool.idle:  # The caller is keeping results, whose memory is its own and not the run's.
                await memory.run(pool.grow, count := min(waiting, binding.bound.capacity))
                device.allocations += count
        if isinstance(segment, NetworkSegment):
            await self.networks.bind(device, segment.batches[batch])

    async def _bind(self, binding: Binding, *, is_full: bool) -> None:
        window, device, segment = self._window, binding.device, binding.segment
        assert device is not None
        capacity = window.capacity if is_full else 1
        # Sources that join one by one then cause few changes.
        if not window.is_fixed and device.limit is None:
            capacity = min(1 << (capacity - 1).bit_length(), window.ceiling)
        capacity = min(capacity, binding.most_slots)
        if binding.bound is not None:
            binding.bound.close()
            binding.bound = None
        size = partial(BoundPlan.size, segment, device, capacity, binding.needs)
        is_steady = is_full or (window.capacity == 1 and not self._is_submitted)
        spare = _HELD_BY_CALLER if is_steady and device.has_room(size(_HELD_BY_CALLER)) else 0
        device.charge(size(spare))
        try:
            bound = await self._memory.run(
                BoundPlan, segment, device, capacity, binding.needs, self._reread, spare
            )
        except BaseException:
            device.refund(size(spare))
            raise
        self._bound = [*(each for each in self._bound if each.slots), bound]
        device.pools.update(bound.pools)
        try:
            await device.transfer(uploads=bound.constant_uploads)
        except BaseException:
            bound.close()
            raise
        binding.bound, bound.constant_uploads = bound, []

    def unbind(self, bindings: Iterable[Binding]) -> None:
        for binding in bindings:
            if binding.bound is not None:
                binding.bound.close()
                binding.bound = None
            if isinstance(binding.segment, NetworkSegment):
                self.networks.unbind(binding.segment)

    async def spill(self) -> None:
        """Moves to the host the values that frames have in the stage's slots, and releases those slots."""
        for slot in [slot for bound in self._bound for slot in bound.slots]:
            frame, values = slot.frame, list(slot.on_device)
            await self._memory.download(values)
            if frame is not None and slot.frame is frame:  # Otherwise the frame has left meanwhile.
                for value in values:
                    value.backend = value.tensor = None
                frame.slots = tuple(each for each in frame.slots if each is not slot)
                slot.release()

    def needs(self, plans: Sequence[StagePlan], device: Device) -> tuple[dict[Hashable, int], int]:
        """Returns the size of each thing that the frames of these plans share, and the bytes that each frame adds."""
        shared: dict[Hashable, int] = {self.states: self.states.nbytes(device), self.networks: 0}
        if self._feedback is not None:
            shared[self._feedback] = self._feedback.nbytes(device)
        per_frame = 0
        for binding in (each for plan in plans for each in plan.bindings if each.device is device):
            segment = binding.segment
            shared[binding] = shared_bytes(segment)
            per_frame += slot_bytes(segment, device, binding.needs)
            if isinstance(segment, NetworkSegment):
                code = segment.batches[binding.batch]
                shared.update({each: each.spec.nbytes for each in code.constants})
                shared[self.networks] = max(shared[self.networks], sum(code.scratch.blocks))
        return shared, per_frame

    def release(self) -> None:
        """Frees all of the stage's memory. No job of the stage may still be on a device."""
        for bound in self._bound:
            bound.close()
            bound.release([slot for slot in bound.slots if slot.frame is not None])
        self._bound = []
        self.states.release()
        self.networks.release()
        if self._feedback is not None:
            self._feedback.release()
