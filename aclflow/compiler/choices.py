"""The decisions that change how fast a step runs and not what it gives, so that a tuner can make them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeAlias, TypeVar

from .kernel import Kernel, Step

T = TypeVar("T")
R = TypeVar("R")
S = TypeVar("S", bound=Step)
Choice: TypeAlias = Mapping[str, str]  # the label of an option for each knob


def label(option: object) -> str:
    return "x".join(map(str, option)) if isinstance(option, tuple) else str(option)


@dataclass
class Chooser:
    """Answers each knob as `wanted` says, or with its first option, and notes what there was to choose from."""

    wanted: Choice = field(default_factory=dict)
    taken: dict[str, str] = field(default_factory=dict)
    offered: dict[str, list[str]] = field(default_factory=dict)

    @property
    def honoured(self) -> bool:
        return self.wanted.items() <= self.taken.items()

    @property
    def choice(self) -> dict[str, str]:
        """What was taken where there was an alternative."""
        return {knob: option for knob, option in self.taken.items() if len(self.offered[knob]) > 1}

    def __call__(self, knob: str, options: Iterable[T]) -> T:
        """`options` are numbers, words or tuples of them: the default, then the likeliest to beat it."""
        labelled = {label(option): option for option in options}
        self.offered[knob] = list(labelled)
        wanted = self.wanted.get(knob, "")
        self.taken[knob] = wanted if wanted in labelled else next(iter(labelled))
        return labelled[self.taken[knob]]

    def attempt(self, knob: str, options: Iterable[T], make: Callable[[T], R | None]) -> R | None:
        """What `make` gives for the chosen option. One for which it gives None is no option."""
        remaining = list(options)
        while remaining:
            if (made := make(option := self(knob, remaining))) is not None:
                return made
            remaining.remove(option)
            del self.taken[knob], self.offered[knob]
        return None


@dataclass(eq=False)
class Tunable(Generic[S]):
    """A step that `make` can make in several ways. `facts` gives what tells it from others, in any process."""

    name: str
    facts: Callable[[], object]
    make: Callable[[Chooser], S]
    note: str = ""  # how it was tuned, for the plan


def vector_widths(default: int, kernel: Kernel) -> list[int]:
    """None is wider than 32, on which updating state in place relies."""
    return [default, *(lanes for lanes in (16, 32, 8) if default > 1 and lanes <= kernel.domain.width)]


def strip_heights(default: int, kernel: Kernel) -> list[int]:
    height = kernel.domain.height
    scaled = (round(min(default, height) * factor) for factor in (2, 1 / 2, 4, 1 / 4, 1 / 8, 1 / 16, height))
    others = (min(rows, height) for rows in scaled if rows)
    return [default, *(rows for rows in others if rows != min(default, height))]
