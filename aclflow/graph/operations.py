"""The kinds of work that a node can do on the host. The runtime knows these kinds, and no particular operator."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

from .protocols import Sink, Source
from .values import Datum, FrameInfo

IfExists: TypeAlias = Literal["keep", "replace", "error", "append"]


class Operation:
    """The base class of what a node does. The kinds that run on a device are in `ir/operations.py`."""


@dataclass(frozen=True, eq=False)
class Read(Operation):
    """A node that brings frames into the graph. `factory` makes a new `Source` for each run.

    That source yields `Capture`s, and `outputs` has the name in `Capture.values` of each of the node's ports.
    `files` lists the files that it reads.

    A source that `spawns` only starts other sources. It is made before the run's block is entered, and is
    left out of the statistics. A source that `never_waits` reads only from memory or a local file, so it can
    share a pool of threads with others. Any other source gets a thread of its own. A source that `has_packets`
    decodes compressed video, whose packets a sink can copy. One that `uses_hardware` to do so keeps its thread
    waiting for the GPU, and not busy.

    A source that is `confined_to` the caller's process or its machine cannot be read anywhere else. Nor can it be
    read again from its start.
    """

    factory: Callable[[], Source]
    label: str
    live: bool = False
    max_age: float | None = None
    fps: float = 30.0
    pace: bool = False
    files: Callable[[], Sequence[Path]] = tuple
    spawns: bool = False
    never_waits: bool = False
    has_packets: bool = False
    outputs: list[str] = field(default_factory=lambda: [""])
    confined_to: Literal["process", "machine"] | None = None
    shown: str | None = None  # what messages call it, if not by its label
    uses_hardware: bool = False

    @property
    def reads_files(self) -> bool:
        return self.files is not tuple

    @property
    def can_be_postponed(self) -> bool:
        """Whether it is a file that follows no clock, so that it may wait for its turn to be opened."""
        return self.never_waits and self.reads_files and not (self.live or self.pace)


@dataclass(frozen=True)
class Input(Operation):
    """A value that `apply` and `submit` supply."""

    name: str
    format: str | None


@dataclass(frozen=True)
class Control(Operation):
    """A quick decision that is made on the scheduler's thread.

    `start` makes one callable for each source, and if it `restarts` a new one after each discontinuity. It gets the
    `FrameInfo` and the node's operands, and returns a datum, or None to skip the frame. An operand that is
    skipped, and is not among the node's gates, arrives as None. A node that `chooses` returns one of its
    operands and keeps none of them, so the value needs no copy. If the node only gives a field of the frame,
    such as its time, `frame_field` is that field's name.

    Operands that are on a device are downloaded first. If the callable does not read the data of them all,
    `reads` takes the `FrameInfo` and the values of the node's streams, and returns those that must be on the host.

    A node that `is_shared` has one callable for the whole run, which sees the frames of all sources, and whose
    `end_source` is given the name of each source that has gone. Its sources must all be in one process.
    """

    start: Callable[[], Callable[..., Datum | None]]
    chooses: bool = False
    frame_field: str | None = None
    reads: Callable[..., Iterable[Datum | None]] | None = None
    is_shared: bool = False
    restarts: bool = True


@dataclass(frozen=True)
class Map(Operation):
    """A call of a user's function. `start` makes the callable for one source.

    With `batch`, the callable gets a list for each stream, of at most that many frames, and returns a list.
    With `outputs`, each frame's result is a tuple of that length, which has a value for each of the node's ports.
    """

    start: Callable[[], Callable[..., Any]]
    workers: int = 1
    skips_errors: bool = False
    restarts: bool = False
    format: str | None = None
    batch: int | None = None
    outputs: int | None = None
    made_by: str | None = None  # the name of the user's function or factory


@dataclass(frozen=True)
class Write(Operation):
    """A node that takes values out of the graph. `factory` makes a new `Sink` as each run starts.

    If the node has a `file`, the run locks it according to `if_exists`, and passes it to `factory` as an
    `OutputFile`. A sink that `appends` can add to its file, so the calls of `Graph.apply` share it. One that names
    its own files has the `folder` that they are under.

    A sink that `sees_skipped` is also given the frames in which all of its values are skipped. One that
    `may_block` depends on something other than a local disk, so a run that is stopping does not wait long for it.
    One that `reports_delays` bounds its waits and logs its own trouble, so the run does not warn that it is stalled.
    One that `reads_packets` copies the compressed video in `FrameInfo.metadata`, and with `reads_sound` the sound.
    One that `ignores_pictures` reads only their descriptions. One that is `per_source` keeps each source's output
    apart, so every worker process can have an instance of its own. One that `paces` is watched as it is written, so
    the run holds all sources that are not live to the speed of playback.

    A sink in another process gets no metadata, unless it has a `forwarder`. That makes a function for each source,
    which returns what is to be sent as a frame's metadata.
    """

    factory: Callable[..., Sink]
    file: Path | None = None
    if_exists: IfExists = "keep"
    appends: bool = False
    sees_skipped: bool = False
    may_block: bool = False
    reports_delays: bool = False
    reads_packets: bool = False
    reads_sound: bool = False
    ignores_pictures: bool = False
    per_source: bool = False
    paces: bool = False
    forwarder: Callable[[], Callable[[FrameInfo], object]] | None = None
    folder: Path | None = None
    made_by: str | None = None  # the name of the user's factory
