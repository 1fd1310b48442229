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
from ..system.children import own_group
from .checkpoint import INDEX, WEIGHTS, check_exportable, read_settings, weight_files, without_references
from .folders import building, hold, link_or_copy, model_folder
from .onnx_files import MAX_SETTINGS_BYTES, PROCESSORS, SETTINGS
from .repository import Repository

VERSION = 1  # to be raised whenever the same repository would be exported differently

_log = logging.getLogger("aclflow")
_PROGRAM = "aclflow.hub.exporter"
_NEEDED = ("torch", "torchvision", "transformers", "timm", "onnxscript", "onnxruntime")


class CannotExportHere(GraphError):
    """Raised when the `export` extra is not installed."""


def has_export_sources(repository: Repository) -> bool:
    """Returns whether the files that are cached of a repository are enough to give its export.

    Another program may have fetched the weights without the image processor, and an export that was made without
    that would be kept.
    """
    names = repository.sizes.keys()
    if (
        (is_exported := _model(repository).is_file())
        or "config.json" not in names
        or not names & {WEIGHTS, INDEX}
    ):
        return is_exported
    config = read_settings(repository, repository.fetch("config.json"))
    return _states_preprocessing(repository, config)


def _states_preprocessing(repository: Repository, config: dict[str, Any]) -> bool:
    """Returns whether a repository has an image processor, or is one of timm's, which need none."""
    return "architecture" in config or any(name in repository.sizes for name in PROCESSORS)


def exported(repository: Repository) -> list[Path]:
    """Returns the paths of the exported model and of its settings. The model's is the first."""
    hold(model := _model(repository))
    if not model.is_file():
        check_exportable(repository)
        _export(repository, model)
    return [model, *(file for name in SETTINGS if (file := model.with_name(name)).is_file())]


def _model(repository: Repository) -> Path:
    name = repository.address.repository.partition("/")[2]
    return model_folder(repository, f"export {VERSION}") / f"{name}.onnx"


def _export(repository: Repository, model: Path) -> None:
    address = repository.address
    names = [name for name in SETTINGS if name in repository.sizes]
    repository.check_size(names, MAX_SETTINGS_BYTES)
    files = {name: repository.fetch(name) for name in names}
    settings = {name: read_settings(repository, file) for name, file in files.items()}
    cleaned = {name: json.dumps(without_references(each)) for name, each in settings.items()}
    config = settings["config.json"]
    own_code = ". The repository has code of its own (`auto_map`), which aclflow never runs" * (
        "auto_map" in config
    )
    if not config.keys() & {"model_type", "architecture"}:
        raise GraphError(f"{address} has no ONNX file, and is not a model of transformers or timm{own_code}")
    repository.check_size(weights := weight_files(repository))
    if missing := [name for name in _NEEDED if not find_spec(name)]:
        raise CannotExportHere(
            f"{address} has no ONNX file, and exporting one needs {', '.join(missing)}; install aclflow with its "
            f'`export` extra, as in `pip install ".[export]"`{own_code}'
        )
    with building(model) as draft:
        if not draft:
            return
        # The child sees a folder with only these files, so no library can choose to load another.
        (source := draft / "source").mkdir()
        for name, file in files.items():
            shutil.copyfile(file, draft / name)
            (source / name).write_text(cleaned[name])
        try:
            if own_code or not _states_preprocessing(repository, config):
                _run_exporter(source)  # it is likely to refuse, and the weights would be downloaded in vain
            for name in weights:
                link_or_copy(repository.fetch(name), source / name)
            _log.warning("exporting %s to ONNX; this is done once, and may take a few minutes", address)
            if caveat := _run_exporter(source, draft / model.name):
                _log.warning("%s was exported %s", address, caveat)
        except ChildProcessError as error:
            raise GraphError(f"cannot export {address}: {error}{own_code}") from None
        shutil.rmtree(source)
    repository.record_revision("config.json")


def _run_exporter(source: Path, *target: Path) -> str:
    """Runs the child process, offline and with no token. Returns what it prints, or raises `ChildProcessError`."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))} | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "HF_HUB_OFFLINE": "1",
        "HF_HOME": str(source / "home"),
        "CUDA_VISIBLE_DEVICES": "",
    }
    ended = subprocess.run(
        [sys.executable, "-P", "-m", _PROGRAM, str(os.getpid()), source, *target],
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        **own_group(),  # so that a Ctrl-C reaches only this process, which then kills it
    )
    _log.debug("the exporter wrote: %s", printable(ended.stderr.decode(errors="replace")[-20_000:]))
    said = printable(ended.stdout.decode(errors="replace").strip()[:600])
    if ended.returncode < 0:
        raise ChildProcessError(
            f"the exporter was ended by signal {-ended.returncode}; memory may have run out"
        )
    if ended.returncode:
        raise ChildProcessError(said or f"the exporter ended with status {ended.returncode}")
    return said
