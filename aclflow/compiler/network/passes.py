"""Orders a network's steps, rewrites them, and fuses each into its reader where the layer knows how."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from ...ir.network import Application, Layer, Symbol, next_serial

# A rule gets a step, and a function that gives the new symbol for each earlier one. It returns the step's new outputs,
# or None to keep the step.
Rule: TypeAlias = Callable[[Application, Callable[[Symbol], Symbol]], Sequence[Symbol] | None]


def ordered(outputs: Iterable[Symbol], after: int = -1) -> list[Application]:
    """Returns the steps that `outputs` need, each after its inputs. Serials up to `after` are left out."""
    found: set[Application] = set()
    pending = [each.step for each in outputs if each.step]
    while pending:
        if (step := pending.pop()) not in found and step.serial > after:
            found.add(step)
            pending += [each.step for each in step.inputs if each.step]
    return sorted(found, key=lambda step: step.serial)


def rewritten(outputs: Sequence[Symbol], rule: Rule = lambda *_: None) -> list[Symbol]:
    """Returns the outputs of a copy of the network, in which `rule` has replaced steps.

    The copy shares its inputs and constants with the original, and its steps keep their `origin`. A new step
    gets that of the step that it replaces, unless the rule has given it one.
    """
    made: dict[Symbol, Symbol] = {}

    def renamed(symbol: Symbol) -> Symbol:
        return made.get(symbol, symbol)

    for step in ordered(outputs):
        before = next_serial()
        results = rule(step, renamed) or applied(step.layer, list(map(renamed, step.inputs)), step.outputs)
        for each in ordered(results, before):
            each.origin = step.origin if each.origin == each.serial else each.origin
        made.update(zip(step.outputs, results, strict=True))
    return list(map(renamed, outputs))


def applied(layer: Layer, inputs: Sequence[Symbol], like: Sequence[Symbol]) -> tuple[Symbol, ...]:
    """Applies a layer whose outputs are known to have the shapes and types of `like`."""
    step = Application(layer, tuple(inputs))
    step.outputs = tuple(Symbol(each.shape, each.dtype, step=step) for each in like)
    return step.outputs


def readers_of(
    steps: Iterable[Application], outputs: Iterable[Symbol]
) -> dict[Symbol, set[Application | None]]:
    """Returns the steps that read each symbol. None stands for whatever reads the network's outputs."""
    readers: dict[Symbol, set[Application | None]] = defaultdict(set)
    for symbol in outputs:
        readers[symbol].add(None)
    for step in steps:
        for symbol in step.inputs:
            readers[symbol].add(step)
    return readers


def fused(outputs: Sequence[Symbol]) -> list[Symbol]:
    """Returns the outputs of a copy of the network, in which steps are fused into their only readers."""
    outputs = rewritten(outputs)
    steps = ordered(outputs)
    readers = readers_of(steps, outputs)
    for step in steps:
        while _absorb_one(step, readers):
            pass
    return outputs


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
