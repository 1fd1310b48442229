"""Keeps the answers to one client in the order of its frames."""

from __future__ import annotations

from typing import Generic, TypeVar

T = TypeVar("T")


class AnswerOrder(Generic[T]):
    """A reorder buffer. It takes answers to requests numbered from 0 in any order, and releases them in order."""

    def __init__(self) -> None:
        self.released = 0
        self._early: dict[int, T] = {}

    def __len__(self) -> int:
        """Returns the number of answers that wait for an earlier one."""
        return len(self._early)

    def put(self, number: int, answer: T) -> list[T]:
        """Returns the answers that are now due. A second answer to one request is ignored."""
        if number >= self.released:
            self._early.setdefault(number, answer)
        due = []
        while self.released in self._early:
            due.append(self._early.pop(self.released))
            self.released += 1
        return due
