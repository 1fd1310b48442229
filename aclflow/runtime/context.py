"""The services that a run gives to its readers and stages."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import trio

from ..graph.protocols import RecordingSink
from ..observe.trace import Trace
from ..plans.checked_graph import CheckedGraph
from ..plans.lookahead import Lookahead
from ..plans.placement import Placement
from ..system.caller_loop import CallerLoop
from ..system.workers import Workers
from .admission import AdmissionQueue, Window
from .failures import Failures
from .frame_pools import FramePools
from .host_pools import HostPools
from .inbox import Inbox
from .memory import Memory
from .records import Counters


@dataclass(frozen=True)
class RunContext:
    """The parts of one run that its readers and stages share.

    `compiler` is the thread that makes the plans for which frames wait, and `background_compiler` the one that makes
    better ones. `nursery` holds the tasks on the scheduler's thread.
    `is_cut_short` says whether the run has failed or been stopped, as opposed to ending by itself.
    """

    graph: CheckedGraph
    placement: Placement
    lookahead: Lookahead
    inbox: Inbox
    window: Window
    admission: AdmissionQueue
    failures: Failures
    memory: Memory
    pools: HostPools
    frames: FramePools
    counters: Counters
    caller: CallerLoop
    compiler: Workers
    background_compiler: Workers
    nursery: trio.Nursery
    trace: Trace | None
    is_cut_short: Callable[[], bool]
    recorders: list[RecordingSink] = field(default_factory=list)

    def call_later(self, seconds: float, function: Callable[[], object]) -> None:
        """Calls a function on the scheduler's thread after a delay. It must be called on that thread."""

        async def wait_and_call() -> None:
            await trio.sleep(max(0.0, seconds))
            function()

        self.nursery.start_soon(wait_and_call)
