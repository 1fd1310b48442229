"""Decides which tensors of a network are stored inside others, so that they need no copy and no memory."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ...graph.records import Array, DType
from ...ir.network import Application, Mover, Shape, Symbol, Work
from ...ir.routine import Launch
from ..dialect import kernel_source
from .passes import applied
from .work import each_element


@dataclass(frozen=True)
class Copy(Mover):
    """A layer that copies its input, for a tensor that cannot be stored where it is needed."""

    def describe(self, *inputs: Symbol) -> Sequence[tuple[Shape, DType]]:
        return [(inputs[0].shape, inputs[0].dtype)]

    def numpy(self, *inputs: Array) -> Array:
        return inputs[0]

    def launches(self, work: Work) -> Sequence[Launch]:
        entry = "copy_pairs" if work.inputs[0].dtype.itemsize > 4 else "copy_elements"
        return [each_element(kernel_source("nn_copy"), entry, work)]


class TensorAliases:
    """Records which tensors share memory: views, parts of concatenations, and results computed in place.

    A tensor that is stored inside no other is a root. `steps` are the steps that still have to run. Each of
    `outputs` is a root that is neither an input nor another output.
    """

    def __init__(self, steps: Sequence[Application], outputs: Sequence[Symbol]) -> None:
        self.steps: list[Application] = []
        self.outputs: list[Symbol] = []
        self._within: dict[Symbol, tuple[Symbol, int]] = {}
        for step in steps:
            if (starts := step.layer.views(*step.inputs)) is not None:
                for output, start in zip(step.outputs, starts, strict=True):
                    self._within[output] = step.inputs[0], start
            elif step.layer.joins(*step.inputs):
                self._join(step.inputs, step.outputs[0])
            else:
                self.steps.append(step)
        for output in outputs:
            root = self.place(output)[0]
            own = root.step is not None and root.size == output.size and root not in self.outputs
            self.outputs.append(root if own else self._copy(output))
        self._work_in_place()

    def place(self, symbol: Symbol) -> tuple[Symbol, int]:
        """Returns the root that holds `symbol`, and the offset in elements at which `symbol` begins."""
        start = 0
        while symbol in self._within:
            symbol, offset = self._within[symbol]
            start += offset
        return symbol, start

    def _copy(self, source: Symbol) -> Symbol:
        [copy] = applied(Copy(), [source], [source])
        assert copy.step is not None
        self.steps.append(copy.step)
        return copy

    def _join(self, parts: Sequence[Symbol], whole: Symbol) -> None:
        """Stores the parts of a concatenation directly in `whole`, and copies those that cannot be.

        A root is moved into `whole` if all of its elements appear there in order, even if it was split before.
        """
        groups: dict[tuple[Symbol, int], list[tuple[Symbol, int]]] = defaultdict(list)
        for part, start in zip(parts, itertools.accumulate((p.size for p in parts), initial=0), strict=False):
            if part.size:
                root, offset = self.place(part)
                groups[root, start - offset].append((part, start))
        for (root, shift), members in groups.items():
            covered = sum(part.size for part, _ in members) == root.size
            if covered and root.step is not None and root not in self._within:
                self._within[root] = whole, shift
            else:
                self._within.update({self._copy(part): (whole, start) for part, start in members})

    def _work_in_place(self) -> None:
        """Lets each step overwrite an input that no later step reads, where its layer allows that."""
        last_use = {
            self.place(each)[0]: number
            for number, step in enumerate(self.steps)
            for each in (*step.inputs, *step.outputs)
        }
        for number, step in enumerate(self.steps):
            output = step.outputs[0]
            if output in self._within or output in self.outputs:
                continue
            free = set(step.layer.overwrites(*step.inputs))
            roots = [self.place(each)[0] for each in step.inputs]
            for root in (roots[index] for index in sorted(free)):
                sharers = {index for index, other in enumerate(roots) if other is root}
                fits = (root.size, root.dtype) == (output.size, output.dtype) and sharers <= free
                if fits and root.step and last_use[root] == number and root not in self.outputs:
                    self._within[output], last_use[root] = (root, 0), last_use[output]
                    break
