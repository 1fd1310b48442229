"""Where messages are published: the server, the credentials, and the topic or path."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote, urlsplit

from ...graph.addresses import has_split_password
from ...graph.errors import GraphError, SinkError

if TYPE_CHECKING:
    import ssl

_PORTS = {"mqtt": 1883, "mqtts": 8883, "http": 80, "https": 443}
_FIELD = re.compile(r"\{(source|name)\}")
_HOST = re.compile(r"[\w-]{1,63}(?:\.[\w-]{1,63})*\.?|[0-9a-f:.]+(?:%\w+)?")
_UNSAFE = re.compile(r"^\.|\.$|\.(?=\.)|[^\w .@=-]")
_FIELD_BYTES, _TEMPLATE_BYTES = 200, 4096
_EXAMPLE = '"mqtt://broker/cameras/{source}" or "https://example.com/events"'


def _field_text(value: str) -> str:
    """Returns a name as text that stays within one level of a topic or a path, and is no wildcard."""
    return _UNSAFE.sub("_", value.encode(errors="replace")[:_FIELD_BYTES].decode(errors="ignore")) or "_"


@dataclass(frozen=True, repr=False)
class Destination:
    """A checked address. `template` is the topic, or the path with its query, and may have fields.

    Its `str` has only the scheme, the host and the port, since the path of a webhook is often its secret.
    """

    scheme: str
    host: str
    port: int
    template: str
    username: str | None
    password: str | None
    ca_file: Path | None = None

    @classmethod
    def parse(cls, address: object) -> Destination:
        """Returns the parts of an address, or raises a `GraphError` that quotes none of them."""
        if not isinstance(address, str) or address.partition("://")[0].lower() not in _PORTS:
            raise GraphError(f"the address must have the scheme mqtt, mqtts, http or https, as in {_EXAMPLE}")
        if has_split_password(address):
            raise GraphError(
                "the address's password seems to hold /, ? or #; write %2F, %3F or %23, or use password="
            )
        if not address.isprintable() or len(address.encode()) > _TEMPLATE_BYTES:
            raise GraphError(f"the address must be printable text of at most {_TEMPLATE_BYTES:,} bytes")
        try:
            parts = urlsplit(address)
            port = _PORTS[parts.scheme] if parts.port is None else parts.port
        except ValueError:
            port = 0
        if not port or not _HOST.fullmatch(parts.hostname or ""):
            raise GraphError(
                f"the address needs a host with no field, and any port from 1 to 65535, as in {_EXAMPLE}"
            )
        if parts.scheme.startswith("mqtt"):
            template = unquote(parts.path[1:])
            if (
                not template
                or "+" in template
                or "#" in unquote(address.rpartition("@")[2]) + template
                or not template.isprintable()
            ):
                raise GraphError(f"the address must end in a topic that has no + or #, as in {_EXAMPLE}")
            if parts.query:
                raise GraphError("an MQTT address takes no query; give options such as qos= as arguments")
        else:
            target = (parts.path or "/") + (parts.query and f"?{parts.query}")
            template = quote(target, safe="%/?&=:@!$'()*+,;[]{}")
        if set("{}") & set(_FIELD.sub("", template)):
            raise GraphError("the only fields that an address may have are {source} and {name}")
        username, password = (each and unquote(each) for each in (parts.username, parts.password))
        return cls(parts.scheme, parts.hostname or "", port, template, username, password)

    def __str__(self) -> str:
        return f"{self.scheme}://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"

    @property
    def is_mqtt(self) -> bool:
        return self.scheme.startswith("mqtt")

    @property
    def uses_tls(self) -> bool:
        return self.scheme.endswith("s")

    def target(self, **fields: str) -> str:
        """Returns the topic or the path, with its fields filled in."""

        def filled(field: re.Match[str]) -> str:
            text = _field_text(fields[field[1]])
            return text if self.is_mqtt else quote(text, safe="")

        return _FIELD.sub(filled, self.template)

    def tls_context(self) -> ssl.SSLContext | None:
        """Returns a context that verifies the server's certificate and name, if the scheme has TLS."""
        import ssl

        try:
            return ssl.create_default_context(cafile=self.ca_file) if self.uses_tls else None
        except OSError as error:
            cause = "it holds no certificate in PEM" if isinstance(error, ssl.SSLError) else error.strerror
            raise SinkError(f"cannot use ca_file={str(self.ca_file)!r}: {cause}") from None
