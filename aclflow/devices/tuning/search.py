"""Times the ways in which one step can be made."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from ...compiler.choices import Choice, Chooser, Tunable
from ..backend import Backend, Function
from ..stopwatch import Stopwatch

_CLEAR_GAIN, _FINAL_REPEATS = 0.95, 4
_HOPELESS, _JOB_SECONDS = 3, 0.002  # a candidate is dropped after one run that is so much slower


class Mode(NamedTuple):
    """How thorough a search is. It tries `options` values of one knob at a time, or every combination if None."""

    options: int | None
    seconds: float  # of one round of timing
    repeats: int  # on which a candidate must win again


MODES = {"rapid": Mode(3, 0.002, 2), "normal": Mode(8, 0.004, 3), "exhaustive": Mode(None, 0.008, 3)}


class Stopped(BaseException):
    """The run is ending. It is no failure of a candidate or a node, so it passes their handlers."""


def every_way(tunable: Tunable[Any], choice: Choice | None = None) -> Iterator[tuple[Chooser, Any]]:
    """Yields each valid combination of the knobs that `choice` leaves open, with its step. The default is first."""
    chooser = Chooser(choice or {})
    step = tunable.make(chooser)
    if not chooser.honoured:
        return
    yield chooser, step
    settled = dict(chooser.wanted)
    for knob, taken in chooser.taken.items():
        for option in chooser.offered[knob] if knob not in settled else ():
            if option != taken:
                yield from every_way(tunable, {**settled, knob: option})
        settled[knob] = taken


class Search:
    """The search for one step's fastest form. `choice` is the best so far (empty for the default), at `seconds`."""

    def __init__(
        self, backend: Backend, tunable: Tunable[Any], mode: Mode, check: Callable[[], None]
    ) -> None:
        self._backend, self._tunable, self._mode, self._check = backend, tunable, mode, check
        self._best = Chooser()
        self._step = tunable.make(self._best)
        self.has_options = bool(self._best.choice)
        self.choice: Choice = {}
        self.default_seconds = self.seconds = 0.0

    def run(self, on_candidate: Callable[[Choice], None]) -> None:
        with Stopwatch(self._backend, self._check) as stopwatch:
            default = best = self._backend.configure(self._step)
            self.default_seconds = self.seconds = self._time(stopwatch, default)
            for chooser, step in self._candidates():
                self._check()
                on_candidate(chooser.choice)
                # A driver may refuse a candidate, as for a group whose registers do not fit.
                with suppress(Exception):
                    if self._backend.validate(step) is None:
                        candidate = self._backend.configure(step)
                        if won := self._compare(stopwatch, candidate, best, self._mode.repeats):
                            best, self._best, self.choice = candidate, chooser, chooser.choice
                            self.seconds = won[0]
                stopwatch.keep_only([default, best])
            # Among many candidates, one can win by luck.
            if best is not default and (won := self._compare(stopwatch, best, default, _FINAL_REPEATS)):
                self.seconds, self.default_seconds = won
            else:
                self.choice, self.seconds = {}, self.default_seconds

    def _time(self, stopwatch: Stopwatch, function: Function, too_slow: float = math.inf) -> float:
        return stopwatch.seconds([function], at_least=self._mode.seconds, too_slow=too_slow)

    def _compare(
        self, stopwatch: Stopwatch, candidate: Function, best: Function, repeats: int
    ) -> tuple[float, float] | None:
        """Times the two in turns, and returns both times if the candidate is clearly faster in every turn."""
        ours, theirs = [], []
        for _ in range(1 + repeats):
            ours.append(self._time(stopwatch, candidate, _HOPELESS * self.seconds + _JOB_SECONDS))
            if ours[-1] > _HOPELESS * self.seconds:
                return None
            theirs.append(self._time(stopwatch, best))
            if ours[-1] > _CLEAR_GAIN * theirs[-1]:
                return None
        # A busy machine only ever adds time, so the best is judged by its shortest.
        usual = sorted(ours)[len(ours) // 2]
        return (usual, min(theirs)) if usual <= _CLEAR_GAIN * min(theirs) else None

    def _candidates(self) -> Iterator[tuple[Chooser, Any]]:
        if self._mode.options is None:
            ways = every_way(self._tunable)
            next(ways)
            yield from ways
            return
        settled: dict[str, str] = {}
        while knob := next((knob for knob in self._best.taken if knob not in settled), None):
            taken = self._best.taken[knob]
            for option in self._best.offered[knob][: self._mode.options]:
                if option != taken:
                    self._check()
                    step = self._tunable.make(chooser := Chooser({**settled, knob: option}))
                    if chooser.honoured:
                        yield chooser, step
            settled[knob] = self._best.taken[knob]
