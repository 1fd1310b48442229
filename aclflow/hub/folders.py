"""The folders of models in aclflow's cache. Each appears whole or not at all."""

from __future__ import annotations

import hashlib
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ..devices import cache_limit, caches
from ..graph.errors import GraphError
from ..system.open_files import sync_file
from .repository import Repository

_log = logging.getLogger("aclflow")


def model_folder(repository: Repository, variant: str) -> Path:
    """Returns the folder for what is made from one commit. `variant` tells apart several such things."""
    name = repository.address.repository.replace("/", "--")
    digest = hashlib.sha256(variant.encode()).hexdigest()[:8]
    return caches.cache_folder() / "models" / name / f"{repository.commit}-{digest}"


def hold(file: Path) -> None:
    """Keeps the folder of a model's file in the cache while this process lives. Other files are not aclflow's."""
    models = (caches.cache_folder() / "models").absolute()
    if (file := file.absolute()).is_relative_to(models) and file.is_file():
        cache_limit.hold(models.joinpath(*file.relative_to(models).parts[:2]))


@contextmanager
def building(model: Path) -> Iterator[Path | None]:
    """Gives an empty folder that becomes that of `model` if the block succeeds, or None if `model` exists.

    Only one process builds a folder at a time, and the others wait for its result.
    """
    hold(model)
    if model.is_file():
        yield None
        return
    folder = model.parent
    draft = folder.with_suffix(".draft")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_suffix(".lock"))
        try:
            lock.acquire(blocking=False)
        except Timeout:
            _log.warning("waiting for another process to prepare %s", folder.parent.name.replace("--", "/"))
            lock.acquire()
        try:
            if model.is_file():
                yield None
                return
            for remains in (draft, folder):
                shutil.rmtree(remains, ignore_errors=True)
            draft.mkdir()
            yield draft
            for file in filter(Path.is_file, draft.rglob("*")):
                sync_file(file)  # or a power cut could leave it empty
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            lock.release()
    except OSError as error:
        raise GraphError(
            f"cannot store the model in {str(folder.parent)!r}: {error.strerror}; "
            "set XDG_CACHE_HOME to use another folder"
        ) from error
    hold(model)
    cache_limit.trim(caches.cache_folder())


def link_or_copy(source: Path, target: Path) -> None:
    """Makes `target` an ordinary file with the content of `source`, taking no more space where that is possible."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.hardlink_to(source.resolve())
    except OSError:
        shutil.copyfile(source, target)
