"""Reads an async iterable, which runs on the caller's loop, from a source's thread."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterable, Iterator
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from ...graph.errors import SourceError
from ...graph.protocols import ReadContext
from ...system.waking import completed
from ..caller import CallerLoop


def iterate(items: AsyncIterable[Any], caller: CallerLoop, context: ReadContext) -> Iterator[Any]:
    """One task does all the iterating, as generators that hold cancel scopes require."""
    offers: SimpleQueue[tuple[Any, Future[None]] | None] = SimpleQueue()

    async def pump() -> None:
        iterator = aiter(items)
        try:
            async for item in iterator:
                offers.put((item, taken := Future[None]()))
                await completed(taken)
        finally:
            # It is still running if the collector is closing a task whose loop has gone.
            if inspect.isasyncgen(iterator) and not iterator.ag_running:
                await iterator.aclose()

    task = caller.spawn(pump())
    task.add_done_callback(lambda _: offers.put(None))
    context.on_stop(lambda: caller.abandon(task))
    try:
        while (offer := offers.get()) is not None:
            yield offer[0]
            offer[1].set_result(None)
    except GeneratorExit:
        if not context.stopping:
            caller.abandon(task)
        raise
    if not task.cancelled():
        task.result()
    elif not caller.cancelled:
        raise SourceError("its async iterable was cancelled before it ended")
