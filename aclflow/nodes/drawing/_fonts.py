"""Finds fonts, and chooses one for each character.

A character is drawn in the user's font if that has it, then in the font that comes with Pillow, which covers ASCII,
and then in the first of the system's fonts that has it, in fontconfig's order.
"""

from __future__ import annotations

import io
import logging
import os
import subprocess
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path

from PIL import ImageFont

from ...graph.errors import GraphError, brief
from ..build import checks as check

_log = logging.getLogger("aclflow")
_FONTCONFIG_SECONDS = 30  # Its first call may have to index the fonts.
_MAX_FONT_BYTES = 1 << 26
_TEST_SIZE = 24
_NO_CHARACTER = "\uffff"  # No font has it, so it shows a font's sign for a missing glyph.


@dataclass(frozen=True)
class Font:
    """Face number `index` of a font file, which is given by its `path` or its `content`. `Font()` is Pillow's own."""

    path: str | None = None
    index: int = 0
    content: bytes | None = field(default=None, repr=False)


BUILT_IN = Font()
_has_warned = False


def _open(font: Font, size: int, layout: ImageFont.Layout | None = None) -> ImageFont.FreeTypeFont:
    if font == BUILT_IN:
        built_in = ImageFont.load_default(size)
        assert isinstance(built_in, ImageFont.FreeTypeFont)
        return built_in
    return ImageFont.truetype(
        font.path or io.BytesIO(font.content or b""), size, font.index, layout_engine=layout
    )


@lru_cache(maxsize=16)
def sized(font: Font, size: int) -> ImageFont.FreeTypeFont:
    """Returns a font at a size in pixels. Pillow shapes its text with Raqm, if that is available."""
    return _open(font, size)


def _ask_fontconfig(*command: str) -> list[Font]:
    """Returns the fonts that a command of fontconfig lists, or none if fontconfig is absent or fails."""
    try:
        listed = subprocess.run(
            [command[0], "--format=%{index} %{file}\n", *command[1:]],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_FONTCONFIG_SECONDS,
            check=True,
        ).stdout
    except (OSError, ValueError, subprocess.SubprocessError):
        return []
    entries = (os.fsdecode(line).partition(" ") for line in listed.splitlines())
    return [Font(path, int(index)) for index, _, path in entries if index.isdigit()]


@cache
def system_fonts() -> list[Font]:
    return _ask_fontconfig("fc-match", "--sort", "sans-serif")


def _installed(family: str) -> Font | None:
    """Returns the regular face of an installed family. `fc-match` alone would put another family in its place."""
    pattern = "".join("\\" + each if each in "\\-:," else each for each in family)
    faces = _ask_fontconfig("fc-list", "--", pattern)
    return next(iter(_ask_fontconfig("fc-match", "--", pattern)), None) if faces else None


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:
        return False


def checked_font(font: object) -> Font:
    """Reads the font that `font=` names. Its content goes with the graph, so workers need not have the file."""
    if font is None:
        return BUILT_IN
    valid = "use the path of a TrueType or OpenType file, or the name of an installed family"
    if not isinstance(font, str | os.PathLike) or not os.fspath(font):
        raise GraphError(f"font={brief(font)} is not valid; {valid}")
    path = check.file_path(font)
    found = Font(str(path)) if _is_file(path) else _installed(os.fsdecode(font))
    if found is None or found.path is None:
        raise GraphError(f"font={brief(os.fspath(font))} was not found; {valid}")
    try:
        if (file := Path(found.path)).stat().st_size > _MAX_FONT_BYTES:
            raise OSError(f"it is larger than {_MAX_FONT_BYTES >> 20} MiB")
        loaded = Font(None, found.index, file.read_bytes())
        _open(loaded, _TEST_SIZE)
    except OSError as error:
        raise GraphError(f"font={brief(os.fspath(font))} cannot be read ({error}); {valid}") from None
    return loaded


@lru_cache(maxsize=16)
def _unshaped(font: Font) -> ImageFont.FreeTypeFont:
    return _open(font, _TEST_SIZE, ImageFont.Layout.BASIC)


@lru_cache(maxsize=1 << 14)
def has_glyph(font: Font, character: str) -> bool:
    """Returns whether a font can draw a character. Pillow does not say, so this compares it with a missing one."""
    try:
        glyph, missing = (_unshaped(font).getmask(each) for each in (character, _NO_CHARACTER))
    except OSError:  # The file is damaged, or has only bitmaps of another size.
        return False
    return (glyph.size, bytes(glyph)) != (missing.size, bytes(missing))


@lru_cache(maxsize=1 << 14)
def font_for(character: str, preferred: Font) -> Font:
    """Returns the first font that has a character. If none has, it warns, once in a process, and gives `preferred`."""
    global _has_warned
    own = [each for each in (preferred, BUILT_IN) if has_glyph(each, character)]
    for font in own or (each for each in system_fonts() if has_glyph(each, character)):
        return font
    if not _has_warned:
        _has_warned = True
        _log.warning(
            "no font has the character %r (U+%04X), so it and any others that are missing are drawn as boxes; "
            "give font= a file that has it, or install fontconfig and a font for its script, such as Noto",
            character,
            ord(character),
        )
    return preferred
