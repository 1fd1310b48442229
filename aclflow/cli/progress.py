"""Runs a graph to its end, showing progress on the way and a summary after."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ..runtime.run import Run
from ..runtime.stats import Stats

_REFRESH_SECONDS = 0.1


def drive(run: Run, files: Sequence[Path]) -> None:
    errors = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
    first = shown = 0.0
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as bar, run:
        task = bar.add_task("compiling", total=None)
        for count, _ in enumerate(run):
            now = time.perf_counter()
            first = first or now
            if count and now - shown > _REFRESH_SECONDS:
                shown, [source] = now, run.stats().sources.values()
                rate = f"{count / (now - first):,.0f} frames/s"
                bar.update(task, completed=count + 1, total=source.expected, description=rate)
        streaming = time.perf_counter() - first if first else 0
    print(_summary(run.stats(), streaming, files))


def _summary(stats: Stats, streaming: float, files: Sequence[Path]) -> str:
    """The rate leaves out the first frame, which waits for the compiler."""
    rate = f", {(stats.frames - 1) / streaming:,.0f} frames/s" if stats.frames > 1 else ""
    dropped = f", {stats.dropped:,} dropped" if stats.dropped else ""
    return (
        f"{stats.frames:,} frame{'s' * (stats.frames != 1)} in {stats.elapsed:.1f} s on {', '.join(stats.devices)}"
        f"{rate}{dropped}, median latency {stats.latency.p50 * 1e3:.1f} ms"
        + "".join(f"\nwrote {path}" for path in files)
    )
