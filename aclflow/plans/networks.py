"""Compiles a network for one device: first for a single frame, and then for each size of batch as it is needed."""

from __future__ import annotations

import threading
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from ..compiler.choices import Chooser
from ..compiler.network.program import Batch, Net
from ..devices.backend import Backend
from ..devices.tuning.tuner import Tuner
from ..graph.errors import Error
from ..graph.spec import plain_spec
from ..graph.stream import Node, Port
from ..ir.settings import Table
from ..ir.tensor import Storage, View
from ..system.forking import fork_safe
from .segments import Code, Segment, configure, plan_scratch


@dataclass(eq=False)
class BatchCode(Code):
    """The code of a network for `len(members)` frames. A member has a buffer for each input and output.

    `overflow_flags` is as in `Batch`, and `owners` has the node of each step.
    """

    members: list[dict[Port, Storage]]
    overflow_flags: Storage | None
    owners: list[Node]


@dataclass(eq=False)
class NetworkSegment(Segment):
    """A segment of layers. `batches` has its code for each size of batch that has been compiled."""

    net: Net
    batches: dict[int, BatchCode]
    _lock: threading.Lock = field(default_factory=lambda: fork_safe(threading.Lock()))

    @property
    def frame_bytes(self) -> int:
        """The size of the scratch memory and the outputs of one frame."""
        return sum(self.code.scratch.blocks) + sum(view.spec.nbytes for view in self.outputs.values())

    def compile_batch(self, frames: int, tuner: Tuner) -> bool:
        """Adds the code for this many frames to `batches`. Returns False if the device cannot take so many."""
        with tuner.holding(self._lock):
            if frames not in self.batches:
                batch = lower_batch(self.backend, self.net, frames, tuner)
                if any(map(self.backend.validate, batch.steps)):
                    return False
                self.batches[frames] = _compile(self.backend, self.net, batch, tuner)
            return True

    def compile_for_any_rows(self, tuner: Tuner) -> None:
        """Compiles the kernels for one box and for several, which can differ, so that none is needed in mid-stream."""
        net, backend = self.net, self.backend
        padded = {each._port for node in net.nodes for each in node.streams if each._padded}
        for rows in (1, 2) if padded and backend.target.language != "numpy" else ():
            specs = {
                port: plain_spec((rows, *spec.shape[1:]), spec.dtype) if port in padded else spec
                for port, spec in net.specs.items()
            }
            with suppress(Error):  # The frame that has so many boxes will report it.
                other = Net(net.nodes, specs, list(net.outputs))
                steps = other.lower(backend.target, rows, lambda ways: ways.make(Chooser())).steps
                configure(backend, [(s, net.nodes[-1]) for s in steps if not backend.validate(s)], tuner)


def lower_batch(backend: Backend, net: Net, frames: int, tuner: Tuner) -> Batch:
    """Returns the steps with which `backend` would run `net` on this many frames."""
    return net.lower(backend.target, frames, lambda ways: tuner.tuned(backend, ways) or ways.make(Chooser()))


def compile_network(
    backend: Backend,
    net: Net,
    single: Batch,
    to_host: Collection[Port],
    moved: Mapping[Node, str],
    tuner: Tuner,
) -> NetworkSegment:
    """Tunes and compiles `single`, the steps for one frame, all of which `backend` can run."""
    code = _compile(backend, net, single, tuner)
    [buffers] = code.members
    inputs = {port: buffers[port] for port in net.inputs}
    outputs = {port: View(buffers[port], spec) for port, spec in net.outputs.items()}
    return NetworkSegment(backend, net.nodes, inputs, outputs, code, to_host, moved, net, {1: code})


def _compile(backend: Backend, net: Net, batch: Batch, tuner: Tuner) -> BatchCode:
    if tuner.search(backend, batch.tunables.values()):
        batch = lower_batch(backend, net, len(batch.members), tuner)
    owners = [batch.owners.get(step, net.nodes[-1]) for step in batch.steps]
    functions = configure(backend, zip(batch.steps, owners, strict=True), tuner)
    supplied = {
        each for function in functions for each in function.storages if isinstance(each.origin, Table)
    }
    supplied.update(storage for member in batch.members for storage in member.values())
    supplied.update(filter(None, [batch.overflow_flags]))
    names = [step.name for step in batch.steps]
    notes = [batch.tunables[step].note if step in batch.tunables else "" for step in batch.steps]
    scratch = plan_scratch(backend, functions, supplied)
    return BatchCode(functions, names, notes, scratch, batch.members, batch.overflow_flags, owners)
