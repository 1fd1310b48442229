"""Compiles a network stage for the descriptions of its inputs, and for each size of batch as it is needed."""

from __future__ import annotations

import threading
from contextlib import suppress
from dataclasses import dataclass

from ...compiler.choices import Chooser
from ...compiler.memory import MemoryPlan
from ...compiler.network.program import Batch, Net
from ...compiler.network.ranges import Obstacle
from ...compiler.program import Program
from ...compiler.stages import Stage
from ...devices.backend import Backend, Function
from ...devices.tuning.tuner import Tuner
from ...graph.errors import Error
from ...graph.spec import plain_spec
from ...graph.stream import Node
from ...ir.settings import Table
from ...ir.tensor import Storage, View
from ...system.forking import fork_safe
from ..homes import Moves
from .segments import Segment, configure, plan_scratch


@dataclass(eq=False)
class BatchPlan:
    batch: Batch
    functions: list[Function]
    memory: MemoryPlan
    weights: list[Storage]
    launches: int


class NetworkPlan:
    """Compiled code and no memory, for all the runs of a graph. `edges` is a frame's way in and out.

    With an `obstacle` from the analysis of ranges, the plan is for NumPy, which computes in 64 bits.
    """

    def __init__(
        self, stage: Stage, backend: Backend, net: Net, obstacle: Obstacle | None, moves: Moves, tuner: Tuner
    ) -> None:
        self.net, home = net, backend
        moved: dict[Node, str] = {}
        while obstacle is not None and home.target.language != "numpy":
            home = moves.after(home, net.owner(obstacle.serial), obstacle.reason, moved)
        while True:
            batch = self._lower(home, 1, tuner)
            obstacles = ((batch.owners[step], home.validate(step)) for step in batch.steps)
            node, reason = next((pair for pair in obstacles if pair[1]), (None, None))
            if node is None:
                break
            home = moves.after(home, node, str(reason), moved)
        self._backend, self._lock = home, fork_safe(threading.Lock())
        self.batches = {1: self._configure(batch, tuner)}
        [single] = self.batches[1].batch.members
        program = Program(
            {port: single[port] for port in self.net.inputs},
            {port: View(single[port], spec) for port, spec in self.net.outputs.items()},
        )
        to_host = {port for port in program.outputs if home is not backend or stage.exports[port]}
        self.edges = Segment(home, stage.nodes, program, [], MemoryPlan(), to_host, moved)

    @property
    def planned_bytes(self) -> int:
        """The scratch and the outputs of one frame."""
        return sum(self.batches[1].memory.blocks) + sum(spec.nbytes for spec in self.net.outputs.values())

    def for_frames(self, frames: int, tuner: Tuner) -> BatchPlan | None:
        """None if the device cannot take so many at once."""
        with tuner.holding(self._lock):
            if frames not in self.batches:
                batch = self._lower(self._backend, frames, tuner)
                if any(map(self._backend.validate, batch.steps)):
                    return None
                self.batches[frames] = self._configure(batch, tuner)
            return self.batches[frames]

    def compile_for_any_rows(self, tuner: Tuner) -> None:
        """One box and several can need different kernels. Both are compiled now, and none in mid-stream."""
        net, backend = self.net, self._backend
        padded = {each._port for node in net.nodes for each in node.streams if each._padded}
        for rows in (1, 2) if padded and backend.target.language != "numpy" else ():
            specs = {
                port: plain_spec((rows, *spec.shape[1:]), spec.dtype) if port in padded else spec
                for port, spec in net.specs.items()
            }
            with suppress(Error):  # the frame that has so many boxes will report it
                other = Net(net.nodes, specs, list(net.outputs))
                steps = other.lower(backend.target, rows, lambda ways: ways.make(Chooser())).steps
                configure(backend, [(s, net.nodes[-1]) for s in steps if not backend.validate(s)], tuner)

    def _lower(self, backend: Backend, frames: int, tuner: Tuner) -> Batch:
        return self.net.lower(
            backend.target, frames, lambda ways: tuner.tuned(backend, ways) or ways.make(Chooser())
        )

    def _configure(self, batch: Batch, tuner: Tuner) -> BatchPlan:
        backend = self._backend
        if tuner.search(backend, batch.tunables.values()):
            batch = self._lower(backend, len(batch.members), tuner)
        steps = [(step, batch.owners.get(step, self.net.nodes[-1])) for step in batch.steps]
        functions = configure(backend, steps, tuner)
        used = dict.fromkeys(storage for function in functions for storage in function.storages)
        weights = [storage for storage in used if isinstance(storage.origin, Table)]
        supplied = {*weights, *(storage for member in batch.members for storage in member.values())}
        memory = plan_scratch(backend, functions, supplied)
        return BatchPlan(batch, functions, memory, weights, sum(each.launches for each in functions))
