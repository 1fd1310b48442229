"""Launches for reductions, which compute a partial result for each chunk of an image and then merge those."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from ...compiler.dialect import kernel_source
from ...graph.records import DType
from ...graph.spec import Spec
from ...ir.arithmetic import HALF
from ...ir.expr import FLOAT
from ...ir.routine import Launch, Target
from ...ir.tensor import Tensor, per_channel

_GROUP = 128
_LEAST_CHUNK = 32 * _GROUP
_MOST_CHUNKS = 1024


def widen_float16(picture: Tensor) -> Tensor:
    if picture.spec.dtype != HALF:
        return picture
    return per_channel(picture, lambda channel: channel.here, picture.spec.typed(FLOAT))


@dataclass(frozen=True)
class ChunkedReduction:
    """Builds the launches of `kernels/<name>.kernel` over `size` pixels. On a CPU, a chunk has `strip` pixels."""

    name: str
    target: Target
    size: int
    strip: int
    constants: Mapping[str, float | DType]

    @property
    def length(self) -> int:
        if self.target.schedule == "strips":
            return self.strip
        return max(-(-self.size // (_MOST_CHUNKS * _GROUP)) * _GROUP, _LEAST_CHUNK)

    @property
    def count(self) -> int:
        return -(-self.size // self.length)

    def each(self, entry: str, across: int = 1, **scratch: Spec) -> Launch:
        """Returns a launch with `across` work-groups for each chunk."""
        return self._launch(entry, across, self.count, scratch)

    def once(self, entry: str, across: int = 1) -> Launch:
        """Returns a launch with `across` work-groups in all, to merge the partial results."""
        return self._launch(entry, across, 1, {})

    def _launch(self, entry: str, across: int, down: int, scratch: Mapping[str, Spec]) -> Launch:
        strips = self.target.schedule == "strips"
        group, constants = 1 if strips else _GROUP, {**self.constants, "ON_CPU": strips}
        source = kernel_source("mask") + kernel_source("chunks") + kernel_source(self.name)
        scalars = {"size": self.size, "chunk": self.length, "chunks": self.count}
        return Launch(source, entry, (across * group, down), (group, 1), constants, scalars, scratch)
