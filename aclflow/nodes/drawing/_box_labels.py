"""What the labels of `draw_boxes` say, and the atlas from which they are put together on the device.

The atlas has a *piece* of rendered text for each digit, sign and class name, so a label needs nothing from the host.
It is an array of words: the zoom, the pieces' height, each piece's width and first byte, and then their coverage.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from ...graph.errors import GraphError, brief
from ...graph.params import Param
from ...graph.records import Array
from ._fonts import Font, checked_font
from ._lettering import line_height, margin, render

MAX_TEXT_SCALE = 32
TEXT_WORDS = 40  # room for a label's length, its margins, and the longest class number, track id and score
_LONGEST_NAME = 40
_SIZE_PER_SCALE = 9
_LARGEST_RENDERED = 4  # Larger scales repeat the pixels of a smaller size, which bounds the atlas.
_SIGNS = "0123456789-.# "
_MARGIN, _NAMES = len(_SIGNS), len(_SIGNS) + 1
_ZOOM, _HEIGHT, _PIECES = range(3)
ATLAS_CONSTANTS = {
    **dict(zip(("MINUS", "POINT", "HASH", "SPACE"), map(_SIGNS.index, "-.# "), strict=True)),
    "MARGIN": _MARGIN,
    "NAMES": _NAMES,
    "ZOOM": _ZOOM,
    "PIECE_HEIGHT": _HEIGHT,
    "PIECES": _PIECES,
    "TEXT_WORDS": TEXT_WORDS,
}


def _spelt(text: str) -> list[int]:
    return [_SIGNS.index(each) for each in text]


@dataclass(frozen=True)
class LabelFormat:
    """The contents of a box's label: its class and track if `labels`, and its score if `scores`.

    If its scale `may_change`, every atlas has the length of the largest.
    """

    labels: bool
    names: tuple[str, ...]
    scores: bool
    font: Font
    may_change: bool
    _atlases: dict[int, Array] = field(default_factory=dict, compare=False)

    def _pieces(self, kind: int, score: float, track: int) -> list[int]:
        words = []
        if self.labels:
            if 0 <= kind < len(self.names):
                words.append([_NAMES + kind] if self.names[kind] else [])
            elif self.names or track < 0:
                words.append(_spelt(str(kind)))
            if track >= 0:
                words.append(_spelt(f"#{track}"))
        if self.scores and abs(score) < 1e9:
            hundredths = np.rint(np.float32(score) * np.float32(100))
            words.append(_spelt(f"{hundredths / 100:.2f}" if abs(score) < 10 else str(round(score))))
        return [piece for word in words if word for piece in (*_spelt(" "), *word)][1:]

    def coverage(self, atlas: Array | None, kind: int, score: float, track: int) -> Array | None:
        """Returns the bitmap of a box's label, or None if it has none."""
        if atlas is None or not (pieces := self._pieces(kind, score, track)):
            return None
        zoom, height, content = atlas[_ZOOM], atlas[_HEIGHT], atlas.view(np.uint8)
        places = (atlas[_PIECES + 2 * each :][:2] for each in (_MARGIN, *pieces, _MARGIN))
        row = np.hstack([content[start:][: height * width].reshape(height, width) for width, start in places])
        return row.repeat(zoom, 0).repeat(zoom, 1)

    def _render(self, size: int) -> Array:
        bitmaps = [render(each, size, self.font) for each in (*_SIGNS, *self.names)]
        bitmaps.insert(_MARGIN, np.zeros((line_height(size), margin(size)), np.uint8))
        starts = np.cumsum([4 * (_PIECES + 2 * len(bitmaps)), *(each.size for each in bitmaps)])
        places = np.column_stack([[each.shape[1] for each in bitmaps], starts[:-1]])
        header = np.array([1, line_height(size), *places.ravel()], np.int32)
        content = header.tobytes() + b"".join(each.tobytes() for each in bitmaps)
        return np.frombuffer(content + bytes(-len(content) % 4), np.int32)

    def _rendered(self, size: int) -> Array:
        if size not in self._atlases:
            self._atlases[size] = self._render(size)
        return self._atlases[size]

    def atlas(self, text_scale: float) -> Array:
        """Returns the atlas for a scale."""
        scale = round(text_scale)
        zoom = -(-scale // _LARGEST_RENDERED)
        words = self._rendered(round(_SIZE_PER_SCALE * scale / zoom))
        room = len(self._rendered(_SIZE_PER_SCALE * _LARGEST_RENDERED)) if self.may_change else len(words)
        # Hinting can make a smaller size a little wider, so an atlas that may change has room to spare.
        atlas = np.zeros(room + room // 8 * self.may_change, np.int32)
        atlas[: len(words)] = words
        atlas[_ZOOM] = zoom
        return atlas


def checked_label_format(labels: object, scores: bool, font: object, text_scale: object) -> LabelFormat:
    names: list[object] = []
    if not isinstance(labels, bool):
        is_list = isinstance(labels, Iterable) and not isinstance(labels, str | Mapping)
        names = list(labels) if is_list else [None]  # type: ignore[call-overload]
    if not all(isinstance(name, str) for name in names):
        raise GraphError(f"labels={brief(labels)} is not valid; use True, False or a list of class names")
    lines = tuple(" ".join(str(name).split())[:_LONGEST_NAME] for name in names)
    return LabelFormat(labels is not False, lines, scores, checked_font(font), isinstance(text_scale, Param))
