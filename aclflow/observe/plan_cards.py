"""The cards, or labelled boxes, of which a plan's drawing consists, and their rendering as DOT."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from ..graph.errors import printable

_LINE_LENGTH = 30  # characters
MAX_ROWS, _MAX_NAMES, _MAX_LINES = 8, 4, 4
_ENDS = "#64748b"
_COLOURS = {"host": "#b45309", "cpu": "#7c3aed", "auto": "#2563eb"}
_SERIES = {"cl": ("#2563eb", "#0e7490", "#4338ca"), "gles": ("#15803d", "#4d7c0f", "#0f766e")}
_OTHER = ("#be185d",)


class Row(NamedTuple):
    """Some lines of text on a card. A row that has a `device` stands for a kernel."""

    lines: Sequence[str]
    device: str = ""


class Card(NamedTuple):
    """One box of a drawing. Edges refer to it by `name`, and `hint` is its tooltip."""

    name: str
    title: str
    device: str
    rows: Sequence[Row]
    hint: str = ""
    gated: bool = False


def colour(device: str) -> str:
    """Returns the colour of a device, which is dark enough for white text."""
    kind, _, number = device.partition(":")
    series = _SERIES.get(kind, _OTHER)
    index = int(number) if number.isdecimal() else 0
    return _COLOURS.get(kind, series[index % len(series)]) if device else _ENDS


def clipped(text: str) -> str:
    """Returns `text` shortened in the middle to fit on one line of a card."""
    text, half = printable(text), _LINE_LENGTH // 2
    return text if len(text) <= _LINE_LENGTH else f"{text[: half - 1]}…{text[-half:]}"


def name_rows(names: Sequence[str]) -> list[Row]:
    """Returns a row for each of the first few names, and one that counts the rest."""
    return first_rows([Row([clipped(name)]) for name in names], _MAX_NAMES)


def first_rows(rows: list[Row], count: int) -> list[Row]:
    """Returns the first `count` rows and one that counts the rest, or all the rows if that is no longer."""
    return rows if len(rows) <= count + 1 else [*rows[:count], Row([f"and {len(rows) - count:,} more"])]


def wrapped(text: str) -> list[str]:
    """Returns `text` wrapped to a card's width, and cut off after a few lines."""
    return textwrap.wrap(printable(text), _LINE_LENGTH, max_lines=_MAX_LINES, placeholder=" …")


def dot(cards: Sequence[Card], edges: Sequence[tuple[str, str]]) -> str:
    """Returns the cards and the edges between them in Graphviz's DOT language."""
    lines = ["digraph plan {", '  node [shape=plain, fontname="Helvetica", fontsize=11];']
    lines.append(f'  edge [color="{_ENDS}"];')
    names = {}
    for number, card in enumerate(cards):
        names[card.name] = f"n{number}"
        title = _label(card.title + f" · {card.device}" * bool(card.device))
        cells = [f'<td bgcolor="{colour(card.device)}"><font color="white"><b>{title}</b></font></td>']
        for row in card.rows:
            tint = f' bgcolor="{colour(row.device)}22"' * bool(row.device)
            cells.append(f"<td{tint}>{'<br/>'.join(map(_label, row.lines))}</td>")
        table = "".join(f"<tr>{cell}</tr>" for cell in cells)
        style = f'color="{colour(card.device)}" bgcolor="white" cellborder="0" cellpadding="4"'
        lines.append(f"  n{number} [label=<<table {style}>{table}</table>>];")
    lines += [f"  {names[start]} -> {names[end]};" for start, end in edges]
    return "\n".join([*lines, "}\n"])


def _label(text: str) -> str:
    """Escapes text for Graphviz's HTML labels, in which only entities and the backslash are special."""
    return escape(text, quote=False).replace("\\", "\\\\")
