"""Makes the plans of one device stage."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from ..compiler import registry
from ..compiler.network.program import Net
from ..compiler.network.ranges import Obstacle
from ..compiler.stages import Stage, planned_inputs
from ..graph.spec import Spec
from .cache import PlanCache
from .lookahead import Lookahead
from .placement import Placement
from .segments import Segment


class Planner:
    """Compiles a stage for the descriptions of its inputs, or finds the result in the graph's cache.

    `specs` are in the order of `inputs`. Its methods can take seconds, so a run calls them on its compiler thread.
    """

    def __init__(self, stage: Stage, placement: Placement, cache: PlanCache, lookahead: Lookahead) -> None:
        self.inputs = planned_inputs(stage)
        self._stage, self._placement, self._cache, self._lookahead = stage, placement, cache, lookahead
        self._has_planned = False

    def _key(self, specs: Sequence[Spec], *facts: object) -> tuple[object, ...]:
        backend, placement = self._placement.device_of(self._stage.nodes[0]), self._placement
        return (
            self._stage,
            backend,
            backend.affinity,
            tuple(specs),
            placement.strict,
            placement.failed,
            *facts,
        )

    def pixels(self, specs: Sequence[Spec]) -> list[Segment]:
        """Returns the segments of a stage of vision nodes."""
        stage, placement, tuner = self._stage, self._placement, self._placement.tuner
        described = dict(zip(self.inputs, specs, strict=True))
        kind = placement.device_of(stage.nodes[0]).kind
        key = self._key(specs, *(registry.candidates(node.name, kind) for node in stage.nodes))
        self._lookahead.start(stage, specs)
        make = partial(placement.place_pixels, stage, described, self._lookahead.take(stage, described))
        segments = self._cache.get(key, make, tuner)
        if not placement.is_movable(stage):
            return segments
        return self._cache.get(
            (key, "cheapest"), partial(placement.cheapest, stage, described, segments), tuner
        )

    def net(self, specs: Sequence[Spec]) -> Net:
        """Returns the layers of a network stage, which say whether a frame needs 64 bits."""
        self._lookahead.start(self._stage, specs)
        return self._lookahead.net(self._stage, specs)

    def network(self, specs: Sequence[Spec], net: Net, obstacle: Obstacle | None) -> list[Segment]:
        """Returns the one segment of a network stage. `obstacle` is the reason why it needs 64 bits, if it does."""
        placement, lowered = self._placement, self._lookahead.take(self._stage, net)

        def make() -> list[Segment]:
            segment = placement.place_network(self._stage, net, obstacle, lowered)
            if not self._has_planned:
                segment.compile_for_any_rows(placement.tuner)
            return [segment]

        [segment] = self._cache.get(self._key(specs, net, obstacle), make, placement.tuner)
        self._has_planned = True
        for node, reason in segment.moved.items():
            placement.warn_of_move(node, segment.backend.name, reason)
        return [segment]
