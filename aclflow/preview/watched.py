"""A run that can be shown on the page, and one that serves the page too."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

from ..graph.stream import Stream
from ..observe.page.controls import Controls
from ..observe.page.page import Page
from ..observe.page.settings import Preview
from ..observe.page.subject import Control, Picture
from ..observe.plan import Plan
from ..observe.stats import Stats
from ..runtime.blueprint import Blueprint
from ..runtime.options import Options
from ..runtime.run import Run
from .tap import OWN_STAGES, Tap


class WatchedRun(Run):
    """A `Subject`. The tap's stages are not the user's, so its statistics and plan leave them out."""

    _warns_if_unused = False  # its page may have kept it from starting

    def __init__(self, blueprint: Blueprint, options: Options, picture: Stream | None = None) -> None:
        self._tap = Tap(blueprint, picture)
        super().__init__(self._tap.blueprint, options)
        self._controls = Controls(self._blueprint.params)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            super().__exit__(kind)
        finally:
            self._tap.clear()

    def stats(self) -> Stats:
        stats = super().stats()
        return replace(stats, stages={name: s for name, s in stats.stages.items() if name not in OWN_STAGES})

    def plan(self) -> Plan:
        plan = super().plan()
        stages = tuple(stage for stage in plan.stages if stage.name not in OWN_STAGES)
        return replace(plan, stages=stages, edges=tuple(e for e in plan.edges if not {*e} & {*OWN_STAGES}))

    def controls(self, source: str | None) -> list[Control]:
        return self._controls.of(self._parameters.snapshot(source or ""))

    def adjust(self, values: Mapping[str, Any], source: str | None) -> None:
        self.set({self._controls.param(name): value for name, value in values.items()}, source)

    def pictures(self, seen: Mapping[str, int | None], width: int) -> dict[str, Picture]:
        sources = self.stats().sources
        self._tap.retain(sources)
        return self._tap.pictures({name: seen[name] for name in seen if name in sources}, width)


class ServedRun(WatchedRun):
    """The port is taken before anything else starts, and requests wait in its backlog until the run has."""

    def __init__(self, blueprint: Blueprint, options: Options, preview: Preview) -> None:
        super().__init__(blueprint, options, preview.picture)
        self._page = Page(preview)

    @property
    def preview_url(self) -> str | None:
        return self._page.url

    def __enter__(self) -> Self:
        with self._page.opening(self):
            return super().__enter__()

    async def __aenter__(self) -> Self:
        with self._page.opening(self):
            return await super().__aenter__()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            self._page.close()
        finally:
            super().__exit__(kind)
