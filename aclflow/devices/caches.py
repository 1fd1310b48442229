"""The cache on disk, for what aclflow can make again. A folder that is damaged, full or read-only only costs time."""

from __future__ import annotations

import hashlib
import os
import uuid
from contextlib import suppress
from pathlib import Path

import platformdirs

from .cache_limit import mark_used, trim_if_due

_CHECKSUM_BYTES = 32


def cache_folder() -> Path:
    return platformdirs.user_cache_path("aclflow")


def _path(subject: str, facts: object) -> Path:
    return cache_folder() / subject / hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def is_cached(subject: str, facts: object) -> bool:
    """Returns whether there is data for these `facts`, without reading it to see whether it is damaged."""
    return os.access(_path(subject, facts), os.R_OK)


def read_cached(subject: str, facts: object) -> bytes:
    """Returns the data cached for these `facts`, or no bytes if there is none or it is damaged."""
    try:
        stored = (path := _path(subject, facts)).read_bytes()
    except OSError:
        return b""
    mark_used(path)
    data = stored[_CHECKSUM_BYTES:]
    return data if hashlib.sha256(data).digest() == stored[:_CHECKSUM_BYTES] else b""


def write_cached(subject: str, facts: object, data: bytes) -> None:
    """Caches `data` atomically, so that other processes see all of it or none, and need no lock.

    For the size limit to cover a new `subject`, add it to the entries that `cache_limit` knows.
    """
    path = _path(subject, facts)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(hashlib.sha256(data).digest() + data)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    trim_if_due(cache_folder())
