"""A run's plan as plain data, which can be pickled and drawn."""

from __future__ import annotations

from dataclasses import dataclass

from .stats import Stats

# The two ends of `Plan.edges`. A stage's name begins with its number, so none is like these.
SOURCE, RESULTS = "source", "results"


@dataclass(frozen=True)
class PlannedKernel:
    """One step on a device. Several `nodes` have fused; `device` differs from the stage's if they moved."""

    nodes: tuple[str, ...]
    device: str
    launches: int


@dataclass(frozen=True)
class PlannedStage:
    """`name` is its key in `Stats.stages`, and `device` is "host" for Python nodes and sinks.

    `kernels` are those of the latest frame, so there are none before the first. `site` is the user's
    line that built the first node, and a `gated` stage is skipped on some frames.
    """

    name: str
    device: str
    nodes: tuple[str, ...]
    kernels: tuple[PlannedKernel, ...] = ()
    site: str = ""
    gated: bool = False


@dataclass(frozen=True)
class Plan:
    """Each stage comes after those that it reads. `edges` join stages by name, "source" and "results"."""

    sources: tuple[str, ...]
    stages: tuple[PlannedStage, ...]
    results: tuple[str, ...]
    edges: tuple[tuple[str, str], ...]

    def svg(self, stats: Stats | None = None, *, since: Stats | None = None, across: bool = False) -> str:
        """A drawing that needs no other file, from top to bottom or `across`.

        With `stats` it shows each stage's busy and waiting time and marks the bottleneck, over the whole
        run or `since` an earlier record.
        """
        from .plan_svg import svg

        return svg(self, stats, since, across)

    def dot(self) -> str:
        """The drawing in Graphviz's language."""
        from .plan_cards import dot

        return dot(self)

    def _repr_svg_(self) -> str:
        return self.svg()
