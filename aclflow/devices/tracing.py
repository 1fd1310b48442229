"""What the backends' traced contexts have in common."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

from .backend import Job, TracedJob


class Command(NamedTuple):
    """One transfer or launch, as a job of its own. `record` takes its lane, and when it began and ended."""

    job: Job
    record: Callable[[str, float, float], None]


def commands_of(job: TracedJob, launches_of: Callable[[Any], Iterable[Any]]) -> Iterator[Command]:
    """Yields a job's commands in order. `launches_of` splits an instance into instances of one launch each."""
    for upload in job.uploads:
        yield Command(Job([upload], (), {}, {}, ()), partial(job.record, "upload"))
    launches, after = (each for function in job.functions for each in launches_of(function)), job.after
    for name, launch in zip(job.names, launches, strict=True):
        yield Command(Job((), [launch], job.tensors, job.arguments, (), after), partial(job.record, name))
        after = None
    for download in job.downloads:
        yield Command(Job((), (), {}, {}, [download]), partial(job.record, "download"))


def this_thread() -> str:
    """Returns the name of the calling thread's lane in a trace."""
    thread = threading.current_thread()
    return f"{thread.name.removeprefix('aclflow ')} thread {thread.native_id}"
