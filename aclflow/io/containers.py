"""Opens video files for writing, so that they can be played even if the process is killed."""

from __future__ import annotations

from fractions import Fraction
from pathlib import Path

import av

TICK = Fraction(1, 90_000)
MILLISECOND = 90  # ticks; Matroska needs times to rise by this much

# Fragments while it is being written, and an ordinary file with an index once it is closed.
_FRAGMENTS = {"movflags": "hybrid_fragmented+delay_moov", "frag_duration": "500000"}
_CLUSTERS = {"cluster_time_limit": "500"}
_OPTIONS = {"mp4": _FRAGMENTS, "mov": _FRAGMENTS, "matroska": _CLUSTERS, "webm": _CLUSTERS}


def open_container(path: Path, format: str) -> av.container.OutputContainer:
    options = {"flush_packets": "1", **_OPTIONS.get(format, {})}
    return av.open(f"file:{path}", "w", format=format, container_options=options)
