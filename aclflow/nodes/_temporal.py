"""Operations that remember earlier frames, on the device."""

from __future__ import annotations

import numpy as np

from ..graph.arithmetic import as_float
from ..graph.settings import real
from ..graph.state import State
from ..graph.stream import Known, Stream
from ..graph.tensor import Tensor, computed, per_channel
from . import _checks as check
from ._build import compute, node
from ._checks import Number
from ._operands import values

__all__ = ["running_average"]


@node
def running_average(s: Stream, alpha: Number = 0.05, *, device: str | None = None) -> Stream:
    """float32 `(1 - alpha) * average + alpha * s`, starting from the first frame."""
    check.number("alpha", alpha, 0, 1)

    def define(source: Tensor) -> Tensor:
        spec = source.spec.typed(np.float32)
        average = State(per_channel(source, lambda channel: channel.here, spec))
        pairs = zip(average.before.channels, source.channels, strict=True)
        average.after = computed(
            spec, [old.here + (as_float(new.here) - old.here) * real(alpha) for old, new in pairs]
        )
        return average.after

    return compute(define, values(s), gives=Known(s._known.kind, np.dtype(np.float32)), device=device)
