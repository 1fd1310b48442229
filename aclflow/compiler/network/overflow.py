"""Detects the values that float16 cannot hold, in models that were made for float32.

A step that stores such a value, or a NaN, writes its number to the frame's entry in a buffer of flags, unless an
earlier step has. Exact infinities pass, since float32 would have given them too.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...graph.records import Array
from ...ir.network import Application, Symbol
from .passes import ordered, readers_of

FLAG_STEP = 4  # the distance in words between the flags of consecutive frames
_LIMIT = 65520.0  # This is the least value that rounds to infinity.


class OverflowCheck(NamedTuple):
    """The check of one step's outputs, which writes `number` to `flags`."""

    flags: Symbol
    number: int

    def run_on_host(self, compute: Callable[[], Sequence[Array]], flag: Array) -> None:
        """Calls `compute`, which must store its results and return them, and sets `flag` if any has overflowed."""
        with np.errstate(all="ignore", over="log", call=(log := io.StringIO())):
            results = compute()
        if not flag.item() and ("in cast" in log.getvalue() or any(np.isnan(each).any() for each in results)):
            flag[...] = self.number


def check_source(check: OverflowCheck | None) -> str:
    """Returns the source of `overflows(value)` and `flag_overflow(frame)`, which do nothing without a check.

    The macro `CHECKS_OVERFLOW` says whether there is one.
    """
    if check is None:
        return "#define CHECKS_OVERFLOW 0\n#define overflows(value) false\n#define flag_overflow(frame)\n"
    return (
        "#define CHECKS_OVERFLOW 1\nbool overflows(float value) {\n"
        f"#if OPENCL\n    bool is_beyond = !(fabs(value) < {_LIMIT}f);\n"
        f"#else\n    bool is_beyond = is_nan(value) || fabs(value) >= {_LIMIT}f;\n#endif\n"
        "    return is_beyond && !is_inf(value);\n}\n"
        "void flag_overflow(int frame) {\n"
        f"    atomicCompSwap(overflow_flags[frame * {FLAG_STEP}], 0, overflow_number);\n}}\n"
    )


def masks(outputs: Sequence[Symbol]) -> set[int]:
    """Returns the origins of the steps whose results are only added to the input of a softmax, or compared.

    Attention excludes a position by adding a huge negative number to its score. Minus infinity does that as well,
    so these steps are not checked. Any other overflow there makes a NaN in the softmax, which is.
    """
    steps = ordered(outputs)
    readers, found = readers_of(steps, outputs), set[int]()

    def allows(reader: Application | None) -> bool:
        if reader is None:
            return False
        # ONNX's Attention also compares its mask with a constant, to find the rows that are wholly masked.
        compares = reader.outputs[0].dtype == bool and sum(each.value is None for each in reader.inputs) == 1
        return (
            compares or reader.layer.applies_masks or (reader.layer.passes_masks and reader.origin in found)
        )

    for step in reversed(steps):
        if all(allows(reader) for output in step.outputs for reader in readers[output]):
            found.add(step.origin)
    return found
