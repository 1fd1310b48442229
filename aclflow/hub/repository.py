"""Lists and fetches a repository's files through huggingface-hub."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import huggingface_hub
from huggingface_hub import constants, errors

from ..graph.errors import GraphError, printable
from ..graph.limits import MAX_MODEL_BYTES, TooLarge
from .address import Address, is_safe_name

_COMMIT = re.compile(r"[0-9a-f]{40}")
_LOG_IN = "log in with `hf auth login` or set HF_TOKEN"


class Unavailable(GraphError):
    """Raised when the hub does not give a repository. A copy in the cache may be used instead."""


class Unreachable(Unavailable):
    """Raised when the hub is not asked, or does not answer."""


@dataclass(frozen=True)
class Repository:
    """One commit of a repository. `sizes` has the name of each file, and its bytes or 0 if they are unknown.

    If `is_listed` is false, the hub was not asked, and the files are only those in its client's cache.
    """

    address: Address
    commit: str
    sizes: dict[str, int]
    is_listed: bool

    @classmethod
    def from_hub(cls, address: Address, timeout: float) -> Self:
        try:
            info = huggingface_hub.model_info(
                address.repository, revision=address.revision, timeout=timeout, files_metadata=True
            )
            sizes = {f.rfilename: int(f.size or 0) for f in info.siblings or () if is_safe_name(f.rfilename)}
            if not _COMMIT.fullmatch(commit := info.sha or ""):
                raise ValueError("its answer names no commit")
        except Exception as error:  # the client's errors share no base class
            raise _explained(address, error) from None
        return cls(address, commit, sizes, is_listed=True)

    @classmethod
    def from_cache(cls, address: Address) -> Self | None:
        """Returns what the client's cache has of a repository, whichever program fetched it, or None."""
        folder = Path(constants.HF_HUB_CACHE) / f"models--{address.repository.replace('/', '--')}"
        commit = address.revision
        with suppress(OSError, ValueError):
            commit = (folder / "refs" / address.revision).read_text().strip()
        if not _COMMIT.fullmatch(commit):
            return None
        snapshot = folder / "snapshots" / commit
        files = {f.relative_to(snapshot).as_posix(): f for f in snapshot.rglob("*") if f.is_file()}
        sizes = {name: file.stat().st_size for name, file in files.items() if is_safe_name(name)}
        return cls(address, commit, sizes, is_listed=False)

    def check_size(self, names: list[str], limit: int = MAX_MODEL_BYTES) -> None:
        """Raises `TooLarge` if these files have more than `limit` bytes in all."""
        if (size := sum(self.sizes[name] for name in names)) > limit:
            raise TooLarge(
                f"{self.address} is too large, with {size:,} bytes in {listing(names)}; the limit is {limit:,}"
            )

    def fetch(self, name: str) -> Path:
        """Returns the path of a file in the client's cache, after downloading it if it is not there."""
        try:
            return Path(
                huggingface_hub.hf_hub_download(
                    self.address.repository, name, revision=self.commit, local_files_only=not self.is_listed
                )
            )
        except Exception as error:
            raise _explained(self.address, error, name) from None

    def record_revision(self, name: str) -> None:
        """Has the client note the revision's commit, so that a copy of its cache is enough to work offline.

        It does so only when a file is asked for by that revision. `name` is one that has been fetched.
        """
        if self.is_listed:
            with suppress(Exception):
                huggingface_hub.hf_hub_download(self.address.repository, name, revision=self.address.revision)


def listing(names: list[str], most: int = 20) -> str:
    """Returns the first few of some files' names, for a message."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(repr(name[:100]) for name in names[:most]) + more


def _explained(address: Address, error: BaseException, file: str | None = None) -> GraphError:
    """Returns an error that says what to do. It never quotes the client's, which may hold a signed address."""
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    name = address.repository
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.OfflineModeIsEnabled):
        return Unreachable("HF_HUB_OFFLINE is set")
    if isinstance(error, errors.GatedRepoError):
        return Unavailable(f"hf://{name} is gated; ask for access on its page at the hub, then {_LOG_IN}")
    if isinstance(error, errors.RevisionNotFoundError):
        return GraphError(
            f"hf://{name} has no revision {address.revision!r}; give a branch, a tag or a commit"
        )
    if file and status in (401, 403, 404):
        return Unavailable(
            f"the hub does not give {file!r} of {address} (HTTP {status}); if it is private, {_LOG_IN}"
        )
    if status in (401, 403, 404):
        return Unavailable(
            f"the hub has no repository hf://{name} that you may read (HTTP {status}); check the name, "
            f"or if it is private, {_LOG_IN}"
        )
    if status:
        return Unreachable(f"the hub answered with HTTP {status}")
    if file and isinstance(error, OSError) and error.strerror:
        return Unavailable(
            f"cannot store {file!r} of {address} in {constants.HF_HUB_CACHE!r}: {printable(error.strerror)}; "
            "set HF_HUB_CACHE to use another folder"
        )
    return Unreachable(f"the hub cannot be reached ({type(error).__name__})")
