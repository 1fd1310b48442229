"""Keeps a title or a comment that is not UTF-8 from stopping a file's opening."""

from typing import Any

import av

# PyAV 19 is lenient by itself, and refuses the argument.
LENIENT_TAGS: dict[str, Any] = (
    {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
)
