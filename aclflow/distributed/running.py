"""A run on a cluster, as its caller sees it: the front ends of `Run`, over a ledger."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Awaitable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

from ..graph.errors import Error, GraphError, brief
from ..graph.joins import SourceNames, source_of
from ..graph.operations import Write
from ..graph.params import Param
from ..graph.stream import Stream
from ..observe.page.page import Page
from ..observe.page.settings import Preview
from ..observe.plan import Plan
from ..observe.stats import Stats
from ..runtime.frame import Frame
from ..runtime.run import _Done
from ..system.waking import checkpoint, completed
from .block import ClusterBlock
from .connecting import check_address
from .job import Job
from .ledger import Ledger
from .shipping import own_modules, pack
from .showing import Showing
from .sources import Given, checked

if TYPE_CHECKING:
    from .staff import Staff

TIMEOUT = 5.0


class ClusterRun(ClusterBlock):
    """What `cluster.run` gives. Enter it with `with` or `async with`; leaving the block ends its actors."""

    def __init__(
        self, job: Job, sources: Mapping[str, Stream], address: str, timeout: float, preview: Preview | None
    ) -> None:
        check_address(address)
        if not isinstance(timeout, int | float) or not 0.5 <= timeout < math.inf:
            raise GraphError(f"timeout={brief(timeout)} is not valid; use 0.5 seconds or more")
        if preview and preview.picture is not None:
            raise GraphError("on a cluster the page shows the pipeline's `video`; leave picture= out")
        blueprint, _ = job.build()
        self._modules = own_modules([job.pipeline, job.sinks, *job.arguments.values()])
        self._job, ledger = pack("the pipeline", job, self._modules), Ledger(blueprint.params)
        sinks = any(isinstance(node.operation, Write) for node in blueprint.nodes)

        def hire() -> Staff:
            from .staff import Staff

            return Staff(ledger, self._job, job.options.device, address, timeout, sinks)

        super().__init__(ledger, hire, Page(preview) if preview else None, Showing(self, ledger))
        self._names = SourceNames()
        for name, source in sources.items():
            self._add(name, source)

    def stop(self) -> None:
        """End the run from any thread or a signal handler. The loop over it then ends with no error."""
        self._stopped_early = True
        if self._started is not None:
            self._stop()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Frame:
        staff, ledger = self._staff, self._ledger
        if self._loop is threading.current_thread():
            raise GraphError("a plain `for` would block the event loop; after `async with`, use `async for`")
        while (frame := ledger.take()) is None:
            if ledger.sealed:
                self._stop()
                staff.finished.result()
                self._raise_failure()
                raise StopIteration
            ledger.bell.block_until(ledger.has_news)
        return frame

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Frame:
        staff, ledger = self._staff, self._ledger
        await checkpoint()
        while (frame := ledger.take()) is None:
            if ledger.sealed:
                self._stop()
                await completed(staff.finished)
                self._raise_failure()
                raise StopAsyncIteration
            await ledger.bell.until(ledger.has_news)
        return frame

    def wait(self) -> Any:
        """Run to the end of the sources, throwing results away. After `async with`, await it."""
        if self._loop is not None:
            return self._wait()
        for _ in self:
            pass
        return None

    async def _wait(self) -> None:
        async for _ in self:
            pass

    def set(self, values: Mapping[Param | str, Any], source: str | None = None) -> None:
        """Change params together, for the run or for one source. One that the pipeline makes goes by its name."""
        params = {self._showing.param(key) if isinstance(key, str) else key: v for key, v in values.items()}
        with self._ledger.lock:
            if source is not None:
                self._ledger.find(source := self._names.find(source))
            self._ledger.parameters.set(params, source)

    def _add(self, name: str, source: Given) -> None:
        stream = checked(name, source)
        name, modules = self._names.add(name, self._ledger.cameras), self._modules
        if stream._origin.name == "frames":
            modules = [*modules, *own_modules(stream._origin.options.values())]
        self._ledger.add(
            name, pack(f"the source {brief(name)}", stream, modules), live=source_of(stream._origin).live
        )

    def add_source(self, name: str, source: Given) -> Awaitable[None]:
        """Give one more source to the actor that has the fewest. Awaiting it is optional."""
        try:
            self._add(name, source)
        except Error as error:
            raise error._at("add_source") from error.__cause__
        return _Done()

    def remove_source(self, name: str) -> Awaitable[None]:
        """Stop a source, and forget it. Results that have reached this process still arrive."""
        self._ledger.remove(name := self._names.find(name))
        self._names.remove(name)
        return _Done()

    def placement(self) -> dict[str, str | None]:
        """Each running source's actor, as named in `stats().devices`, or None while there is no actor."""
        with self._ledger.lock:
            running = [each for each in self._ledger.cameras.values() if not each.ended]
            return {each.name: each.post.name if each.post else None for each in running}

    def stats(self) -> Stats:
        """`frames` is exact. What comes from the actors is about a quarter of a second old."""
        ledger, _ = self._ledger, self._staff
        with ledger.lock:
            actors = {post.name: post.stats for post in ledger.posts if post.stats}
            sources = {name: camera.stats() for name, camera in ledger.cameras.items()}
            elapsed = (self._ended or time.perf_counter()) - self._began
            return ledger.totals.stats(actors, ledger.frames, elapsed, sources)

    def _planned(self) -> tuple[Plan, str]:
        if self._ledger.plan is None:
            raise GraphError("no actor has started; ask for the plan once the run has been entered")
        return self._ledger.plan

    def plan(self) -> Plan:
        """That of one actor, with the sources of all."""
        return replace(self._planned()[0], sources=tuple(self.placement()))

    def explain(self) -> str:
        """One actor's plan, as text."""
        return self._planned()[1]

    @property
    def preview_url(self) -> str | None:
        """The address of the live page, once a run with `preview=` has been entered."""
        return self._page.url if self._page else None
