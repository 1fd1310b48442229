"""The whole fleet as the page's `Subject`. Nothing here waits for an actor."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..graph.params import Param
from ..observe.page.controls import Controls
from ..observe.page.observed import Control, Picture
from .ledger import Ledger
from .records import Post

if TYPE_CHECKING:
    from .running import ClusterRun


class Showing:
    def __init__(self, run: ClusterRun, ledger: Ledger) -> None:
        self.stats, self.plan, self._run, self._ledger = run.stats, run.plan, run, ledger
        self._controls = Controls(ledger.params)

    def param(self, name: str) -> Param:
        return self._controls.param(name)

    def controls(self, source: str | None) -> list[Control]:
        return self._controls.of(self._ledger.parameters.snapshot(source or ""))

    def adjust(self, values: Mapping[str, Any], source: str | None) -> None:
        self._run.set({self.param(name): value for name, value in values.items()}, source)

    def pictures(self, seen: Mapping[str, int | None], width: int) -> dict[str, Picture]:
        """Gives what has arrived since the last call, and asks the actors for the next."""
        found: dict[str, Picture] = {}
        asked: dict[Post, dict[str, int | None]] = {}
        with self._ledger.lock:
            for name, serial in seen.items():
                if (camera := self._ledger.cameras.get(name)) is None:
                    continue
                if camera.picture and camera.picture.serial != serial:
                    found[name] = camera.picture
                if camera.post:
                    asked.setdefault(camera.post, {})[name] = camera.picture and camera.picture.serial
            for post, serials in asked.items():
                post.wanted = {**(post.wanted[0] if post.wanted else {}), **serials}, width
        return found
