"""Access control and security headers for the page."""

from __future__ import annotations

import hashlib
import hmac
import re
from urllib.parse import unquote, unquote_plus, urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .assets import asset
from .settings import is_loopback

SIGN_IN = "/sign-in"
_NEED_NO_TOKEN = "/healthz", "/sign-in.js", "/page.css", "/icon.svg"  # The sign-in page loads the last three.
_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' data:; media-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}


def refusal(status: int, words: str) -> Response:
    """Returns an error response with a JSON body."""
    return JSONResponse({"error": words}, status)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _tokens_in_address(request: HTTPConnection) -> list[str]:
    """Returns each way of reading the token in the address, which a program escapes and a person pastes as it is."""
    found = re.search(r"(?:^|&)token=(.*)", request.scope["query_string"].decode("latin-1"))
    texts = (found[1], found[1].partition("&")[0]) if found else ()
    return [read(text) for text in texts for read in (str, unquote, unquote_plus)]


def _tokens_in_header(request: HTTPConnection) -> list[str]:
    """The sign-in page escapes the token, since a header would lose the spaces at its ends."""
    given = request.headers.get("authorization", "")[len("Bearer ") :]
    return [given, unquote(given)]


def _names_loopback(host: str) -> bool:
    try:
        return "@" not in host and is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False


class AccessGuard:
    """ASGI middleware that checks each request's host, origin and token, and adds security headers.

    Another site can reach a loopback port in two ways. It can use a name of its own that resolves there, which
    the Host header reveals, or the address itself, which the Origin header reveals. When there is a token, any
    Host is accepted, since that site does not know the token.
    """

    def __init__(self, app: ASGIApp, token: str | None, port: int) -> None:
        self._app, self._digest = app, None if token is None else _digest(token)
        self._cookie = f"aclflow_{port}"  # browsers share cookies between the ports of a host

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HTTPConnection(scope)
        in_address, in_header = (
            self._has_token(read(request)) for read in (_tokens_in_address, _tokens_in_header)
        )
        signs_in = in_address or (in_header and scope["path"] == SIGN_IN)
        is_known = in_address or in_header or self._matches(request.cookies.get(self._cookie, ""))

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                if message["status"] == 401:
                    headers["www-authenticate"] = "Bearer"
                if signs_in:
                    headers.append("set-cookie", f"{self._cookie}={self._digest}; HttpOnly; SameSite=Strict")
            await send(message)

        return await (self._rejection(request, is_known) or self._app)(scope, receive, send_guarded)

    def _matches(self, digest: str) -> bool:
        return self._digest is not None and hmac.compare_digest(digest.encode(), self._digest.encode())

    def _has_token(self, texts: list[str]) -> bool:
        return any(self._matches(_digest(text)) for text in texts)

    def _rejection(self, request: HTTPConnection, is_known: bool) -> Response | None:
        """Returns the error response for a request that is not allowed, or None."""
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        if self._digest is None and not _names_loopback(host):
            return refusal(403, "without a token, this page answers only to localhost and loopback addresses")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            return refusal(403, "this page answers only to itself, and not to another site")
        if self._digest is None or is_known or request.scope["path"] in _NEED_NO_TOKEN:
            return None
        if request.scope["path"] == "/":
            return asset("sign-in.html", 401)
        return refusal(401, "add ?token=TOKEN to the address, or send the header Authorization: Bearer TOKEN")
