"""Runs a graph to its end, showing progress on the way and a summary after."""

from __future__ import annotations

import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from ..graph.errors import printable, redact
from ..io.output_file import descriptor_of
from ..observe.bottleneck import bottleneck
from ..observe.stats import SLOW_SECONDS, SourceStats, Stats
from ..runtime.run import Run

_ROWS = 20


def drive(
    run: Run, files: Sequence[str | Path], beside: AbstractContextManager[object] | None = None
) -> None:
    """Runs to the end and prints a summary, also if it is interrupted or loses one of several sources.

    The summary goes to standard error if one of the run's `files` is standard output. `beside` is entered once
    the run has started, and left before it closes.
    """
    report = sys.stderr if any(descriptor_of(Path(path)) == 1 for path in files) else sys.stdout
    errors = Console(stderr=True, markup=False, highlight=False, emoji=False)
    first = last = 0.0
    warm: Stats | None = None  # at the first frame, which has waited for the compiler
    try:
        with run, beside or nullcontext():
            if run.preview_url:
                errors.print(f"watch it at {run.preview_url}", soft_wrap=True)
            shown = (
                Live(console=errors, transient=True, get_renderable=lambda: _table(run.stats()))
                if errors.is_terminal
                else nullcontext()
            )
            with shown:
                for _ in run:
                    last = time.perf_counter()
                    first, warm = first or last, warm or run.stats()
    except BaseException as error:
        if first and (not isinstance(error, Exception) or len(run.stats().sources) > 1):
            print(_summary(run.stats(), last - first, [], warm), file=report)
        raise
    print(_summary(run.stats(), last - first, files, warm), file=report)


def _table(stats: Stats) -> Table:
    """Returns a row for each source and each stage that holds frames up. Sources that do not fit are only counted.

    Another thread draws it, so a camera that gives no frames still shows why.
    """
    table = Table.grid(padding=(0, 2))
    sources = sorted(stats.sources.items(), key=lambda item: _rank(item[1]))
    for name, source in sources[:_ROWS]:
        if source.state == "waiting":
            table.add_row(printable(name), "waiting for its turn")
            continue
        bar = ProgressBar(total=source.expected, completed=source.frames + source.dropped, width=20)
        rate = f"{source.rate:,.0f} frames/s" if stats.frames else ""
        table.add_row(printable(name), bar, rate, printable(_health(source)))
    if states := Counter(source.state for _, source in sources[_ROWS:]):
        tally = ", ".join(f"{count:,} {state}" for state, count in states.items())
        table.add_row(f"and {states.total():,} more", "", "", tally)
    for name, stage in stats.stages.items():
        if stage.stalled:
            table.add_row(name, f"stalled for {stage.stalled:.0f} s", "", f"{_frames(stage.queued)} queued")
        elif stage.running > SLOW_SECONDS:
            table.add_row(printable(name), f"in one call for {stage.running:.0f} s")
        elif stage.compiling:
            table.add_row(printable(name), "compiling")
    return table


def _rank(source: SourceStats) -> tuple[bool, bool, bool]:
    """Returns a key that sorts sources with a fault first, then those being read, those waiting and the ended."""
    return source.error is None, source.state == "ended", source.state == "waiting"


def _frames(count: int) -> str:
    return f"{count:,} frame{'s' * (count != 1)}"


def _health(source: SourceStats) -> str:
    reconnects = "reconnect" if source.reconnects == 1 else "reconnects"
    counts = {"dropped": source.dropped, "damaged": source.damaged, reconnects: source.reconnects}
    words = [_frames(source.frames), *(f"{count:,} {what}" for what, count in counts.items() if count)]
    if source.state not in ("running", "ended"):
        words.append(source.state)
    elif source.silent > source.patience:
        words.append(f"silent for {source.silent:.0f} s")
    if source.error and source.state != "failed":  # a failure has had a line of its own
        words.append(source.error)
    return ", ".join(words)


def _summary(stats: Stats, streaming: float, files: Sequence[str | Path], warm: Stats | None) -> str:
    """Returns the lines that end a run. The rate leaves out the first frame, which waits for the compiler."""
    rate = f", {(stats.frames - 1) / streaming:,.0f} frames/s" if streaming else ""
    dropped = f", {stats.dropped:,} dropped" if stats.dropped else ""
    latency = f", median latency {stats.latency.p50 * 1e3:.1f} ms" if stats.latency.frames else ""
    lines = [
        f"{_frames(stats.frames)} in {stats.elapsed:.1f} s on {', '.join(stats.devices)}"
        f"{rate}{dropped}{latency}"
    ]
    if len(stats.sources) > 1 or any(
        each.damaged or each.reconnects or each.error for each in stats.sources.values()
    ):
        lines += [printable(f"  {name}: {_health(each)}") for name, each in stats.sources.items()]
    if (limit := bottleneck(stats, warm)).is_software_decoding:
        lines.append(limit.words)
    return "\n".join([*lines, *(redact(f"wrote {path}") for path in files)])
