"""Turns text into a bitmap of coverage, from 0 to 255, with Pillow."""

from __future__ import annotations

import math
import threading
import unicodedata

import cachetools
import numpy as np
from PIL import Image, ImageDraw

from ...graph.errors import GraphError
from ...graph.records import Array
from ._fonts import Font, font_for, has_glyph, sized

MAX_CHARACTERS = 4096
MAX_TEXT_SIZE = 512
_MAX_PIXELS = 1 << 25
_CACHE_BYTES, _ENTRY_BYTES = 1 << 22, 512
_LINE_HEIGHT, _BASELINE = 1.25, 0.97  # in units of the font's size
# Spaces, joiners and marks of direction need no glyph, and stay in the font of the character before them.
_INVISIBLE = "Zs", "Cf"
_VARIATION_SELECTORS = "\ufe00", "\ufe0f"


def line_height(size: int) -> int:
    return math.ceil(_LINE_HEIGHT * size)


def margin(size: int) -> int:
    """Returns the blank width on each side of a text."""
    return -(-size // 5)


def _needs_glyph(character: str) -> bool:
    low, high = _VARIATION_SELECTORS
    return unicodedata.category(character) not in _INVISIBLE and not low <= character <= high


def _runs(line: str, preferred: Font) -> list[tuple[str, Font]]:
    """Splits a line into runs of one font, from left to right. It is one run if a font that it needs has it all."""
    fonts = {each: font_for(each, preferred) for each in line if _needs_glyph(each)}
    for font in dict.fromkeys(fonts.values()):
        # A font that the user chose draws all that it can.
        if (preferred.content is None or font == preferred) and all(has_glyph(font, each) for each in fonts):
            return [(line, font)]
    runs: list[tuple[str, Font]] = []
    for character in line:
        own = fonts.get(character)
        is_letter = unicodedata.category(character).startswith("L")
        if runs and (own in (None, runs[-1][1]) or (not is_letter and has_glyph(runs[-1][1], character))):
            runs[-1] = runs[-1][0] + character, runs[-1][1]
        else:
            runs.append((character, own or preferred))
    directions = (each for each in map(unicodedata.bidirectional, line) if each in ("L", "R", "AL"))
    return runs if next(directions, "L") == "L" else runs[::-1]


def _printable(line: str) -> str:
    """Composes accents with their letters, and replaces control characters and lone surrogates."""
    replacements = {"Cc": " ", "Cs": "?"}
    composed = unicodedata.normalize("NFC", line.expandtabs(4))
    return "".join(replacements.get(unicodedata.category(each), each) for each in composed)


def check_length(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise GraphError(f"a text of {len(text):,} characters is too long; it may have {MAX_CHARACTERS:,}")


@cachetools.cached(
    cachetools.LRUCache(_CACHE_BYTES, lambda bitmap: bitmap.nbytes + _ENTRY_BYTES), lock=threading.Lock()
)
def render(text: str, size: int, font: Font, padding: int = 0) -> Array:
    """Returns the coverage of a text, whose lines are each `line_height` high, with `padding` on either side."""
    check_length(text)
    placed, width = [], 0.0
    lines = text.splitlines() or [""]
    for number, line in enumerate(lines):
        left, baseline = 0.0, number * line_height(size) + round(_BASELINE * size)
        for run, run_font in _runs(_printable(line), font):
            face = sized(run_font, size)
            placed.append(((padding + left, baseline), run, face))
            left += face.getlength(run)
        width = max(width, left)
    shape = math.ceil(width) + 2 * padding, len(lines) * line_height(size)
    if math.prod(shape) > _MAX_PIXELS:
        raise GraphError(
            f"a text of {shape[0]}x{shape[1]} pixels is too large; it may cover {_MAX_PIXELS:,}, so lower its size"
        )
    bitmap = Image.new("L", shape)
    pen = ImageDraw.Draw(bitmap)
    for position, run, face in placed:
        pen.text(position, run, fill=255, font=face, anchor="ls")
    return np.asarray(bitmap)
