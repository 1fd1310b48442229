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
    """Creates a sink that writes one line of JSON for each frame.

    Each line contains `index`, `time`, `source`, `discontinuity` if it is true, and the value of each of `streams`
    under its name. You cannot use those four keys as names. A skipped value is null, and no line is written if all the
    values are skipped. Bytes are written as Base64. `images=False` leaves out images.

    `if_exists` says what happens if the file exists and is not empty:

    - `"keep"` renames it to the first unused name among `name.1.jsonl`, `name.2.jsonl` and so on.
    - `"replace"` overwrites it.
    - `"append"` adds to it.
    - `"error"` raises an error.

    A file that another run is writing is always rejected.

    `rotate_seconds` and `rotate_bytes` rotate the file between two lines. The file is renamed to `name.1.jsonl`, then
    `name.2.jsonl` and so on, and a new file is started. This happens at each multiple of `rotate_seconds` on the system
    clock, so 3600 means on the hour. It also happens before a line would make the file larger than `rotate_bytes`. See
    [Write results, videos and images](outputs.md) for details.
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
