"""Makes one stream of the sources on a command line."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import nodes as n
from ..graph.errors import GraphError
from ..graph.joins import MAX_NAME, source_of, unused_name
from ..graph.stream import Stream
from ..io.images.listing import is_image_source

_SCENE_FRAMES = 300
_LONGEST = MAX_NAME - 10  # leaves room for a number


def _is_one_image(word: str) -> bool:
    path = Path(word)
    return is_image_source(word) and not path.is_dir() and (path.exists() or not set(word) & set("*?["))


def _opened(word: str, reading: Mapping[str, Any]) -> tuple[Stream, str, str]:
    """Returns a source, its name, and a longer name to use if another source has the same."""
    if is_image_source(word):
        return n.images(word), Path(word).resolve().name if Path(word).is_dir() else word, word
    stream = n.video(word, **reading)
    label = source_of(stream._origin).label
    return stream, label, word if os.path.lexists(word) else label


def open_sources(
    words: Sequence[str], *, endless: bool = False, reading: Mapping[str, Any] | None = None
) -> Stream:
    """Returns the stream of these sources. Single images form one source together, and any other word is its own.

    With no words, the source is a generated scene. If `endless`, that plays in real time and never ends.
    `reading` has keyword arguments for `n.video`.
    """
    cutting = [name for name in reading or () if name != "hardware"]
    if cutting and (not words or any(map(is_image_source, words))):
        raise GraphError(f"--{cutting[0]} is for videos and cameras; give only those as sources")
    if words.count("-") > 1:
        raise GraphError("standard input can be read only once; give `-` once")
    stills = [word for word in words if _is_one_image(word)]
    found = [_opened(word, reading or {}) for word in words if not _is_one_image(word)]
    if stills:
        found.append((n.images(stills), "images", "images"))
    if len(found) <= 1:
        return found[0][0] if found else n.pattern(count=None if endless else _SCENE_FRAMES, pace=endless)
    uses = Counter(name for _, name, _ in found)
    named: dict[str, Stream] = {}
    for stream, short, long in found:
        named[unused_name((short if uses[short] == 1 else long)[-_LONGEST:], named)] = stream
    return n.merge(named)
