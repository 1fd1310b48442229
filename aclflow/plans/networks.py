"""Compiles a network for one device: first for a single frame, and then for each size of batch as it is needed."""

from __future__ import annotations

import threading
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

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
from .segments import Code, Segment, configure, first_refusal, plan_scratch, precompile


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
    _unfinished: dict[int, Batch] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=lambda: fork_safe(threading.Lock()))

    @property
    def frame_bytes(self) -> int:
        """The size of the scratch memory and the outputs of one frame."""
        return sum(self.code.scratch.blocks) + sum(view.spec.nbytes for view in self.outputs.values())

    def compile_batch(self, frames: int, tuner: Tuner) -> bool:
        """Adds the code for this many frames to `batches`. Returns False if the device cannot take so many.

        If the run ends first, a later one goes on from there, so that a series of short runs gets batches too.
        """
        backend, net = self.backend, self.net
        with tuner.holding(self._lock):
            if frames not in self.batches:
                if frames in self._unfinished:
                    precompile(backend, self._unfinished[frames].steps, tuner)
                else:
                    self._unfinished[frames] = start_batch(backend, net, frames, tuner)
                batch = with_valid_tuning(backend, net, self._unfinished[frames], tuner)
                if first_refusal(backend, batch.steps, tuner) is None:
                    self.batches[frames] = _compile(backend, net, batch, tuner)
                del self._unfinished[frames]
            return frames in self.batches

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
                precompile(backend, steps, tuner)
                configure(backend, ((s, net.nodes[-1]) for s in steps if not backend.validate(s)), tuner)


def start_batch(backend: Backend, net: Net, frames: int, tuner: Tuner) -> Batch:
    """Returns the steps of `net` for this many frames, and has `backend` start to compile them.

    Tuned steps are not validated yet, since that would compile them one by one. `with_valid_tuning` must follow.
    """
    batch = _lower(backend, net, frames, tuner, validates=False)
    precompile(backend, batch.steps, tuner)
    return batch


def with_valid_tuning(backend: Backend, net: Net, batch: Batch, tuner: Tuner) -> Batch:
    """Returns `batch`, with the default in place of each tuned step that `backend` cannot run."""
    if first_refusal(backend, [step for step, ways in batch.tunables.items() if ways.note], tuner) is None:
        return batch
    return _lower(backend, net, len(batch.members), tuner, validates=True)


def _lower(backend: Backend, net: Net, frames: int, tuner: Tuner, *, validates: bool) -> Batch:
    tuned = partial(tuner.tuned, backend, validates=validates)
    return net.lower(backend.target, frames, lambda ways: tuned(ways) or ways.make(Chooser()))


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
        batch = _lower(backend, net, len(batch.members), tuner, validates=True)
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
