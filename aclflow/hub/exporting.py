"""Exports a repository's model to ONNX once, in a child process, and caches the result."""

from __future__ import annotations

import json
import logging
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..graph.errors import GraphError, printable
from .checkpoint import INDEX, WEIGHTS, check_exportable, read_settings, weight_files, without_references
from .folders import building, link_or_copy, model_folder
from .onnx_files import MAX_SETTINGS_BYTES, SETTINGS
from .repository import Repository

VERSION = 1  # to be raised whenever the same repository would be exported differently

_log = logging.getLogger("aclflow")
_NEEDED = ("torch", "torchvision", "transformers", "timm", "onnxscript", "onnxruntime")


class CannotExportHere(GraphError):
    """Raised when the `export` extra is not installed."""


def has_export_sources(repository: Repository) -> bool:
    """Returns whether a repository has a configuration, and either weights or an export in the cache."""
    names = repository.sizes.keys()
    return "config.json" in names and (bool(names & {WEIGHTS, INDEX}) or _model(repository).is_file())


def exported(repository: Repository) -> list[Path]:
    """Returns the paths of the exported model and of its settings. The model's is the first."""
    if not (model := _model(repository)).is_file():
        check_exportable(repository)
        _export(repository, model)
    return [model, *(file for name in SETTINGS if (file := model.with_name(name)).is_file())]


def _model(repository: Repository) -> Path:
    name = repository.address.repository.partition("/")[2]
    return model_folder(repository, f"export {VERSION}") / f"{name}.onnx"


def _export(repository: Repository, model: Path) -> None:
    address = repository.address
    if missing := [name for name in _NEEDED if not find_spec(name)]:
        raise CannotExportHere(
            f"{address} has no ONNX file, and exporting one needs {', '.join(missing)}; install aclflow with its "
            '`export` extra, as in `pip install ".[export]"`'
        )
    names = [name for name in SETTINGS if name in repository.sizes]
    repository.check_size(names, MAX_SETTINGS_BYTES)
    files = {name: repository.fetch(name) for name in names}
    settings = {name: read_settings(repository, file) for name, file in files.items()}
    weights = weight_files(repository)
    repository.check_size(weights)
    with building(model) as draft:
        if not draft:
            return
        # The child sees a folder with only these files, so no library can choose to load another.
        (source := draft / "source").mkdir()
        for name, file in files.items():
            shutil.copyfile(file, draft / name)
            (source / name).write_text(json.dumps(without_references(settings[name])))
        for name in weights:
            link_or_copy(repository.fetch(name), source / name)
        _log.warning("exporting %s to ONNX; this is done once, and may take a few minutes", address)
        if failure := _run_exporter(source, draft / model.name):
            raise GraphError(f"cannot export {address}: {failure}{_about_own_code(settings['config.json'])}")
        shutil.rmtree(source)
    repository.record_revision("config.json")


def _about_own_code(config: dict[str, Any]) -> str:
    return ". The repository has code of its own (`auto_map`), which aclflow never runs" * (
        "auto_map" in config
    )


def _run_exporter(source: Path, target: Path) -> str | None:
    """Runs the child process, offline and with no token, and returns why it failed, if it did."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))} | {
        "PYTHONPATH": os.pathsep.join(str(Path(each).absolute()) for each in sys.path),
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(source / "home"),
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-P", "-m", "aclflow.hub.exporter", str(source), str(target), str(os.getpid())]
    # In a session of its own it does not get the terminal's Ctrl-C, and `run` kills it instead.
    ended = subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, start_new_session=True
    )
    _log.debug("the exporter wrote: %s", printable(ended.stderr.decode(errors="replace")[-20_000:]))
    if ended.returncode == 0 and target.is_file():
        return None
    if reason := ended.stdout.decode(errors="replace").strip():
        return printable(reason[:600])
    if ended.returncode < 0:
        return f"the exporter was ended by signal {-ended.returncode}, perhaps for lack of memory"
    return f"the exporter ended with status {ended.returncode}"
