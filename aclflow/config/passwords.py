"""Fetches passwords from where a site file says that they are, and puts them into addresses."""

from __future__ import annotations

import os
import re
from pathlib import Path
from urllib.parse import quote

from ..graph.addresses import hide_secrets
from ..graph.errors import GraphError
from ..io.text import read_text
from .paths import resolved
from .schema import SECRETS, Secret

_FIELD = "{password}"
_USER_ALONE = re.compile(r"\w+://[^/?#:]+(?=@[^/?#@]*(?:[/?#]|$))")
_MARK = "0password0"
_LONGEST_RTSP_LOGIN = 127  # FFmpeg cuts a longer one short without a word


def read_secret(secret: Secret, folder: Path) -> str:
    """Returns a password. An error does not repeat the name given, which may be the password itself by mistake."""
    if len(secret.given("env", "file", "credential")) != 1:
        raise GraphError(f"it must name one place; use {SECRETS}")
    if secret.env is not None:
        if not (password := os.environ.get(secret.env)):
            name = secret.env if re.fullmatch(r"[A-Z]+(_[A-Z0-9]+)+|[A-Z]+", secret.env) else "that it names"
            raise GraphError(f"the environment variable {name} is not set, or is empty")
        return password
    if secret.file is not None:
        path, what = resolved(secret.file, folder), "the file that it names"
    elif credentials := os.environ.get("CREDENTIALS_DIRECTORY"):
        path, what = Path(credentials, str(secret.credential)), "the credential that it names"
    else:
        raise GraphError("there are no credentials here; they come from LoadCredential= in a unit of systemd")
    try:
        password = read_text(path).rstrip("\r\n")
    except GraphError as error:
        raise GraphError(str(error).replace(repr(str(path)), f"{what}, in {str(path.parent)!r}")) from None
    if not password or "\n" in password:
        raise GraphError(f"{what} must hold the password alone, on one line")
    return password


def takes_password(address: str) -> bool:
    """Returns whether an address has a place for a password: a user's name without one, or the field `{password}`."""
    return "://" in address and (_FIELD in address or bool(_USER_ALONE.match(address)))


def with_password(address: str, password: str | None) -> str:
    """Returns an address with the password in its place, escaped so that it may have any character."""
    if re.search(r"\$\{\w+\}", address):
        raise GraphError(
            '${NAME} is not expanded; take a password from there with password = { env = "NAME" }'
        )
    if password is None:
        if _FIELD in address:
            raise GraphError(f"it has {_FIELD}, and no password is given; add password = {SECRETS}")
        return address
    if _FIELD not in address:
        address = _USER_ALONE.sub(rf"\g<0>:{_FIELD}", address, count=1)
    if _MARK in hide_secrets(address.replace(_FIELD, _MARK)):
        raise GraphError(f"logs would show a password there; write user:{_FIELD}@host, or password={_FIELD}")
    filled = address.replace(_FIELD, quote(password, safe="", errors="surrogateescape"))
    login = re.match(r"rtsps?://([^/?#]*)@", filled, re.IGNORECASE)
    if login and len(login[1]) > _LONGEST_RTSP_LOGIN:
        raise GraphError(
            f"the user and password are too long; RTSP takes {_LONGEST_RTSP_LOGIN} characters, "
            "of which a symbol counts as three"
        )
    return filled
