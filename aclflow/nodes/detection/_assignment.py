"""Optimal assignment on a sparse graph. It is the NumPy definition of `kernels/assignment.kernel`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

Edge = tuple[int, int]  # a column, and the gain of taking it
SEARCH_STEPS = (
    11  # the iterations of the kernel's loops for each column that a search visits, besides its queue's
)


class Assignment:
    """Gives rows distinct columns so that the total gain is greatest, by shortest augmenting paths.

    `edges` lists what each row may take, and `chosen` has each row's choice. A row may stay without a column.
    `steps` bounds the search. Once they are spent, each further row takes the best column that is still free.
    """

    def __init__(self, edges: Sequence[Sequence[Edge]], steps: int) -> None:
        self.chosen: dict[int, Edge] = {}
        self._edges, self._steps = edges, steps
        self._holders: dict[int, int] = {}
        self._prices: dict[int, int] = {}

    def add(self, rows: Iterable[int]) -> None:
        """Assigns these rows. They cannot take the columns that earlier calls gave out."""
        closed = set(self._holders)
        for row in rows:
            self._augment(row, closed)

    def _augment(self, root: int, closed: set[int]) -> None:
        holders, prices = self._holders, self._prices
        reached: dict[int, tuple[int, int, Edge]] = {}  # each held column's distance, and the way to it
        queue: list[int] = []
        # The best path so far ends with `last` taking `taken`, or giving up its column.
        shortest, last, taken = 0, root, None
        row, base, done = root, 0, 0
        while True:
            for edge in self._edges[row]:
                column, gain = edge
                distance = base + prices.get(column, 0) - gain
                if distance >= shortest or column in closed:
                    continue
                if column not in holders:
                    shortest, last, taken = distance, row, edge
                elif column not in reached or distance < reached[column][0]:
                    queue += [column] * (column not in reached)
                    reached[column] = distance, row, edge
            if done == len(queue) or self._steps <= 0:
                break
            self._steps -= len(queue) - done + SEARCH_STEPS
            nearest = min(range(done, len(queue)), key=lambda place: reached[queue[place]][0])
            column = queue[nearest]
            if reached[column][0] >= shortest:
                break
            queue[nearest], queue[done], done = queue[done], column, done + 1
            row = holders[column]
            base = reached[column][0] + self.chosen[row][1] - prices.get(column, 0)
            if base < shortest:
                shortest, last, taken = base, row, None
        for column in queue[:done]:
            prices[column] = prices.get(column, 0) + shortest - reached[column][0]
        while True:
            given_up = self.chosen.pop(last, None)
            if taken is not None:
                self.chosen[last], holders[taken[0]] = taken, last
            if given_up is None:
                return
            _, last, taken = reached[given_up[0]]
