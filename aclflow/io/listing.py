"""Finds the images that a folder or a pattern stands for."""

from __future__ import annotations

import glob
import re
from pathlib import Path

from ..graph.errors import SourceError

_IMAGE_SUFFIXES = {".bmp", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}


def _natural(path: Path) -> list[object]:
    """Puts img2 before img10."""
    parts = re.split(r"(\d+)", str(path).casefold())
    return [int(part) if number % 2 else part for number, part in enumerate(parts)]


def is_image_source(name: str) -> bool:
    if "://" in name:
        return False
    path = Path(name)
    return path.is_dir() or path.suffix.lower() in _IMAGE_SUFFIXES or ("*" in name and not path.exists())


def _widened(pattern: Path) -> str:
    """A folder that exists is no pattern, whatever its name holds, and `*.jpg` also finds `A.JPG`."""
    folder = next((each for each in pattern.parents if each.is_dir()), Path())
    rest, suffix = pattern.relative_to(folder), pattern.suffix.lower()
    if suffix in _IMAGE_SUFFIXES:
        rest = rest.with_suffix("." + "".join(f"[{letter}{letter.upper()}]" for letter in suffix[1:]))
    return str(glob.escape(str(folder)) / rest)


def list_images(pattern: Path) -> list[Path]:
    if pattern.is_dir():
        images = (path for path in pattern.iterdir() if path.suffix.lower() in _IMAGE_SUFFIXES)
        found = [path for path in images if not path.name.startswith(".")]
    elif pattern.exists():
        found = [pattern]
    else:
        matches = map(Path, glob.glob(_widened(pattern), recursive=True))  # noqa: PTH207 (it may be absolute)
        found = [path for path in matches if not path.is_dir()]
    if not found:
        raise SourceError(f"no image file was found at {str(pattern)!r}")
    return sorted(found, key=_natural)
