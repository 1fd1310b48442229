"""Tunable decisions, called knobs, which change the speed of a step but not its results."""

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
    """Returns the text by which an option is stored, such as "16x64"."""
    return "x".join(map(str, option)) if isinstance(option, tuple) else str(option)


@dataclass
class Chooser:
    """Picks an option for each knob while a step is built, and records the alternatives for the tuner.

    It picks the option whose label is in `wanted`, or else the first. `taken` and `offered` hold, for each knob,
    the label that was picked and the labels of all the options.
    """

    wanted: Choice = field(default_factory=dict)
    taken: dict[str, str] = field(default_factory=dict)
    offered: dict[str, list[str]] = field(default_factory=dict)

    @property
    def honoured(self) -> bool:
        """Whether every wanted option was taken."""
        return self.wanted.items() <= self.taken.items()

    @property
    def choice(self) -> dict[str, str]:
        """The options that were taken, for the knobs that had more than one."""
        return {knob: option for knob, option in self.taken.items() if len(self.offered[knob]) > 1}

    def __call__(self, knob: str, options: Iterable[T]) -> T:
        """Returns the option picked for `knob`.

        `options` are numbers, words or tuples of them. The default comes first, then those most likely to be
        faster.
        """
        labelled = {label(option): option for option in options}
        self.offered[knob] = list(labelled)
        wanted = self.wanted.get(knob, "")
        self.taken[knob] = wanted if wanted in labelled else next(iter(labelled))
        return labelled[self.taken[knob]]

    def attempt(self, knob: str, options: Iterable[T], make: Callable[[T], R | None]) -> R | None:
        """Returns the result of `make` for the picked option.

        If that is None, the option is withdrawn and another is picked. It returns None once no option is left.
        """
        remaining = list(options)
        while remaining:
            if (made := make(option := self(knob, remaining))) is not None:
                return made
            remaining.remove(option)
            del self.taken[knob], self.offered[knob]
        return None


@dataclass(eq=False)
class Tunable(Generic[S]):
    """A step that `make` can build in several ways, according to a `Chooser`.

    `facts` returns the data that identifies the step in a tuning file. It must be the same in every process.
    """

    name: str
    facts: Callable[[], object]
    make: Callable[[Chooser], S]
    note: str = ""  # how it was tuned, for the plan


def vector_widths(default: int, kernel: Kernel) -> list[int]:
    """Returns the vector widths to try, the default first. None exceeds 32, on which in-place updates rely."""
    return [default, *(lanes for lanes in (16, 32, 8) if default > 1 and lanes <= kernel.domain.width)]


def strip_heights(default: int, kernel: Kernel) -> list[int]:
    """Returns the strip heights to try, the default first."""
    height = kernel.domain.height
    scaled = (round(min(default, height) * factor) for factor in (2, 1 / 2, 4, 1 / 4, 1 / 8, 1 / 16, height))
    others = (min(rows, height) for rows in scaled if rows)
    return [default, *(rows for rows in others if rows != min(default, height))]
