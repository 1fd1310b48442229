"""The kinds of work a node can be. The runtime knows these, and no particular operator."""

from __future__ import annotations

from collections.abc import AsyncIterable, Callable, Collection, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias

from .datum import Capture, Datum, Moment
from .network import Symbol
from .records import Array
from .routine import Target
from .spec import Spec
from .tensor import Tensor

SourceState: TypeAlias = Literal["connecting", "running", "reconnecting"]
IfExists: TypeAlias = Literal["keep", "replace", "error", "append"]


class SourceContext(Protocol):
    """What a run offers a source, on the source's own thread."""

    opened: Any  # the value of the source's `open`
    wanted: Collection[str]  # the outputs that the graph reads

    def allocate(self, spec: Spec) -> Array:
        """Pooled memory that uploads with no further copy."""

    def adopt(self, value: object, format: str | None, *, copy: bool = True) -> Datum:
        """A user's value, described, and safe from whatever the user does next if `copy`."""

    def iterate(self, items: AsyncIterable[Any]) -> Iterator[Any]:
        """The items of an async iterable that runs on the caller's loop."""

    def sleep(self, seconds: float) -> None:
        """Wait, for less if the run ends."""

    def expect(self, frames: int) -> None:
        """Say how many frames there will be."""

    def report(self, state: SourceState, reason: object = None) -> None:
        """Say how the source is doing, for its statistics. Yielding a frame reports "running"."""

    def set_live(self, live: bool) -> None:
        """Correct `Source.live` before the first frame, where it shows only once the source is open."""

    def now(self) -> float:
        """Returns a time that never steps. The run converts the times of a source that uses it to Unix time."""

    def wait_for_delivery(self) -> None:
        """Wait until each frame so far has been dropped or has passed every sink, or until `stopping`."""

    def wait_for_warm_up(self) -> None:
        """Gives the graph up to ten seconds to pass the first frame, for which it may have to compile.

        It returns at once under `sync`, where a frame may be waiting for the ones after it.
        """

    def count_damaged(self) -> None:
        """Count a packet or a message that was passed over."""

    @property
    def stopping(self) -> bool:
        """Whether the run is ending or the source has been removed."""

    def on_stop(self, callback: Callable[[], object]) -> None:
        """Have another thread call this on stopping, to wake a blocked read. It must not block."""

    def spawn(self, source: Source) -> None:
        """Add a source to the run, with its own thread and name. Its failure is logged and ends it alone.

        So does a frame of it that the graph cannot take. This waits while many that have ended
        still have frames to deliver.
        """


@dataclass(frozen=True, eq=False)
class Source:
    """`read` runs on a thread of its own and yields frames. `files` lists what it reads.

    `outputs` has the name in `Capture.values` of each of the node's ports. One that only `spawns` others
    is left out of the statistics. `open` is entered before the run's block is, and left after `read`.
    """

    read: Callable[[SourceContext], Generator[Capture, None, None]]
    label: str
    live: bool = False
    max_age: float | None = None
    fps: float = 30.0
    pace: bool = False
    files: Callable[[], Sequence[Path]] = tuple
    spawns: bool = False
    open: Callable[[], AbstractContextManager[Any]] = nullcontext
    outputs: list[str] = field(default_factory=lambda: [""])


@dataclass(frozen=True)
class Input:
    """A value that `apply` and `submit` supply."""

    name: str
    format: str | None


@dataclass(frozen=True)
class Compute:
    """Device work. `define` gets the node's operands, with a tensor in place of each stream.

    `prepare` checks or converts those tensors first, one function for each stream. A definition that depends on
    the device has the class `Target` for an operand, and gets the device's. What it gives must not depend on it.
    """

    define: Callable[..., Tensor | Sequence[Tensor]]
    prepare: tuple[Callable[[Tensor], Tensor], ...]

    def arguments(self, operands: Sequence[object], target: Target) -> list[object]:
        steps = iter(self.prepare)
        return [
            next(steps)(operand) if isinstance(operand, Tensor) else target if operand is Target else operand
            for operand in operands
        ]

    def results(self, arguments: Sequence[object]) -> list[Tensor]:
        results = self.define(*arguments)
        return [results] if isinstance(results, Tensor) else list(results)


@dataclass(frozen=True)
class Fallback:
    """Another library's way to run a network, and what aclflow lacks to run it itself.

    `start` is told how many threads, of at most `workers`, will call the function that it makes. It is
    quick the second time, and raises `DeviceError` if the library is absent or refuses the network.
    `stop` lets go of what has threads of its own; they end with the last function that uses them.
    """

    name: str
    start: Callable[[int], Callable[..., Sequence[Array]]]
    stop: Callable[[], None]
    workers: int = 1
    missing: Sequence[str] = ()


@dataclass(frozen=True)
class Network:
    """Device work that frames may share as a batch. `define` gets a symbol in place of each stream."""

    define: Callable[..., Symbol | Sequence[Symbol]]
    fallback: Fallback | None = None

    def results(self, arguments: Sequence[object]) -> list[Symbol]:
        results = self.define(*arguments)
        return [results] if isinstance(results, Symbol) else list(results)


@dataclass(frozen=True)
class Control:
    """A quick decision on the engine's loop. `start` makes one step for each source, and each restart.

    The step gets the moment and its operands, and gives a datum, or None to skip. An operand that is
    skipped, and is not among the node's gates, arrives as None. One that `chooses` gives one of
    its operands and keeps none, so the value needs no copy.
    """

    start: Callable[[], Callable[..., Datum | None]]
    chooses: bool = False


@dataclass(frozen=True)
class Function:
    """A user's function. `start` makes the callable for a source."""

    start: Callable[[], Callable[..., Any]]
    workers: int = 1
    skips_errors: bool = False
    restarts: bool = False
    format: str | None = None


class Writer(Protocol):
    def write(self, moment: Moment, values: Sequence[Datum | None]) -> None: ...

    def close(self) -> None: ...


class QueueingWriter(Writer, Protocol):
    """It opens as the run starts, is also given frames that are wholly skipped, and may keep their values."""

    @property
    def dropped(self) -> int: ...

    def flush(self, seconds: float | None) -> None:
        """No more frames will come; wait for the backlog to go out. Any thread may call it, and again."""

    def interrupt(self) -> None:
        """From another thread: give up the backlog, and wake a `write` or a `flush` that waits."""


@dataclass(frozen=True)
class Sink:
    """A node that takes values out of the graph.

    `open` is called as a run starts and makes a writer, whose methods are called one at a time. The writer
    is a `QueueingWriter` if the sink `queues`. If the sink has a `file`, the run locks it according to
    `if_exists`, and passes it to `open` as an `OutputFile`. A sink that `appends` can add to its file, so
    the calls of `Graph.apply` share it.
    """

    open: Callable[..., Writer]
    file: Path | None = None
    queues: bool = False
    if_exists: IfExists = "keep"
    appends: bool = False


Operation: TypeAlias = Source | Input | Compute | Network | Control | Function | Sink
