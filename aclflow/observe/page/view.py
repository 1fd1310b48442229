"""Converts the state of a run into the plain values that the page shows."""

from __future__ import annotations

import base64
import secrets
import threading
import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from ...graph.errors import GraphError, unknown_source
from ..bottleneck import bottleneck, busy_shares
from ..stats import SourceStats, Stats
from .health import Condition, run_condition, source_condition
from .names import real_names, short_names, shown
from .observed import Activity, Change, Control, ObservedRun, SettingsFile

_RECENT_SECONDS, _SAMPLE_SECONDS = 3.0, 0.25
_MOST_ARRAY_VALUES, _MOST_EVENTS = 64, 60
_MOST_IDLE = 100  # of the sources that are waiting, and again of those that have ended
_SHAPE_KINDS = "line", "polygon", "polygons", "lines", "zones"


@dataclass(frozen=True)
class _Sample:
    """One look at a run, which all viewers share. `short` maps the sources' real names to their short ones."""

    taken_at: float
    overview: dict[str, Any]
    activity: Activity
    short: Mapping[str, str]
    stats: Stats
    real: Mapping[str, str]

    def short_name(self, source: str) -> str:
        return self.short.get(source) or shown(source)


class PageModel:
    """The data behind the page, as values that can be sent as JSON.

    The browser knows sources only by their displayed names, which hold no secrets. This class translates between
    those and the real names.
    """

    def __init__(self, run: ObservedRun) -> None:
        self._run, self._lock, self._id = run, threading.Lock(), secrets.token_hex(8)
        self._recent: deque[tuple[float, Stats]] = deque()
        self._real: dict[str, str] = {}
        self._sample: _Sample | None = None

    def stats(self) -> Stats:
        """Returns the run's statistics, with the sources under their displayed names."""
        return self._labelled_stats()[0]

    def _labelled_stats(self) -> tuple[Stats, dict[str, str]]:
        stats = self._run.stats()
        self._real = real = real_names(stats.sources, self._real)
        return replace(stats, sources={label: stats.sources[name] for label, name in real.items()}), real

    def _source(self, label: str | None) -> str | None:
        if label is None:
            return None
        real = self._real if label in self._real else self._labelled_stats()[1]
        if label not in real:
            raise unknown_source(label, real)
        return real[label]

    def state(self, label: str | None) -> dict[str, Any]:
        """Returns all that the page shows while the camera `label` is open, or while none is.

        A run's only camera is always open. A camera that the run does not have has no params, so that nothing
        meant for it can be set for the others.
        """
        sample = self._latest_sample()
        real = sample.real
        if label is None and len(real) == 1:
            [label] = real
        source = None if label is None else real.get(label)
        is_missing = label is not None and source is None
        activity, file = sample.activity, self._run.settings_file
        unsaved = file.unsaved() if file else ()
        events = [each for each in activity.events if label is None or each.source == source][:_MOST_EVENTS]
        listed, unlisted = _listed(sample.stats.sources, label)
        return sample.overview | {
            "camera": label,
            "sources": self._describe_sources(listed, sample),
            "unlisted": unlisted,
            "params": [] if is_missing else self._params(source, unsaved, sample),
            "counts": None if source is None else activity.counts.get(source),
            "events": [
                {"id": each.id, "source": sample.short_name(each.source), "summary": shown(each.summary)}
                | {"start": each.start, "end": each.end}
                | {"has_snapshot": each.snapshot is not None, "has_clip": each.clip is not None}
                for each in events
            ]
            if activity.has_events
            else None,
            "file": file
            and {
                "name": shown(file.name),
                "unsaved": [
                    {"name": name, "source": source and sample.short_name(source)} for name, source in unsaved
                ],
            },
        }

    def _params(self, source: str | None, unsaved: Sequence[Change], sample: _Sample) -> list[dict[str, Any]]:
        shared = self._run.controls(None)
        described = []
        for common, control in zip(
            shared, shared if source is None else self._run.controls(source), strict=True
        ):
            is_own = source in control.differing
            scopes = (source,) if is_own else (source, None)
            described.append(
                _describe_control(control, [sample.short_name(each) for each in control.differing])
                | {"shared": _editable_value(common), "is_own": is_own}
                | {"is_unsaved": any(Change(control.name, scope) in unsaved for scope in scopes)}
            )
        return described

    def _latest_sample(self) -> _Sample:
        with self._lock:
            now, recent = time.monotonic(), self._recent
            if self._sample is None or now - self._sample.taken_at > _SAMPLE_SECONDS:
                while recent and now - recent[0][0] > _RECENT_SECONDS:
                    recent.popleft()
                (stats, real), activity = self._labelled_stats(), self._run.activity()
                if self._sample and self._sample.real == real:
                    short = self._sample.short
                else:
                    short = {real[label]: text for label, text in short_names(list(real)).items()}
                overview = self._describe_run(stats, recent[0][1] if recent else None) | {
                    "disks": [each._asdict() | {"name": shown(each.name)} for each in activity.disks],
                }
                self._sample = _Sample(now, overview, activity, short, stats, real)
                recent.append((now, stats))
            return self._sample

    def _describe_run(self, stats: Stats, since: Stats | None) -> dict[str, Any]:
        plan = replace(self._run.plan(), sources=tuple(stats.sources))
        seconds = stats.elapsed - (since.elapsed if since else 0.0)
        shares, limit = busy_shares(stats, since), bottleneck(stats, since)
        # A first look has no earlier one to compare with, and the whole run's average could be long out of date.
        rate = (
            max(0, stats.frames - since.frames) / seconds
            if since and seconds > 0
            else sum(each.rate for each in stats.sources.values())
        )
        return {
            "run": self._id,
            "now": time.time(),
            "condition": _describe_condition(run_condition(stats)),
            "elapsed": stats.elapsed,
            "frames": stats.frames,
            "dropped": stats.dropped,
            "rate": rate,
            "latency": {key: getattr(stats.latency, key) for key in ("p50", "p90", "p99", "max", "frames")},
            "stages": [
                asdict(each) | {"name": shown(name), "share": shares[name]}
                for name, each in stats.stages.items()
            ],
            "devices": [asdict(each) | {"name": shown(name)} for name, each in stats.devices.items()],
            "bottleneck": {"kind": limit.kind, "words": shown(limit.words)},
            "drawing": plan.svg(stats, since=since, across=True),
        }

    def _describe_sources(self, labels: Sequence[str], sample: _Sample) -> list[dict[str, Any]]:
        stats, real, short = sample.stats, sample.real, sample.short
        # Cameras are expected to differ in their lines and zones, so those are not pointed out.
        own = [
            (each.name, set(each.differing))
            for each in self._run.controls(None)
            if each.kind not in _SHAPE_KINDS
        ]
        return [
            _describe_source(stats.sources[label], stats)
            | {"name": label, "short_name": short[real[label]]}
            | {"own_params": [name for name, sources in own if real[label] in sources]}
            for label in labels
        ]

    def controls(self, label: str | None) -> list[dict[str, Any]]:
        controls = self._run.controls(self._source(label))
        labels = {name: label for label, name in self._real.items()}
        return [
            _describe_control(each, [labels.get(name) or shown(name) for name in each.differing])
            for each in controls
        ]

    def adjust(self, values: Mapping[str, Any], label: str | None, keeps_own: bool) -> list[dict[str, Any]]:
        self._run.adjust(values, self._source(label), keeps_own=keeps_own)
        return self.controls(label)

    def share(self, names: Sequence[str], label: str | None) -> list[dict[str, Any]]:
        self._run.share(names, self._source(label))
        return self.controls(label)

    def settings_file(self) -> SettingsFile:
        if self._run.settings_file is None:
            raise GraphError("this run has no file of settings; start it with --config to save them")
        return self._run.settings_file

    def pictures(self, seen: Mapping[str, int | None], width: int) -> list[dict[str, Any]]:
        if seen.keys() - self._real.keys():
            self.stats()
        labels = {name: label for label, name in self._real.items() if label in seen}
        found = self._run.pictures({name: seen[label] for name, label in labels.items()}, width)
        return [
            each._asdict() | {"source": labels[name], "jpeg": base64.b64encode(each.jpeg).decode()}
            for name, each in found.items()
        ]


def _listed(sources: Mapping[str, SourceStats], opened: str | None) -> tuple[list[str], Counter[str]]:
    """Returns the sources that get a tile, and how many of each state do not, since a run may have a million files."""
    waiting, ended = (
        [label for label, each in sources.items() if each.state == state] for state in ("waiting", "ended")
    )
    ended.sort(key=lambda label: sources[label].since)
    left_out = {*waiting[_MOST_IDLE:], *ended[:-_MOST_IDLE]} - {opened}
    listed = [label for label in sources if label not in left_out]
    return listed, Counter(each.state for label, each in sources.items() if label in left_out)


def _describe_condition(condition: Condition) -> dict[str, str]:
    return condition._asdict() | {"words": shown(condition.words)}


def _describe_source(source: SourceStats, stats: Stats) -> dict[str, Any]:
    fields = "state", "frames", "dropped", "expected", "damaged", "reconnects", "rate", "since"
    return {name: getattr(source, name) for name in fields} | {
        "in_state": max(0.0, time.time() - source.since),
        "error": source.error and shown(source.error),
        "condition": _describe_condition(source_condition(source, stats)),
        "recordings": [
            asdict(each) | {"name": shown(name), "error": each.error and shown(each.error)}
            for name, each in source.recordings.items()
        ],
    }


def _describe_control(control: Control, differing: Sequence[str]) -> dict[str, Any]:
    return control._asdict() | {"value": _editable_value(control), "differing": differing}


def _editable_value(control: Control) -> Any:
    """Returns a param's value for JSON, or None if it is an array that is too large to edit by hand."""
    if control.kind == "array" and _number_count(control.value) > _MOST_ARRAY_VALUES:
        return None
    return control.value if control.kind == "text" else _finite(control.value)


def _finite(value: Any) -> Any:
    """Replaces each infinity, which JSON lacks, by the largest number."""
    if isinstance(value, dict):
        return {name: _finite(each) for name, each in value.items()}
    return list(map(_finite, value)) if isinstance(value, list) else np.nan_to_num(value).tolist()


def _number_count(value: Any) -> int:
    """Counts the numbers in nested lists and dicts, which may be of unequal lengths, as polygons are."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list) and value and isinstance(value[0], list | dict):
        return sum(map(_number_count, value))
    return len(value) if isinstance(value, list) else 1
