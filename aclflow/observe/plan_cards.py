"""What each box of a plan's drawing says, and the drawing as DOT."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby
from pathlib import PurePath
from typing import NamedTuple

from ..graph.errors import printable
from .plan import RESULTS, SOURCE, Plan, PlannedStage

LETTERS = 30  # to a line
_ROWS, _NAMES, _LINES = 8, 4, 4
_ENDS = "#64748b"
_COLOURS = {"host": "#b45309", "cpu": "#7c3aed", "auto": "#2563eb"}
_SERIES = {"cl": ("#2563eb", "#0e7490", "#4338ca"), "gles": ("#15803d", "#4d7c0f", "#0f766e")}
_OTHER = ("#be185d",)


class Row(NamedTuple):
    """A row with a `device` is a kernel."""

    lines: Sequence[str]
    device: str = ""


class Card(NamedTuple):
    name: str
    title: str
    device: str
    rows: Sequence[Row]
    hint: str = ""
    gated: bool = False


def colour(device: str) -> str:
    """White text can be read on each."""
    kind, _, number = device.partition(":")
    series = _SERIES.get(kind, _OTHER)
    index = int(number) if number.isdecimal() else 0
    return _COLOURS.get(kind, series[index % len(series)]) if device else _ENDS


def cards(plan: Plan) -> Iterator[Card]:
    count = len(plan.sources)
    yield Card(SOURCE, "Source" if count == 1 else f"{count:,} sources", "", _listed(plan.sources))
    yield from map(_card, plan.stages)
    if plan.results:
        yield Card(RESULTS, "Results", "", _listed(plan.results))


def _clipped(text: str) -> str:
    text, half = printable(text), LETTERS // 2
    return text if len(text) <= LETTERS else f"{text[: half - 1]}…{text[-half:]}"


def _listed(names: Sequence[str]) -> list[Row]:
    return _first([Row([_clipped(name)]) for name in names], _NAMES)


def _first(rows: list[Row], count: int) -> list[Row]:
    return rows if len(rows) <= count + 1 else [*rows[:count], Row([f"and {len(rows) - count:,} more"])]


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(printable(text), LETTERS, max_lines=_LINES, placeholder=" …")


def _card(stage: PlannedStage) -> Card:
    rows = []
    for (nodes, device), alike in groupby(stage.kernels, lambda kernel: (kernel.nodes, kernel.device)):
        launches = sum(kernel.launches for kernel in alike)
        rows.append(Row(_wrapped(" + ".join(nodes) + f" ({launches:,} launches)" * (launches > 1)), device))
    rows = rows or [Row(_wrapped(", ".join(stage.nodes)))]
    if stage.device == "host" and ":" in stage.site:
        rows.append(Row([_clipped(PurePath(stage.site).name)]))
    title = f"Stage {stage.name.partition(':')[0]}{' · gated' * stage.gated}"
    hint = printable(", ".join(stage.nodes))
    return Card(stage.name, title, printable(stage.device), _first(rows, _ROWS), hint, stage.gated)


def dot(plan: Plan) -> str:
    """Labels are Graphviz's HTML, in which only entities are special, and a backslash."""
    lines = ["digraph plan {", '  node [shape=plain, fontname="Helvetica", fontsize=11];']
    lines.append(f'  edge [color="{_ENDS}"];')
    names = {}
    for number, card in enumerate(cards(plan)):
        names[card.name] = f"n{number}"
        title = _label(card.title + f" · {card.device}" * bool(card.device))
        cells = [f'<td bgcolor="{colour(card.device)}"><font color="white"><b>{title}</b></font></td>']
        for row in card.rows:
            tint = f' bgcolor="{colour(row.device)}22"' * bool(row.device)
            cells.append(f"<td{tint}>{'<br/>'.join(map(_label, row.lines))}</td>")
        table = "".join(f"<tr>{cell}</tr>" for cell in cells)
        style = f'color="{colour(card.device)}" bgcolor="white" cellborder="0" cellpadding="4"'
        lines.append(f"  n{number} [label=<<table {style}>{table}</table>>];")
    lines += [f"  {names[start]} -> {names[end]};" for start, end in plan.edges]
    return "\n".join([*lines, "}\n"])


def _label(text: str) -> str:
    return escape(text, quote=False).replace("\\", "\\\\")
