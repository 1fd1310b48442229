"""What the backends' traced contexts have in common."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from .backend import Job, TracedJob


class Piece(NamedTuple):
    """A job of one transfer or launch. `record` takes its lane, and when it began and ended."""

    job: Job
    record: Callable[[str, float, float], None]


def pieces(job: TracedJob, launches_of: Callable[[Any], Iterable[Any]]) -> Iterator[Piece]:
    """`launches_of` cuts a function into functions of one launch."""
    for upload in job.uploads:
        yield Piece(Job([upload], (), {}, {}, ()), partial(job.record, "upload"))
    launches, after = (each for function in job.functions for each in launches_of(function)), job.after
    for name, launch in zip(job.names, launches, strict=True):
        yield Piece(Job((), [launch], job.tensors, job.arguments, (), after), partial(job.record, name))
        after = None
    for download in job.downloads:
        yield Piece(Job((), (), {}, {}, [download]), partial(job.record, "download"))


def this_thread() -> str:
    """The name of its lane."""
    thread = threading.current_thread()
    return f"{thread.name.removeprefix('aclflow ')} thread {thread.native_id}"
