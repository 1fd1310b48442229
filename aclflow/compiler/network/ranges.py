"""Proves that a network's int64 tensors can be computed in the 32 bits that devices have.

A device stores an int64 as two words, and reads it saturated to int32. That is exact while the values fit. It is
also harmless in a layer that only moves or orders values, or that uses them as indices.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from ...ir.expr import DOUBLE, INT, LONG
from ...ir.intervals import Interval
from ...ir.network import Application, Symbol
from .layout import Copy
from .passes import ordered

_INT32 = Interval.of_type(INT)
_LARGEST_MEASURED = 1 << 16  # larger float constants are weights, whose range proves nothing
_CACHED_VERDICTS = 256


class Obstacle(NamedTuple):
    """The reason why a 32-bit device cannot run the step with this serial number."""

    serial: int
    reason: str

    def __str__(self) -> str:
        return "in 64 bits"


class Verdict(NamedTuple):
    """The result of range analysis: the first obstacle, or if there is none, the ranges of the int64 outputs."""

    obstacle: Obstacle | None
    outputs: Mapping[Symbol, Interval]


class RangeAnalysis:
    """The range analysis of one network.

    `inputs` lists the inputs whose values can change the verdict.
    """

    def __init__(self, outputs: Sequence[Symbol]) -> None:
        steps = [s for s in ordered(outputs) if any(e.dtype.itemsize > 4 for e in (*s.inputs, *s.outputs))]
        # Only the range of an int64 matters, so the steps behind the other tensors are left out.
        ancestors = ordered(e for s in steps for e in (*s.inputs, *s.outputs) if e.dtype == LONG)
        self._steps = sorted({*steps, *ancestors}, key=lambda step: step.serial)
        self._outputs = [each for each in outputs if each.dtype == LONG]
        leaves = dict.fromkeys(
            e for e in (*self._outputs, *(e for s in self._steps for e in s.inputs)) if not e.step
        )
        self.inputs = [each for each in leaves if each.value is None]
        self._constants = {
            each: Interval.of_array(each.value)
            for each in leaves
            if each.value is not None and (each.dtype.kind != "f" or each.size <= _LARGEST_MEASURED)
        }
        self._cached = lru_cache(_CACHED_VERDICTS)(self._verdict)
        self.for_any_input = self.verdict({})

    def verdict(self, known: Mapping[Symbol, Interval]) -> Verdict:
        """Returns the verdict for inputs in the `known` ranges. The others may hold any value of their type."""
        return self._cached(
            tuple(
                _coarse(known[each]) if each in known else Interval.of_type(each.dtype)
                for each in self.inputs
            )
        )

    def _verdict(self, inputs: tuple[Interval, ...]) -> Verdict:
        ranges = {**self._constants, **dict(zip(self.inputs, inputs, strict=True))}
        saturated: set[Symbol] = set()  # tensors that are also stored saturated, not only read so

        def range_of(symbol: Symbol) -> Interval:
            return ranges.get(symbol) or Interval.of_type(symbol.dtype)

        def is_wide(symbol: Symbol) -> bool:
            return symbol.dtype == LONG and not _INT32.holds(range_of(symbol))

        for step in self._steps:
            layer, given = step.layer, [range_of(each) for each in step.inputs]
            for symbol, found in zip(step.outputs, layer.ranges(step.inputs, given), strict=False):
                ranges[symbol] = found.as_type(symbol.dtype)
            if isinstance(layer, Copy):  # it copies both words
                saturated.update(step.outputs if step.inputs[0] in saturated else ())
                continue
            stored = [each for each in (*step.inputs, *step.outputs) if each.value is None or each.size > 1]
            if any(each.dtype == DOUBLE for each in stored):
                return Verdict(Obstacle(step.serial, "it has no float64; cast to a 32-bit type"), {})
            if any(map(is_wide, (*step.inputs, *step.outputs))) and not layer.allows_saturation(
                step.inputs, given
            ):
                return Verdict(_too_wide(step), {})
            saturated.update(() if layer.stores_64_bits else filter(is_wide, step.outputs))
        for step in self._steps:
            if any(each in saturated and each in self._outputs for each in step.outputs):
                return Verdict(_too_wide(step), {})
        return Verdict(None, {each: range_of(each) for each in self._outputs})


def _too_wide(step: Application) -> Obstacle:
    return Obstacle(
        step.serial, f"it computes int64 in 32 bits, and the values of {step.layer.name} may need more"
    )


def _coarse(interval: Interval) -> Interval:
    """Returns a slightly wider interval with round ends, so that many frames share one verdict."""

    def rounded_up(end: float) -> float:
        if isinstance(end, float):
            return end if math.isinf(end) else float(rounded_up(math.ceil(end)))
        step = 1 << max(abs(end).bit_length() - 3, 0)
        return end | (step - 1)

    low = (
        -rounded_up(-interval.low)
        if isinstance(interval.low, float)
        else ~int(rounded_up(~int(interval.low)))
    )
    return Interval(low, rounded_up(interval.high))
