"""The arguments of a run, checked."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

from ..devices.catalog import check_name
from ..devices.tuning.search import MODES
from ..graph.errors import GraphError, brief, one_of
from ..graph.operations import IfExists
from ..graph.params import check_switch

MAX_DEPTH = 256


@dataclass(frozen=True)
class Options:
    """The options of one run, as `Graph.run` describes them. Making it checks them."""

    device: str = "auto"
    depth: int | None = None
    fuse: bool = True
    strict: bool = False
    memory_limit: int | None = None
    trace: Path | None = None
    tune: str | None = None
    tuning_file: Path | None = None
    trace_if_exists: IfExists = "replace"

    def __post_init__(self) -> None:
        check_name(self.device)
        check_switch("fuse", self.fuse)
        check_switch("strict", self.strict)
        if self.depth is not None and not (isinstance(self.depth, Integral) and 1 <= self.depth <= MAX_DEPTH):
            raise GraphError(f"depth={brief(self.depth)} is not valid; use 1 to {MAX_DEPTH} frames in flight")
        if self.tune is not None and not (isinstance(self.tune, str) and self.tune in MODES):
            raise GraphError(f"tune={brief(self.tune)} is not valid; use {one_of(list(MODES))}")
        limit = self.memory_limit
        if limit is not None and not (isinstance(limit, Integral | float) and limit >= 1):
            raise GraphError(f"memory_limit={brief(limit)} is not valid; use a positive number of bytes")
