"""The stage that runs vision nodes or a network on a device."""

from __future__ import annotations

import itertools
import time
from collections.abc import Awaitable, Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral, Real
from operator import attrgetter

import numpy as np
import trio

from ...compiler.network.program import Net
from ...compiler.stages import Stage
from ...devices.backend import Backend, Completion, DeviceTensor
from ...graph.errors import DeviceError, GraphError, brief, wrap_error
from ...graph.records import from_foreign
from ...graph.spec import Spec, describe, plain_spec
from ...graph.stream import Port
from ...ir.intervals import Interval
from ...ir.operations import Network, feedback_ports
from ...observe.explain import StageReport
from ...observe.traced_context import TracedContext
from ...plans.networks import NetworkSegment
from ...plans.planner import Planner
from ...plans.segments import Segment
from ...system.switching import quick_switching
from ...system.workers import Workers
from ..context import RunContext
from ..failures import FrameOverLimit
from ..gathering import FULL_BATCH
from ..memory import Device, OverLimit
from ..records import ON_DEVICE, InFlightFrame, SourceState, Value
from .binding import LEAST_SLOTS, Binder, Binding, StagePlan
from .bound import BoundPlan, Slot
from .feedback import Feedback
from .network import (
    BatchScratch,
    depends_on_values,
    host_inputs,
    largest_batch,
    run_host_steps,
    size_for,
    substitute_size,
    verdict_for,
)
from .stage import StageTask

_NO_TARGETS: Mapping[Port, DeviceTensor] = {}
_STARVED_SECONDS = 0.2
_REST_SECONDS = 2  # between the compiles of sizes of batch for which another size serves nearly as well
_SLOW_SECONDS = 0.25  # If a batch stays on the device for longer, fewer frames are queued there.
# Drivers make machine code at a kernel's first launch, and do not say when they are done. So much of that launch
# is taken for compiling.
_FIRST_LAUNCH_SECONDS = 20.0


@dataclass(eq=False, slots=True)
class _Submission:
    """Frames that are on a device, and that end together.

    `on_end` gets the frames, unless all have failed. It frees a network's scratch memory, and returns their errors.
    """

    binding: Binding
    slots: list[Slot]
    began: float
    completion: Completion | None = None
    is_first: bool = False  # whether the driver may have to compile it
    on_end: Callable[[Sequence[InFlightFrame]], Mapping[InFlightFrame, GraphError]] | None = None


class DeviceStage(StageTask):
    """Launches the frames that are waiting as batches, by replaying bound plans.

    A frame that lacks a plan or memory waits while a task prepares that, and so do the later frames of its source.
    All other frames go on. The frames of a batch are independent, so a plan with state takes one frame of each source
    in a batch. The frame of a recurrent network is not even planned until the one before it has ended, since it
    depends on that frame's outcome. `reread` has the ports that a later stage may read on the device.

    A driver cannot take back the work that it has been given, and a run must wait for it when it ends. The window
    does not bound that work, since it grows while frames skip the stage. So unless the user has fixed the window,
    a vision plan starts with a few frames on the device, and gets more only while they finish quickly.
    """

    def __init__(self, stage: Stage, context: RunContext, number: int, reread: Collection[Port]) -> None:
        super().__init__(stage, context, number)
        self._backend = context.placement.device_of(stage.nodes[0])
        self.device, self._memory = self._backend.name, context.memory
        self._planner = Planner(stage, context.placement, context.graph.plans, context.lookahead)
        self._feedback = Feedback(stage, context.memory) if feedback_ports(stage.nodes) else None
        self._binder = Binder(context, reread, self._feedback)
        self._is_network = isinstance(stage.nodes[0].operation, Network)
        self._plans: dict[Hashable, StagePlan] = {}
        self._nets: dict[tuple[Spec, ...], Net] = {}
        self._latest: dict[SourceState, StagePlan] = {}
        self._shown: StagePlan | None = None
        self._pending: list[InFlightFrame] = []  # in order, waiting to be launched
        self._next: dict[InFlightFrame, Binding] = {}  # the segment at which each planned frame is
        self._ranges: dict[InFlightFrame, Mapping[Port, Interval]] = {}  # of a network's int64 outputs
        self._preparing: set[InFlightFrame] = set()
        self._compiling: set[InFlightFrame] = set()  # those of them that wait for code or weights
        self._between: dict[SourceState, InFlightFrame] = {}  # on its way through a plan of several segments
        self._planning = trio.Lock()  # Sources that need the same plan then ask the compiler only once.
        self._upcoming: tuple[Segment, int] | None = None  # the size of batch that is being compiled
        self._rests_until = self._first_launch_ended = 0.0
        self._submitted: list[_Submission] = []  # not yet being waited for
        self._on_device: set[_Submission] = set()
        self._running = 0
        self._is_launching = self._is_called_again = False
        context.memory.users.append(self)

    @property
    def is_running(self) -> bool:
        return self._running > 0

    def running(self, now: float) -> float:
        began = min((each.began for each in self._on_device.copy()), default=now)
        return now - max(began, self._first_launches_end(), self._first_launch_ended)

    def is_compiling(self, now: float) -> bool:
        return bool(self._compiling) or now < self._first_launches_end()

    def _first_launches_end(self) -> float:
        began = (each.began for each in self._on_device.copy() if each.is_first)
        return min(began, default=-_FIRST_LAUNCH_SECONDS) + _FIRST_LAUNCH_SECONDS

    def start(self, frames: list[InFlightFrame]) -> None:
        self._pending += frames
        self.launch_ready()

    def tick(self, now: float) -> None:
        self.launch_ready()

    def launch_ready(self) -> None:
        if not self._pending or self._memory.is_reclaiming:
            return
        self._is_called_again = True
        if self._is_launching:
            return
        self._is_launching = True
        while self._pending and self._is_called_again:
            self._is_called_again = False
            groups, passed = self._group_pending()
            for binding, frames in groups.items():
                self._pending += self._launch(binding, frames)
            self._pending.sort(key=attrgetter("number"))
            if passed:
                self._leave(passed)
            submitted, self._submitted = self._submitted, []
            self._is_called_again |= bool(submitted or passed)
            for submission in submitted:
                self._wait_for(submission)
        self._is_launching = False

    def _group_pending(self) -> tuple[dict[Binding, list[InFlightFrame]], list[InFlightFrame]]:
        """Takes from `_pending` the frames that may be launched, by segment, and those that need no more work."""
        groups: dict[Binding, list[InFlightFrame]] = {}
        taken: dict[SourceState, Binding | None] = {}  # None for a source whose frames must wait
        passed, cutoff, waiting = [], self.context.failures.cutoff, []
        for frame in self._pending:
            source = frame.origin
            if frame in self._preparing:
                taken[source] = None
            elif frame.error is not None or frame.number >= cutoff:
                passed.append(frame)
                continue
            elif taken.get(source, True) is not None:
                binding = self._next.get(frame) or self._plan(frame)
                if binding is not None and taken.setdefault(source, binding) is binding:
                    groups.setdefault(binding, []).append(frame)
                    continue
                taken[source] = None
            waiting.append(frame)
        self._pending = waiting
        return groups, passed

    # Finding the plan of a frame.

    def _plan(self, frame: InFlightFrame) -> Binding | None:
        """Returns the first segment of the frame's plan, or None if the frame has failed or must wait for it."""
        if self._feedback is not None and not self._feedback.begin_turn(frame):
            return None
        specs: list[Spec] = []
        try:
            for port in self._planner.inputs:
                specs.append((value := frame.values[port]).spec or self._describe(value, port))
            plan = self._latest.get(frame.origin)
            if plan is None or plan.depends_on_values or plan.specs != specs:
                if (plan := self._look_up(frame, tuple(specs))) is None:
                    return None
                self._set_latest(frame.origin, plan)
        except Exception as error:
            self._fail([frame], error, self._backend)
            return None
        plan.users += 1
        self._shown, self._next[frame] = plan, plan.bindings[0]
        return plan.bindings[0]

    def _describe(self, value: Value, port: Port) -> Spec:
        """Describes what Python made, now that a device is to read it. Python's numbers keep their 64 bits."""
        try:
            if isinstance(data := value.data, np.ndarray):
                value.spec = describe(data.shape, data.dtype)
            elif isinstance(data, Real | np.bool_):
                value.spec = plain_spec((), _number_type(data, port))
            else:
                from_foreign(data)  # This says why, if it is an array that could not be read.
                raise GraphError(f"it needs an array, and {port.node} gave {brief(data)}")
        except GraphError as error:
            raise error._at(next(node for node in self.stage.nodes if port in node.needs)) from None
        return value.spec

    def _look_up(self, frame: InFlightFrame, specs: tuple[Spec, ...]) -> StagePlan | None:
        key: Hashable = specs
        make = partial(self._planner.pixels, specs)
        if self._is_network:
            if (net := self._nets.get(specs)) is None:
                self._prepare(frame, partial(self._analyse, frame, specs), is_slow=True)
                return None
            if net.host.steps:
                numbers = [frame.values[port] for port in host_inputs(net)]
                if any(value.data is ON_DEVICE for value in numbers):
                    self._prepare(frame, partial(self._memory.download, numbers))
                    return None
                run_host_steps(net, frame)
            obstacle = None
            if self._backend.target.language != "numpy":
                obstacle, ranges = verdict_for(net, frame)
                if ranges:
                    symbols = ((port, net.symbol(port)) for port in net.outputs)
                    self._ranges[frame] = {port: ranges[each] for port, each in symbols if each in ranges}
            key, make = (
                specs if obstacle is None else (*specs, obstacle),
                partial(self._planner.network, specs, net, obstacle),
            )
        if (plan := self._plans.get(key)) is None:
            self._prepare(frame, partial(self._compile, frame.origin, key, specs, make), is_slow=True)
        elif self._is_network:
            plan.depends_on_values = depends_on_values(self._nets[specs])
        return plan

    async def _analyse(self, frame: InFlightFrame, specs: tuple[Spec, ...]) -> None:
        async with self._planning:
            if specs not in self._nets:
                try:
                    net = await self._memory.run(self._planner.net, specs, workers=self.context.compiler)
                except GraphError:
                    if self._feedback is None or not self._feedback.may_be_stale(frame):
                        raise
                    frame.values.update(
                        self._feedback.initial_values()
                    )  # The frame is planned again with these.
                    return
                planned = {tuple(plan.specs) for plan in self._plans.values()}
                self._nets = {key: each for key, each in self._nets.items() if key in planned} | {specs: net}

    async def _compile(
        self, source: SourceState, key: Hashable, specs: Sequence[Spec], make: Callable[[], list[Segment]]
    ) -> None:
        async with self._planning:
            if key not in self._plans:
                self._add_plan(key, specs, await self._memory.run(make, workers=self.context.compiler))
            self._set_latest(source, self._plans[key])

    def _add_plan(self, key: Hashable, specs: Sequence[Spec], segments: Sequence[Segment]) -> None:
        plan = self._plans[key] = StagePlan(key, list(specs), self._evict, depends_on_values=self._is_network)
        plan.bindings += [Binding(plan, segment, self.context.window.most) for segment in segments]
        for binding, following in itertools.pairwise(plan.bindings):
            binding.following = following
        if isinstance(segment := segments[0], NetworkSegment):
            plan.bindings[0].most_frames = largest_batch(segment, self._memory.limit)
            self._nets[tuple(specs)] = segment.net

    def _set_latest(self, source: SourceState, plan: StagePlan) -> None:
        if (earlier := self._latest.get(source)) is not plan:
            self._latest[source], plan.users = plan, plan.users + 1
            self._memory.idle_plans.discard(plan)
            if earlier is not None:
                self._unpin(earlier)

    def _unpin(self, plan: StagePlan) -> None:
        plan.users -= 1
        if not plan.users:
            self._memory.idle_plans.add(plan)
            self._memory.fit_window()

    def _evict(self, plan: StagePlan) -> None:
        self._binder.unbind(self._plans.pop(plan.key).bindings)

    def _prepare(
        self, frame: InFlightFrame, work: Callable[[], Awaitable[None]], *, is_slow: bool = False
    ) -> None:
        """Starts a task for work that a frame must wait for. If that `is_slow`, the frame's source is suspended."""
        self._preparing.add(frame)
        if is_slow:
            self._compiling.add(frame)
            self.context.admission.suspend(frame.queue)
            self.context.inbox.wake()
        self.context.nursery.start_soon(self._prepare_and_launch, frame, work, is_slow)

    async def _prepare_and_launch(
        self, frame: InFlightFrame, work: Callable[[], Awaitable[None]], is_slow: bool
    ) -> None:
        binding = self._next.get(frame)
        try:
            await work()
        except Exception as error:
            self._fail([frame], error, binding.segment.backend if binding else self._backend)
        self._preparing.discard(frame)
        if frame in self._compiling:
            self._compiling.remove(frame)
            self.compiled_at = time.perf_counter()
        if binding is not None:
            binding.is_preparing = False
        if is_slow:
            self.context.admission.resume(frame.queue)
        self.launch_ready()
        self._memory.launch_ready()
        self.context.inbox.drain()

    # Launching.

    def _launch(self, binding: Binding, frames: list[InFlightFrame]) -> list[InFlightFrame]:
        """Submits as many of the frames as it can, in batches. Returns the others."""
        while frames and not binding.is_preparing:
            bound, segment = binding.bound, binding.segment
            size, scratch = self._batch_size(binding, len(frames)), None
            if bound is None or self._binder.should_grow(binding, len(frames)) or self._is_starved(binding):
                return self._allocate(binding, frames, size)
            if isinstance(segment, NetworkSegment):
                if size not in segment.batches:
                    return self._allocate(binding, frames, size)
                if (
                    scratch := self._binder.networks.idle_scratch(bound.device, segment.batches[size])
                ) is None:
                    break
                if segment.batches[size] not in scratch.jobs:
                    return self._allocate(binding, frames, size)
            most = min(size, len(bound.free))
            if scratch is None and not self.context.window.is_fixed:
                most = max(0, min(most, binding.most_running - binding.running))
            slots, frames, unready = self._load(binding, bound, frames, most)
            if slots:
                self._submit(binding, bound, slots, scratch, size)
            elif unready is None:
                break
            else:
                return self._allocate(binding, frames, size, unready)
        return frames

    def _batch_size(self, binding: Binding, waiting: int) -> int:
        """Returns the most frames that the next batch may hold.

        If a network has no code for the best size, that is compiled in the background and another serves meanwhile.
        """
        window, segment = self.context.window, binding.segment
        if not isinstance(segment, NetworkSegment):
            # Several batches are then in flight, so that the device computes one while others are copied or taken.
            least = FULL_BATCH if self.context.frames.is_used else 1  # Those frames are not copied.
            return max(least, window.size // (4 if segment.backend.is_gpu or window.size > 16 else 2))
        most = min(binding.most_frames, window.capacity)
        best = size_for(waiting, most)
        if (best in segment.batches and self._upcoming != (segment, best)) or self._waits_for_batches():
            return best
        compiled = [
            each for each in segment.batches.copy() if each <= most and (segment, each) != self._upcoming
        ]
        substitute = substitute_size(waiting, compiled)
        # Compiling holds the interpreter's lock for much of its time, so it lets the run's first frame go first.
        if self._upcoming is None and self.context.admission.has_retired:
            # Many sources soon fill a batch with a frame each, so that size is worth more than those on the way to it.
            full = size_for(window.sources, most)
            if full > best and full not in compiled:
                self._start_compiling(binding, segment, full)
            elif 2 * substitute <= best or time.perf_counter() > self._rests_until:
                self._start_compiling(binding, segment, best)
        return substitute

    def _waits_for_batches(self) -> bool:
        """Returns whether frames wait for each size of batch. Tuning needs an idle device, but cameras cannot wait."""
        return self.context.placement.tuner.searches and not self.context.window.has_live_sources

    def _is_starved(self, binding: Binding) -> bool:
        """Returns whether frames have long waited for slots that later stages hold, which may be a deadlock."""
        assert binding.bound is not None
        if binding.bound.free or binding.running:
            binding.starved_since = None
            return False
        binding.starved_since = binding.starved_since or time.perf_counter()
        return time.perf_counter() - binding.starved_since > _STARVED_SECONDS

    def _load(
        self, binding: Binding, bound: BoundPlan, frames: Sequence[InFlightFrame], most: int
    ) -> tuple[list[Slot], list[InFlightFrame], InFlightFrame | None]:
        """Returns the slots of a batch, the frames that are left, and the first of those that lacks memory."""
        slots: list[Slot] = []
        left: list[InFlightFrame] = []
        unready, blocked, between = None, set(), self._between
        in_turn = bool(bound.states) or len(binding.plan.bindings) > 1
        for place, frame in enumerate(frames):
            if len(slots) == most:
                left += frames[place:]
                break
            if (source := frame.origin) in blocked or (between and between.get(source, frame) is not frame):
                left.append(frame)
                continue
            states = self._binder.states.find(source, bound.states, bound.device) if bound.states else ()
            targets = (
                self._feedback.targets(source, bound.segment, bound.device) if self._feedback else _NO_TARGETS
            )
            try:
                slot = None if states is None or targets is None else bound.load(frame, states)
            except Exception as error:
                slot = None
                self._fail([frame], error, bound.device.backend)
            if slot is None:
                left.append(frame)
                blocked.add(source)
                is_uploading = any(frame.values[port].is_uploading for port in bound.segment.inputs)
                if not (unready or is_uploading or self._is_called_again):
                    unready = frame
                continue
            slots.append(slot)
            if targets:
                bound.write_to(slot, targets)
            if in_turn:
                blocked.add(source)
                between.pop(source, None)
                if binding.following is not None:
                    between[source] = frame
        return slots, left, unready

    def _allocate(
        self, binding: Binding, frames: list[InFlightFrame], size: int, first: InFlightFrame | None = None
    ) -> list[InFlightFrame]:
        """Has a task give the binding what the first frame lacks. Returns the frames, which wait meanwhile."""
        frame, segment, waiting, binding.is_preparing = first or frames[0], binding.segment, len(frames), True

        async def work() -> None:
            batch = (
                await self._compile_batch(binding, segment, size, self.context.compiler)
                if isinstance(segment, NetworkSegment)
                else 1
            )
            await self._binder.prepare(binding, frame, waiting, batch)

        if binding.bound is None or (isinstance(segment, NetworkSegment) and size not in segment.batches):
            self._compiling.add(frame)
        self._prepare(frame, work)
        return frames

    async def _compile_batch(
        self, binding: Binding, segment: NetworkSegment, size: int, workers: Workers
    ) -> int:
        """Returns the size of batch to use, which is 1 if the device cannot take so many frames at once."""
        compile_it = partial(segment.compile_batch, size, self.context.placement.tuner)
        if size in segment.batches or await self._memory.run(compile_it, workers=workers):
            return size
        binding.most_frames = min(binding.most_frames, size - 1)
        return 1

    def _start_compiling(self, binding: Binding, segment: NetworkSegment, size: int) -> None:
        self._upcoming = segment, size
        self.context.nursery.start_soon(self._compile_in_background, binding, segment, size)

    async def _compile_in_background(self, binding: Binding, segment: NetworkSegment, size: int) -> None:
        """Compiles and binds a size of batch. Under a memory limit, binding may free other plans, and is left out."""
        try:
            with quick_switching():
                batch = await self._compile_batch(binding, segment, size, self.context.background_compiler)
                async with self._memory.lock:
                    if batch == size and binding.bound is not None and self._memory.limit is None:
                        await self._binder.networks.bind_in_background(
                            binding.bound.device, segment.batches[size], lambda: binding.bound is not None
                        )
        except Exception:
            # The sizes that are in use still work, and their frames will report a broken device.
            binding.most_frames = min(binding.most_frames, size - 1)
        self._upcoming, self._rests_until = None, time.perf_counter() + _REST_SECONDS

    def _submit(
        self, binding: Binding, bound: BoundPlan, slots: list[Slot], scratch: BatchScratch | None, size: int
    ) -> None:
        device, segment = bound.device, bound.segment
        submission = _Submission(binding, slots, time.perf_counter())
        code, jobs = segment.code, list(map(attrgetter("job"), slots))
        if scratch is not None and isinstance(segment, NetworkSegment):
            code = segment.batches[size]
            jobs = [scratch.load(segment, code, slots)]
            submission.on_end = partial(scratch.unload, code, jobs[0])
        if isinstance(device.context, TracedContext):
            for job, slot in zip(jobs, slots, strict=False):
                device.context.frames[id(job)] = slot.frame.source, slot.frame.index
        submission.is_first = not bound.has_launched and segment.backend.target.language != "numpy"
        self._on_device.add(submission)
        bound.has_launched = True
        binding.running, self._running = binding.running + len(slots), self._running + len(slots)
        try:
            completions = device.context.submit_batch(next(device.queues), jobs)
        except Exception as error:
            # Some of the jobs may have started, so their memory must not serve again.
            self._binder.unbind([binding])
            self._end(submission, error)
            return
        device.launches += code.launches * len(jobs)
        if len(set(map(id, completions))) == 1:
            submission.completion = completions[0]
            self._submitted.append(submission)
        else:
            for slot, completion in zip(slots, completions, strict=True):
                part = _Submission(binding, [slot], submission.began, completion, submission.is_first)
                self._submitted.append(part)
                self._on_device.add(part)
            self._on_device.remove(submission)
        for slot, completion in zip(slots, completions, strict=False) if bound.states else ():
            for buffers in slot.states:
                buffers.last_write = completion

    # Ending.

    def _wait_for(self, submission: _Submission) -> None:
        completion, inbox = submission.completion, self.context.inbox
        assert completion is not None
        try:
            # Polling is quicker than a thread's wake-up, but is done only if no other frame or source needs the time.
            context = self.context
            is_alone = context.admission.in_flight == len(submission.slots) and context.window.sources == 1
            give_up = time.perf_counter() + submission.binding.segment.backend.poll_seconds * is_alone
            while not completion.done():
                if inbox.is_waking or time.perf_counter() >= give_up:
                    completion.add_done_callback(partial(inbox.post, self._on_done, submission))
                    return
        except Exception as error:
            self._binder.unbind([submission.binding])
            self._end(submission, error)
            return
        self._on_done(submission)

    def _on_done(self, submission: _Submission, _: object = None) -> None:
        failure = None
        try:
            assert submission.completion is not None
            submission.completion.result()
        except BaseException as error:  # A registered implementation may raise anything.
            failure = error
        self._end(submission, failure)

    def _end(self, submission: _Submission, error: BaseException | None) -> None:
        binding, slots = submission.binding, submission.slots
        backend = binding.segment.backend
        frames: list[InFlightFrame] = list(map(attrgetter("frame"), slots))
        if submission.on_end is not None:
            for frame, overflow in submission.on_end(frames if error is None else ()).items():
                self._fail([frame], overflow, backend)
        submission.slots, submission.completion, submission.on_end = [], None, None
        binding.running, self._running = binding.running - len(slots), self._running - len(slots)
        now = time.perf_counter()
        if submission.is_first:
            self.compiled_at = self._first_launch_ended = now
        self._last_call = now - max(submission.began, self._first_launch_ended)
        self._on_device.discard(submission)
        change = -len(slots) if now - submission.began > _SLOW_SECONDS else len(slots)
        binding.most_running = max(LEAST_SLOTS, min(binding.most_running + change, self.context.window.most))
        for frame, failure in slots[0].plan.unload(slots, None if error else self.context.counters):
            self._fail([frame], failure, backend)
        if error is not None:
            self._fail(frames, error, backend)
        self._memory.job_ended.notify()
        if binding.following is None or error is not None:
            self._leave(frames)
        else:
            self._next.update(dict.fromkeys(frames, binding.following))
            self._pending = sorted([*self._pending, *frames], key=attrgetter("number"))
        self._memory.launch_ready()

    def _leave(self, frames: Sequence[InFlightFrame]) -> None:
        for frame in frames:
            if (binding := self._next.pop(frame, None)) is not None:
                if binding.plan.users > 1:
                    binding.plan.users -= 1
                else:
                    self._unpin(binding.plan)
            if self._feedback is not None:
                self._feedback.end_turn(frame)
            if self._between and self._between.get(frame.origin) is frame:
                del self._between[frame.origin]
            for port, interval in self._ranges.pop(frame, {}).items() if self._ranges else ():
                if port in frame.values:
                    frame.values[port].interval = interval
        self.finish(frames)

    def _fail(self, frames: Sequence[InFlightFrame], error: BaseException, backend: Backend) -> None:
        """Fails the frames, or has them sent again after a hand-over. They leave the stage by the usual way."""
        failures, placement = self.context.failures, self.context.placement
        is_over_limit = isinstance(error, OverLimit)
        failure = wrap_error(
            self.stage.nodes[-1], FrameOverLimit(str(error)) if is_over_limit else error, DeviceError
        )
        has_broken = isinstance(failure, DeviceError) and not is_over_limit
        for frame in frames:
            if has_broken and placement.may_hand_over(self._backend) and placement.may_hand_over(backend):
                failures.pause(frame, backend, str(failure))
            else:
                failures.fail(frame, failure)
        self._is_called_again = True

    # Memory, and the end of a source, a device or the run.

    def needs(self, device: Device) -> tuple[Mapping[Hashable, int], int]:
        return self._binder.needs([plan for plan in self._plans.values() if plan.users], device)

    async def unbind(self) -> None:
        await self._binder.spill()
        self._binder.unbind(binding for plan in self._plans.values() for binding in plan.bindings)

    def forget(self, source: SourceState) -> None:
        self._binder.states.forget(source)
        if self._feedback is not None:
            self._feedback.forget(source)
        if (plan := self._latest.pop(source, None)) is not None:
            self._unpin(plan)

    def restart(self, marked: Sequence[InFlightFrame]) -> None:
        self._free_memory()
        self._plans, self._shown = {}, None
        self._backend = self.context.placement.device_of(self.stage.nodes[0])
        self.device = self._backend.name

    def release(self) -> None:
        super().release()
        self._pending, self._next, self._ranges, self._between = [], {}, {}, {}
        self._preparing, self._compiling, self._on_device = set(), set(), set()
        self._free_memory()

    def _free_memory(self) -> None:
        for plan in self._plans.values():
            self._memory.idle_plans.discard(plan)
            self._binder.unbind(plan.bindings)
        self._latest = {}
        self._binder.release()

    def report(self) -> StageReport:
        plans = {
            ", ".join(map(str, key if isinstance(key, tuple) else ())): [
                each.segment for each in plan.bindings
            ]
            for key, plan in self._plans.copy().items()
        }
        latest = [each.segment for each in self._shown.bindings] if self._shown else []
        return StageReport(self.stage, self.device, plans, latest)


def _number_type(number: Real | np.bool_, port: Port) -> type[np.generic]:
    if isinstance(number, bool | np.bool_):
        return np.int32
    if not isinstance(number, Integral):
        return np.float64
    whole = int(number)
    if -(1 << 63) <= whole < 1 << 63:
        return np.int64
    if whole.bit_length() < 1024 and float(whole) == whole:
        return np.float64
    raise GraphError(
        f"{port.node} gave a whole number of {whole.bit_length()} bits, which neither int64 nor float64 holds; "
        "round it with float(), or compute with it in n.map"
    )
