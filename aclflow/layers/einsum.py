"""Einstein summation, as transposes, sums and matrix products."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ..graph.errors import GraphError, brief
from ..ir.network import Symbol
from . import formulas as f
from .matmul import matmul
from .pointwise import leading_type
from .reductions import reduce
from .shapes import diagonals, reshape

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")
_MOST_OPERANDS = 32


class _Labelled(NamedTuple):
    """A tensor with a label for each axis. The axes of an ellipsis are labelled with numbers, from its end."""

    tensor: Symbol
    labels: list[str]

    def ordered(self, labels: Sequence[str]) -> _Labelled:
        """Returns the tensor with its axes in this order. Axes that share a label give their diagonal."""
        if list(labels) == self.labels:
            return self
        groups = [[k for k, own in enumerate(self.labels) if own == label] for label in labels]
        return _Labelled(diagonals(self.tensor, groups), list(labels))

    def summed(self, kept: Collection[str]) -> _Labelled:
        """Returns the sum over all labels but those in `kept`."""
        if not (axes := [k for k, label in enumerate(self.labels) if label not in kept]):
            return self
        total = reduce(self.tensor, "sum", axes, keepdims=False)
        return _Labelled(total, [label for label in self.labels if label in kept])


def _labels(term: str, rank: int) -> list[str] | None:
    """Returns the labels of a tensor with this many axes, or None if the term does not suit it."""
    if (match := _TERM.fullmatch(term)) is None:
        return None
    before, dots, after = match.groups()
    spare = rank - len(before) - len(after)
    return [*before, *map(str, range(spare, 0, -1)), *after] if spare == 0 or (dots and spare > 0) else None


def _parsed(equation: str, operands: Sequence[Symbol]) -> tuple[list[list[str]], list[str]]:
    """Returns the labels of each operand, and those of the result."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    found = [_labels(term, each.ndim) for term, each in zip(terms, operands, strict=False)]
    inputs = [each for each in found if each is not None]
    if not len(terms) == len(operands) == len(inputs):
        raise GraphError(
            f"the equation {brief(equation)} does not suit the shapes {brief([each.shape for each in operands])}; "
            "give a term for each operand, with a letter for each axis or one '...' for several"
        )
    counts = Counter(itertools.chain(*inputs))
    if not arrow:
        right = "..." + "".join(sorted(k for k, count in counts.items() if count == 1 and k.isalpha()))
    rank = sum(map(str.isalpha, right)) + sum(map(str.isdigit, counts)) * ("..." in right)
    result = _labels(right, rank)
    if result is None or len(set(result)) < len(result) or not set(result) <= set(counts):
        raise GraphError(f"the result of {brief(equation)} may have only letters of the operands, once each")
    return inputs, result


def _product(a: _Labelled, b: _Labelled, kept: Collection[str], sides: Mapping[str, int]) -> _Labelled:
    """Returns the product of two tensors, summed over the labels that they share and that are not `kept`."""
    batch = [label for label in a.labels if label in b.labels and label in kept]
    depth = [label for label in a.labels if label in b.labels and label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]

    def matrices(x: _Labelled, *groups: list[str]) -> Symbol:
        shape = [math.prod(sides[label] for label in group) for group in groups]
        return reshape(x.ordered(list(itertools.chain(*groups))).tensor, shape)

    if not depth:
        result = f.multiply(matrices(a, batch, rows, []), matrices(b, batch, [], columns))
    elif b.labels[-1] in depth:
        result = matmul(matrices(a, batch, rows, depth), matrices(b, batch, columns, depth), transpose_b=True)
    else:
        result = matmul(matrices(a, batch, rows, depth), matrices(b, batch, depth, columns))
    labels = [*batch, *rows, *columns]
    return _Labelled(reshape(f.as_type(result, a.tensor.dtype), [sides[label] for label in labels]), labels)


def einsum(equation: str, operands: Sequence[Symbol]) -> Symbol:
    """Returns what `np.einsum` does. Of several operands, the two with the smallest product are multiplied first."""
    if not 1 <= len(operands) <= _MOST_OPERANDS:
        raise GraphError(f"it takes 1 to {_MOST_OPERANDS} operands, not {len(operands)}")
    inputs, result = _parsed(equation, operands)
    if all(each.dtype.kind == "f" for each in operands):
        operands = [f.as_type(each, leading_type(operands)) for each in operands]
    sides: dict[str, int] = {}
    waiting = []
    for x, labels in zip(operands, inputs, strict=True):
        # An axis of length 1 broadcasts, which is the same as not having its label.
        long = [(label, side) for label, side in zip(labels, x.shape, strict=True) if side != 1]
        for label, side in long:
            if sides.setdefault(label, side) != side:
                name = repr(label) if label.isalpha() else "an axis of '...'"
                raise GraphError(
                    f"in {brief(equation)}, {name} has both the lengths {sides[label]} and {side}"
                )
        whole = _Labelled(reshape(x, [side for _, side in long]), [label for label, _ in long])
        waiting.append(whole.ordered(list(dict.fromkeys(whole.labels))))

    def needed(*apart: int) -> set[str]:
        return {
            *result,
            *(label for k, each in enumerate(waiting) if k not in apart for label in each.labels),
        }

    def size(pair: tuple[int, int]) -> int:
        return math.prod(
            sides[label] for label in needed(*pair) & {e for k in pair for e in waiting[k].labels}
        )

    waiting = [each.summed(needed(k)) for k, each in enumerate(waiting)]
    while len(waiting) > 1:
        first, second = min(itertools.combinations(range(len(waiting)), 2), key=size)
        waiting[first] = _product(waiting[first], waiting[second], needed(first, second), sides)
        del waiting[second]
    total = waiting[0].ordered([label for label in result if label in sides]).tensor
    return reshape(total, [sides.get(label, 1) for label in result])
