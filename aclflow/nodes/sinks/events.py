"""The node that turns a condition on each frame into events, which have a start and an end."""

from __future__ import annotations

import itertools
import math
import uuid
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ...graph.errors import GraphError, brief
from ...graph.lazy_drawing import drawn_only_with
from ...graph.operations import Control, Map
from ...graph.stream import Node, Stream
from ...graph.values import Datum, FrameInfo
from ...io.events.closing import OUTSTANDING, Outstanding
from ...io.events.sightings import FollowEvents, Sighting
from ...io.events.snapshots import Snapshots
from ...io.images.writing import JPEG, ImageFiles
from ...io.saved_file import SavedFile
from ...runtime.records import InFlightFrame
from ..build import checks as check
from ..build.checks import PathLike
from ..build.construction import add_node, gated_by, node, output
from ..build.stills import for_encoding
from ..control.gating import _is_true
from .recording import clip_path

_OWN_KEYS = "id", "state", "start", "end", "snapshot", "snapshot_error", "clip"
_LEAST_GAP = 1.0  # seconds; with a shorter `quiet`, the usual time between two frames must not end an event
_LATE_SECONDS = 2.0  # how late a live frame may be before its source is taken to be disconnected
_ROUNDING = 1e-6
_MOST_WAITING = 2


@dataclass(eq=False)
class _Event:
    start: float
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    details: dict[str, Any] = field(default_factory=dict)
    snapshot: SavedFile | None = None


class _Change(NamedTuple):
    """The start of an event, or its end if `end` is set."""

    event: _Event
    end: float | None

    def value(self) -> dict[str, Any]:
        event, state = self.event, "start" if self.end is None else "end"
        details = {k: v.copy() if isinstance(v, np.ndarray) else v for k, v in event.details.items()}
        return {"id": event.id, "state": state, "start": event.start, "end": self.end} | details


class _Step(NamedTuple):
    """What one frame does. It is a frame of the event `triggered`, and if `starts` is set, the first.

    `cause` is then the trigger's value. `open` is the event that lasts beyond the frame, even if the frame is quiet.
    """

    triggered: _Event | None
    starts: FrameInfo | None
    given: _Change | None
    outstanding: Sequence[_Change]
    patience: float
    open: _Event | None
    cause: object


class _Detector:
    """Follows the trigger of one source.

    A frame has one value, so if it ends one event and starts the next, that start waits for the next frame.
    """

    def __init__(self, quiet: float) -> None:
        self._quiet, self._longest_gap = quiet, max(quiet, _LEAST_GAP)
        self._open: _Event | None = None
        self._last, self._epoch = 0.0, -1
        self._waiting: deque[_Change] = deque()

    def _is_over(self, frame: FrameInfo, *, is_triggered: bool) -> bool:
        elapsed = frame.time - self._last
        if frame.epoch != self._epoch or abs(elapsed) > self._longest_gap + _ROUNDING:
            # If every frame were to give two values, they would fall behind without limit.
            return not is_triggered or len(self._waiting) < _MOST_WAITING
        return not is_triggered and elapsed >= self._quiet - _ROUNDING

    def __call__(self, frame: InFlightFrame, trigger: Datum | None) -> Datum | None:
        is_triggered = trigger is not None and _is_true(frame, trigger) is not None
        if self._open and self._is_over(frame, is_triggered=is_triggered):
            self._waiting.append(_Change(self._open, max(self._open.start, self._last)))
            self._open = None
        self._epoch, starts = frame.epoch, None
        if is_triggered:
            self._last = frame.time
            if self._open is None:
                self._open = _Event(frame.time)
                self._waiting.append(_Change(self._open, None))
                starts = FrameInfo(frame.source, frame.index, frame.time, None, frame.epoch, False)
        # After a discontinuity, the sinks may be waiting for the events of a worker that was lost.
        if not (is_triggered or self._waiting or frame.discontinuity):
            return None
        given = self._waiting.popleft() if self._waiting else None
        outstanding = list(self._waiting)
        if self._open:
            outstanding.append(_Change(self._open, max(self._open.start, self._last)))
        patience = self._longest_gap + _LATE_SECONDS if frame.queue.is_live else math.inf
        triggered, cause = (self._open, trigger.data) if trigger and is_triggered else (None, None)
        return Datum(_Step(triggered, starts, given, outstanding, patience, self._open, cause))


def _describe(names: Sequence[str], _: FrameInfo, decided: Datum, *operands: Datum | None) -> Datum:
    """Adds the first operands, which have these `names`, to the event that starts.

    Returns the value, the report for the sinks, and the `Sighting`.
    """
    step: _Step = decided.data
    if (event := step.triggered) is not None:
        for name, operand in zip(names, operands, strict=False):
            data = operand and operand.data
            if name == "clip":
                event.details[name] = event.details.get(name) or data
            elif step.starts and name == "snapshot":
                event.details |= data or {name: None}
                if isinstance(file := event.details[name], SavedFile):
                    event.snapshot, event.details[name] = file, str(file)
            elif step.starts:
                event.details[name] = data.copy() if isinstance(data, np.ndarray) else data
    report = Outstanding([each.value() for each in step.outstanding], step.patience)
    id, snapshot = (step.open.id, step.open.snapshot) if step.open else (None, None)
    return Datum(
        (step.given and step.given.value(), report, Sighting(id, step.cause, snapshot, step.patience))
    )


def _part(s: Stream, pick: Callable[[Any], object]) -> Stream:
    """Returns a stream of what `pick` takes from each value of `s`, which is skipped where that is None."""

    def step(_: FrameInfo, whole: Datum) -> Datum | None:
        return None if (part := pick(whole.data)) is None else Datum(part)

    return output(add_node(Control(lambda: step), [s]), may_skip=True)


def _start_warm_up() -> Callable[..., Datum | None]:
    """Passes the frames that start events, and a live source's first.

    Compiling for the snapshot at the first event would drop the camera's frames just when something is happening.
    """
    frames = itertools.count()

    def step(frame: InFlightFrame, start: Datum | None) -> Datum | None:
        return Datum(True) if (not next(frames) and frame.queue.is_live) or start else None

    return step


def _snapshots(steps: Stream, snapshot: Stream, path: PathLike | None) -> Stream:
    file = None if path is None else check.file_path(path)
    if file is not None and file.suffix.lower() not in JPEG.suffixes:
        raise GraphError(f"snapshot_path={str(file)!r} is not valid; end it in .jpg or .jpeg")
    starts = _part(steps, lambda step: step.starts)
    wanted = output(add_node(Control(_start_warm_up), [starts], follows=[]), may_skip=True)
    pictures = gated_by(drawn_only_with(check.stream(snapshot, "snapshot"), wanted._gates), wanted)
    take = Map(partial(Snapshots, None if file is None else ImageFiles(file)))
    return output(add_node(take, [starts, for_encoding(pictures, JPEG)]))


@node
def events(
    trigger: Stream,
    quiet: float = 2,
    *,
    snapshot: Stream | None = None,
    snapshot_path: PathLike | None = None,
    clips: Node | None = None,
    include: Mapping[str, Stream] | None = None,
) -> Stream:
    """Turns a condition into events. Returns one value when an event starts and one when it ends.

    The result is skipped on all other frames. An event starts at a frame whose `trigger` is true, non-zero or
    non-empty, and not skipped. It ends when there has been no such frame for `quiet` seconds, or at a discontinuity.
    Each source has its own events.

    Each value is a dict with these keys:

    - `id` is unique to the event, and `state` is "start" or "end".
    - `start` and `end` are the times of the first and last frames that triggered the event. `end` is None when the
      event starts.
    - `snapshot` is present if you pass a stream as `snapshot`. It contains the bytes of a JPEG of that stream on the
      event's first frame. With a `snapshot_path` such as `"snapshots/{source}/{time}.jpg"`, the JPEG is saved and the
      key contains its path instead. If saving fails, the key is None and `snapshot_error` has the reason. A drawing
      that is used only for snapshots is computed only on those frames.
    - `clip` is the path of the event's clip. It is present if you pass the result of `write_clips` as `clips`, which
      also adds that sink to the graph.
    - Each name in the dict `include` has the value of its stream on the event's first frame.

    If a source ends or disconnects during an event, or the run is stopped, there is no frame to carry the "end" value.
    `publish`, `write_jsonl` and `write` still receive that value if they read this stream directly. See
    [Detect and publish events](events.md) for details.
    """
    if not isinstance(quiet, Real) or not 0 <= quiet < math.inf:
        raise GraphError(f"quiet={brief(quiet)} is not valid; use a number of seconds, 0 or more")
    if not isinstance(include, Mapping | None):
        raise GraphError(f"include={brief(include)} is not valid; use a dict from names to streams")
    details = {}
    for name, each in (include or {}).items():
        if not isinstance(name, str) or name in _OWN_KEYS:
            raise GraphError(
                f"{brief(name)} cannot be a name in include; use text other than {', '.join(_OWN_KEYS)}"
            )
        details[name] = check.stream(each, f"include[{name!r}]")._presented()

    detect = Control(partial(_Detector, float(quiet)), restarts=False)
    steps = output(add_node(detect, [check.stream(trigger, "trigger")], follows=[]), may_skip=True)
    if snapshot is not None:
        details["snapshot"] = _snapshots(steps, snapshot, snapshot_path)
    elif snapshot_path is not None:
        raise GraphError("snapshot_path needs pictures to save; give their stream as snapshot=")
    recorders = []
    if clips is not None:
        details["clip"] = clip_path(clips)
        recorders.append(output(clips))  # This puts the sink in the graph, so that the path leads to a clip.
    describe, operands = partial(_describe, list(details)), [steps, *details.values(), *recorders]
    folder = None if snapshot_path is None else ImageFiles(check.file_path(snapshot_path)).folder
    described = output(add_node(FollowEvents(lambda: describe, folder=folder), operands, follows=[steps]))
    values = _part(described, itemgetter(0))
    values._derived[OUTSTANDING] = _part(described, itemgetter(1))
    return values
