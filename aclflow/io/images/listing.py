"""Finds the images that a folder or a pattern stands for."""

from __future__ import annotations

import glob
import logging
import re
from pathlib import Path

from ...graph.errors import SourceError
from .formats import SUFFIXES, format_of_file, is_animation

_log = logging.getLogger("aclflow")
_RAW_SUFFIXES = ".3fr .arw .cr2 .cr3 .crw .dng .iiq .nef .nrw .orf .pef .raf .raw .rw2 .srw .x3f"
_OTHER_SUFFIXES = ".cur .dcm .dpx .emf .eps .exr .fit .fits .hdr .heics .icns .jls .jxl .jxr .svg .wmf .xcf"
_UNREAD_SUFFIXES = frozenset(f"{_RAW_SUFFIXES} {_OTHER_SUFFIXES}".split())
# A data set has one of these for each image, so they are not opened.
_LABEL_SUFFIXES = {".csv", ".json", ".txt", ".xml"}
_NAMES_SHOWN = 5


def _natural_key(path: Path) -> list[object]:
    """Returns a key for sorting that puts img2 before img10."""
    parts = re.split(r"(\d+)", str(path).casefold())
    return [int(part) if number % 2 else part for number, part in enumerate(parts)]


def is_image_source(name: str) -> bool:
    """Returns whether a command-line argument is for `images`. An animation is for `video`, which keeps its times."""
    if "://" in name:
        return False
    path = Path(name)
    if path.is_dir() or ("*" in name and not path.exists()):
        return True
    return path.suffix.lower() in SUFFIXES and not is_animation(path)


def _glob_pattern(pattern: Path) -> str:
    """Returns a user's pattern for `glob`. Existing folders are escaped, and `*.jpg` also matches `A.JPG`."""
    folder = next((each for each in pattern.parents if each.is_dir()), Path())
    rest, suffix = pattern.relative_to(folder), pattern.suffix.lower()
    if suffix in SUFFIXES:
        rest = rest.with_suffix("." + "".join(f"[{letter}{letter.upper()}]" for letter in suffix[1:]))
    return str(glob.escape(str(folder)) / rest)


def _looks_like_a_picture(path: Path) -> bool:
    suffix = path.suffix.lower()
    return suffix in _UNREAD_SUFFIXES or (suffix not in _LABEL_SUFFIXES and format_of_file(path) is not None)


def _visible(folder: Path) -> list[Path]:
    try:
        return [path for path in folder.iterdir() if not path.name.startswith(".")]
    except OSError as error:
        raise SourceError(f"cannot read {str(folder)!r}: {error.strerror}") from None


def _left_out(entries: list[Path]) -> str:
    """Returns a sentence about the files of a folder that look like pictures but are not listed, or "" if none do."""
    others = (path for path in entries if path.suffix.lower() not in SUFFIXES)
    pictures = sorted(filter(_looks_like_a_picture, others), key=_natural_key)
    if not pictures:
        return ""
    names = ", ".join(repr(path.name) for path in pictures[:_NAMES_SHOWN])
    more = f" and {len(pictures) - _NAMES_SHOWN:,} more" if len(pictures) > _NAMES_SHOWN else ""
    return (
        f"left out {names}{more}: a folder's images must have the suffix of a format that is read, "
        "such as .jpg, .png or .tif; convert or rename them"
    )


def list_images(pattern: Path, *, warn: bool = False) -> list[Path]:
    """Returns the files that a folder, a pattern or one file's name stands for, in natural order.

    A folder gives the files whose suffix is that of a format that is read, except hidden ones. With `warn`, a
    warning names its other files that look like pictures.
    """
    left_out = ""
    if pattern.is_dir():
        entries = _visible(pattern)
        found = [path for path in entries if path.suffix.lower() in SUFFIXES and not path.is_dir()]
        left_out = _left_out(entries) if warn else ""
    elif pattern.exists():
        found = [pattern]
    else:
        matches = map(Path, glob.glob(_glob_pattern(pattern), recursive=True))  # noqa: PTH207 (it may be absolute)
        found = [path for path in matches if not path.is_dir()]
    if not found:
        raise SourceError(f"no image file was found at {str(pattern)!r}{left_out and '; '}{left_out}")
    if left_out:
        _log.warning("in %r, %s", str(pattern), left_out)
    return sorted(found, key=_natural_key)
