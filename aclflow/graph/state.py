"""Tensors that last from one frame of a source to the next."""

from __future__ import annotations

from .expr import BOOL, INT, convert, make, where
from .settings import Argument
from .tensor import Storage, Tensor, computed, serials, stored


class State:
    """`before` is what the last frame left, or `initial` on a first frame. Set `after` for the next one."""

    def __init__(self, initial: Tensor) -> None:
        self.serial = next(serials)
        self.storage = Storage(initial.spec, self)
        self.fresh = convert(make("argument", (), INT, (0, 1), Argument(self, int)), BOOL)
        pairs = zip(initial.channels, stored(self.storage).channels, strict=True)
        self.before = computed(initial.spec, [where(self.fresh, new.here, old.here) for new, old in pairs])
        self.after = self.before
