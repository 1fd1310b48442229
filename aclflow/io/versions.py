"""What PyAV 18, the last for Python 3.11, and later ones must be asked differently."""

from pathlib import Path
from typing import Any

import av

_OLD = int(av.__version__.split(".")[0]) < 19

# A title or a comment that is not UTF-8 must not stop a file's opening.
LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if _OLD else {}


def literal_file(name: str) -> tuple[str | Path, dict[str, str]]:
    """A target and options, so that `a:b.mp4` is not read as an address, nor `100%d.png` as a pattern."""
    return (f"file:{name}", {"pattern_type": "none"}) if _OLD else (Path(name), {})
