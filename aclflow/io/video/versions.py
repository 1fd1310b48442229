"""What PyAV 18, the last for Python 3.11, and later ones must be asked differently."""

import warnings
from pathlib import Path
from typing import Any

import av

_OLD = int(av.__version__.split(".")[0]) < 19

# PyAV 19 prints the values of options that a demuxer leaves unused, such as a header that holds a token. Users'
# options are checked in `input_options.py`, and the unused ones are then those of the HTTP request alone.
warnings.filterwarnings("ignore", "The demuxer did not use these options", module=r"aclflow\.io\.")

# A title or a comment that is not UTF-8 must not stop a file's opening.
LENIENT_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if _OLD else {}


def literal_file(name: str) -> tuple[str | Path, dict[str, str]]:
    """A target and options, so that `a:b.mp4` is not read as an address, nor `100%d.png` as a pattern."""
    return (f"file:{name}", {"pattern_type": "none"}) if _OLD else (Path(name), {})
