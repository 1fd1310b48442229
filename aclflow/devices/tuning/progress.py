"""The tuner's progress bar."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(device: str, total: int) -> Iterator[Callable[[int, str], None]]:
    """Yields a function that shows how many kernels are done and what is being tried, on a terminal only."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda *_: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
    from rich.table import Column

    trying = Column(no_wrap=True, overflow="ellipsis", ratio=1)
    with Progress(
        TextColumn(f"tuning on {device}", markup=False),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False, table_column=trying),
        console=Console(stderr=True),
        auto_refresh=False,  # a thread that draws would disturb the timing
        transient=True,
        expand=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as progress:
        task = progress.add_task("", total=total)
        yield lambda done, text: progress.update(task, completed=done, description=text, refresh=True)
