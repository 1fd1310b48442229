"""Access control and security headers for the page."""

from __future__ import annotations

import hashlib
import hmac
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .settings import is_loopback

_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}


def refusal(status: int, words: str) -> Response:
    """Returns an error response with a JSON body."""
    return JSONResponse({"error": words}, status, {"www-authenticate": "Bearer"} if status == 401 else None)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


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

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                if self._matches(_digest(request.query_params.get("token", ""))):
                    headers.append("set-cookie", f"{self._cookie}={self._digest}; HttpOnly; SameSite=Strict")
            await send(message)

        return await (self._rejection(request) or self._app)(scope, receive, send_guarded)

    def _matches(self, digest: str) -> bool:
        return self._digest is not None and hmac.compare_digest(digest.encode(), self._digest.encode())

    def _rejection(self, request: HTTPConnection) -> Response | None:
        """Returns the error response for a request that is not allowed, or None."""
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        if self._digest is None and not _names_loopback(host):
            return refusal(403, "without a token, this page answers only to localhost and loopback addresses")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            return refusal(403, "this page answers only to itself, and not to another site")
        if self._digest is None or request.scope["path"] == "/healthz":
            return None
        given = (
            request.query_params.get("token", ""),
            request.headers.get("authorization", "")[len("Bearer ") :],
        )
        if any(map(self._matches, [*map(_digest, given), request.cookies.get(self._cookie, "")])):
            return None
        return refusal(401, "add ?token=TOKEN to the address, or send the header Authorization: Bearer TOKEN")
