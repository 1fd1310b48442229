"""A run's plan as plain data, which can be pickled and drawn."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby
from pathlib import PurePath

from ..graph.errors import printable
from .bottleneck import bottleneck, busy_shares
from .plan_cards import MAX_ROWS, Card, Row, clipped, dot, first_rows, name_rows, wrapped
from .plan_svg import svg
from .stats import Stats

# The two ends of `Plan.edges`. A stage's name begins with its number, so none is like these.
SOURCE, RESULTS = "source", "results"


@dataclass(frozen=True)
class PlannedKernel:
    """One step that a stage runs on a device.

    `nodes` names the nodes that were fused into the step, and `launches` is its number of kernel launches. `device`
    differs from the stage's device if those nodes had to move to another one.
    """

    nodes: tuple[str, ...]
    device: str
    launches: int


@dataclass(frozen=True)
class PlannedStage:
    """One stage of a plan, which is a group of nodes that run together.

    - `name` is the stage's key in `Stats.stages`.
    - `device` is "host" for Python functions and sinks.
    - `kernels` lists the kernels for the most recent frame, so it is empty before the first frame.
    - `site` is the line of your code that created the stage's first node.
    - `gated` is true if the stage is skipped on some frames.
    """

    name: str
    device: str
    nodes: tuple[str, ...]
    kernels: tuple[PlannedKernel, ...] = ()
    site: str = ""
    gated: bool = False


@dataclass(frozen=True)
class Plan:
    """Describes how a graph is divided into stages and placed on devices. It is plain data, and can be pickled.

    In `stages`, each stage comes after the stages that it reads from. `edges` contains pairs of stage names, in which
    "source" and "results" stand for the two ends of the graph.
    """

    sources: tuple[str, ...]
    stages: tuple[PlannedStage, ...]
    results: tuple[str, ...]
    edges: tuple[tuple[str, str], ...]

    def svg(self, stats: Stats | None = None, *, since: Stats | None = None, across: bool = False) -> str:
        """Returns a self-contained SVG drawing of the plan, from top to bottom, or from left to right with `across`.

        If you pass `stats`, the drawing shows each stage's busy and waiting time, and outlines the bottleneck. The
        times cover the whole run, or the period after the earlier snapshot `since`. The outline is red only if there is
        a problem, and a live run that keeps up has no outline.
        """
        shares, marked, is_trouble = {}, None, False
        if stats is not None:
            shares, limit = busy_shares(stats, since), bottleneck(stats, since)
            marked = {"source": SOURCE, "consumer": RESULTS}.get(limit.kind or "", limit.stage)
            marked, is_trouble = None if limit.keeps_up else marked, limit.is_trouble
        return svg(_cards(self), self.edges, shares, marked, is_trouble, across)

    def dot(self) -> str:
        """Returns the drawing in Graphviz's DOT language."""
        return dot(_cards(self), self.edges)

    def _repr_svg_(self) -> str:
        return self.svg()


def _cards(plan: Plan) -> list[Card]:
    count = len(plan.sources)
    cards = [Card(SOURCE, "Source" if count == 1 else f"{count:,} sources", "", name_rows(plan.sources))]
    cards += map(_stage_card, plan.stages)
    if plan.results:
        cards.append(Card(RESULTS, "Results", "", name_rows(plan.results)))
    return cards


def _stage_card(stage: PlannedStage) -> Card:
    rows = []
    for (nodes, device), alike in groupby(stage.kernels, lambda kernel: (kernel.nodes, kernel.device)):
        launches = sum(kernel.launches for kernel in alike)
        rows.append(Row(wrapped(" + ".join(nodes) + f" ({launches:,} launches)" * (launches > 1)), device))
    # Only the stage's name says which function a node on the host calls.
    label = stage.name.partition(": ")[2] if stage.device == "host" else ""
    rows = rows or [Row(wrapped(label if len(stage.nodes) == 1 and label else ", ".join(stage.nodes)))]
    if stage.device == "host" and ":" in stage.site:
        rows.append(Row([clipped(PurePath(stage.site).name)]))
    title = f"Stage {stage.name.partition(':')[0]}{' · gated' * stage.gated}"
    hint = printable(", ".join(stage.nodes))
    return Card(stage.name, title, printable(stage.device), first_rows(rows, MAX_ROWS), hint, stage.gated)
