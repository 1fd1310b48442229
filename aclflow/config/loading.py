"""Reads a site file into a `Config` whose paths are absolute and whose addresses have their passwords."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..devices.catalog import check_name
from ..graph.errors import GraphError
from ..graph.joins import MAX_NAME
from ..io.locations import WEBCAM, locate_address, webcam_in
from ..observe.page.settings import Preview
from .passwords import read_secret, takes_password, with_password
from .paths import resolved
from .problems import Problems
from .schema import OUTPUTS, Camera, Config, Secret, Table
from .syntax import read_toml
from .validation import validated
from .watching import TOKEN_VARIABLE, preview_of

_STAND_IN = "unread-password"


@dataclass(frozen=True)
class Loaded:
    """The valid part of a file, the settings of its live page, and the problems of the rest."""

    config: Config
    page: Preview | None
    problems: Problems


@dataclass(frozen=True)
class SiteFile:
    """A site file, which may be read many times.

    `pipeline`, `token` and the keys in `run` take the place of the file's, as those of a command line do.
    Without `reads_passwords`, the file can be checked where its passwords are not at hand, but it cannot be run.
    """

    path: Path
    pipeline: str | None = None
    run: Mapping[str, object] | None = None
    token: str | None = None
    reads_passwords: bool = True

    @property
    def folder(self) -> Path:
        return self.path.absolute().parent

    def load(self) -> Loaded:
        """Reads the file as it is now. It raises only if that is not TOML, and notes any other problem."""
        problems = Problems(self.path)
        return _Resolver(self, self.config_of(read_toml(self.path), problems), problems).loaded()

    def config_of(self, tables: Mapping[str, Any], problems: Problems) -> Config:
        """Returns the valid part of the file's tables, with the command's overrides. Only `pipeline` is resolved."""
        given = dict(tables) | ({} if self.pipeline is None else {"pipeline": self.pipeline})
        if self.run and isinstance(run := given.get("run", {}), dict):
            given["run"] = {**run, **self.run}
        config = validated(given, problems)
        file, colon, function = config.pipeline.rpartition(":")
        if self.pipeline is None and (colon or function.endswith(".py")):
            with problems.at("pipeline"):
                pipeline = f"{resolved(file or function, self.folder)}:{file and function}"
                return config.model_copy(update={"pipeline": pipeline})
        return config


class _Resolver:
    def __init__(self, file: SiteFile, config: Config, problems: Problems) -> None:
        self._file, self._config, self._problems = file, config, problems
        self._common_password = self._password(config.password, "password")

    def loaded(self) -> Loaded:
        config, problems = self._config, self._problems
        if not config.cameras and not problems.concern("cameras"):
            problems.add(("cameras",), "there is none; give a table such as [cameras.gate], with its url")
        changes: dict[str, Any] = {name: self._output(name) for name in OUTPUTS}
        changes["cameras"] = {name: self._camera(name, each) for name, each in config.cameras.items()}
        return Loaded(config.model_copy(update=changes), self._page(), problems)

    def _password(self, secret: Secret | None, *key: str) -> str | None:
        """Returns a password, or a stand-in for one that cannot be read, so that its address is still checked."""
        if secret is not None and self._file.reads_passwords:
            with self._problems.at(*key):
                return read_secret(secret, self._file.folder)
        return _STAND_IN if secret is not None or self._problems.concern(*key) else None

    def _own_password(self, table: Any, addresses: list[str], *key: str) -> str | None:
        password = self._password(table.password, *key, "password")
        if password and not any(map(takes_password, addresses)) and not self._problems.concern(*key):
            self._problems.add(
                (*key, "password"),
                "the address has no place for it; put the user alone before the host, as in admin@host, "
                "or write {password} where it goes",
            )
        return password

    def _camera(self, name: str, camera: Camera) -> Camera:
        key, texts = ("cameras", name), camera.given("url", "substream")
        if not (0 < len(name) <= MAX_NAME and name.isprintable()) or "://" in name:
            self._problems.add(
                key, f"it cannot name a camera; use a name such as gate, of up to {MAX_NAME} letters"
            )
        password = self._own_password(camera, list(texts.values()), *key) or self._common_password
        for field, text in texts.items():
            with self._problems.at(*key, field):
                texts[field] = self._source(text.strip(), password)
        return camera.model_copy(update=texts | {"password": None})

    def _source(self, text: str, password: str | None) -> str:
        if "://" in text:
            locate_address(address := with_password(text, password if takes_password(text) else None))
            return address
        path = resolved(text, self._file.folder)
        if (webcam := webcam_in(text)) is not None and not os.path.exists(path):  # noqa: PTH110, which may raise
            return WEBCAM + webcam
        may_be_missing = text.startswith("/dev/") or self._config.run.cluster is not None
        if os.path.exists(path) or (may_be_missing and "@" not in text):  # noqa: PTH110, which may raise
            return str(path)
        if set(os.path.splitdrive(text)[1]) & set(":@="):  # It may hold a password, so it is not shown.
            raise GraphError(
                "it is neither a file nor an address; an address starts as rtsp:// or http:// does"
            )
        raise GraphError(
            f"there is no file {str(path)!r}; give a path, or an address that starts as rtsp:// does"
        )

    def _output(self, section: str) -> Table | None:
        table: Table | None = getattr(self._config, section)
        if table is None:
            return None
        changes: dict[str, object] = {}
        for field in ("path", "snapshots", "ca_file"):
            if text := getattr(table, field, None):
                with self._problems.at(section, field):
                    changes[field] = str(resolved(text, self._file.folder))
        if hasattr(table, "url"):
            password = self._own_password(table, [table.url or ""], section)
            with self._problems.at(section, "url"):
                if table.url and "://" not in table.url:
                    raise GraphError(f"it is no address; use {type(table).model_fields['url'].description}")
                changes |= {"url": table.url and with_password(table.url.strip(), password), "password": None}
        return table.model_copy(update=changes)

    def _page(self) -> Preview | None:
        """Checks the table `run`, and returns the settings of the live page."""
        run, problems = self._config.run, self._problems
        with problems.at("run", "device"):
            check_name(run.device)
        if run.processes is not None and run.cluster is not None:
            problems.add(
                ("run", "cluster"), "processes is for one machine, and cluster for several; give one"
            )
        if run.preview is None:
            return None
        token = self._file.token or self._password(run.preview_token, "run", "preview_token")
        token = token or os.environ.get(TOKEN_VARIABLE) or (None if self._file.reads_passwords else _STAND_IN)
        with problems.at("run", "preview"):
            return preview_of(str(run.preview), token, option="the address")
        return None
