"""Tensors that last from one frame of a source to the next."""

from __future__ import annotations

from ..graph.spec import plain_spec
from .expr import BOOL, INT, convert, make, where
from .settings import Argument
from .tensor import Storage, Tensor, computed, constant_tensor, serials, stored


class State:
    """A tensor that is carried from each frame of a source to the next.

    `before` is the value that the previous frame left, or `initial` on the first frame and at a discontinuity.
    Assign the value for the next frame to `after`.

    A routine can avoid a copy of `before` by taking `stored` as an input and `fresh` as a scalar. The buffer is
    uninitialised whenever `fresh` is 1.
    """

    def __init__(self, initial: Tensor) -> None:
        self.serial = next(serials)
        self.storage = Storage(initial.spec, self)
        self.stored = stored(self.storage)
        self.fresh = make("argument", (), INT, (0, 1), Argument(self, int))
        fresh, pairs = convert(self.fresh, BOOL), zip(initial.channels, self.stored.channels, strict=True)
        self.before = computed(initial.spec, [where(fresh, new.here, old.here) for new, old in pairs])
        self.after = self.before


class Counter(State):
    """A state that holds one int32 for each source. It starts at 0 and must never decrease.

    Unlike other state, it survives a discontinuity, a move to another device, and the source's being added again
    under the same name. A frame that takes it past `limit` fails with the message `problem`.
    """

    def __init__(self, limit: int, problem: str) -> None:
        super().__init__(constant_tensor(plain_spec((1,), INT)))
        self.limit, self.problem = limit, problem
        self.before = self.after = self.stored
