"""The page's HTTP routes. The browser polls for each update, so a slow one gets fewer and nothing queues up."""

from __future__ import annotations

import json
import socket
import time
from collections.abc import Awaitable, Callable
from typing import Any

import trio
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from ...graph.errors import Error, GraphError, brief
from ...system import deadlines
from ...system.waking import result_of
from ...system.workers import Workers
from . import files
from .assets import asset, asset_names
from .connections import accept
from .guard import SIGN_IN, AccessGuard, refusal
from .health import health
from .metrics import exposition
from .names import shown
from .observed import ObservedRun
from .view import PageModel

_MAX_BODY, _MAX_PICTURES = 1 << 16, 64
_NARROWEST, _WIDEST = 16, 1920
_CLOSE_TIMEOUT_SECONDS = 0.3
_PICTURE_SHARE = 0.1  # of one core, for all viewers together


def _json(content: object, status: int = 200) -> Response:
    """Returns a JSON response. It is encoded as ASCII, since a name may hold half of a surrogate pair."""
    return Response(json.dumps(content), status, media_type="application/json")


async def _body(request: Request) -> dict[str, Any]:
    """Returns the JSON object in a request's body.

    The content type must be JSON. A form on another site cannot send that, even from a browser that omits Origin.
    """
    if request.headers.get("content-type", "").partition(";")[0].strip() != "application/json":
        raise HTTPException(415, "send application/json")
    data = b""
    async for chunk in request.stream():
        if len(data := data + chunk) > _MAX_BODY:
            raise HTTPException(413, f"send at most {_MAX_BODY:,} bytes")
    try:
        body = json.loads(data)
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        raise GraphError("send a JSON object")
    return body


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return refusal(error.status_code, error.detail)
    return refusal(400 if isinstance(error, GraphError) else 503, shown(error))


def _asset_route(path: str, name: str) -> Route:
    async def endpoint(_: Request) -> Response:
        return asset(name)

    return Route(path, endpoint)


async def _signed_in(_: Request) -> Response:
    """Answers a request that the guard has let through. The guard adds the cookie."""
    return _json({})


class _Routes:
    """The handlers of the page's requests. They call into the run on worker threads, since it may block."""

    def __init__(self, run: ObservedRun, workers: Workers) -> None:
        self._model, self._workers = PageModel(run), workers
        self._encoding_lock, self._next_encode_at = trio.Lock(), 0.0

    async def call_in_worker(self, function: Callable[..., Any], *args: object) -> Any:
        return await result_of(self._workers.submit(function, *args))

    async def state(self, request: Request) -> Response:
        return _json(await self.call_in_worker(self._model.state, request.query_params.get("source")))

    async def params(self, request: Request) -> Response:
        source = request.query_params.get("source")
        if request.method != "POST":
            return _json(await self.call_in_worker(self._model.controls, source))
        if (own := request.query_params.get("own", "replace")) not in ("keep", "replace"):
            raise GraphError(f"own={brief(own)} is not valid; use keep or replace")
        return _json(
            await self.call_in_worker(self._model.adjust, await _body(request), source, own == "keep")
        )

    async def share(self, request: Request) -> Response:
        names = (await _body(request)).get("names")
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise GraphError(f"names={brief(names)} is not valid; use a list of the names of params")
        return _json(await self.call_in_worker(self._model.share, names, request.query_params.get("source")))

    async def save(self, request: Request) -> Response:
        """Saves the values that the run has. Nothing in the request reaches the file."""
        await _body(request)
        await self.call_in_worker(self._model.settings_file().save)
        return _json({})

    async def discard(self, request: Request) -> Response:
        await _body(request)
        await self.call_in_worker(self._model.settings_file().discard)
        return _json({})

    async def pictures(self, request: Request) -> Response:
        body = await _body(request)
        seen, width = body.get("seen"), body.get("width")
        if not isinstance(seen, dict) or len(seen) > _MAX_PICTURES:
            raise GraphError(f"seen={brief(seen)} is not valid; map up to {_MAX_PICTURES} sources to serials")
        if not isinstance(width, int) or not _NARROWEST <= width <= _WIDEST:
            raise GraphError(f"width={brief(width)} is not valid; use {_NARROWEST} to {_WIDEST}")

        def encode() -> Response:
            began, spent = time.monotonic(), time.thread_time()
            response = _json(self._model.pictures(seen, width))
            self._next_encode_at = began + min(2.0, (time.thread_time() - spent) / _PICTURE_SHARE)
            return response

        async with self._encoding_lock:
            await trio.sleep(max(0.0, self._next_encode_at - time.monotonic()))
            response: Response = await self.call_in_worker(encode)
        return response

    async def metrics(self, _: Request) -> Response:
        text = await self.call_in_worker(lambda: exposition(self._model.stats()))
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def health(self, _: Request) -> Response:
        status, body = health(await self.call_in_worker(self._model.stats))
        return _json(body, status)


async def serve(
    run: ObservedRun, listener: socket.socket, token: str | None, stopped: Callable[[], Awaitable[None]]
) -> None:
    """Serves the page on `listener` until `stopped` returns."""
    workers = Workers("page", 4)  # trio's worker threads would outlive the run
    routes = _Routes(run, workers)
    app = Starlette(
        routes=[
            _asset_route("/", "index.html"),
            *(_asset_route(f"/{name}", name) for name in asset_names() if not name.endswith(".html")),
            Route(SIGN_IN, _signed_in, methods=["POST"]),
            Route("/state", routes.state),
            Route("/params", routes.params, methods=["GET", "POST"]),
            Route("/share", routes.share, methods=["POST"]),
            Route("/save", routes.save, methods=["POST"]),
            Route("/discard", routes.discard, methods=["POST"]),
            Route("/pictures", routes.pictures, methods=["POST"]),
            *files.routes(run, routes.call_in_worker),
            Route("/metrics", routes.metrics),
            Route("/healthz", routes.health),
        ],
        exception_handlers=dict.fromkeys([Error, HTTPException, ClientDisconnect], _refuse),
    )
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(accept, AccessGuard(app, token, listener.getsockname()[1]), listener)
            await stopped()
            nursery.cancel_scope.cancel()
    finally:
        workers.close(deadlines.clock.now() + _CLOSE_TIMEOUT_SECONDS)
