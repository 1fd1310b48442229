"""The names by which the page shows sources."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from ...graph.errors import printable, redact

_SCHEME_AND_USER = re.compile(r"[a-z][a-z0-9+.-]*://([^/]*@)?", re.IGNORECASE)
_PART = re.compile(r"[/\\?&]*[^/\\?&]+")
_SEPARATORS = "/\\?&"


def shown(text: object) -> str:
    """Returns `text` as it may be shown: on one line, with secrets hidden."""
    return printable(redact(str(text)))


def real_names(names: Iterable[str], earlier: Mapping[str, str]) -> dict[str, str]:
    """Returns a mapping from displayed names to real ones. Names that differ only in a password get a number.

    A source keeps the displayed name that it has in the `earlier` mapping, since a viewer may have it open.
    """
    real: dict[str, str] = {}
    known = {name: label for label, name in earlier.items()}
    for name in names:
        if (label := known.get(name)) is None:
            label, number = shown(name), 1
            while label in real or label in earlier:
                label = f"{shown(name)} #{(number := number + 1)}"
        real[label] = name
    return real


def short_names(names: Sequence[str]) -> dict[str, str]:
    """Returns a distinct short form of each name, for a screen that has little room.

    An address loses its scheme and its user. It also loses each part that all the other addresses have, and so
    does a path. A name keeps its full form if the short one would be ambiguous.
    """
    addresses = {name: name[found.end() :] for name in names if (found := _SCHEME_AND_USER.match(name))}
    paths = {name: name for name in names if name not in addresses and re.match(r"[./]|\w:\\|.*\.\w+$", name)}
    short = {name: name for name in names} | _differing_parts(addresses) | _differing_parts(paths)
    owners: dict[str, list[str]] = {}
    for name, text in short.items():
        owners.setdefault(text, []).append(name)
    return {
        name: text if len(owners[text]) == 1 and text not in short else name for name, text in short.items()
    }


def _differing_parts(texts: dict[str, str]) -> dict[str, str]:
    """Leaves out of each text the parts that all of them have in the same place."""
    split = {name: _PART.findall(text) for name, text in texts.items()}
    if len(split) < 2:
        return texts
    common = {place for place, parts in enumerate(zip(*split.values(), strict=False)) if len(set(parts)) == 1}
    short = {}
    for name, parts in split.items():
        kept = [place for place in range(len(parts)) if place not in common] or [len(parts) - 1]
        pieces = (("" if place - 1 in kept else "/…") + parts[place] for place in kept[1:])
        short[name] = parts[kept[0]].lstrip(_SEPARATORS) + "".join(pieces) if parts else name
    return short
