"""The index and the time of each frame, as scalars of a routine.

Frames whose other arguments differ get separate launches. These do not, since a merged launch finds them in its
frame table, so they cost neither an upload nor a launch.
"""

from __future__ import annotations

from .expr import INT, Expr, make
from .settings import Argument

CLOCK_BITS = 30
CLOCK_MASK = (1 << CLOCK_BITS) - 1
OWN_TIME, ARRIVAL_TIME, SUBMIT_TIME = range(3)

# The time is in microseconds. The index and both halves of the time have CLOCK_BITS bits, and wrap round.
# `DATING` says whether the time came with the frame, or is that of its arrival or of the call of `submit`.
CLOCK = INDEX, TIME_LOW, TIME_HIGH, DATING = tuple(Argument(None, int) for _ in range(4))


def clock_scalars() -> dict[str, Expr]:
    """Returns the scalars that tell a routine when its frame was taken."""
    names = "frame_index", "time_low", "time_high", "dating"
    return {name: make("argument", (), INT, None, each) for name, each in zip(names, CLOCK, strict=True)}
