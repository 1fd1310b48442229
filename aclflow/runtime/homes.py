"""The device on which each node of a run belongs, and where it goes if that device cannot run it or fails."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import NamedTuple

from ..devices import catalog
from ..devices.backend import Backend
from ..graph.errors import DeviceError, Error, printable
from ..graph.stream import Node
from .options import Options

_log = logging.getLogger("aclflow")


class Moves(NamedTuple):
    """Where a plan may put a node that its device cannot run: nowhere if `strict`, and on none that has `failed`."""

    strict: bool
    failed: frozenset[str]

    def after(self, home: Backend, node: Node, reason: str, moved: dict[Node, str]) -> Backend:
        """The device to try after `home`, which cannot run `node`. `moved` keeps the node's first reason."""
        moved.setdefault(node, f"{home.name} cannot run it: {reason}")
        if self.strict or (following := catalog.next_after(home, self.failed)) is None:
            advice = ". Drop strict=True to let it move to another device" if self.strict else ""
            raise DeviceError(moved[node] + advice)._at(node)
        return following


class Homes:
    """Making it opens the devices. `handovers` has a sentence for each that has been left."""

    def __init__(self, nodes: Iterable[Node], options: Options) -> None:
        self.moves = Moves(options.strict, frozenset())
        self.failing: dict[Backend, str] = {}  # those that are about to be left, and why
        self.handovers: list[str] = []
        self._default = options.device
        self._backends = {options.device: catalog.resolve(options.device)}
        for node in nodes:
            if node.device and node.device not in self._backends:
                try:
                    self._backends[node.device] = catalog.resolve(node.device)
                except Error as error:
                    raise error._at(node) from None

    def of(self, node: Node | None) -> Backend:
        """With None, the run's own."""
        return self._backends[(node and node.device) or self._default]

    @property
    def auto(self) -> Backend:
        return self._backends["auto"]

    def may_leave(self, backend: Backend) -> bool:
        """Not if the run or any node names it. NumPy is the last."""
        named = (each for name, each in self._backends.items() if name != "auto")
        return not self.moves.strict and backend.name != "cpu" and backend not in named

    def leave_failing(self) -> None:
        """It opens the next device, so call it on the builder."""
        self.moves = self.moves._replace(failed=self.moves.failed | {each.name for each in self.failing})
        following = self._backends["auto"] = catalog.resolve("auto", self.moves.failed)
        for backend, reason in self.failing.items():
            self.handovers.append(f"{backend.name} failed and handed over to {following.name}: {reason}")
            _log.warning("%s", printable(self.handovers[-1]))
        self.failing.clear()
