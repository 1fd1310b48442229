"""Converts the state of a run into the plain values that the page shows."""

from __future__ import annotations

import base64
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from ...graph.errors import printable, redact, unknown_source
from ..bottleneck import bottleneck, busy_shares
from ..stats import Stats
from .observed import ObservedRun

_RECENT_SECONDS, _SAMPLE_SECONDS = 3.0, 0.25
_MOST_CONTROL_VALUES = 64


def shown(text: object) -> str:
    """Returns `text` as it may be shown: on one line, with secrets hidden."""
    return printable(redact(str(text)))


def _real_names(names: Iterable[str]) -> dict[str, str]:
    """Returns a mapping from displayed names to real ones. Names that differ only in a password get a number."""
    real: dict[str, str] = {}
    for name in names:
        label, number = shown(name), 1
        while label in real:
            label = f"{shown(name)} #{(number := number + 1)}"
        real[label] = name
    return real


class PageModel:
    """The data behind the page, as values that can be sent as JSON.

    The browser knows sources only by their displayed names, which hold no secrets. This class translates between
    those and the real names.
    """

    def __init__(self, run: ObservedRun) -> None:
        self._run, self._lock = run, threading.Lock()
        self._samples: deque[tuple[float, Stats]] = deque()
        self._real: dict[str, str] = {}
        self._overview: dict[str, Any] = {}

    def stats(self) -> Stats:
        stats = self._run.stats()
        self._real = real = _real_names(stats.sources)
        return replace(stats, sources={label: stats.sources[name] for label, name in real.items()})

    def _source(self, label: str | None) -> str | None:
        if label is not None and label not in self._real and label not in self.stats().sources:
            raise unknown_source(label, self._real)
        return None if label is None else self._real.get(label, label)

    def state(self, source: str | None) -> dict[str, Any]:
        """Returns the overview of the run and the params of `source`.

        Viewers share one recent sample of the overview.
        """
        with self._lock:
            now, samples = time.monotonic(), self._samples
            if not samples or now - samples[-1][0] > _SAMPLE_SECONDS:
                while samples and now - samples[0][0] > _RECENT_SECONDS:
                    samples.popleft()
                self._overview = self._describe(stats := self.stats(), samples[0][1] if samples else None)
                samples.append((now, stats))
            overview = self._overview
        return overview | {"params": self.controls(source if source in self._real else None)}

    def _describe(self, stats: Stats, since: Stats | None) -> dict[str, Any]:
        plan = replace(self._run.plan(), sources=tuple(stats.sources))
        seconds = stats.elapsed - (since.elapsed if since else 0.0)
        shares, limit = busy_shares(stats, since), bottleneck(stats, since)
        return {
            "elapsed": stats.elapsed,
            "frames": stats.frames,
            "dropped": stats.dropped,
            "rate": max(0, stats.frames - (since.frames if since else 0)) / seconds if seconds > 0 else 0,
            "latency": asdict(stats.latency),
            "sources": [
                asdict(each) | {"name": name, "error": each.error and shown(each.error)}
                for name, each in stats.sources.items()
            ],
            "stages": [
                asdict(each) | {"name": shown(name), "share": shares[name]}
                for name, each in stats.stages.items()
            ],
            "devices": [asdict(each) | {"name": shown(name)} for name, each in stats.devices.items()],
            "bottleneck": {"kind": limit.kind, "words": shown(limit.words)},
            "drawing": plan.svg(stats, since=since, across=True),
        }

    def controls(self, source: str | None) -> list[dict[str, Any]]:
        controls = self._run.controls(self._source(source))
        return [each._asdict() | {"value": _editable_value(each.value)} for each in controls]

    def adjust(self, values: Mapping[str, Any], source: str | None) -> list[dict[str, Any]]:
        self._run.adjust(values, self._source(source))
        return self.controls(source)

    def pictures(self, seen: Mapping[str, int | None], width: int) -> list[dict[str, Any]]:
        if seen.keys() - self._real.keys():
            self.stats()
        labels = {name: label for label, name in self._real.items() if label in seen}
        found = self._run.pictures({name: seen[label] for name, label in labels.items()}, width)
        return [
            {"source": labels[name], "serial": serial, "jpeg": base64.b64encode(jpeg).decode()}
            for name, (serial, jpeg) in found.items()
        ]


def _editable_value(value: Any) -> Any:
    """Returns a param's value for JSON, which has no infinity, or None if it is too large to edit by hand."""
    if _number_count(value) > _MOST_CONTROL_VALUES:
        return None
    if isinstance(value, dict):
        return {name: _editable_value(each) for name, each in value.items()}
    return list(map(_editable_value, value)) if isinstance(value, list) else np.nan_to_num(value).tolist()


def _number_count(value: Any) -> int:
    """Counts the numbers in nested lists and dicts, which may be of unequal lengths, as polygons are."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list) and value and isinstance(value[0], list | dict):
        return sum(map(_number_count, value))
    return len(value) if isinstance(value, list) else 1
