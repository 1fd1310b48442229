"""Starts a site's cameras in its run, and brings the run into line with its file when that has changed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from ..graph.errors import GraphError
from ..graph.stream import Stream
from ..runtime.run import Run
from .loading import Loaded
from .problems import Key
from .saving import SiteSettings, tidy
from .schema import OUTPUTS, Config, Table
from .site import Site, reading_of, sources_of

_RESTART = "changing it needs a restart; restart, or undo this change to reload the others"


class RunningSite:
    """A site and its run, which must have been entered. Making it starts the cameras. Any thread may reload it.

    `config` is the file as it was last applied. The run's live page can save values into the file.
    """

    def __init__(self, site: Site, run: Run) -> None:
        self.site, self.config, self._run = site, site.config, run
        settings = run._executor.settings_file
        assert isinstance(settings, SiteSettings)
        self._settings = settings
        for name, source in site.sources.items():
            run.add_source(name, source)

    def reload(self) -> list[str]:
        """Applies what has changed in the file or its passwords, and returns a phrase for each change.

        A camera that has failed is started again. If the file has a problem or a change that needs a restart, it
        raises an `Error` and changes nothing.
        """
        with self._settings.lock:
            loaded = self.site.file.load()
            sources = self._checked(loaded)
            return self._apply(loaded.config, sources)

    def _checked(self, loaded: Loaded) -> dict[str, Stream]:
        site, new, problems = self.site, loaded.config, loaded.problems
        sources = sources_of(new, problems)
        site.outputs.check(new, problems)
        changed = list(_differences(self.config, new))
        if loaded.page != site.page and not problems.concern("run"):
            changed.append(
                ("run", "preview" if new.run.preview != self.config.run.preview else "preview_token")
            )
        if new.pipeline == self.config.pipeline:
            arguments = site.arguments
            arguments.check(new, problems)
            changed += [
                ("params", name) for name in _changed(arguments.fixed, arguments.fixed_of(new, problems))
            ]
            changed += [("params", name) for name in arguments.without_value(new)]
        for key in changed:
            if not problems.concern(*key):
                problems.add(key, _RESTART)
        problems.raise_any()
        return sources

    def _apply(self, new: Config, sources: Mapping[str, Stream]) -> list[str]:
        old, run = self.config, self._run
        failed = {name for name, each in run.stats().sources.items() if each.state == "failed"}
        removed = [name for name in old.cameras if name not in new.cameras]
        added = [name for name in new.cameras if name not in old.cameras]
        kept = [name for name in new.cameras if name in old.cameras]
        reopened = [name for name in kept if name in failed or reading_of(old, name) != reading_of(new, name)]
        before, after = self._settings.filed, self.site.arguments.values_of(new)
        for name in removed + reopened:
            with suppress(GraphError):  # It has ended, and the run has forgotten it.
                run.remove_source(name)
        run._executor.parameters.lasting = frozenset(new.cameras)
        for name in removed:
            run._executor.parameters.forget(name)
        common = {name: after[None][name] for name in _changed_values(before[None], after[None])}
        changes: dict[str | None, Mapping[str, Any]] = {None: common}
        shares: dict[str | None, list[str]] = {}
        phrases = [f"set {', '.join(common)} for all cameras"] if common else []
        for camera in new.cameras:
            own, differing = after[camera], _changed_values(before.get(camera, {}), after[camera])
            changes[camera] = {name: own[name] for name in differing if name in own}
            shares[camera] = [name for name in differing if name not in own]
            if differing and camera not in added:
                phrases.append(f"set {', '.join(differing)} for {camera}")
        self._settings.change(changes, shares)
        self.config, self._settings.filed = new, after
        for name in reopened + added:
            run.add_source(name, sources[name])
        groups = {"added": added, "removed": removed, "reopened": reopened}
        return [f"{verb} {', '.join(names)}" for verb, names in groups.items() if names] + phrases


def _changed_values(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    return _changed(tidy(old), tidy(new))


def _changed(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    return [name for name in {**old, **new} if old.get(name) != new.get(name)]


def _differences(old: Config, new: Config) -> Iterator[Key]:
    """Yields the keys of the pipeline, the run's options and the outputs that differ."""
    for section in ("pipeline", "run", *OUTPUTS):
        before, after = getattr(old, section), getattr(new, section)
        if isinstance(before, Table) and isinstance(after, Table):
            yield from ((section, key) for key in _changed(dict(before), dict(after)))
        elif before != after:
            yield (section,)
