"""Sorting and selection networks, built from minima and maxima.

They are expressions, so a comparison that no result depends on is never computed.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...ir.arithmetic import maximum, minimum
from ...ir.expr import Expr


def _merged(first: Sequence[Expr], second: Sequence[Expr]) -> list[Expr]:
    """Merges two sorted lists by Batcher's odd-even merge."""
    if not first or not second:
        return [*first, *second]
    if len(first) == len(second) == 1:
        return [minimum(first[0], second[0]), maximum(first[0], second[0])]
    evens, odds = _merged(first[::2], second[::2]), _merged(first[1::2], second[1::2])
    pairs = min(len(evens) - 1, len(odds))
    middle = [each for k in range(pairs) for each in _merged([odds[k]], [evens[k + 1]])]
    return [evens[0], *middle, *evens[pairs + 1 :], *odds[pairs:]]


def _all_merged(lists: Sequence[Sequence[Expr]]) -> list[Expr]:
    if len(lists) <= 1:
        return list(lists[0]) if lists else []
    return _merged(_all_merged(lists[: len(lists) // 2]), _all_merged(lists[len(lists) // 2 :]))


def in_order(values: Sequence[Expr]) -> list[Expr]:
    return _all_merged([[value] for value in values])


def ranked(lists: Sequence[Sequence[Expr]], rank: int) -> Expr:
    """Returns the value that would be at index `rank` if the sorted `lists` were merged."""
    first, second = _all_merged(lists[:-1]), lists[-1]
    # The answer is the smallest maximum of any `rank + 1` values. Only prefixes of the two lists need be tried.
    splits = range(max(0, rank + 1 - len(second)), min(len(first), rank + 1) + 1)
    return minimum(*(maximum(*first[:k][-1:], *second[: rank + 1 - k][-1:]) for k in splits))
