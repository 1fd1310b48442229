"""Flow control: how many frames may be in flight, and the queue in which sources wait for their turn.

Frames are dropped here, and never further in.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Sequence

from ..devices.backend import Backend, MappingAllocator
from ..graph.operations import Map
from ..graph.protocols import AnsweringSink
from ..graph.stream import Node
from ..plans.placement import fallback_of
from .executor import MAX_DEPTH
from .records import InFlightFrame, SourceQueue, SourceState

_LEAST = 4  # enough for reading, computing and the caller to overlap
_LEAST_LIVE = 2
_MOST = 32  # Threads then wake once for many frames, which matters since waking costs as much as a kernel.
_MOST_ON_GPU = 64  # Several batches are then on the device while the next one gathers.
_MANY_SOURCES, _MOST_FOR_MANY = 16, 128  # on a GPU, where each of a detector's stages then has a full batch
_SHARED_BYTES, _OWN_BYTES = 64 << 20, 256 << 20
_SLOW_ON_CPU, _SLOW_ON_GPU = 0.025, 0.2  # seconds
_LIVE_CREDIT = 3  # frames in the inbox, so that a fast source cannot flood the scheduler
_MOST_SUSPENDED = 32  # frames, unless the window is larger


class Window:
    """The number of frames that may be in flight, which is `size`.

    It is the user's `depth`, or else it follows the sources. Each live source adds only one, since every frame in
    flight adds to the age of a live result. It is smaller if frames are large or memory is limited, which gives
    the `capacity` that buffers are made for, and smaller still while frames are slow, since batches then gain
    nothing and would delay the end of the run. It never exceeds `most`, nor `ceiling` with the present sources.

    A source that loses no frames reads at most `lead_of_each` ahead of the caller, of which `share` may be waiting.
    That is all of `lead`, unless the run `is_limited` in memory and the sources must divide it.
    """

    def __init__(
        self, depth: int | None, backend: Backend, nodes: Sequence[Node], *, is_limited: bool
    ) -> None:
        self.is_limited = is_limited
        self.is_fixed, self._is_gpu = depth is not None, backend.is_gpu
        self._device_most = _MOST_ON_GPU if self._is_gpu else _MOST
        self._extra = max((_frames_in_hand(node, backend) for node in nodes), default=1) - 1
        allocator = backend.allocator()
        self._bytes = (
            _SHARED_BYTES
            if allocator.shares_memory or isinstance(allocator, MappingAllocator)
            else _OWN_BYTES
        )
        self._slow_seconds = _SLOW_ON_GPU if self._is_gpu else _SLOW_ON_CPU
        self.most = depth or min(MAX_DEPTH, (_MOST_FOR_MANY if self._is_gpu else _MOST) + self._extra)
        self._least = self._by_speed = depth or _LEAST + self._extra
        self._by_memory = self.most
        self.fit_sources(())

    def fit_sources(self, sources: Iterable[SourceState]) -> None:
        """Takes account of the number, kind and frame size of the sources that are open."""
        live = lossless = self.frame_bytes = 0
        for source in sources:
            live, lossless = live + source.queue.is_live, lossless + (not source.queue.is_live)
            self.frame_bytes = max(self.frame_bytes, source.frame_bytes)
        self.has_live_sources, self.sources = live > 0, max(1, live + lossless)
        most = _MOST_FOR_MANY if self._is_gpu and self.sources > _MANY_SOURCES else self._device_most
        wanted = min(most, max(_LEAST_LIVE, live + lossless * most))
        affordable = max(_LEAST, self._bytes * most // self._device_most // max(1, self.frame_bytes))
        self.ceiling = min(self.most, most + self._extra)
        self._by_sources = self.most if self.is_fixed else min(wanted, affordable) + self._extra
        self._update()

    def fit_memory(self, frames: int) -> None:
        """Takes account of how many frames fit within `memory_limit`."""
        self._by_memory = max(1, frames)
        self._update()

    def keep_at_least(self, frames: int) -> None:
        """Keeps room for this many frames, or one for each source, however slow they are.

        That is for frames that may be slow because many readers keep the GIL busy, which smaller batches would worsen.
        """
        if not self.is_fixed:
            self._least = max(_LEAST + self._extra, min(frames, self.sources))

    def observe(self, seconds: float, frames: int) -> None:
        """Takes account of a batch of frames that took this long from admission to results."""
        change = -frames if seconds > self._slow_seconds else frames
        self._by_speed = max(self._least, min(self.capacity, self._by_speed + change))
        self.size = min(self.capacity, self._by_speed)

    def _update(self) -> None:
        self.capacity = min(self.most, self._by_sources, self._by_memory)
        self.size = min(self.capacity, self._by_speed)
        # When a batch ends, the next must be waiting already, or its frames would enter one by one as they are read.
        on_cpu = 1 if self.is_fixed or self.is_limited else max(1, self.capacity // 2)
        self.lead = self.capacity + (self.capacity if self._is_gpu else on_cpu)
        # Where frames are cheap enough for a long lead, each source may read several for one wake-up.
        self.share = max(2, min(8, self.lead // (8 if self._is_gpu else 4)), self.lead // self.sources)
        self.lead_of_each = max(1, self.lead // self.sources) if self.is_limited else self.lead


def _frames_in_hand(node: Node, backend: Backend) -> int:
    """Returns how many frames a node on the host needs in order to be fully used."""
    if isinstance(operation := node.operation, Map):
        return operation.workers if operation.batch is None else (operation.workers + 1) * operation.batch
    fallback = fallback_of(node)
    return fallback.workers if fallback and (fallback.is_required or not backend.is_gpu) else 1


class AdmissionQueue:
    """The sources that have a frame waiting, in rotation, and the flow control of their readers.

    The scheduler takes a queue from the front of `ready`, admits one frame, and puts the queue at the back. It
    adds to `changed` each queue whose reader may now read more. `answering` has the sinks that must answer a
    client whose frame is dropped.
    """

    def __init__(self, window: Window) -> None:
        self.ready: deque[SourceQueue] = deque()
        self.changed: set[SourceQueue] = set()
        self.answering: list[AnsweringSink] = []
        self.in_flight = self.unwritten = self.dropped = 0
        self.has_retired = False  # whether any frame has gone all the way through the run
        self._suspended: Counter[SourceQueue] = Counter()
        self._window = window

    def room(self) -> int:
        """Returns how many more frames the window has room for.

        Frames that wait for a sink or for a plan are left out, so that they hold up no other source.
        """
        size, aside = self._window.size, self.unwritten
        if self._suspended:
            aside += min(max(size, _MOST_SUSPENDED), sum(queue.in_flight for queue in self._suspended))
        return size - max(0, self.in_flight - aside)

    def receive(self, frame: InFlightFrame) -> None:
        """Takes a frame from its reader."""
        queue, source = frame.queue, frame.origin
        queue.credit.received += 1
        if queue.is_live or source.is_closed:
            self.put(frame)
            return
        source.waiting += 1
        queue.waiting.append(frame)
        if not queue.is_ready:
            queue.is_ready = True
            self.ready.append(queue)

    def put(self, frame: InFlightFrame) -> None:
        """Queues a frame that has been counted as received. A live frame replaces those that are waiting."""
        queue = frame.queue
        self.changed.add(queue)
        if frame.origin.is_closed:
            self.drop(frame)
            return
        if queue.is_live:
            frame.wanted_at = frame.arrived
            while queue.waiting and _supersedes(frame, queue.waiting[0]):
                frame.wanted_at = min(frame.wanted_at, queue.waiting[0].wanted_at)
                self.drop_oldest(queue)
        frame.origin.waiting += 1
        queue.waiting.append(frame)
        self.offer(queue)

    def offer(self, queue: SourceQueue) -> None:
        """Puts a queue back in the rotation, if it has a frame."""
        if queue.waiting and not queue.is_ready:
            queue.is_ready = True
            self.ready.append(queue)

    def hold(self, queue: SourceQueue) -> None:
        """Admits no frame of the queue until `release`. A file then waits, and a live source drops frames."""
        queue.holds += 1

    def release(self, queue: SourceQueue) -> None:
        queue.holds -= 1
        self.offer(queue)

    def suspend(self, queue: SourceQueue) -> None:
        """Holds a queue until `resume`, and leaves its frames in flight out of the window meanwhile."""
        self.hold(queue)
        self._suspended[queue] += 1

    def resume(self, queue: SourceQueue) -> None:
        self._suspended -= Counter([queue])
        self.release(queue)

    def retire(self, queues: Iterable[SourceQueue]) -> None:
        """Frees the places of frames that have left the run, given the queue of each."""
        for queue in queues:
            self.has_retired = True
            self.in_flight -= 1
            queue.in_flight -= 1
            queue.credit.done += 1
            self.changed.add(queue)
            if queue.waiting and not queue.is_ready:
                self.offer(queue)

    def drop(self, frame: InFlightFrame) -> None:
        frame.source = frame.origin.name
        self.refuse(frame, "the frame was dropped, as the graph is behind")
        self.dropped += 1
        frame.origin.dropped += 1
        frame.queue.credit.done += 1
        self.changed.add(frame.queue)

    def drop_oldest(self, queue: SourceQueue) -> None:
        frame = queue.waiting.popleft()
        frame.origin.waiting -= 1
        self.drop(frame)

    def drop_all(self, queue: SourceQueue) -> None:
        while queue.waiting:
            self.drop_oldest(queue)

    def refuse(self, frame: InFlightFrame, reason: object) -> None:
        """Tells the frame's client, if it has one, that there will be no results."""
        for sink in self.answering if frame.is_owed_answer else ():
            if sink.answers(frame.metadata):
                sink.refuse(frame, reason)

    def grant_credit(self) -> None:
        """Lets the readers of the queues that have `changed` read on."""
        lead, share = self._window.lead_of_each, self._window.share
        for queue in self.changed:
            credit, waiting = queue.credit, len(queue.waiting)
            room = credit.done + max(lead, credit.least_lead) - credit.received
            if queue.is_live:
                credit.granted = credit.received + _LIVE_CREDIT
            elif credit.lookahead or (room > (lead // 4 if waiting else 0) and 2 * waiting < share):
                # Waking a thread costs more than a small frame does, so it is woken to read several.
                credit.granted = credit.received + min(room, share - waiting) + credit.lookahead
            if credit.paused.calls and credit.read < credit.granted:
                credit.paused.resume()
            if credit.changed is not None:
                credit.changed.notify()
        self.changed.clear()


def _supersedes(frame: InFlightFrame, older: InFlightFrame) -> bool:
    """Returns whether a live source's `older` frame, which is still waiting, should make way for this one.

    It should not if `sync` held it back and has only just released it, so that it has had no time to enter.
    """
    return older.held - frame.held <= (frame.arrived - older.arrived) / 2
