"""The sink that writes results as lines of JSON."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import get_args

from ...graph.errors import GraphError, brief
from ...graph.operations import Control, IfExists, Write
from ...graph.stream import Node, Stream
from ...io.append_log import Rotation
from ...io.events.jsonl import FRAME_FIELDS, JsonlWriter
from ..build import checks as check
from ..build.checks import PathLike
from ..build.construction import node
from ._open_events import add_sink


@node
def write_jsonl(
    path: PathLike,
    streams: Mapping[str, Stream],
    *,
    images: bool = True,
    if_exists: IfExists = "keep",
    rotate_seconds: float | None = None,
    rotate_bytes: int | None = None,
) -> Node:
    """Makes a sink that writes a line of JSON for each frame.

    A line holds `index`, `time`, `source`, `discontinuity` if that is set, and each named value. No value
    may take one of those four names. A skipped value is null, and a frame whose values are all skipped has
    no line. Bytes become Base64. `images=False` leaves pictures out.

    `if_exists` says what happens to a file that has content. `"keep"` renames it to the first free one of
    `name.1.jsonl`, `name.2.jsonl` and so on, `"replace"` erases it, `"append"` adds to it, and `"error"`
    refuses to run. A file that another run is writing is always refused.

    With `rotate_seconds` or `rotate_bytes`, the file is renamed between two lines to `name.1.jsonl`, then
    `name.2.jsonl` and so on, and a new one is begun. That happens at each multiple of `rotate_seconds` on the
    system's clock, so 3600 means on the hour, and before a line would take the file past `rotate_bytes`.
    [Output files](outputs.md) has the details.
    """
    file = check.file_path(path)
    check_named_streams(streams, "a path")
    check.choice("if_exists", if_exists, get_args(IfExists))
    limits = (
        None if rotate_seconds is None else check.positive("rotate_seconds", rotate_seconds),
        None if rotate_bytes is None else check.fixed("rotate_bytes", rotate_bytes, 1, 1 << 62),
    )
    rotation = Rotation(*limits) if any(limits) else None
    open_writer = partial(JsonlWriter, names=list(streams), images=images, rotation=rotation)
    operands = [each._presented() for each in streams.values()]
    sink = Write(open_writer, file, if_exists=if_exists, appends=True, ignores_pictures=not images)
    return add_sink(sink, operands)


def check_named_streams(streams: Mapping[str, Stream], first: str) -> None:
    """Checks the values of a line of results. `first` says what the sink's first argument is."""
    if not isinstance(streams, Mapping) or not streams:
        raise GraphError(f"it takes {first} and a dict from names to streams, not {brief(streams)}")
    for name, each in streams.items():
        check.stream(each, repr(name))
    check_result_names(streams)


def check_result_names(streams: Mapping[str, Stream]) -> None:
    """Refuses a value that would take the place of one of the frame's own fields in a line of results."""
    for name, each in streams.items():
        if not isinstance(name, str):
            raise GraphError(f"{brief(name)} cannot name a value; use text")
        operation = each._port.node.operation
        is_that_field = isinstance(operation, Control) and operation.frame_field == name
        if name in FRAME_FIELDS and not is_that_field:
            raise GraphError(
                f"{name!r} cannot name a value, since each line has the frame's own {name}; "
                f"give the result another name, such as {'my_' + name!r}"
            )
