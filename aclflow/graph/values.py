"""One frame's values on the host, as sources, sinks and Python nodes see them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from .errors import Error, GraphError, brief
from .spec import Spec


@dataclass(frozen=True, slots=True)
class Item:
    """Wraps an array with a timestamp and a tag, for `nodes.frames`, `nodes.read` or `submit`.

    `time` is in seconds. `tag` is any value, which you get back as the `tag` of the item's `Frame`.
    `discontinuity=True` resets the source's state at this item.
    """

    array: Any
    time: float | None = None
    tag: Any = None
    discontinuity: bool = False

    def __post_init__(self) -> None:
        if self.time is not None:
            if not isinstance(self.time, Real) or not math.isfinite(self.time):
                raise GraphError(f"an Item's time is a number of seconds, not {brief(self.time)}")
            object.__setattr__(self, "time", float(self.time))


@dataclass(slots=True)
class Datum:
    """A value on the host, with its description.

    `spec` is None if the value has not been described. For records, `total` is their number before any were cut.
    """

    data: Any
    spec: Spec | None = None
    total: int | None = None


@dataclass(slots=True)
class Capture:
    """What a source yields: a value for each of its outputs, by name. A name that is missing is a skip.

    `metadata` travels to the sinks untouched. `source` and `index` replace the frame's own, where one
    source carries several cameras; state, discontinuities and statistics then follow that name.
    A frame with no `time` is dated by its arrival if its source is live or it is `timed_on_arrival`.
    A client's frame has an `error` if its message was sound but lacked what the graph reads.
    """

    values: dict[str, Datum]
    time: float | None = None
    tag: Any = None
    request: Any = None  # the call of `submit` that the frame came from
    discontinuity: bool = False  # if this frame is dropped, the next one carries the mark
    metadata: Any = None
    source: str | None = None
    index: int | None = None
    timed_on_arrival: bool = False
    error: Error | None = None


@dataclass(slots=True)
class FrameInfo:
    """Identifies the frame that a sink is writing.

    `source`, `index`, `time`, `tag` and `discontinuity` are the same as in `Frame`. `epoch` increases at each
    discontinuity of the source. The other fields are for the built-in sinks.
    """

    source: str
    index: int
    time: float
    tag: Any
    epoch: int
    discontinuity: bool
    metadata: Any = None  # that of the frame's `Capture`
    synced_metadata: Sequence[Any] = ()  # under `sync`, that of each stream; None where it is skipped
    inputs: Sequence[Datum | None] = ()  # for a sink, its values with their descriptions
    live: bool = False  # for a sink, whether the source drops frames when the graph is behind
