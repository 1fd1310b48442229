"""Compares a running site's params, lines and zones with its file, and writes those that differ into it."""

from __future__ import annotations

import copy
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from ..graph.errors import GraphError
from ..graph.params import Param
from ..observe.page.observed import Change
from ..runtime.executor import Executor
from .arguments import Arguments, settings_of
from .editing import Editor, put
from .loading import SiteFile
from .pipeline import SHAPES
from .problems import ConfigError, Key, Problems, spelled
from .rewriting import TextFile
from .schema import Config
from .syntax import parse_toml

Values: TypeAlias = Mapping[str | None, Mapping[str, Any]]
"""The values of params by name: under None those for all cameras, and under a camera's name its own."""

_PATIENCE_SECONDS = 10


def tidy(value: Any) -> Any:
    """Returns a value as the file holds it: in plain types, without the noise of binary fractions, and 2 for 2.0."""
    if isinstance(value, Mapping):
        return {name: tidy(each) for name, each in value.items()}
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.shape):
        return [tidy(each) for each in value]
    if isinstance(value, float | np.floating):
        number = float(f"{float(str(value)):.15g}")  # As text, a float32 has no more digits than it needs.
        return int(number) if number.is_integer() and abs(number) < 1e15 else number
    return value.item() if isinstance(value, np.generic) else value


class SiteSettings:
    """The `SettingsFile` of a site's run. Making it gives the run the file's values. Any thread may use it.

    It remembers what the file said of each value when that was last applied or saved. So a value that differs from
    that in the run is unsaved, and one that differs in the file has been edited and awaits a reload.
    """

    def __init__(self, file: SiteFile, config: Config, arguments: Arguments, executor: Executor) -> None:
        self._file, self._pipeline = file, config.pipeline
        self._arguments, self._executor = arguments, executor
        # A param that only an unused result reads is not in the run.
        self._named = [(param.name, param) for param in executor.parameters.params if param.name]
        self.lock = threading.Lock()  # It is held while the file is read and applied, or written.
        self.filed: Values = arguments.values_of(config)
        self._cached: tuple[object, Values, Sequence[Change]] | None = None
        # A camera that has failed or ended is still the site's, and has its values again when it is reopened.
        executor.parameters.lasting = frozenset(config.cameras)
        self.change(self.filed, {})

    @property
    def name(self) -> str:
        return self._file.path.name

    def change(self, changes: Values, shares: Mapping[str | None, Collection[str]]) -> None:
        """Sets values between two frames, and has cameras give up their own values of the params in `shares`.

        Other values of the cameras' own stay. Those of a camera that is yet to be added hold from its first frame.
        """
        named = self._named
        self._executor.change(
            {
                camera: {param: values[name] for name, param in named if name in values}
                for camera, values in changes.items()
            },
            keeps_own=True,
            shares={
                camera: [param for name, param in named if name in names] for camera, names in shares.items()
            },
        )

    def unsaved(self) -> Sequence[Change]:
        revision, filed, cached = self._executor.parameters.revision(), self.filed, self._cached
        if cached is None or cached[0] != revision or cached[1] is not filed:
            cached = self._cached = revision, filed, tuple(self._differences(filed, self._running()))
        return cached[2]

    def _running(self) -> dict[str | None, dict[Param, Any]]:
        return self._executor.parameters.values()

    def _filed_value(self, filed: Values, name: str, camera: str | None, param: Param) -> Any:
        if camera is None and name not in filed[None]:
            return param.value
        return filed[camera].get(name)

    def _differences(
        self, filed: Values, running: Mapping[str | None, Mapping[Param, Any]]
    ) -> dict[Change, Any]:
        """Returns the run's value of each param that differs from the file's. None stands for no value of its own."""
        found = {}
        for camera in filed:
            for name, param in self._named:
                value = tidy(running.get(camera, {}).get(param))
                if value != tidy(self._filed_value(filed, name, camera, param)):
                    found[Change(name, camera)] = value
        return found

    @contextmanager
    def _locked(self) -> Iterator[None]:
        if not self.lock.acquire(timeout=_PATIENCE_SECONDS):
            raise GraphError(f"{self.name} is still being reloaded; try again when that has ended")
        try:
            yield
        finally:
            self.lock.release()

    def discard(self) -> None:
        with self._locked():
            changes: dict[str | None, dict[Param, Any]] = {}
            shares: dict[str | None, list[Param]] = {}
            for name, camera in self._differences(self.filed, self._running()):
                for param in (param for each, param in self._named if each == name):
                    if (value := self._filed_value(self.filed, name, camera, param)) is None:
                        shares.setdefault(camera, []).append(param)
                    else:
                        changes.setdefault(camera, {})[param] = value
            self._executor.change(changes, keeps_own=True, shares=shares)

    def save(self) -> None:
        with self._locked():
            running = self._running()
            if not (unsaved := self._differences(self.filed, running)):
                return
            file = TextFile(self._file.path)
            tables = parse_toml(file.text, self._file.path)
            edits = self._edits(self._config_of(tables), unsaved, running)
            for key, value in edits.items():
                put(tables, key, copy.deepcopy(value))
            saved = self._arguments.values_of(self._config_of(tables))
            if edits:
                file.replace(self._edited(file, edits, tables))
            filed = {camera: dict(values) for camera, values in self.filed.items()}
            for name, camera in unsaved:
                put(filed[camera], (name,), saved[camera].get(name))
            self.filed = filed

    def _config_of(self, tables: dict[str, Any]) -> Config:
        """Returns what these tables say, or raises a `ConfigError` if they are not valid for the running pipeline."""
        problems = Problems(self._file.path)
        config = self._file.config_of(tables, problems)
        if config.pipeline != self._pipeline:
            problems.add(("pipeline",), "it is not the one that is running; undo that change to save")
        else:
            self._arguments.check(config, problems)
        try:
            problems.raise_any()
        except ConfigError as error:
            raise ConfigError(*error.lines, "nothing was saved") from None
        return config

    def _edits(
        self, config: Config, unsaved: Mapping[Change, Any], running: Mapping[str | None, Mapping[Param, Any]]
    ) -> dict[Key, Any]:
        """Returns the keys to set in the file, whose present contents are `config`. None removes one."""
        on_disk, problems = self._arguments.values_of(config), Problems(self._file.path)
        edits = {}
        for (name, camera), value in unsaved.items():
            place = () if camera is None else ("cameras", camera)
            if camera not in on_disk:
                problems.add(
                    place, "this camera has unsaved values, and is no longer in the file; reload first"
                )
                continue
            given = settings_of(config if camera is None else config.cameras[camera], *place).get(name)
            key = given.key if given else self._new_key(place, name)
            present, own = tidy(on_disk[camera].get(name)), running.get(camera, {})
            if name not in self._arguments.params:
                problems.add(
                    key, "the pipeline takes no Param for it, so it cannot be saved; annotate it with Param"
                )
            elif any(tidy(own.get(param)) != value for each, param in self._named if each == name):
                problems.add(
                    key, "several Params have this name, and their values differ; give each its own name"
                )
            elif present == value:
                continue
            elif present != tidy(self.filed[camera].get(name)):
                problems.add(
                    key,
                    "it has been changed in the file too; reload to take the file's value, or undo that edit to save "
                    "the page's",
                )
            edits[key] = value
        problems.raise_any()
        return edits

    def _new_key(self, place: Key, name: str) -> Key:
        usage = self._arguments.params[name]._usage if name in self._arguments.params else None
        is_shapes = (
            name in SHAPES and usage is not None and (usage.figure, usage.low, usage.high) == (name, 0, 1)
        )
        return (*place, name) if is_shapes else (*place, "params", name)

    def _edited(self, file: TextFile, edits: Mapping[Key, Any], wanted: dict[str, Any]) -> bytes:
        """Returns the file's new contents, once they are known to hold the `wanted` tables and nothing else."""
        path = self._file.path
        for escapes in (False, True):
            editor = Editor(file.text, escapes=escapes)
            for key, value in edits.items():
                editor.set(key, value)
            if (data := file.encoded(editor.text)) is None:
                continue
            try:
                is_right = _same(parse_toml(editor.text, path), wanted)
            except ConfigError:
                is_right = False
            if not is_right:
                keys = ", ".join(map(spelled, edits))
                raise ConfigError(
                    f"{path}: its layout could not be kept, so nothing was saved; set {keys} by hand"
                )
            return data
        raise ConfigError(
            f"{path}: its encoding could not be kept, so nothing was saved; save it as UTF-8 first"
        )


def _same(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Returns whether two valid files say the same. An empty `params` is as good as none."""

    def meaning(tables: dict[str, Any]) -> dict[str, Any]:
        cameras = {name: {"params": {}} | each for name, each in tables["cameras"].items()}
        return {"params": {}} | tables | {"cameras": cameras}

    return meaning(first) == meaning(second)
