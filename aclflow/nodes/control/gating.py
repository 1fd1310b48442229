"""Nodes that skip frames, carry values from one frame to the next, or give a frame's time and source."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...graph.errors import GraphError, brief
from ...graph.operations import Control, Map
from ...graph.params import Param
from ...graph.spec import plain_spec
from ...graph.stream import Known, Stream
from ...graph.values import Datum, FrameInfo
from ...io.selection import TimeGrid
from ...ir.state import State
from ...ir.tensor import Tensor
from ..build import checks as check
from ..build.construction import add_node, compute, gated_by, like, node, output

ControlFunction = Callable[..., Datum | None]
_OPEN = Datum(True)
_SHORTEST, _LONGEST = 1e-9, 1e12  # seconds, which stand in for 0 and infinity


def _is_true(_: FrameInfo, condition: Datum) -> Datum | None:
    value = condition.data
    if isinstance(value, np.ndarray) and (value.dtype.names or (condition.spec and condition.spec.records)):
        value = len(value)
    elif isinstance(value, np.ndarray) and value.size != 1:
        raise GraphError(f"a condition is one value or records, not {brief(value)}; try n.count_nonzero")
    return _OPEN if value else None


@node
def when(condition: Stream | Param, s: Stream) -> Stream:
    """Passes `s` on when `condition` is true, non-zero or non-empty, and skips it on other frames.

    Nodes that read a skipped value are skipped too. To compare a number with a level, use `threshold(number, level)` as
    the condition.
    """
    s = check.stream(s, "s")
    if isinstance(condition, Param):
        return gated_by(s, output(add_node(Control(lambda: _is_true), [condition], origin=s), may_skip=True))
    derived = check.stream(condition, "condition")._derived
    if "gate" not in derived:  # one gate for each condition lets the nodes behind it share a stage
        derived["gate"] = output(add_node(Control(lambda: _is_true), [condition]), may_skip=True)
    return gated_by(s, derived["gate"])


def _by_time() -> ControlFunction:
    """Returns the step of `every` for one source. A new number of seconds counts from the last value that passed."""
    grid: TimeGrid | None = None
    passed: float | None = None

    def step(frame: FrameInfo, seconds: Datum) -> Datum | None:
        nonlocal grid, passed
        interval = min(max(float(seconds.data), _SHORTEST), _LONGEST)
        if grid is None or grid.seconds != interval:
            grid = TimeGrid(interval)
            if passed is not None:
                grid.passes(passed)
        if not grid.passes(frame.time):
            return None
        passed = frame.time
        return _OPEN

    return step


@node
def every(s: Stream, k: int | Param | None = None, *, seconds: float | Param | None = None) -> Stream:
    """Passes on the first of every `k` values of `s`, or the first value in each period of `seconds`.

    The other values are skipped. `seconds` is measured by the frames' timestamps. Each source's periods are counted
    from its first value, and again from each discontinuity, so they do not drift. After a pause, the node does not pass
    extra values to catch up.

    To reduce a video's frame rate before it is decoded, pass `fps` to `video` instead.
    """
    if k is None and seconds is not None:
        check.number("seconds", seconds, 0, math.inf)
        return gated_by(
            s, output(add_node(Control(_by_time), [seconds], follows=[check.stream(s)]), may_skip=True)
        )
    if k is None or seconds is not None:
        raise GraphError("give either a count, as in every(s, 5), or a time, as in every(s, seconds=0.5)")
    check.number("k", k, 1, whole=True) if isinstance(k, Param) else check.fixed("k", k, 1, 1 << 62)

    def start() -> ControlFunction:
        passed_over = float("inf")

        def step(_: FrameInfo, period: Datum) -> Datum | None:
            nonlocal passed_over
            passed_over = 0 if passed_over + 1 >= period.data else passed_over + 1
            return None if passed_over else _OPEN

        return step

    return gated_by(s, output(add_node(Control(start), [k], follows=[check.stream(s)]), may_skip=True))


@node
def otherwise(s: Stream, default: Any) -> Stream:
    """Returns `s`, or `default` on frames where `s` is skipped.

    `default` may be a value, a `Param` or another stream. If it is an array with the same shape and type as the last
    value of `s`, it is assumed to have the same pixel format too.
    """
    s = check.stream(s)._presented()
    if isinstance(default, Stream):
        default = default._presented()
    elif isinstance(default, np.ndarray):
        default = np.array(default, order="C")

    def start() -> ControlFunction:
        spec = s._known.spec

        def step(_: FrameInfo, value: Datum | None, fallback: Datum | None) -> Datum | None:
            nonlocal spec
            if value is not None:
                spec = value.spec
            elif (
                fallback and spec and fallback.spec is None and isinstance(array := fallback.data, np.ndarray)
            ):
                return Datum(array, spec if (array.shape, array.dtype) == (spec.shape, spec.dtype) else None)
            return value or fallback

        return step

    may_skip = isinstance(default, Stream) and bool(default._gates)
    return output(add_node(Control(start), [s, default], follows=[]), may_skip=may_skip)


@node
def hold(s: Stream) -> Stream:
    """Returns the most recent value of `s` on every frame. The result is skipped until `s` has had a value."""

    def start() -> ControlFunction:
        held: Datum | None = None

        def step(_: FrameInfo, value: Datum | None) -> Datum | None:
            nonlocal held
            held = value or held
            return held

        return step

    s = check.stream(s)._presented()
    return output(add_node(Control(start), [s], follows=[]), like(s), may_skip=True)


def _on_device(s: Stream) -> bool:
    """Returns whether `s` can be kept on a device. The result of a Python node may be any object, so it cannot."""
    return not isinstance(s._port.node.operation, Control | Map) or s._known.kind == "array"


@node
def previous(s: Stream, *, device: str | None = None) -> Stream:
    """Returns the previous value of `s`, ignoring frames on which `s` was skipped.

    On the first frame, it returns the current value of `s`. If `s` is the result of a Python function, the value stays
    on the host unless you pass `device`, so it may be any object.

    Accuracy: an exact copy.
    """

    def define(now: Tensor) -> Tensor:
        state = State(now)
        state.after = now
        return state.before

    def start() -> ControlFunction:
        last: Datum | None = None

        def step(_: FrameInfo, now: Datum) -> Datum:
            nonlocal last
            before, last = last or now, now
            images = all(each.spec and each.spec.is_image for each in (before, now))
            return now if images and before.spec != now.spec else before

        return step

    if _on_device(check.stream(s)) or device is not None:
        return replace(compute(define, s, gives=like(s), device=device), _present=s._unpadded()._present)
    return output(add_node(Control(start), [s]), s._known)


@node
def time(s: Stream) -> Stream:
    """Returns the timestamp of each frame of `s`, in seconds, as float64."""
    precise = plain_spec((), np.float64)  # float32 would round a Unix time to about two minutes
    clock = Control(lambda: lambda now: Datum(now.time, precise), frame_field="time")
    return output(add_node(clock, follows=[check.stream(s)]), Known("number"))


@node
def source(s: Stream) -> Stream:
    """Returns the name of the source of each frame of `s`."""
    name = Control(lambda: lambda now: Datum(now.source), frame_field="source")
    return output(add_node(name, follows=[check.stream(s)]), Known("text"))
