"""How many frames are in flight when the user does not say."""

from __future__ import annotations

from ..devices.backend import Backend
from ..graph.joins import Merge
from ..graph.operations import Map, Read
from ..ir.operations import Network
from .blueprint import Blueprint
from .options import MAX_DEPTH
from .session import Session
from .stages.fallback import fallback_of

_LIVE, _CPU = 2, 4
_GPU = 32  # threads then wake once for many frames, since waking costs as much as kernels
_BATCHED = 64  # two batches on the device, and the next one gathering
_SHARED_BYTES, _OWN_BYTES = 32 << 20, 256 << 20
_SLOW_SECONDS = 0.2


def default_depth(blueprint: Blueprint, source: Read, backend: Backend) -> int:
    """Every frame in flight adds to a live result's age, so live sources get few: about one each."""
    depth = _CPU
    if backend.is_gpu:
        depth = _BATCHED if any(isinstance(node.operation, Network) for node in blueprint.nodes) else _GPU
    if source.live:
        cameras = (len(source.members) or _CPU) if isinstance(source, Merge) else 1
        depth = min(depth, max(_LIVE, cameras))
    return min(MAX_DEPTH, depth + _extra_workers(blueprint, backend))


def depth_for_size(session: Session, backend: Backend, nbytes: int) -> int:
    """The run's depth, or the most frames of `nbytes` that are worth their memory."""
    if session.options.depth:
        return session.depth
    budget = _SHARED_BYTES if backend.allocator().shares_memory else _OWN_BYTES
    return min(
        session.depth, max(_CPU, budget // max(1, nbytes)) + _extra_workers(session.blueprint, backend)
    )


class Throttle:
    """Keeps few frames in flight where they are slow: more would gain nothing, and delay the end of a run."""

    def __init__(self, session: Session, backend: Backend) -> None:
        self._most = session.depth
        self.allowed = self._least = session.options.depth or _CPU + _extra_workers(
            session.blueprint, backend
        )

    def observe(self, seconds: float) -> None:
        """A frame took this long from its admission to its results."""
        if seconds > _SLOW_SECONDS:
            self.allowed = max(self._least, self.allowed - 1)
        elif self.allowed < self._most:
            self.allowed += 1


def lead_for(depth: int, backend: Backend) -> int:
    """A GPU is through a frame sooner than a thread wakes, so frames must be waiting when tickets return."""
    return depth + (depth if backend.is_gpu else 1)


def _extra_workers(blueprint: Blueprint, backend: Backend) -> int:
    workers = [node.operation.workers for node in blueprint.nodes if isinstance(node.operation, Map)]
    workers += [each.workers for each in map(fallback_of, blueprint.nodes) if each and not backend.is_gpu]
    return max(workers, default=1) - 1
