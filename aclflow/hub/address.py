"""Parses `hf://` addresses."""

from __future__ import annotations

import re
from dataclasses import dataclass
from urllib.parse import unquote

from ..graph.errors import GraphError, brief

_SCHEME = re.compile(r"hf:[/\\]+", re.IGNORECASE)  # pathlib leaves only one slash
_NAME = r"\w(?:[\w.-]{0,94}\w)?"
_ADDRESS = re.compile(
    rf"(?P<repository>{_NAME}/{_NAME})(?:@(?P<revision>refs/pr/\d+|[^/]+))?(?:/(?P<file>.*))?", re.ASCII
)
_REVISION = re.compile(r"[\w.+/-]{1,200}", re.ASCII)


@dataclass(frozen=True)
class Address:
    """A repository, one of its revisions, and perhaps one of its files."""

    repository: str
    revision: str = "main"
    file: str | None = None

    def __str__(self) -> str:
        revision = "" if self.revision == "main" else "@" + self.revision.replace("/", "%2F")
        return f"hf://{self.repository}{revision}{'/' + self.file if self.file else ''}"


def is_safe_name(name: str) -> bool:
    """Returns whether a name is printable, and is a relative path that stays within its folder on every system."""
    parts = name.split("/")
    return name.isprintable() and not {"\\", ":"} & set(name) and not {"", ".", ".."} & set(parts)


def parse_address(text: str) -> Address | None:
    """Returns the address that `text` gives, or None if it does not start with `hf://`."""
    if not (scheme := _SCHEME.match(text)):
        return None
    if match := _ADDRESS.fullmatch(text[scheme.end() :].replace("\\", "/")):
        repository, file = match["repository"], match["file"] or None
        revision = unquote(match["revision"] or "main")
        if (
            not re.search(r"--|\.\.|\.git$", repository)
            and _REVISION.fullmatch(revision)
            and is_safe_name(revision)
            and (file is None or (is_safe_name(file) and file.lower().endswith(".onnx")))
        ):
            return Address(repository, revision, file)
    raise GraphError(
        f"{brief(text)} is not a model's address; write hf://owner/name, hf://owner/name/file.onnx "
        "or hf://owner/name@revision/file.onnx"
    )
