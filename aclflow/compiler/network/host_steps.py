"""Takes the steps that compute with single 64-bit numbers out of a network, for the host to run.

Python's numbers keep their precision that way, and the tensors that they then meet stay on the device.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from ...graph.records import Array
from ...ir.network import Application, Symbol
from ...ir.settings import is_wide_number
from .passes import ordered


def is_host_number(symbol: Symbol) -> bool:
    """Returns whether `symbol` is a single 64-bit number that the host has: an input, or made from such inputs."""
    if symbol.value is not None or not is_wide_number(symbol):
        return False
    return all(e.value is not None or is_wide_number(e) for step in ordered([symbol]) for e in step.inputs)


class HostSteps:
    """The steps of a network that read only constants and 64-bit values derived from single numbers.

    The constructor removes them from the network. Their `results`, which are outputs or are read by the remaining
    steps, become inputs of the network. `inputs` are the numbers that they start from.
    """

    def __init__(self, inputs: Iterable[Symbol], outputs: Sequence[Symbol]) -> None:
        numbers = [each for each in inputs if is_wide_number(each)]
        wide, needed = set(numbers), set(outputs)
        self.steps: list[Application] = []
        for step in ordered(outputs) if numbers else ():
            if all(each in wide or each.value is not None for each in step.inputs):
                self.steps.append(step)
                wide.update(each for each in step.outputs if each.dtype.itemsize > 4)
            else:
                needed.update(step.inputs)
        self.inputs = [each for each in numbers if any(each in step.inputs for step in self.steps)]
        self.only_on_host = {each for each in self.inputs if each not in needed}
        self.results = [each for step in self.steps for each in step.outputs if each in needed]
        for symbol in self.results:
            symbol.step = None

    @staticmethod
    def run(step: Application, values: dict[Symbol, Array]) -> None:
        """Adds the outputs of `step` to `values`, which must hold its inputs."""
        operands = [values[each] if each.value is None else each.value for each in step.inputs]
        for symbol, array in zip(step.outputs, step.layer.evaluate(operands), strict=True):
            values[symbol] = np.array(array, symbol.dtype, order="C").reshape(symbol.shape)
