"""Decides which device runs each node.

A node starts on the device that it or its run names. It leaves that device for one of four reasons: the
device cannot run it, another library runs a whole network, another device is measured to be cheaper, or the
device has failed.
"""

from __future__ import annotations

import itertools
import json
import logging
import timeit
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from numbers import Number
from weakref import WeakKeyDictionary

import numpy as np

from ..compiler import registry
from ..compiler.network.program import Batch, Net
from ..compiler.network.ranges import Obstacle
from ..compiler.program import Program
from ..compiler.stages import Stage, imports
from ..devices import catalog
from ..devices.backend import Backend
from ..devices.caches import read_cached, write_cached
from ..devices.stopwatch import Stopwatch
from ..devices.tuning.tuner import Tuner
from ..graph.errors import DeviceError, Error, printable, wrapping_errors
from ..graph.spec import Spec
from ..graph.stream import Node, Port
from ..ir.operations import Fallback, Network
from ..ir.settings import is_wide_number
from .networks import NetworkSegment, compile_network, start_batch, with_valid_tuning
from .segments import PixelSegment, Segment, compile_pixels, first_refusal, lower_for, start_pixels

_SMALL_BYTES = 1 << 18  # Beyond this, NumPy's passes over memory cost more than any launch.
_RUNTIME_SECONDS = 50e-6  # about what a frame costs the runtime on any device
_CLEAR_GAIN = 0.9

_log = logging.getLogger("aclflow")
_warned: WeakKeyDictionary[Node, set[str]] = WeakKeyDictionary()  # the named devices that each node has left


def fallback_of(node: Node) -> Fallback | None:
    """Returns the other library that can run the node, if there is one."""
    return node.operation.fallback if isinstance(node.operation, Network) else None


class Placement:
    """The devices of one run's nodes. Making it opens them.

    With `strict`, no node may leave its device. With `measures`, a stage under `auto` may move to a cheaper
    device. `failed` has the names of the devices that have failed, and `handovers` a sentence about each.
    """

    def __init__(
        self, nodes: Iterable[Node], device: str, tuner: Tuner, *, strict: bool, measures: bool
    ) -> None:
        self.tuner, self.strict = tuner, strict
        self.failed: frozenset[str] = frozenset()
        self.handovers: list[str] = []
        self._default, self._measures = device, measures
        self._backends = {device: catalog.resolve(device)}
        for node in nodes:
            if node.device and node.device not in self._backends:
                try:
                    self._backends[node.device] = catalog.resolve(node.device)
                except Error as error:
                    raise error._at(node) from None

    def device_of(self, node: Node | None) -> Backend:
        """Returns the device on which the node starts, or with None the run's own."""
        return self._backends[(node and node.device) or self._default]

    # A device that fails.

    def may_hand_over(self, backend: Backend) -> bool:
        """Returns whether the run may go on without this device. It may not if the run or any node names it."""
        named = (each for name, each in self._backends.items() if name != "auto")
        return not self.strict and backend.name != "cpu" and backend not in named

    def hand_over(self, failures: Mapping[Backend, str]) -> Backend:
        """Opens and returns the device that takes over from those that have failed for the given reasons."""
        self.failed |= {each.name for each in failures}
        following = self._backends["auto"] = catalog.resolve("auto", self.failed)
        for backend, reason in failures.items():
            self.handovers.append(f"{backend.name} failed and handed over to {following.name}: {reason}")
            _log.warning("%s", printable(self.handovers[-1]))
        return following

    # A network that another library runs.

    def reason_to_fall_back(self, node: Node, threads: int) -> str | None:
        """Returns why another library is to run the node, on at most `threads`, or None if its device is to."""
        if (fallback := fallback_of(node)) is None:
            return None
        if fallback.is_required:
            with wrapping_errors(node, DeviceError):
                fallback.start(min(fallback.workers, threads))
            return "providers= asks for it"
        backend = self.device_of(node)
        if fallback.missing:
            reason = f"aclflow lacks {'; '.join(fallback.missing)}"
            if self.strict:
                raise DeviceError(f"{reason}. Drop strict=True to run it on {fallback.name}")._at(node)
        elif (node.device or self._default) == "auto" and not backend.is_gpu:
            reason = "there is no GPU"
        else:
            return None
        try:
            fallback.start(min(fallback.workers, threads))
        except DeviceError as error:
            if fallback.missing:
                raise DeviceError(f"{reason}, and {error}")._at(node) from error.__cause__
            _log.info("%s stays on %s, as %s", node, backend.name, error)
            return None
        self.warn_of_move(node, fallback.name, reason)
        return reason

    def warn_of_move(self, node: Node, destination: str, reason: str) -> None:
        """Logs that a network's node runs on `destination`, if the user named another device for it.

        It logs once for each node and named device, however many runs, calls of `apply` and input sizes follow.
        """
        named = node.device or self._default
        if named != "auto" and named not in (known := _warned.setdefault(node, set())):
            known.add(named)
            _log.warning("%s", printable(f"{node} runs on {destination} and not on {named}, as {reason}"))

    # A node that its device cannot run.

    def _next_device(self, backend: Backend, node: Node, reason: str, moved: dict[Node, str]) -> Backend:
        """Returns the device to try after `backend`, which cannot run `node`. `moved` keeps the first reason."""
        moved.setdefault(node, f"{backend.name} cannot run it: {reason}")
        if self.strict or (following := catalog.next_after(backend, self.failed)) is None:
            advice = ". Drop strict=True to let it move to another device" if self.strict else ""
            raise DeviceError(moved[node] + advice)._at(node)
        return following

    def place_network(
        self, stage: Stage, net: Net, obstacle: Obstacle | None, lowered: Batch | None
    ) -> NetworkSegment:
        """Compiles a network for the first device that can run all of it. With an `obstacle`, that is NumPy.

        `lowered` has its steps for the stage's own device, if they have been made already.
        """
        first = backend = self.device_of(stage.nodes[0])
        moved: dict[Node, str] = {}
        while obstacle is not None and backend.target.language != "numpy":
            backend = self._next_device(backend, net.owner(obstacle.serial), obstacle.reason, moved)
        while True:
            single = (backend is first and lowered) or start_batch(backend, net, 1, self.tuner)
            single = with_valid_tuning(backend, net, single, self.tuner)
            if (refusal := first_refusal(backend, single.steps, self.tuner)) is None:
                break
            step, reason = refusal
            backend = self._next_device(backend, single.owners[step], reason, moved)
        to_host = {port for port in net.outputs if backend is not first or stage.exports[port]}
        return compile_network(backend, net, single, to_host, moved, self.tuner)

    def place_pixels(
        self, stage: Stage, specs: Mapping[Port, Spec], lowered: Program | None
    ) -> list[Segment]:
        """Compiles a stage of vision nodes, each for the first device that can run it.

        `lowered` has the steps of the whole stage for its own device, if they have been made already.
        """
        first = self.device_of(stage.nodes[0])
        if (whole := self._whole(stage, first, specs, lowered)) is not None:
            return [whole]
        specs = dict(specs)  # It gains the values within the stage.
        moved: dict[Node, str] = {}
        devices = {node: self._place_node(stage, node, specs, moved) for node in stage.nodes}
        segments: list[Segment] = []
        for backend, members in itertools.groupby(stage.nodes, devices.__getitem__):
            nodes = list(members)
            others = [node for node in stage.nodes if node not in nodes]
            exports = [p for p in dict.fromkeys([*stage.exports, *imports(others)]) if p.node in nodes]
            to_host = {port for port in exports if backend is not first or stage.exports.get(port, True)}
            reasons = {node: moved[node] for node in nodes if node in moved}
            program = lower_for(backend, nodes, specs, exports)
            segments.append(compile_pixels(backend, nodes, program, to_host, reasons, self.tuner))
        return segments

    def _place_node(
        self, stage: Stage, node: Node, specs: dict[Port, Spec], moved: dict[Node, str]
    ) -> Backend:
        read = dict.fromkeys([*stage.exports, *(s._port for each in stage.nodes for s in each.streams)])
        backend = self.device_of(stage.nodes[0])
        while True:
            program = lower_for(backend, [node], specs, [port for port in read if port.node is node])
            if (refusal := first_refusal(backend, program.steps, self.tuner)) is None:
                specs.update({port: view.spec for port, view in program.outputs.items()})
                return backend
            # Arithmetic on single numbers is the host's work, so `strict` allows this move.
            if backend.name != "cpu" and _has_only_numbers(node, specs, program):
                backend, moved[node] = catalog.resolve("cpu"), "the host computes single numbers of 64 bits"
            else:
                backend = self._next_device(backend, node, refusal[1], moved)

    def _whole(
        self, stage: Stage, backend: Backend, specs: Mapping[Port, Spec], lowered: Program | None = None
    ) -> PixelSegment | None:
        """Returns the stage as one segment, if `backend` can run all of it."""
        program = lowered or start_pixels(backend, stage, specs, self.tuner)
        if first_refusal(backend, program.steps, self.tuner) is not None:
            return None
        to_host = {port for port, on_host in stage.exports.items() if on_host}
        return compile_pixels(backend, stage.nodes, program, to_host, {}, self.tuner)

    # A stage that is cheaper on another device.

    def is_movable(self, stage: Stage) -> bool:
        """Returns whether the stage may move to where it is measured to be cheaper.

        Only a stage that reads from the host and gives to the host can move without a cost to the others. A
        backend from outside has stated its rank, and a registered implementation its device, so both stay.
        """
        kind = str(stage.device).partition(":")[0]
        kinds = kind, "cl", "cpu"
        neighbours = {node for each in stage.upstream if each.device == stage.device for node in each.nodes}
        return (
            self._measures
            and self._default == "auto"
            and not self.handovers
            and kind in ("cl", "gles")
            and all(node.device in (None, "auto") for node in stage.nodes)
            and not any(registry.candidates(node.name, each) for node in stage.nodes for each in kinds)
            and all(stage.exports.values())
            and not any(port.node in neighbours for port in imports(stage.nodes))
        )

    def cheapest(self, stage: Stage, specs: Mapping[Port, Spec], segments: list[Segment]) -> list[Segment]:
        """Returns `segments`, or the whole stage on a cheaper device. The choice is cached on disk."""
        first = segments[0]
        assert isinstance(first, PixelSegment)
        if first.moved or len(segments) > 1 or first.backend.name == "cpu":
            return segments
        if not first.backend.is_gpu and _port_bytes(first) > _SMALL_BYTES:
            return segments
        facts = _facts(stage, specs, first.backend)
        with suppress(ValueError, DeviceError):
            name, reason = json.loads(read_cached("placement", facts))
            if name == first.backend.name:
                return segments
            if (segment := self._whole(stage, catalog.resolve(name), specs)) is not None:
                return [replace(segment, moved={stage.nodes[0]: reason})]
        best, reason = self._measure(stage, specs, first)
        write_cached("placement", facts, json.dumps([best.backend.name, reason]).encode())
        return segments if best is first else [replace(best, moved={stage.nodes[0]: reason})]

    def _measure(
        self, stage: Stage, specs: Mapping[Port, Spec], first: PixelSegment
    ) -> tuple[PixelSegment, str]:
        kernels, transfers = _frame_seconds(first)
        own = max(kernels, transfers)
        best, least = first, _CLEAR_GAIN * (own + _RUNTIME_SECONDS) - _RUNTIME_SECONDS
        # Opening and compiling for the CPU's OpenCL takes seconds, so it is tried only if it could win.
        transfer_bound = transfers > kernels and _copy_seconds(_port_bytes(first) // 2) / 2 < least
        for backend in _alternatives(first, transfer_bound):
            with suppress(DeviceError):
                segment = self._whole(stage, backend, specs)
                if segment is not None and (seconds := max(_frame_seconds(segment))) < least:
                    best, least = segment, seconds
        costs = f"{least * 1e6:,.0f} us there and {own * 1e6:,.0f} us on {first.backend.name}"
        return best, f"a frame of its stage costs {costs}"


def _has_only_numbers(node: Node, specs: Mapping[Port, Spec], program: Program) -> bool:
    """Returns whether all that `node` takes and gives are single numbers, of which some have 64 bits."""
    ends = [*(specs[port] for port in imports([node])), *(view.spec for view in program.outputs.values())]
    return not any(spec.shape for spec in ends) and any(map(is_wide_number, ends))


def _alternatives(first: PixelSegment, transfer_bound: bool) -> Iterator[Backend]:
    if _port_bytes(first) <= _SMALL_BYTES:
        yield catalog.resolve("cpu")
    if transfer_bound and (following := catalog.next_after(first.backend)) is not None:
        yield following


def _port_bytes(segment: PixelSegment) -> int:
    return sum(storage.spec.nbytes for storage in segment.program.ports)


def _frame_seconds(segment: PixelSegment) -> tuple[float, float]:
    with Stopwatch(segment.backend) as stopwatch:
        outputs = [view.storage for view in segment.outputs.values()]
        return stopwatch.frame_seconds(segment.code.functions, list(segment.inputs.values()), outputs)


def _copy_seconds(nbytes: int) -> float:
    source, target = np.ones(nbytes, np.uint8), np.ones(nbytes, np.uint8)
    return min(timeit.repeat(lambda: np.copyto(target, source), number=1, repeat=3))


def _facts(stage: Stage, specs: Mapping[Port, Spec], backend: Backend) -> object:
    nodes = [
        (node.name, [value for value in node.options.values() if isinstance(value, Number | str)])
        for node in stage.nodes
    ]
    return nodes, list(specs.values()), len(stage.exports), backend.name, backend.description
