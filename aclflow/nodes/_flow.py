"""Python functions, skipping, and values that carry over between frames."""

from __future__ import annotations

from collections.abc import Callable, Sized
from dataclasses import replace
from typing import Any

import numpy as np

from ..graph.datum import Datum, Moment
from ..graph.errors import GraphError, brief
from ..graph.formats import check_format
from ..graph.operations import Compute, Control, Function
from ..graph.params import Param
from ..graph.records import keep_strongest
from ..graph.spec import plain_spec, records_spec
from ..graph.state import State
from ..graph.stream import Known, Stream
from ..graph.tensor import Tensor, computed
from . import _checks as check
from ._build import add_node, compute, like, node, number_of, output, regated
from ._strongest import MAX_CAPACITY

__all__ = [
    "count",
    "every",
    "hold",
    "map",
    "otherwise",
    "previous",
    "records",
    "source",
    "stateful",
    "time",
    "when",
]

Step = Callable[..., Datum | None]
_MAX_WORKERS = 256
_OPEN = Datum(True)


def _python(operation: Function, inputs: tuple[Stream | Param, ...]) -> Stream:
    operands = [each if isinstance(each, Param) else check.stream(each)._presented() for each in inputs]
    if not any(isinstance(each, Stream) for each in operands):
        raise GraphError("it needs at least one stream after the function")
    return output(add_node(operation, operands), may_skip=operation.skips_errors)


def _skips(on_error: str) -> bool:
    return check.choice("on_error", on_error, ("raise", "skip")) == "skip"


@node
def map(
    fn: Callable[..., Any],
    *streams: Stream | Param,
    workers: int = 1,
    on_error: str = "raise",
    format: str | None = None,
) -> Stream:
    """`fn` of each frame's values, which are read-only: on `workers` threads, or if async on the caller's loop.

    With `on_error="skip"`, a failure is logged and skips the frame. An image that it returns has the
    format of its first input if the channels agree; `format` says otherwise.
    """
    check.function("fn", fn)
    workers = check.fixed("workers", workers, 1, _MAX_WORKERS)
    return _python(
        Function(lambda: fn, workers, _skips(on_error), False, format and check_format(format)), streams
    )


@node
def stateful(
    factory: Callable[[], Callable[..., Any]],
    *streams: Stream | Param,
    restart: bool = False,
    on_error: str = "raise",
    format: str | None = None,
) -> Stream:
    """Like `map` with a callable that `factory` makes for each source, and with `restart` at each discontinuity."""
    check.function("factory", factory)
    return _python(Function(factory, 1, _skips(on_error), restart, format and check_format(format)), streams)


def _is_true(_: Moment, condition: Datum) -> Datum | None:
    value = condition.data
    if isinstance(value, np.ndarray) and (value.dtype.names or (condition.spec and condition.spec.records)):
        value = len(value)
    elif isinstance(value, np.ndarray) and value.size != 1:
        raise GraphError(f"a condition is one value or records, not {brief(value)}; try n.count_nonzero")
    return _OPEN if value else None


@node
def when(condition: Stream | Param, s: Stream) -> Stream:
    """`s` on frames where `condition` is true, non-zero or non-empty. On the others, what reads it is skipped."""
    s = check.stream(s, "s")
    if isinstance(condition, Param):
        return regated(s, output(add_node(Control(lambda: _is_true), [condition], origin=s), may_skip=True))
    derived = check.stream(condition, "condition")._derived
    if "gate" not in derived:  # nodes behind one condition then share a stage
        derived["gate"] = output(add_node(Control(lambda: _is_true), [condition]), may_skip=True)
    return regated(s, derived["gate"])


@node
def every(s: Stream, k: int | Param) -> Stream:
    """The first of every `k` values of `s`; the rest are skipped."""
    check.number("k", k, 1) if isinstance(k, Param) else check.fixed("k", k, 1, 1 << 62)

    def start() -> Step:
        passed_over = float("inf")

        def step(_: Moment, period: Datum) -> Datum | None:
            nonlocal passed_over
            passed_over = 0 if passed_over + 1 >= period.data else passed_over + 1
            return None if passed_over else _OPEN

        return step

    return regated(s, output(add_node(Control(start), [k], follows=[check.stream(s)]), may_skip=True))


@node
def otherwise(s: Stream, default: Any) -> Stream:
    """`s`, or `default` where `s` is skipped. The default may be a value, a `Param` or another stream."""
    s = check.stream(s)._presented()
    if isinstance(default, Stream):
        default = default._presented()
    elif isinstance(default, np.ndarray):
        default = np.array(default, order="C")

    def step(_: Moment, value: Datum | None, fallback: Datum | None) -> Datum | None:
        return value or fallback

    may_skip = isinstance(default, Stream) and bool(default._gates)
    return output(add_node(Control(lambda: step), [s, default], follows=[]), may_skip=may_skip)


@node
def hold(s: Stream) -> Stream:
    """The latest value of `s`. It is skipped until there has been one."""

    def start() -> Step:
        held: Datum | None = None

        def step(_: Moment, value: Datum | None) -> Datum | None:
            nonlocal held
            held = value or held
            return held

        return step

    s = check.stream(s)._presented()
    return output(add_node(Control(start), [s], follows=[]), like(s), may_skip=True)


def _on_device(s: Stream) -> bool:
    """What Python nodes give may be any object, so it stays on the host."""
    return not isinstance(s._port.node.operation, Control | Function) or s._known.kind == "array"


@node
def previous(s: Stream, *, device: str | None = None) -> Stream:
    """The value of `s` on the last frame that had one; on a first frame, `s` itself."""

    def define(now: Tensor) -> Tensor:
        state = State(now)
        state.after = now
        return state.before

    def start() -> Step:
        last: Datum | None = None

        def step(_: Moment, now: Datum) -> Datum:
            nonlocal last
            before, last = last or now, now
            images = all(each.spec and each.spec.is_image for each in (before, now))
            return now if images and before.spec != now.spec else before

        return step

    if _on_device(check.stream(s)) or device is not None:
        return replace(compute(define, s, gives=like(s), device=device), _present=s._present)
    return output(add_node(Control(start), [s]), s._known)


@node
def count(s: Stream) -> Stream:
    """How many records there were, before any were cut to fit `capacity`. For other values, their length."""

    def define(found: Tensor) -> Tensor:
        if not found.spec.shape:
            raise GraphError(f"it takes records or an array, not {found.spec}")
        number = found.channels[0].at(0, 0) if found.spec.records else found.spec.shape[0]
        return computed(plain_spec((), np.int32), [number])

    def step(_: Moment, value: Datum) -> Datum:
        if not isinstance(value.data, Sized):
            raise GraphError(f"it takes records or anything else with a length, not {brief(value.data)}")
        return Datum(len(value.data) if value.total is None else value.total)

    producer = check.stream(s)._port.node
    if isinstance(producer.operation, Compute):
        return compute(define, s._presented(), gives=number_of(np.int32), device=producer.device)
    return output(add_node(Control(lambda: step), [s._presented()]), number_of(np.int32))


@node
def records(s: Stream, capacity: int) -> Stream:
    """A 1-D array made in Python, as a bounded one. The greatest `strength` or `score` is kept, or else the first."""
    capacity = check.fixed("capacity", capacity, 1, MAX_CAPACITY)

    def step(_: Moment, value: Datum) -> Datum:
        found = value.data
        if not isinstance(found, np.ndarray) or found.ndim != 1 or found.dtype.hasobject:
            raise GraphError(f"it takes a 1-D array of numbers or of records, not {brief(found)}")
        field = next((name for name in ("strength", "score") if name in (found.dtype.names or ())), None)
        kept = found[:capacity] if field is None else found[keep_strongest(found[field], capacity)]
        return Datum(kept, records_spec(found.dtype, capacity), value.total or len(found))

    return output(add_node(Control(lambda: step), [check.stream(s)]), Known("records", s._known.dtype))


@node
def time(s: Stream) -> Stream:
    """The time in seconds of each frame of `s`."""
    return output(
        add_node(Control(lambda: lambda now: Datum(now.time)), follows=[check.stream(s)]), Known("number")
    )


@node
def source(s: Stream) -> Stream:
    """The name of the source of each frame of `s`."""
    return output(
        add_node(Control(lambda: lambda now: Datum(now.source)), follows=[check.stream(s)]), Known("text")
    )
