"""Starts compiling the later stages of a run while its first frame is still at an earlier one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from ..compiler.network.program import Batch, Net, initial_specs
from ..compiler.program import Program
from ..compiler.stages import Stage, imports, planned_inputs
from ..graph.operations import Control
from ..graph.spec import Spec
from ..graph.stream import Port
from ..ir.operations import Network
from .cache import PlanCache
from .networks import start_batch
from .placement import Placement
from .segments import start_pixels


class Lookahead:
    """Lowers stages before a frame reaches them, so that a device can compile the programs of all of them at once.

    Lowering a stage gives the descriptions of its results, from which the next can be lowered. A stage is left out if
    it reads what only a frame can describe, or if it is behind a gate that the frame has not passed. Each stage is
    lowered ahead only once for a graph. Only a run's compiler thread may call it.
    """

    def __init__(self, stages: Sequence[Stage], placement: Placement, cache: PlanCache) -> None:
        self._stages, self._placement, self._cache = list(stages), placement, cache
        self._lowered: dict[Stage, tuple[object, Program | Batch]] = {}

    def start(self, first: Stage, specs: Sequence[Spec]) -> None:
        """Lowers the stage that a frame has reached with these inputs, and the stages that follow from it."""
        if self._placement.tuner.searches or first in self._cache.begun:
            return
        known = dict(zip(planned_inputs(first), specs, strict=True))
        for stage in self._stages[self._stages.index(first) :]:
            self._placement.tuner.check()
            is_ready = stage not in self._cache.begun and set(stage.nodes[0].gates) <= set(
                first.nodes[0].gates
            )
            if is_ready and all(port in known for port in imports(stage.nodes)):
                self._cache.begun.add(stage)
                with suppress(Exception):  # The frame that reaches the stage will report it.
                    inputs = {port: known[port] for port in imports(stage.nodes)}
                    for port, spec in initial_specs(stage.nodes).items() if stage.device else ():
                        inputs[port] = known.get(port, spec)
                    known |= self._lower(stage, inputs)

    def net(self, stage: Stage, specs: Sequence[Spec]) -> Net:
        """Returns the layers of a network stage, from the graph's cache if they are there."""
        described = dict(zip(planned_inputs(stage), specs, strict=True))
        make = partial(Net, stage.nodes, described, list(stage.exports))
        return self._cache.get((stage, tuple(specs)), make, self._placement.tuner)

    def take(self, stage: Stage, basis: Net | Mapping[Port, Spec]) -> Any:
        """Returns the stage's `Batch` or `Program`, if it was lowered from this network or these inputs, or None."""
        facts, lowered = self._lowered.pop(stage, (None, None))
        return lowered if facts == (self._placement.device_of(stage.nodes[0]), basis) else None

    def _lower(self, stage: Stage, specs: Mapping[Port, Spec]) -> Mapping[Port, Spec]:
        """Lowers a stage and starts its compiles. Returns the descriptions of its results, as far as they are known."""
        node, tuner = stage.nodes[0], self._placement.tuner
        if stage.device is None:
            passes_on = isinstance(node.operation, Control) and node.operation.chooses and len(specs) == 1
            return {Port(node): spec for spec in specs.values() if passes_on}
        backend = self._placement.device_of(node)
        if not isinstance(node.operation, Network):
            with tuner.holding(self._cache.lock):
                program = start_pixels(backend, stage, specs, tuner)
            self._lowered[stage] = (backend, specs), program
            return {port: view.spec for port, view in program.outputs.items()}
        net = self.net(stage, list(specs.values()))
        if net.ranges.for_any_input.obstacle is None:  # Otherwise the frame's values decide where it runs.
            with tuner.holding(self._cache.lock):
                self._lowered[stage] = (backend, net), start_batch(backend, net, 1, tuner)
        return net.outputs
