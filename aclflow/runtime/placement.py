"""Moves between devices.

Under `auto`, a stage that is small or bound by transfers moves to where a frame is measured to cost least.
A network that has to leave a device that the user named is reported.
"""

from __future__ import annotations

import json
import logging
import timeit
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from numbers import Number
from weakref import WeakKeyDictionary

import numpy as np

from ..compiler import registry
from ..compiler.stages import Stage, imports
from ..devices import catalog
from ..devices.backend import Backend
from ..devices.caches import recall, remember
from ..devices.stopwatch import Stopwatch
from ..devices.tuning.tuner import Tuner
from ..graph.errors import DeviceError, printable
from ..graph.spec import Spec
from ..graph.stream import Node, Port
from .options import Options
from .stages.segments import Segment, plan_whole

_SMALL_BYTES = 1 << 18  # beyond this, NumPy's passes over memory cost more than any launch
_RUNTIME_SECONDS = 50e-6  # about what a frame costs the runtime on any device
_CLEAR_GAIN = 0.9

_log = logging.getLogger("aclflow")
# The named devices that each node is known to leave.
_warned: WeakKeyDictionary[Node, set[str]] = WeakKeyDictionary()


def warn_of_move(node: Node, options: Options, destination: str, reason: str) -> None:
    """Logs that a network's node runs on `destination`, if the user named another device for it.

    It logs once for each node and named device, however many runs, calls of `apply` and input sizes follow.
    """
    named = node.device or options.device
    if named != "auto" and named not in (known := _warned.setdefault(node, set())):
        known.add(named)
        _log.warning("%s", printable(f"{node} runs on {destination} and not on {named}, as {reason}"))


def is_movable(stage: Stage, options: Options) -> bool:
    """Only a stage that reads from the host and gives to it can move without a cost to the others.

    A backend from outside has stated its rank, and a registered implementation its device. Both are obeyed.
    """
    kind = str(stage.device).partition(":")[0]
    kinds = kind, "cl", "cpu"
    neighbours = {node for each in stage.upstream if each.device == stage.device for node in each.nodes}
    return (
        options.device == "auto"
        and options.memory_limit is None
        and kind in ("cl", "gles")
        and all(node.device in (None, "auto") for node in stage.nodes)
        and not any(registry.candidates(node.name, each) for node in stage.nodes for each in kinds)
        and all(stage.exports.values())
        and not any(port.node in neighbours for port in imports(stage.nodes))
    )


def cheapest(
    stage: Stage, specs: Mapping[Port, Spec], segments: list[Segment], tuner: Tuner
) -> list[Segment]:
    """`segments`, or the whole stage on a cheaper device. Verdicts are kept, so a later run measures nothing."""
    first = segments[0]
    if first.moved or len(segments) > 1 or first.backend.name == "cpu":
        return segments
    if not first.backend.is_gpu and not _is_small(first):
        return segments
    facts = _facts(stage, specs, first.backend)
    with suppress(ValueError, DeviceError):
        name, reason = json.loads(recall("placement", facts))
        if name == first.backend.name:
            return segments
        if (segment := plan_whole(stage, catalog.resolve(name), specs, tuner)) is not None:
            return [replace(segment, moved={stage.nodes[0]: reason})]
    best, reason = _measure(stage, specs, first, tuner)
    remember("placement", facts, json.dumps([best.backend.name, reason]).encode())
    return segments if best is first else [replace(best, moved={stage.nodes[0]: reason})]


def _measure(stage: Stage, specs: Mapping[Port, Spec], first: Segment, tuner: Tuner) -> tuple[Segment, str]:
    kernels, transfers = _frame_seconds(first)
    own = max(kernels, transfers)
    best, least = first, _CLEAR_GAIN * (own + _RUNTIME_SECONDS) - _RUNTIME_SECONDS
    # Opening and compiling for the CPU's OpenCL takes seconds, so it is tried only if it could win.
    transfer_bound = transfers > kernels and _copy_seconds(_port_bytes(first) // 2) / 2 < least
    for backend in _alternatives(first, transfer_bound):
        with suppress(DeviceError):
            segment = plan_whole(stage, backend, specs, tuner)
            if segment is not None and (seconds := max(_frame_seconds(segment))) < least:
                best, least = segment, seconds
    return (
        best,
        f"a frame of its stage costs {least * 1e6:,.0f} us there and {own * 1e6:,.0f} us on {first.backend.name}",
    )


def _alternatives(first: Segment, transfer_bound: bool) -> Iterator[Backend]:
    if _is_small(first):
        yield catalog.resolve("cpu")
    if transfer_bound and (following := catalog.next_after(first.backend)) is not None:
        yield following


def _port_bytes(segment: Segment) -> int:
    return sum(storage.spec.nbytes for storage in segment.program.ports)


def _is_small(segment: Segment) -> bool:
    return _port_bytes(segment) <= _SMALL_BYTES


def _frame_seconds(segment: Segment) -> tuple[float, float]:
    program = segment.program
    with Stopwatch(segment.backend) as stopwatch:
        outputs = [view.storage for view in program.outputs.values()]
        return stopwatch.frame_seconds(segment.functions, list(program.inputs.values()), outputs)


def _copy_seconds(nbytes: int) -> float:
    source, target = np.ones(nbytes, np.uint8), np.ones(nbytes, np.uint8)
    return min(timeit.repeat(lambda: np.copyto(target, source), number=1, repeat=3))


def _facts(stage: Stage, specs: Mapping[Port, Spec], backend: Backend) -> object:
    nodes = [
        (node.name, [value for value in node.options.values() if isinstance(value, Number | str)])
        for node in stage.nodes
    ]
    return nodes, list(specs.values()), len(stage.exports), backend.name, backend.description
