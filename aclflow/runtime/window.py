"""Decides how many frames are in flight."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..devices.backend import Backend
from ..graph.operations import Map
from ..graph.stream import Node
from ..plans.placement import fallback_of
from .options import MAX_DEPTH
from .records import SourceState

_LEAST = 4  # enough for reading, computing and the caller to overlap
_LEAST_LIVE = 2
_MOST = 32  # Threads then wake once for many frames, which matters since waking costs as much as a kernel.
_MOST_ON_GPU = 64  # Several batches are then on the device while the next one gathers.
_SHARED_BYTES, _OWN_BYTES = 64 << 20, 256 << 20
_SLOW_ON_CPU, _SLOW_ON_GPU = 0.025, 0.2  # seconds


class Window:
    """The number of frames that may be in flight, which is `size`.

    It is the user's `depth`, or else it follows the sources. Each live source adds only one, since every frame in
    flight adds to the age of a live result. It is smaller if frames are large or memory is limited, which gives
    the `capacity` that buffers are made for, and smaller still while frames are slow, since batches then gain
    nothing and would delay the end of the run. It never exceeds `most`.

    A source that loses no frames reads at most `lead_of_each` ahead of the caller, of which `share` may be waiting.
    That is all of `lead`, unless the run `is_limited` in memory and the sources must divide it.
    """

    def __init__(
        self, depth: int | None, backend: Backend, nodes: Sequence[Node], *, is_limited: bool
    ) -> None:
        self.is_limited = is_limited
        self.is_fixed, self._is_gpu = depth is not None, backend.is_gpu
        self._device_most = _MOST_ON_GPU if self._is_gpu else _MOST
        self._extra = max((_frames_in_hand(node, backend) for node in nodes), default=1) - 1
        self._bytes = _SHARED_BYTES if backend.allocator().shares_memory else _OWN_BYTES
        self._slow_seconds = _SLOW_ON_GPU if self._is_gpu else _SLOW_ON_CPU
        self.most = depth or min(MAX_DEPTH, self._device_most + self._extra)
        self._least = self._by_speed = depth or _LEAST + self._extra
        self._by_memory = self.most
        self.fit_sources(())

    def fit_sources(self, sources: Iterable[SourceState]) -> None:
        """Takes account of the number, kind and frame size of the sources that are open."""
        live = lossless = self.frame_bytes = 0
        for source in sources:
            live, lossless = live + source.queue.is_live, lossless + (not source.queue.is_live)
            self.frame_bytes = max(self.frame_bytes, source.frame_bytes)
        self.has_live_sources, self.sources = live > 0, max(1, live + lossless)
        wanted = max(_LEAST_LIVE, live + lossless * self._device_most)
        affordable = max(_LEAST, self._bytes // max(1, self.frame_bytes))
        self._by_sources = self.most if self.is_fixed else min(wanted, affordable) + self._extra
        self._update()

    def fit_memory(self, frames: int) -> None:
        """Takes account of how many frames fit within `memory_limit`."""
        self._by_memory = max(1, frames)
        self._update()

    def observe(self, seconds: float, frames: int) -> None:
        """Takes account of a batch of frames that took this long from admission to results."""
        change = -frames if seconds > self._slow_seconds else frames
        self._by_speed = max(self._least, min(self.capacity, self._by_speed + change))
        self.size = min(self.capacity, self._by_speed)

    def _update(self) -> None:
        self.capacity = min(self.most, self._by_sources, self._by_memory)
        self.size = min(self.capacity, self._by_speed)
        # When a batch ends, the next must be waiting already, or its frames would enter one by one as they are read.
        on_cpu = 1 if self.is_fixed or self.is_limited else max(1, self.capacity // 2)
        self.lead = self.capacity + (self.capacity if self._is_gpu else on_cpu)
        # Where frames are cheap enough for a long lead, each source may read several for one wake-up.
        self.share = max(2, min(8, self.lead // (8 if self._is_gpu else 4)), self.lead // self.sources)
        self.lead_of_each = max(1, self.lead // self.sources) if self.is_limited else self.lead


def _frames_in_hand(node: Node, backend: Backend) -> int:
    """Returns how many frames a node on the host needs in order to be fully used."""
    if isinstance(operation := node.operation, Map):
        return operation.workers if operation.batch is None else (operation.workers + 1) * operation.batch
    fallback = fallback_of(node)
    return fallback.workers if fallback and not backend.is_gpu else 1
