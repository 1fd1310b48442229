"""Finds the parts of an address that may be secret, and hides them."""

from __future__ import annotations

import re

_HIDDEN = "***"
# Cameras call their credentials by too many names to list, so this lists the fields that are safe to show.
_HARMLESS_FIELD = re.compile(
    r"action|audio|cam|camera|ch|chan|channel|channelno|chn|cmd|codec|compression|format|fps|framerate|height"
    r"|mode|monitor|profile|proto|quality|rate|res|resolution|rotation|size|src|stream|streamprofile"
    r"|streamtype|subtype|trackid|transportmode|unicast|video|videocodec|width",
    re.IGNORECASE,
)
_PLAIN_VALUE = re.compile(r"[\w.,-]{0,32}")
_FIELD_NAME = re.compile(r"[A-Za-z_][\w.\[\]-]{0,31}")
_QUERY_SEPARATOR = re.compile(r"([&;])")
# A password may itself hold `_` or `/`, so these end a value only in front of a name that is known.
_PATH_SEPARATOR = re.compile(rf"([&;]|[_/](?=(?:password|{_HARMLESS_FIELD.pattern})=))", re.IGNORECASE)
_AUTHORITY = re.compile(r"[^/?#]*")
_HOST_AND_PORT = re.compile(r"(?:\[[^\]]*\]|[\w.-]+)(?::\d*)?")
_NUMERIC_HOST = re.compile(r"(?:\[[^\]]*\]|localhost|\d+(?:\.\d+){3})(?::\d*)?")


def _split(address: str) -> tuple[str, str, str]:
    """Splits an address by the standard into its `scheme://`, its authority, and all that follows."""
    scheme, slashes, rest = address.partition("://")
    authority = _AUTHORITY.findall(rest)[0]
    return scheme + slashes, authority, rest[len(authority) :]


def may_have_split_password(address: str) -> bool:
    """Returns whether the password may hold an unescaped `/`, `?` or `#`, which would end the host's name early.

    `rtsp://admin:123/45@camera` is such an address: by the standard its host is `admin` and its port is 123.
    """
    _, authority, tail = _split(address)
    before, at, _ = tail.rpartition("@")
    if not at or ":" not in re.sub(r"\[[^\]]*\]$", "", authority):
        return False
    in_a_field = "=" in before and not tail.startswith("#")
    return not (in_a_field and _NUMERIC_HOST.fullmatch(authority.rpartition("@")[2]))


def has_split_password(address: str) -> bool:
    """Returns whether the password probably holds an unescaped `/`, `?` or `#`.

    Such an address must not be opened, since the standard would read part of the credentials as the host.
    """
    if not may_have_split_password(address):
        return False
    _, authority, tail = _split(address)
    host, before = authority.rpartition("@")[2], tail.rpartition("@")[0]
    if not _HOST_AND_PORT.fullmatch(host) or "#" in before:
        return True
    return not ("." in host or _NUMERIC_HOST.fullmatch(host) or (before.startswith("/") and "=" in before))


def _hide_field(field: str) -> str:
    name, equals, value = field.partition("=")
    if not field or (equals and _HARMLESS_FIELD.fullmatch(name) and _PLAIN_VALUE.fullmatch(value)):
        return field
    # What looks like a name with no value may be a token that ends in the `=` with which Base64 is padded.
    named = (value.strip("=") or field.lower() == "password=") and _FIELD_NAME.fullmatch(name)
    return f"{name}={_HIDDEN}" if named else _HIDDEN


def _hide_fields(fields: str, separator: re.Pattern[str]) -> str:
    pieces = separator.split(fields)
    pieces[::2] = map(_hide_field, pieces[::2])
    return "".join(pieces)


def _hide_path_and_query(text: str) -> str:
    """Hides the fragment of an address, and every value in its path and query that is not known to be harmless."""
    text, number_sign, fragment = text.partition("#")
    path, question_mark, query = text.partition("?")
    before, equals, _ = path.partition("=")
    start = max(map(before.rfind, "/&; ")) + 1 if equals else len(path)
    plain = re.sub(r":.*@", f":{_HIDDEN}@", path[:start], count=1, flags=re.DOTALL)  # a relayed address
    path = plain + _hide_fields(path[start:], _PATH_SEPARATOR)
    return path + question_mark + _hide_fields(query, _QUERY_SEPARATOR) + number_sign + (fragment and _HIDDEN)


def hide_secrets(address: str) -> str:
    """Returns an address with `***` for its password, its fragment and each value not known to be harmless.

    The address need not be valid. Where it can be read in two ways, what is secret in either is hidden.
    """
    scheme, authority, tail = _split(address)
    if may_have_split_password(address):
        before, _, after = tail.rpartition("@")
        if "=" in before:  # the `@` may instead be in a field's value, of which the rest would follow
            after = _HIDDEN
        return f"{scheme}{authority.partition(':')[0]}:{_HIDDEN}@{_hide_after_user(after)}"
    credentials, at, host = authority.rpartition("@")
    if ":" in credentials:
        credentials = f"{credentials.partition(':')[0]}:{_HIDDEN}"
    elif credentials:  # a name with no password is often a token
        credentials = _HIDDEN
    return scheme + credentials + at + _hide_after_user(host + tail)


def _hide_after_user(text: str) -> str:
    host = _HOST_AND_PORT.match(text)
    end = host.end() if host else 0
    return text[:end] + _hide_path_and_query(text[end:])
