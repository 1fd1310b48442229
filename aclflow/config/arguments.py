"""Turns a site's `params`, `lines` and `zones` into the arguments of its pipeline and the values of its `Param`s."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ..graph.errors import GraphError
from ..graph.params import Param, as_plain
from ..observe.page.controls import typed
from .paths import resolved
from .pipeline import (
    SHAPES,
    as_declared,
    can_hold,
    declare,
    holds_fractions,
    is_switch,
    parameters_of,
    takes_any_keyword,
    takes_param,
)
from .problems import Key, Problems, nearest
from .schema import CameraValues, Config

_EMPTY = inspect.Parameter.empty


class Setting(NamedTuple):
    """A value in the file, and the key that it has there."""

    key: Key
    value: Any


def settings_of(table: CameraValues, *place: str) -> dict[str, Setting]:
    """Returns what a camera's table, or the top of the file, gives to the pipeline, by the name of the argument."""
    params = {name: Setting((*place, "params", name), value) for name, value in table.params.items()}
    return params | {name: Setting((*place, name), value) for name, value in table.given(*SHAPES).items()}


def _camera_settings(config: Config) -> Iterable[tuple[str, Setting]]:
    for name, camera in config.cameras.items():
        yield from settings_of(camera, "cameras", name).items()


class Arguments:
    """The arguments of a site's pipeline. Each is either fixed, or a `Param` that may differ between cameras.

    `defaults` has the value that each of `params` takes if the file gives none, where there is such a value.
    """

    def __init__(
        self, pipeline: Callable[..., Any], folder: Path, config: Config, problems: Problems
    ) -> None:
        self._parameters, self._is_open = parameters_of(pipeline), takes_any_keyword(pipeline)
        self._folder = folder
        self.params: dict[str, Param] = {}
        self.defaults: dict[str, Any] = {}
        common = settings_of(config)
        for name, parameter in self._parameters.items():
            if takes_param(parameter) or name in SHAPES:
                self._add_param(parameter, common.get(name))
        self.fixed = self.fixed_of(config, problems)

    def _add_param(self, parameter: inspect.Parameter, common: Setting | None) -> None:
        name, default = parameter.name, parameter.default
        if isinstance(default, Param):
            default.name = name
            self.params[name], self.defaults[name] = declare(default, parameter), as_plain(default.value)
            return
        if default is None or default is _EMPTY:
            # No lines, zones or polygons are as good as None, and leave room for some to be added.
            if name in SHAPES:
                default = {}
            elif default is None and re.search(r"\bPolygons\b", str(parameter.annotation)):
                default = []
        if can_hold(parameter, default):
            self.defaults[name] = default
        for value in ([common.value] if common else []) + ([default] if name in self.defaults else []):
            if isinstance(value, str) and not can_hold(parameter, value):  # `check` reports it.
                continue
            try:
                param = declare(Param(as_declared(parameter, value), name=name), parameter)
                # A node may take its type from an array, whose floats a file may hold as whole numbers.
                if param._usage.first_shape and param._usage.declared == "number":
                    param = declare(Param(typed(param, value), name=name), parameter)
                self.params[name] = param
            except GraphError:
                continue  # If the default will do instead, `check` reports the value.
            return

    def take_defaults(self) -> None:
        """Gives each `Param` its default, so that a value which the pipeline refuses can be found by `check`."""
        for name in self.params.keys() & self.defaults.keys():
            self.params[name] = declare(Param(self.defaults[name], name=name), self._parameters[name])

    def take_own_params(self, params: Iterable[Param]) -> None:
        """Adds the named `Param`s that the pipeline made for itself. It is called once the graph is built."""
        for param in params:
            if param.name and param.name not in self.params and param.name not in self._parameters:
                self.params[param.name], self.defaults[param.name] = param, as_plain(param.value)
        for name in self.params.keys() & SHAPES:
            self._declare_shapes(name)

    def _declare_shapes(self, name: str) -> None:
        """Lets the page draw `lines` or `zones`, within the picture as the file requires, whatever reads them."""
        if holds_fractions(self.params[name]):
            usage = self.params[name]._usage
            usage.note_figure("lines" if name == "lines" else "zones", in_fractions=True)
            usage.limit(0, 1)

    def keywords(self) -> dict[str, object]:
        return self.fixed | {name: each for name, each in self.params.items() if name in self._parameters}

    def fixed_of(self, config: Config, problems: Problems) -> dict[str, object]:
        """Returns the arguments that are no `Param`s, with their paths made absolute."""
        fixed, common = {}, settings_of(config)
        for name, (key, value) in common.items():
            if name not in self.params and (name in self._parameters or self._is_open):
                with problems.at(*key):
                    self._check_type(name, value)
                    fixed[name] = self._with_path(name, value)
        for name, parameter in self._parameters.items():
            if parameter.default is _EMPTY and name not in common and name not in self.defaults:
                problems.add(("params", name), "it is missing; this pipeline needs it")
        return fixed

    def _check_type(self, name: str, value: object) -> None:
        """Refuses text or a switch in the place of a number, and text in the place of a switch."""
        if (parameter := self._parameters.get(name)) is None:
            return
        if is_switch(parameter) and not isinstance(value, bool):
            raise GraphError("this value is not valid; use true or false, without quotes")
        kinds = re.sub(r"<class '|'>|\w+\.", "", str(parameter.annotation))
        is_number = re.fullmatch(r"(int|float)( \| (int|float|Param|None))*", kinds)
        if is_number and isinstance(value, str | bool):
            raise GraphError("this value is not valid; use a number, without quotes")

    def _with_path(self, name: str, value: object) -> object:
        """Returns text that names a file as an absolute path, and anything else as it is."""
        if not isinstance(value, str) or "://" in value or not re.search(r"[/\\\0-\x1f]|\.\w+$", value):
            return value
        annotation = str(self._parameters[name].annotation) if name in self._parameters else ""
        if re.search(r"Path|ModelSource", annotation):
            return str(resolved(value, self._folder))
        beside = self._folder / value.replace("\\", "/")
        return str(beside) if value.isprintable() and os.path.exists(beside) else value  # noqa: PTH110, which may raise

    def check(self, config: Config, problems: Problems) -> None:
        """Notes each name that the pipeline does not have, and each value that its `Param` refuses."""
        for name, (key, value) in (*settings_of(config).items(), *_camera_settings(config)):
            with problems.at(*key):
                if name in self.params:
                    self._check_type(name, value)
                    self.params[name]._assignment(self._typed(name, value))
                elif name not in self._parameters and not self._is_open:
                    raise GraphError(self._unknown(name, key))
                elif key[0] == "cameras":
                    raise GraphError(self._not_for_one_camera(name))

    def _typed(self, name: str, value: Any) -> Any:
        """Returns a value of the file in the type that its `Param` holds. Only an annotation can refuse it."""
        if name in self._parameters:
            value = as_declared(self._parameters[name], value)
        try:
            return typed(self.params[name], value)
        except GraphError:
            return value

    def _unknown(self, name: str, key: Key) -> str:
        if name in SHAPES and key[-2:-1] != ("params",):
            return f'this pipeline takes no {name}; use one that does, such as "count"'
        return f"the pipeline has no such argument; {nearest(name, self._parameters | self.params)}"

    def _not_for_one_camera(self, name: str) -> str:
        if name in self._parameters and takes_param(self._parameters[name]):
            return "it has no value for the other cameras; give it one under [params] too"
        return "it cannot differ between cameras, since the pipeline takes no Param for it; give it under [params]"

    def without_value(self, config: Config) -> Iterable[str]:
        """Yields each `Param` that the file leaves out, and that cannot take its default in a graph that is built."""
        given = settings_of(config)
        for name in (name for name in self.params if name not in given):
            try:
                self.params[name]._assignment(self.defaults.get(name))
            except GraphError:
                yield name

    def values_of(self, config: Config) -> dict[str | None, dict[str, Any]]:
        """Returns the values of the `Param`s: under None those for all cameras, and under a camera's name its own."""

        def values(table: CameraValues) -> dict[str, Any]:
            given = settings_of(table).items()
            return {name: self._typed(name, each.value) for name, each in given if name in self.params}

        common: dict[str | None, dict[str, Any]] = {None: self.defaults | values(config)}
        return common | {name: values(camera) for name, camera in config.cameras.items()}
