"""The queue in which sources wait for their turn. Frames are dropped here, and never further in."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable

from ..graph.protocols import AnsweringSink
from .records import InFlightFrame, SourceQueue
from .window import Window

_LIVE_CREDIT = 3  # frames in the inbox, so that a fast source cannot flood the scheduler
_MOST_SUSPENDED = 32  # frames, unless the window is larger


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
        while queue.is_live and queue.waiting and _supersedes(frame, queue.waiting[0]):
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
            room = credit.done + lead - credit.received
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
