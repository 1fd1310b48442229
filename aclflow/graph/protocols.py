"""The protocols of sources and sinks, which the built-in ones and those of users both follow."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from .cadence import Cadence
from .foreign import Exporter
from .records import Array
from .spec import Spec
from .values import Datum, FrameInfo

ConnectionState: TypeAlias = Literal["connecting", "running", "reconnecting"]
RecordingState: TypeAlias = Literal["idle", "recording", "paused"]
HardwareUse: TypeAlias = Literal["used", "unused", "absent", "failed"]


@dataclass(slots=True)
class DecoderUse:
    """What a source's reader records for `DecoderStats`. `hardware` is None if the source decodes no video.

    A source that leaves frames out, so that its own may be `longest_gap` seconds apart, marks each of its `packets`.
    """

    hardware: HardwareUse | None = None
    busy: float = 0.0
    waiting: float = 0.0
    longest_gap: float = 0.0
    packets: Cadence | None = None


@dataclass(slots=True)
class RecordingUse:
    """What a sink records of one source for `RecordingStats`."""

    state: RecordingState = "idle"
    error: str | None = None
    files: int = 0
    lost: int = 0


class Progress(NamedTuple):
    """How far a source had got on the worker that had it before.

    `done` counts its frames that were delivered or dropped, and `damaged` is as in its statistics. The times are
    those of the first and the last frame that were delivered.
    """

    done: int = 0
    first_time: float = 0.0
    last_time: float = 0.0
    damaged: int = 0


class SourceContext(Protocol):
    """The object that a run passes to a source's `read`. Call its methods from inside `read`."""

    @property
    def stopping(self) -> bool:
        """Whether the run is ending or the source has been removed."""

    def on_stop(self, callback: Callable[[], object]) -> None:
        """Registers `callback` to be called on another thread when the source should stop.

        Use it to interrupt a blocked read. The callback must not block.
        """

    def sleep(self, seconds: float) -> None:
        """Waits for `seconds`, or until the source should stop."""

    def expect(self, frames: int) -> None:
        """Declares the total number of frames, for the statistics and the progress bar."""

    def report(self, state: ConnectionState, reason: object = None) -> None:
        """Sets the source's state in the statistics. Yielding a frame sets it to "running"."""

    def count_damaged(self) -> None:
        """Counts a packet or a message that was left out because it could not be read."""


class ReadContext(SourceContext, Protocol):
    """A `SourceContext` with the further services that the built-in sources use."""

    @property
    def wanted(self) -> Collection[str]:
        """The names of the outputs that the graph reads."""

    @property
    def threads(self) -> int:
        """The source's share of the cores. At 1, a decoder should start no threads of its own."""

    @property
    def keeps_packets(self) -> bool:
        """Whether a sink reads `FrameInfo.metadata`. If none does, a decoder need not keep its packets."""

    @property
    def keeps_sound(self) -> bool:
        """Whether a sink wants the packets of sound too."""

    @property
    def progress(self) -> Progress | None:
        """What another worker has delivered of this source, if anything. The run leaves out that many frames."""

    def report_resumed(self) -> None:
        """Says that the source has found the place of `progress` by itself, and will give only the later frames."""

    def offer_packets(self, packets: Any) -> None:
        """Attaches each `RecordingSink` that records this source to its `PacketSource`."""

    @property
    def decoder(self) -> DecoderUse:
        """The record that a source of video keeps of its decoder."""

    @property
    def device_uuid(self) -> bytes | None:
        """The UUID of the GPU that reads the frames first, if it has one."""

    def allocate(self, spec: Spec) -> Array:
        """Returns pooled memory, which the run's device uploads with no further copy."""

    def write_on_device(self, spec: Spec, exporter: Exporter, write: Callable[[int], None]) -> Datum | None:
        """Returns a value in pooled memory that the run's device has imported, or None if there is none.

        `write` is called with the exporter's address of that memory. It starts the exporter's write, and need not
        wait for it.
        """

    def adopt(self, value: object, format: str | None, *, copy: bool = True) -> Datum:
        """Describes a user's value. With `copy`, the result is safe from whatever the user does next."""

    def iterate(self, items: AsyncIterable[Any]) -> Iterator[Any]:
        """Yields the items of an async iterable, which runs on the caller's event loop."""

    def set_live(self, live: bool) -> None:
        """Corrects `Read.live` before the first frame, for a source that knows only once it is open."""

    def now(self) -> float:
        """Returns a time that never steps. The run converts the times of a source that uses it to Unix time."""

    def wait_for_delivery(self) -> None:
        """Waits until each frame so far has been dropped or has passed every sink, or until `stopping`."""

    def wait_for_warm_up(self) -> None:
        """Gives the graph up to ten seconds to pass the first frame, for which it may have to compile.

        It returns at once under `sync`, where a frame may be waiting for the ones after it.
        """

    def spawn(self, read: Callable[[ReadContext], Iterable[Any]], name: str) -> None:
        """Adds a source to the run, which has its own thread and the options of this one.

        Its failure is logged and ends it alone, and so does a frame of it that the graph cannot take. This
        call waits while many such sources have ended and still have frames to deliver.
        """


class Source(ABC):
    """The interface of a custom source of frames. Pass your class to `nodes.read` to get a stream.

    Each run creates one instance, and calls `read` and then `close` on a thread other than the caller's. Any object
    that has a `read` method works, so subclassing is optional.
    """

    @abstractmethod
    def read(self, context: SourceContext) -> Iterable[Any]:
        """Yields the frames. Each is an array, another value or an `Item`. The source ends when this returns."""

    def close(self) -> None:  # noqa: B027
        """Releases the source's resources. It is called once, no matter how `read` ended."""


class GeneratorSource(Source):
    """A built-in source that is only a generator function."""

    def __init__(self, function: Callable[[Any], Iterable[Any]]) -> None:
        self._function = function

    @classmethod
    def factory(cls, function: Callable[[ReadContext], Iterable[Any]]) -> Callable[[], Source]:
        return partial(cls, function)

    def read(self, context: SourceContext) -> Iterable[Any]:
        return self._function(context)


class Sink(ABC):
    """The interface of a custom sink, which takes values out of a graph. Pass your class to `nodes.write`.

    Each run creates one instance when it starts. All methods except `interrupt` are called on the sink's own thread,
    one at a time. Any object that has `write` and `close` methods works, so subclassing is optional.
    """

    @abstractmethod
    def write(self, frame: FrameInfo, /, *values: Any) -> None:
        """Receives one frame's `FrameInfo` and its values, which are read-only. A skipped value is None."""

    def close(self) -> None:  # noqa: B027
        """Finishes the output. It is called once, no matter how the run ended."""

    def save(self) -> None:  # noqa: B027
        """Flushes any buffered data, so that a crash does not lose it. It is called four times per second."""

    def end_source(self, source: str) -> None:  # noqa: B027
        """Releases anything that is kept for a source that has ended or was removed.

        A later frame with the same source name belongs to a new source.
        """

    def finish(self) -> None:  # noqa: B027
        """Is called before `close` if the sources ended by themselves and every frame has been written."""

    def interrupt(self, seconds: float) -> None:  # noqa: B027
        """Should make any blocked call return within `seconds`. It is called on another thread as the run ends."""

    @property
    def dropped(self) -> int:
        """The number of frames that the sink has chosen to drop, for the statistics."""
        return 0


class RecordingSink(Sink):
    """A sink that takes packets from the readers of its sources, beside the graph.

    `position` is that of its video among the streams of a `sync`. `label` is its key in `SourceStats.recordings`.
    """

    position: int
    label: str

    @abstractmethod
    def attach(self, source: str, packets: Any) -> RecordingUse:
        """Starts to follow a source's `PacketSource`. It is called on the reader's thread, and never waits."""


class AnsweringSink(Sink):
    """A sink that sends each frame's values back to the client that sent the frame."""

    @abstractmethod
    def answers(self, metadata: object) -> bool:
        """Returns whether it owes an answer to the frame that has this metadata."""

    @abstractmethod
    def refuse(self, frame: FrameInfo, reason: object) -> None:
        """Answers with `reason`, unless the frame has its answer. Any thread may call it, and it never waits."""
