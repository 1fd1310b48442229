"""The paths in a site file, which are relative to that file."""

from __future__ import annotations

import os
import re
from pathlib import Path

from ..graph.errors import GraphError
from .syntax import BACKSLASHES


def resolved(text: str, folder: Path) -> Path:
    """Returns the path that `text` means in a file in `folder`. Backslashes may separate its folders."""
    if re.search(r"[\0-\x1f]", text):  # as in "clips\new", which TOML reads as two lines
        raise GraphError(f"the path has a control character, since {BACKSLASHES}")
    if os.name != "nt" and re.match(r"[A-Za-z]:[\\/]|\\\\", text):
        raise GraphError("it is a path on a Windows drive or share; give a path on this machine")
    if "://" in text or re.match(r"\s*[a-z]{3,5}:[/\\]", text):
        raise GraphError("it looks like an address; give a path here, or a whole address as a url")
    if re.search(r"\$\{\w+\}|^\$\w+/", text):
        raise GraphError("variables are not expanded in a path; write it out, or relative to this file")
    name = os.fsdecode(text.strip().replace("\\", "/").encode())  # names are UTF-8 even under an ASCII locale
    return folder / os.path.expanduser(name)  # noqa: PTH111, which may raise


def fixed_folder(path: Path) -> Path:
    """Returns the deepest folder of an output's path that has no field such as `{source}`."""
    return next(each for each in path.parents if "{" not in str(each))
