"""The messages between the coordinator and a worker.

A worker is sent a `Job`, and answers with `Opened`. It is then sent `Commands`, and sends `Report`s.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from ..graph.protocols import Progress
from ..graph.stream import Node, Stream
from ..graph.values import FrameInfo
from ..io.saved_file import SavedFile, UnavailableFile
from ..observe.page.observed import Disk, Event, Picture
from ..observe.plan import Plan
from ..observe.stats import SourceStats, Stats
from ..observe.trace import Span
from ..plans.checked_graph import CheckedGraph
from ..runtime.executor import Options
from ..runtime.parameters import Assignments
from ..runtime.results import Frame

CounterValues: TypeAlias = Mapping[str, Mapping[Hashable, int]]  # such as the next track id, by source name


class WorkerGraph(NamedTuple):
    """The graph that a worker runs, on a merge that has no sources yet.

    `picture` is the stream that the live page shows, if one was chosen. The `forwarded` sinks run in the caller.
    `counts` is for the page too, where it may not be a result.
    """

    graph: CheckedGraph
    picture: Stream | None
    forwarded: Sequence[Node]
    counts: Stream | None = None


@dataclass(frozen=True)
class Job:
    """What a worker is to run. `build` is a pickled function that returns its `WorkerGraph`.

    The worker keeps the last `spans` of a trace. With `uses_asyncio`, async functions run on asyncio and not trio.
    With `uses_all_gpus`, it names the other GPUs of its machine. One that `is_remote` is not on the caller's.
    """

    build: bytes
    options: Options
    is_watched: bool = False
    spans: int = 0
    uses_asyncio: bool = False
    uses_all_gpus: bool = False
    is_remote: bool = False


class Amount(NamedTuple):
    """A number of results, and the bytes in their arrays."""

    frames: int = 0
    nbytes: int = 0


class Start(NamedTuple):
    """The command to read a source, which `packed` holds. `serial` tells it from an earlier one of the same name.

    `resume_at` is set if another worker has had the source, and says how far it had got there.
    """

    serial: int
    name: str
    packed: bytes
    resume_at: Progress | None
    counters: CounterValues


class FileRequest(NamedTuple):
    """The command to read a part of a file. The answer is in `Report.chunks`, under its `number`."""

    number: int
    file: SavedFile
    offset: int
    size: int


@dataclass
class Commands:
    """What a worker is to change. `assignments` is None if the params are as they were.

    `credit` is the total that the worker may have sent since it started. The sources in `held` must wait for a sink.
    Without `wants_values`, results are only counted. `pictures` has the arguments of a call of `Executor.pictures`.
    """

    credit: Amount
    stop: Sequence[int] = ()
    start: Sequence[Start] = ()
    assignments: Assignments | None = None
    held: frozenset[int] = frozenset()
    wants_values: bool = True
    pictures: tuple[Mapping[str, int | None], int] | None = None
    files: Sequence[FileRequest] = ()


class Close(NamedTuple):
    """The last command. If the run `has_completed`, its sources have ended by themselves."""

    has_completed: bool


class Result(NamedTuple):
    """One frame of the source with this serial. `writes` has what each forwarded sink is to be given, or None."""

    serial: int
    frame: Frame
    writes: Sequence[FrameInfo | None]
    nbytes: int
    is_live: bool


class Ending(NamedTuple):
    """The end of a source, which comes with or after its last result. `error` is pickled."""

    serial: int
    error: bytes | None
    is_live: bool


class Explanation(NamedTuple):
    """A worker's plan, as data and as the two texts of `explain`."""

    plan: Plan
    text: str
    with_kernels: str

    @property
    def kernels(self) -> int:
        return sum(len(stage.kernels) for stage in self.plan.stages)


@dataclass
class Report:
    """What has happened in a worker since its last report. `error` is pickled, and ends the run.

    `counters` and `sources` are by serial. The counters are at least as high as the `results` left them. Each of
    `logs` has a logger's name, a level and a message. `events` and `counts` have those that have changed, and
    `disks` has the list of them all if that has.
    """

    results: list[Result] = field(default_factory=list)
    counters: dict[int, CounterValues] = field(default_factory=dict)
    endings: list[Ending] = field(default_factory=list)
    error: bytes | None = None
    stats: Stats | None = None
    sources: dict[int, Mapping[str, SourceStats]] = field(default_factory=dict)
    explanation: Explanation | None = None
    pictures: Mapping[str, Picture] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    counts: dict[str, Any] = field(default_factory=dict)
    disks: tuple[Sequence[Disk]] | None = None
    chunks: Mapping[int, bytes | UnavailableFile] = field(default_factory=dict)
    logs: list[tuple[str, int, str]] = field(default_factory=list)
    spans: Sequence[Span] = ()
    is_last: bool = False

    def __bool__(self) -> bool:
        """Returns whether the report says anything."""
        return any(vars(self).values())


class Opened(NamedTuple):
    """A worker's answer to its `Job`. If it cannot run that, its `report` has the error.

    `other_gpus` are the devices like its own on its machine. `sink_stages` names the stage of each forwarded sink.
    """

    report: Report
    device: str = ""
    cores: int = 1
    other_gpus: Sequence[str] = ()
    sink_stages: Sequence[str] = ()
