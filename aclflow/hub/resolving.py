"""Turns an address into a local file, and falls back on the cache when the hub does not give one."""

from __future__ import annotations

import json
import logging
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants

from ..devices.caches import read_cached, write_cached
from ..graph.errors import GraphError
from .address import Address
from .exporting import VERSION, CannotExportHere, exported, has_export_sources
from .folders import hold
from .onnx_files import chosen_file, fetch_onnx
from .repository import Repository, Unavailable, Unreachable

_log = logging.getLogger("aclflow")
_TIMEOUT_SECONDS, _TIMEOUT_SECONDS_IF_CACHED = 15, 3


class Result(NamedTuple):
    """What an address last gave: the commit, the exporter's version, and the files, with the model's first."""

    commit: str
    version: int
    files: list[str]


def resolve(address: Address) -> Result:
    last = _last_result(address)
    is_current = last is not None and last.version == VERSION
    if last and is_current and last.commit == address.revision:
        return last
    try:
        repository = Repository.from_hub(address, _TIMEOUT_SECONDS_IF_CACHED if last else _TIMEOUT_SECONDS)
        if last and is_current and last.commit == repository.commit:
            return last
        result = _prepare(repository)
    except (CannotExportHere, Unavailable) as error:
        is_unreachable = isinstance(error, Unreachable)
        if cached := last or (_from_client_cache(address) if is_unreachable else None):
            level = logging.INFO if is_unreachable else logging.WARNING
            _log.log(level, "using the cached copy of %s, since %s", address, error)
            return cached
        if is_unreachable:
            raise GraphError(
                f"{address} is not in the cache, and {error}; use it once while online, or give the path of an "
                ".onnx file"
            ) from None
        raise GraphError(str(error)) from None
    write_cached("addresses", _key(address), json.dumps(result).encode())
    return result


def _prepare(repository: Repository) -> Result:
    name = chosen_file(repository)
    files = fetch_onnx(repository, name) if name else exported(repository)
    hold(files[0])  # Another process may have built it meanwhile.
    return Result(repository.commit, VERSION, [str(file.absolute()) for file in files])


def _key(address: Address) -> tuple[str, str]:
    return str(address), constants.HF_HUB_CACHE


def _last_result(address: Address) -> Result | None:
    """Returns what the address gave when the hub last answered, if all of its files still exist."""
    if not (stored := read_cached("addresses", _key(address))):
        return None
    result = Result(*json.loads(stored))
    hold(Path(result.files[0]))
    return result if all(Path(file).is_file() for file in result.files) else None


def _from_client_cache(address: Address) -> Result | None:
    """Returns the model from files that are in the cache of the hub's client, or None if they are not enough."""
    if not (repository := Repository.from_cache(address)):
        return None
    if address.file:
        is_enough = address.file in repository.sizes
    else:
        is_enough = bool(chosen_file(repository)) or has_export_sources(repository)
    return _prepare(repository) if is_enough else None
