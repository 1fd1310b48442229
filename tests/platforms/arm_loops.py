"""Finds the innermost loops in disassembled aarch64 code, and counts their instructions by kind."""

import re
from typing import NamedTuple

_INSTRUCTION = re.compile(r"^\s*([0-9a-f]+):\s+(\S+)[ \t]*(.*)$", re.MULTILINE)
_BRANCH = re.compile(r"b|b\.\w+|[ct]bn?z")
_TARGET = re.compile(r"([0-9a-f]+) <")
_VECTOR = re.compile(r"\b(v\d+\.|[qd]\d+\b)")
_LANE = re.compile(r"\.[bhsd] ?}?\[\d+\]")


class Loop(NamedTuple):
    """`instructions` are pairs of a mnemonic and its operands."""

    instructions: list

    def count(self, test):
        return sum(bool(test(*each)) for each in self.instructions)

    @property
    def neon(self):
        return self.count(lambda _, operands: _VECTOR.search(operands))

    @property
    def single_lanes(self):
        """Instructions that move one lane, which is what a scalarised shuffle, gather or conversion is made of."""
        moves = "mov", "ins", "umov", "smov", "ld1", "st1"
        return self.count(
            lambda name, operands: name in moves and _LANE.search(operands) and ".d" not in operands
        )

    @property
    def spills(self):
        """Loads and stores on the stack."""
        return self.count(
            lambda name, operands: name[:2] in ("ld", "st") and re.search(r"\[(sp|x29)\b", operands)
        )

    @property
    def touches_pixels(self):
        """Whether it loads or stores anything but the stack. Otherwise it only works out where rows are."""
        return self.count(lambda name, _: name[:2] in ("ld", "st")) > self.spills

    @property
    def calls(self):
        return self.count(lambda name, _: name in ("bl", "blr"))


def innermost_loops(listing):
    """Returns the loops that hold no other, in the output of `objdump -d --no-show-raw-insn`."""
    code = [(int(address, 16), name, operands) for address, name, operands in _INSTRUCTION.findall(listing)]
    spans = [
        (start, address)
        for address, name, operands in code
        if _BRANCH.fullmatch(name) and name != "b"
        if (target := _TARGET.search(operands)) and (start := int(target[1], 16)) <= address
    ]
    return [
        Loop([(name, operands) for address, name, operands in code if start <= address <= end])
        for start, end in spans
        if not any(start <= other[0] and other[1] <= end and other != (start, end) for other in spans)
    ]
