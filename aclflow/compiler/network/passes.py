"""Orders a network's steps, and fuses each into its reader where the layer knows how."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ...ir.network import Application, Symbol


def ordered(outputs: Iterable[Symbol]) -> list[Application]:
    """Returns the steps that `outputs` need, each after its inputs."""
    found: set[Application] = set()
    pending = [each.step for each in outputs if each.step]
    while pending:
        if (step := pending.pop()) not in found:
            found.add(step)
            pending += [each.step for each in step.inputs if each.step]
    return sorted(found, key=lambda step: step.serial)


def fused(outputs: Sequence[Symbol]) -> list[Application]:
    """Fuses steps into their only readers, and returns the remaining steps in order. The readers are modified."""
    steps = ordered(outputs)
    readers: dict[Symbol, set[Application | None]] = defaultdict(set)
    for symbol in outputs:
        readers[symbol].add(None)
    for step in steps:
        for symbol in step.inputs:
            readers[symbol].add(step)
    for step in steps:
        while _absorb_one(step, readers):
            pass
    return ordered(outputs)


def _absorb_one(step: Application, readers: dict[Symbol, set[Application | None]]) -> bool:
    """Fuses one producer of an input into `step`, and returns whether there was one that could be fused."""
    producers = {each.step for each in step.inputs if each.step and readers[each] == {step}}
    # The latest producer comes first: fusing an earlier one would keep its inputs alive for longer.
    for producer in sorted(producers, key=lambda producer: -producer.serial):
        if len(producer.outputs) == 1 and (merged := producer.layer.absorb(producer, step)) is not None:
            for symbol in (*producer.inputs, *step.inputs):
                readers[symbol] -= {producer, step}
            step.layer, step.inputs = merged[0], tuple(merged[1])
            for symbol in step.inputs:
                readers[symbol].add(step)
            return True
    return False
