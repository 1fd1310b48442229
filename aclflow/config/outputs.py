"""Makes the sinks that the output tables of a site file ask for."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .. import nodes as n
from ..graph.errors import GraphError
from ..graph.protocols import Sink
from ..graph.stream import Node, Stream
from ..io.files import cannot_write
from .paths import fixed_folder
from .pipeline import every_result, picture_of
from .problems import Key, Problems, nearest
from .schema import OUTPUTS, Config

_TRIGGERS = "crossings", "boxes"


class Outputs:
    """The output tables of a site file, by name. It holds nothing of the cameras, since workers get a copy."""

    def __init__(self, config: Config, file: Path) -> None:
        self.tables: dict[str, Any] = config.given(*OUTPUTS)
        self._file, self._folder = file, file.absolute().parent
        self._is_watched = config.run.preview is not None

    @property
    def files(self) -> list[str]:
        """The paths that are written, with their fields."""
        return [str(path) for _, path in _paths(self.tables)]

    def check(self, config: Config, problems: Problems) -> None:
        """Notes the problems of a file's outputs that depend on its cameras or on the disk."""
        video = config.video
        if video and not (video.path or video.url or problems.concern("video")):
            problems.add(("video",), "it goes nowhere; give it a path, a url or both")
        if video and not video.mosaic and len(config.cameras) > 1:
            for field, text in video.given("path", "url").items():
                if "{source" not in text:
                    problems.add(
                        ("video", field), "cameras cannot share it; put {source} in it, or set mosaic = true"
                    )
        uses = {os.path.realpath(self._file): "this file itself"}
        for name, camera in config.cameras.items():
            paths = (each for each in camera.given("url", "substream").values() if "://" not in each)
            uses |= dict.fromkeys(map(os.path.realpath, paths), f"what the camera {name} reads")
        for key, path in _paths(config.given(*OUTPUTS)):
            folder, real = fixed_folder(path.absolute()), os.path.realpath(path)
            if real in uses:
                problems.add(key, f"it is also {uses[real]}; write to another file")
            uses[real] = ".".join(key)
            # A folder elsewhere is not made, since it may be on a disk that has failed to mount.
            if not (os.path.isdir(folder) or self._is_own(folder) or config.run.cluster):  # noqa: PTH112, which may raise
                problems.add(key, f"there is no folder {str(folder)!r}; make it, or use one beside this file")

    def _is_own(self, folder: Path) -> bool:
        return Path(os.path.normpath(folder)).is_relative_to(os.path.normpath(self._folder))

    def make_folders(self) -> None:
        """Makes the missing folders that are within the folder of the site file."""
        for _, path in _paths(self.tables):
            if self._is_own(folder := fixed_folder(path)):
                try:
                    folder.mkdir(parents=True, exist_ok=True)
                except OSError as error:
                    raise cannot_write(path, error) from None

    def __call__(self, frames: Stream, streams: Mapping[str, Stream]) -> list[Node]:
        sinks = self.sinks(frames, streams, problems := Problems(self._file))
        problems.raise_any()
        return sinks

    def sinks(self, frames: Stream, streams: Mapping[str, Stream], problems: Problems) -> list[Node]:
        """Returns the sinks of the tables that are valid, and notes the problems of the others."""
        builder = _Builder(self.tables, frames, streams, problems)
        # Events name their clips, and are themselves among the streams that are written and published.
        for section in ("segments", "clips", "events", "video", "results", "publish"):
            if section in self.tables and not any(problems.concern(section, key) for key in ("path", "url")):
                with problems.at(section):
                    getattr(builder, section)(self.tables[section])
        readers = [self.tables[section] for section in ("results", "publish") if section in self.tables]
        if "events" in self.tables and not any("events" in (each.streams or ["events"]) for each in readers):
            if self._is_watched or self.tables["events"].snapshots:
                builder.keep_events()
            else:
                advice = 'add "events" to the streams of' if readers else "add"
                problems.add(("events",), f"nothing would receive them; {advice} [results] or [publish]")
        return builder.sinks


def _paths(tables: Mapping[str, Any]) -> Iterator[tuple[Key, Path]]:
    for section, table in tables.items():
        for field in ("path", "snapshots"):
            if text := getattr(table, field, None):
                yield (section, field), Path(text)


class _Discard(Sink):
    """A sink that keeps nothing."""

    def write(self, frame: object, /, *values: object) -> None:
        pass


class _Builder:
    """Has a method for each output table, which adds its sinks to `sinks`."""

    def __init__(
        self, tables: Mapping[str, Any], frames: Stream, streams: Mapping[str, Stream], problems: Problems
    ) -> None:
        self.sinks: list[Node] = []
        self._tables, self._frames, self._streams, self._problems = tables, frames, dict(streams), problems
        self._clips: Node | None = None

    def _named(self, names: list[str], *key: str) -> dict[str, Stream]:
        for name in names:
            if name not in self._streams and not (name == "events" and self._problems.concern("events")):
                advice = "add the table [events]" if name == "events" else nearest(name, self._streams)
                self._problems.add(key, f"the pipeline has no result {name!r}; {advice}")
        return {name: self._streams[name] for name in names if name in self._streams}

    def _news(self, names: list[str], section: str) -> dict[str, Stream]:
        """Returns the named results. `crossings` is skipped where it is empty, so that it alone makes no message."""
        named = self._named(names, section, "streams")
        return {name: n.when(s, s) if name == "crossings" else s for name, s in named.items()}

    def _trigger(self, section: str) -> Stream | None:
        """Returns a table's trigger. Clips and events share one, unless each names its own."""
        named = (each.trigger for key in (section, "events", "clips") if (each := self._tables.get(key)))
        name = next(filter(None, named), None) or next(filter(self._streams.__contains__, _TRIGGERS), None)
        if name is None:
            raise GraphError(f"it needs a trigger; {nearest('', self._streams)}")
        return self._named([name], section, "trigger").get(name)

    def segments(self, table: Any) -> None:
        options = table.given("seconds", "keep_days", "keep_bytes", "audio")
        self.sinks.append(n.write_segments(self._frames, table.path, **options))

    def clips(self, table: Any) -> None:
        if (trigger := self._trigger("clips")) is not None:
            self._clips = n.write_clips(
                self._frames, trigger, table.path, **table.given("before", "after", "audio")
            )
            self.sinks.append(self._clips)

    def events(self, table: Any) -> None:
        if "events" in self._streams:
            raise GraphError("the pipeline has a result named events already; leave this table out")
        options = table.given("quiet")
        if table.snapshots:
            options |= {
                "snapshot": self._streams.get("video", self._frames),
                "snapshot_path": table.snapshots,
            }
        if (trigger := self._trigger("events")) is not None:
            self._streams["events"] = n.events(trigger, clips=self._clips, **options)

    def keep_events(self) -> None:
        """Keeps events that no output reads in the graph, for their snapshots and for the live page."""
        if "events" in self._streams:
            self.sinks.append(n.write(_Discard, self._streams["events"]))

    def video(self, table: Any) -> None:
        picture = picture_of(self._streams, "it")
        picture = n.mosaic(picture) if table.mosaic else picture
        for target in table.given("path", "url").values():
            self.sinks.append(n.write_video(picture, target, **table.given("codec", "options", "audio")))

    def results(self, table: Any) -> None:
        if table.streams is None:
            values = every_result(self._frames, self._streams)
        elif not (values := self._news(table.streams, "results")):
            return
        options = table.given("if_exists", "rotate_seconds", "rotate_bytes")
        self.sinks.append(n.write_jsonl(table.path, values, images=False, **options))

    def publish(self, table: Any) -> None:
        names = table.streams or [name for name in ("events", "crossings") if name in self._streams]
        if not names and "events" not in self._tables:
            raise GraphError(
                "it has nothing to send; add the table [events], or name results with streams = [...]"
            )
        values = self._news(names, "publish")
        if table.streams is None and {"crossings", "counts"} <= self._streams.keys():
            values["counts"] = n.when(self._streams["crossings"], self._streams["counts"])
        if values:
            self.sinks.append(n.publish(table.url, values, **table.given("qos", "retain", "ca_file")))
