"""Entering and leaving a run on a cluster."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Self

from ..graph.errors import GraphError
from ..observe.page.page import Page
from ..system.waking import completed, shielded
from .ledger import Ledger
from .showing import Showing

if TYPE_CHECKING:
    from .staff import Staff


class ClusterBlock:
    """However it is left, its actors end and one error is raised."""

    def __init__(
        self, ledger: Ledger, hire: Callable[[], Staff], page: Page | None, showing: Showing
    ) -> None:
        self._ledger, self._hire, self._page, self._showing = ledger, hire, page, showing
        self._started: Staff | None = None
        self._loop: threading.Thread | None = None
        self._began = self._ended = 0.0
        self._reported = self._stopped_early = False

    @property
    def _staff(self) -> Staff:
        if self._started is None:
            raise GraphError("the run has not started; use `with cluster.run(...) as run:` or `async with`")
        return self._started

    def _opening(self) -> AbstractContextManager[None]:
        if self._started is not None:
            raise GraphError("a run can be entered once; call cluster.run() again for another")
        return self._page.opening(self._showing) if self._page else nullcontext()

    def _start(self) -> Staff:
        self._started = self._hire()
        if self._stopped_early:
            self._stop()
        return self._started

    def _begin(self) -> Self:
        if not self._ledger.posts and self._ledger.error:
            raise self._ledger.error
        self._began = time.perf_counter()
        return self

    def _stop(self) -> Staff:
        self._ended = self._ended or time.perf_counter()
        self._ledger.sealed = True
        self._ledger.bell.notify()
        self._staff.stop()
        return self._staff

    def __enter__(self) -> Self:
        with self._opening():
            staff = self._start()
            try:
                staff.started.result()
                return self._begin()
            except BaseException:
                self._stop().finished.result()
                raise

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        staff = self._stop()
        if self._page:
            self._page.close()
        staff.finished.result()
        self._ledger.ready.clear()
        if kind is None and not self._reported and (error := self._ledger.closing_error):
            raise error

    async def __aenter__(self) -> Self:
        with self._opening():
            self._loop, staff = threading.current_thread(), self._start()
            try:
                await completed(staff.started)
                return self._begin()
            except BaseException:
                await self._stopped()
                raise

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            await self._stopped()
        finally:
            self.__exit__(kind)

    async def _stopped(self) -> None:
        with shielded():
            await completed(self._stop().finished)

    def _raise_failure(self) -> None:
        failure = None if self._stopped_early else self._ledger.failure()
        if not self._reported and (error := failure or self._ledger.closing_error):
            self._reported = True
            raise error
