"""The options of a run, and the interface between a `Run` and whatever carries it out."""

from __future__ import annotations

import atexit
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any
from weakref import WeakSet

from ..devices.catalog import check_name
from ..devices.tuning.search import MODES
from ..graph.errors import Error, GraphError, brief, one_of
from ..graph.operations import IfExists
from ..graph.params import Param, check_switch
from ..observe.page.controls import Controls, fitted
from ..observe.page.observed import Activity, Control, Picture, SettingsFile
from ..observe.plan import Plan
from ..observe.stats import Stats
from ..system.caller_loop import CallerLoop
from ..system.forking import in_each_child, never_free
from ..system.waking import Notifier, OneShot
from .parameters import Parameters
from .results import Frame

MAX_DEPTH = 256


@dataclass(frozen=True)
class Options:
    """The options of one run, as `Graph.run` describes them. Making it checks them."""

    device: str = "auto"
    depth: int | None = None
    fuse: bool = True
    strict: bool = False
    memory_limit: int | None = None
    trace: Path | None = None
    tune: str | None = None
    tuning_file: Path | None = None
    trace_if_exists: IfExists = "replace"

    def __post_init__(self) -> None:
        check_name(self.device)
        check_switch("fuse", self.fuse)
        check_switch("strict", self.strict)
        if self.depth is not None and not (isinstance(self.depth, Integral) and 1 <= self.depth <= MAX_DEPTH):
            raise GraphError(f"depth={brief(self.depth)} is not valid; use 1 to {MAX_DEPTH} frames in flight")
        if self.tune is not None and not (isinstance(self.tune, str) and self.tune in MODES):
            raise GraphError(f"tune={brief(self.tune)} is not valid; use {one_of(list(MODES))}")
        limit = self.memory_limit
        if limit is not None and not (isinstance(limit, Integral | float) and limit >= 1):
            raise GraphError(f"memory_limit={brief(limit)} is not valid; use a positive number of bytes")


class Executor(ABC):
    """Carries out one run: in this process, in worker processes, or on a cluster.

    `start` and `stop` return at once, and any thread may call any method. `started` is set when the run is ready
    for its caller or has failed to start, and `is_ready` says which. `finished` is set once files are closed and
    threads have ended. `notifier` is notified when there is a new result, and after `finished` has been set.

    `error` is what ended the stream, and `closing_error` is what went wrong in finishing files. `is_inherited` is
    set in a forked child, which has none of the run's threads. An executor is also what the live page observes.
    """

    take: Callable[[], Frame | None]
    """Returns the next result, or None if there is none yet. It is an attribute, which saves a call for each frame."""

    has_sources_before_start = False
    """Whether sources can be added, removed and listed before the run is entered."""

    def __init__(self, params: Sequence[Param]) -> None:
        self.parameters, self._controls = Parameters(params), Controls(params)
        self.started, self.finished, self.notifier = OneShot(), OneShot(), Notifier()
        self.is_ready = self.is_inherited = self.is_abandoned = False
        self.error: Error | None = None
        self.closing_error: Error | None = None
        self.settings_file: SettingsFile | None = None

    @abstractmethod
    def start(self, caller: CallerLoop | None) -> None:
        """Begins the run. `caller` is the event loop that entered it, if any."""

    @abstractmethod
    def stop(self, *, once_started: bool = False) -> None:
        """Has the run end. It takes no lock, so a signal handler may call it.

        With `once_started`, a run that is still starting gets ready first, and then ends with no frame.
        """

    @abstractmethod
    def join(self) -> None:
        """Waits for a run that has been stopped, and frees its results and its memory. It may be called again."""

    @abstractmethod
    def has_results(self) -> bool: ...

    @abstractmethod
    def discard_results(self) -> None:
        """Counts and drops the results that are waiting, and all that follow."""

    @property
    def takes_inputs(self) -> bool:
        """Whether frames come from `submit`, and not from a source."""
        return False

    @abstractmethod
    def submit(
        self, params: Mapping[Param, Any], inputs: Mapping[str, Any]
    ) -> AbstractContextManager[OneShot]:
        """Queues inputs, and gives the event that receives their `Frame` or their error."""

    @abstractmethod
    def set(self, values: Mapping[Param, Any], source: str | None) -> None:
        """Changes params together. It may be called before `start`."""

    @abstractmethod
    def add_source(self, name: str, source: Any, values: Mapping[Param, Any]) -> None:
        """Starts a source, which has these values from its first frame. They have been checked."""

    @abstractmethod
    def remove_source(self, name: str) -> None: ...

    @abstractmethod
    def stats(self) -> Stats: ...

    @abstractmethod
    def plan(self) -> Plan: ...

    @abstractmethod
    def explain(self, *, kernels: bool) -> str: ...

    @abstractmethod
    def placement(self) -> dict[str, str | None]: ...

    @abstractmethod
    def pictures(self, seen: Mapping[str, int | None], width: int) -> Mapping[str, Picture]:
        """Returns the latest picture of each source in `seen`, unless it has the serial given there."""

    @abstractmethod
    def activity(self) -> Activity:
        """Returns the latest events and counts of a run that has a live page."""

    def controls(self, source: str | None) -> Sequence[Control]:
        return self._controls.of(self.parameters.values(), source)

    def adjust(self, values: Mapping[str, Any], source: str | None, *, keeps_own: bool = False) -> None:
        changes = {param: fitted(param, value) for param, value in self.by_param(values, "set").items()}
        if source is None or source in self.parameters.lasting:
            self.change({source: changes}, keeps_own=keeps_own)
        else:
            self.set(changes, source)

    def share(self, names: Sequence[str], source: str | None) -> None:
        params = [self._controls.param(name) for name in names]
        if source is not None and source not in self.parameters.lasting:
            self.set({}, source)  # It refuses an unknown source.
        self.change({}, shares={source: params})

    def change(
        self,
        changes: Mapping[str | None, Mapping[Param, Any]],
        *,
        keeps_own: bool = False,
        shares: Mapping[str | None, Collection[Param]] | None = None,
    ) -> None:
        """Changes params between two frames, as `Parameters.set_together` does. The sources need not be running."""
        self.parameters.set_together(changes, keeps_own=keeps_own, shares=shares)
        self.set({}, None)  # Workers hear of the changes.

    def by_param(self, values: Mapping[Any, Any], method: str) -> dict[Param, Any]:
        """Returns the values that a user gave to `method`, with each name replaced by the param that has it."""
        if not isinstance(values, Mapping):
            raise GraphError(
                f"{method} takes a dict, as in run.{method}({{param: value}}), not {brief(values)}"
            )
        return {self._controls.param(key) if isinstance(key, str) else key: v for key, v in values.items()}

    def abandon(self) -> None:
        """Stops a run whose caller has gone, so that an error in finishing its files is logged."""
        self.is_abandoned = True
        self.stop()

    def close(self) -> None:
        """Stops the run and waits for its end. One Ctrl-C does not cut that short, and a second one does."""
        try:
            self.stop()
            self.join()
        except BaseException:
            self.stop()
            self.join()
            raise
        finally:
            if self.finished.done():
                open_executors.discard(self)


open_executors: WeakSet[Executor] = WeakSet()


def _finish_files() -> None:
    executors = list(open_executors)
    for executor in executors:
        executor.abandon()
    for executor in executors:
        executor.close()


def _disown() -> None:
    for executor in list(open_executors):
        executor.is_inherited, executor.is_ready = True, False
        never_free(executor)  # A sink's finalizer would write into the parent's file.
    open_executors.clear()


atexit.register(_finish_files)  # This is done once, since Python's list of these never shrinks.
in_each_child(_disown)
