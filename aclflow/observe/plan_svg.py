"""Draws a plan as SVG. All text is on opaque cards, so that it can be read on any background."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from html import escape

from ..graph.errors import printable
from .plan_cards import Card, colour
from .plan_layout import Point, lay_out

_WIDTH, _HEAD, _LINE, _PAD, _METER, _MARGIN, _ARROW = 224, 26, 15, 8, 30, 8, 7
_INNER = _WIDTH - 2 * _PAD
_EDGE, _INK, _FAINT, _ALARM = "#8b98ab", "#1e293b", "#64748b", "#ef4444"
_MONO = 'font-family="ui-monospace,Menlo,Consolas,DejaVu Sans Mono,monospace" font-size="11"'
# The light theme is set by attributes, which still apply where styles are stripped or forbidden.
_DARK = (
    "<style>@media (prefers-color-scheme:dark){.aclflow-plan .card{fill:#1b2331}"
    ".aclflow-plan .words{fill:#e2e8f0}.aclflow-plan .times{fill:#a3b0c2}"
    ".aclflow-plan .kernel{fill-opacity:.34}}</style>"
)


def svg(
    cards: Sequence[Card],
    edges: Sequence[tuple[str, str]],
    shares: Mapping[str, float],
    marked: str | None,
    is_trouble: bool,
    across: bool,
) -> str:
    """Returns the drawing, from top to bottom or `across`.

    Each card that is named in `shares` gets a bar for its busy time. `marked` names the bottleneck's card,
    whose ring is red if that `is_trouble`, and otherwise grey.
    """

    def turned(point: Point) -> Point:
        return point if across else (point[1], point[0])

    heights = {card.name: _height(card, card.name in shares) for card in cards}
    layout = lay_out({name: turned((_WIDTH, height)) for name, height in heights.items()}, edges)
    width, height = (side + 2 * _MARGIN for side in turned(layout.size))
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" class="aclflow-plan" role="img" aria-label="The plan" '
        f'width="{width:.0f}" height="{height:.0f}" viewBox="{-_MARGIN} {-_MARGIN} {width:.0f} {height:.0f}" '
        f'font-family="system-ui,Helvetica,Arial,sans-serif" font-size="12">{_DARK}',
        f'<g transform="matrix({"1 0 0 1" if across else "0 1 1 0"} 0 0)">',
        *map(_edge, layout.routes),
        "</g>",
    ]
    for card in cards:
        x, y = turned(layout.corners[card.name])
        parts.append(
            f'<g class="box{" bottleneck" * (card.name == marked)}" data-name="{escape(printable(card.name))}" '
            f'data-device="{escape(card.device)}" transform="translate({x:.0f} {y:.0f})">'
        )
        ring = (_ALARM if is_trouble else _EDGE) if card.name == marked else None
        parts += [*_card(card, heights[card.name], shares.get(card.name), ring), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _edge(route: Sequence[Point]) -> str:
    """Returns the SVG of an arrow, for a flow from left to right. The caller transposes it for a vertical drawing."""
    *points, (tip, side) = route
    points[-1] = tip - _ARROW, side
    path = f"M{points[0][0]:.0f} {points[0][1]:.0f}"
    for (x, y), (to_x, to_y) in zip(points[1::2], points[2::2], strict=True):
        bend = (x + to_x) / 2
        path += f"H{x:.0f}C{bend:.0f} {y:.0f} {bend:.0f} {to_y:.0f} {to_x:.0f} {to_y:.0f}"
    return (
        f'<path class="edge" d="{path}" fill="none" stroke="{_EDGE}" stroke-width="1.6"/>'
        f'<path d="M{tip:.0f} {side:.0f}l{-_ARROW} -4v8z" fill="{_EDGE}"/>'
    )


def _row_height(lines: Sequence[str], device: str) -> int:
    return len(lines) * _LINE + (_PAD + 2 if device else 2)


def _height(card: Card, metered: bool) -> int:
    return _HEAD + 2 * _PAD - 4 + sum(_row_height(*row) for row in card.rows) + _METER * metered


def _card(card: Card, height: int, share: float | None, ring: str | None) -> Iterator[str]:
    paint = colour(card.device)
    yield f"<title>{escape(card.hint or card.title)}</title>"
    yield (
        f'<rect class="halo" x="-4" y="-4" width="{_WIDTH + 8}" height="{height + 8}" rx="12" fill="none" '
        f'stroke="{ring or _EDGE}" stroke-width="2.5" opacity="{int(bool(ring))}"/>'
    )
    yield (
        f'<rect class="card" width="{_WIDTH}" height="{height}" rx="8" fill="#fff" stroke="{paint}" '
        f'stroke-width="1.2" stroke-dasharray="{"5 3" if card.gated else "none"}"/>'
    )
    yield f'<path d="M0 {_HEAD}V8q0-8 8-8H{_WIDTH - 8}q8 0 8 8V{_HEAD}z" fill="{paint}"/>'
    yield f'<text x="{_PAD + 4}" y="17.5" fill="#fff" font-weight="600">{escape(card.title)}</text>'
    yield f'<text x="{_WIDTH - _PAD - 4}" y="17.5" fill="#fff" text-anchor="end">{escape(card.device)}</text>'
    top = _HEAD + _PAD
    for lines, device in card.rows:
        if device:
            yield (
                f'<rect class="kernel" x="{_PAD}" y="{top}" width="{_INNER}" rx="5" '
                f'height="{_row_height(lines, device) - 4}" fill="{colour(device)}" fill-opacity=".13"/>'
            )
        for number, line in enumerate(lines):
            y = top + 11 + 3 * bool(device) + number * _LINE
            yield f'<text class="words" x="{_PAD + 4}" y="{y}" fill="{_INK}" {_MONO}>{escape(line)}</text>'
        top += _row_height(lines, device)
    if share is not None:
        bar = f'x="{_PAD}" y="{top + 4}" height="6" rx="3"'
        yield f'<rect {bar} width="{_INNER}" fill="{_EDGE}" fill-opacity=".3"/>'
        yield f'<rect class="busy" {bar} width="{share * _INNER:.1f}" data-full="{_INNER}" fill="{paint}"/>'
        yield (
            f'<text class="times" x="{_PAD + 4}" y="{top + 25}" font-size="11" fill="{_FAINT}">'
            f"busy {share:.0%} · waiting {1 - round(share, 2):.0%}</text>"
        )
