"""The routes that serve the snapshots and clips of a run's events. A request names an event, and never a path.

Starlette's `FileResponse` is no use here. It opens a path on threads that outlive the run, follows symbolic links,
and cannot reach the nodes of a cluster.
"""

from __future__ import annotations

import mimetypes
import re
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import Any, Protocol, TypeAlias, runtime_checkable

import trio
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from ...io.saved_file import Fault, SavedFile, UnavailableFile
from ...system.waking import result_of
from .guard import refusal
from .observed import ObservedRun

_CallInWorker: TypeAlias = Callable[..., Awaitable[Any]]
_CHUNK_BYTES = 1 << 20  # the most that a viewer has in memory, and that a node sends at once
_PATIENCE_SECONDS, _BUSY_SECONDS = 20.0, 1.0
_NARROWEST, _WIDEST = 16, 1920
_RANGE = re.compile(r"bytes=([0-9]{0,18})-([0-9]{0,18})")
_TYPES = {"mp4": "video/mp4", "mkv": "video/x-matroska", "ts": "video/mp2t", "webm": "video/webm"}
_REFUSALS: Mapping[Fault, tuple[int, str]] = {
    "writing": (409, "is still being written; try again a few seconds after the event has ended"),
    "abandoned": (410, "was not finished, since the worker that was writing it was lost"),
    "deleted": (410, "has been deleted or moved"),
    "replaced": (410, "has been changed or replaced since it was saved, so it is not served"),
    "unreadable": (503, "cannot be read; check its disk and its permissions"),
    "unreachable": (503, "is on a disk or a node that does not answer"),
}


@runtime_checkable
class RunOnNodes(Protocol):
    """A run whose files may be on other machines."""

    def read_on_node(self, file: SavedFile, offset: int, count: int) -> Future[bytes]:
        """Has the file's node call its `read`. Cancelling the future gives the request up."""


class _Files:
    """Reads a run's files. It takes one of the page's threads at a time, so a disk that hangs leaves it the others."""

    def __init__(self, run: ObservedRun, call_in_worker: _CallInWorker) -> None:
        self._run, self._call_in_worker = run, call_in_worker
        self._turn, self._busy = trio.Lock(), threading.Lock()

    async def _call(self, function: Callable[..., bytes], *args: object) -> bytes:
        def alone() -> bytes:
            # A call that was given up may still be blocked.
            if not self._busy.acquire(timeout=_BUSY_SECONDS):
                raise UnavailableFile("unreachable")
            try:
                return function(*args)
            finally:
                self._busy.release()

        async with self._turn:
            content: bytes = await self._call_in_worker(alone)
        return content

    async def read(self, file: SavedFile, offset: int, end: int) -> bytes:
        """Returns the next chunk of the bytes from `offset` up to `end`."""
        count, chunk = min(end - offset, _CHUNK_BYTES), b""
        async with _patiently():
            if file.node is not None and isinstance(self._run, RunOnNodes):
                answer = self._run.read_on_node(file, offset, count)
                try:
                    chunk = await result_of(answer)
                finally:
                    answer.cancel()
            else:
                chunk = await self._call(file.read, offset, count)
        if len(chunk) < count:
            raise UnavailableFile("replaced")
        return chunk

    async def snapshot(self, request: Request) -> Response:
        width = request.query_params.get("width")
        if width is not None and not (
            re.fullmatch("[0-9]{1,4}", width) and _NARROWEST <= int(width) <= _WIDEST
        ):
            return refusal(400, f"the width is not valid; use {_NARROWEST} to {_WIDEST}")
        return await self._respond(request, "snapshot", None if width is None else int(width))

    async def clip(self, request: Request) -> Response:
        return await self._respond(request, "clip", None)

    async def _respond(self, request: Request, kind: str, width: int | None) -> Response:
        activity = await self._call_in_worker(self._run.activity)
        event = next((each for each in activity.events if each.id == request.path_params["id"]), None)
        if event is None:
            return refusal(404, "there is no such event among the recent ones of this run")
        if not isinstance(file := getattr(event, kind), SavedFile):
            return refusal(404, f"this event has no {kind}")
        try:
            if file.fault is not None:
                raise UnavailableFile(file.fault)
            return await (self._part(request, file) if width is None else self._thumbnail(file, width))
        except UnavailableFile as error:
            status, words = _REFUSALS[error.fault]
            return refusal(status, f"this event's {kind} {words}")

    async def _thumbnail(self, file: SavedFile, width: int) -> Response:
        from .jpeg import shrunk

        content = b""
        while len(content) < file.size:
            content += await self.read(file, len(content), file.size)
        async with _patiently():
            content = await self._call(shrunk, content, width)
        return Response(content, media_type="image/jpeg")

    async def _part(self, request: Request, file: SavedFile) -> Response:
        wanted = _range_of(request.headers.get("range", ""), file.size)
        if wanted is not None and not wanted:
            response = refusal(416, f"the range is not valid; the file has {file.size:,} bytes")
            response.headers["content-range"] = f"bytes */{file.size}"
            return response
        span = wanted or range(file.size)
        first = await self.read(file, span.start, span.start if request.method == "HEAD" else span.stop)
        headers = {"accept-ranges": "bytes", "content-length": str(len(span))}
        if wanted:
            headers["content-range"] = f"bytes {span.start}-{span.stop - 1}/{file.size}"
        kind = _TYPES.get(file.rpartition(".")[2].lower()) or mimetypes.guess_type(file)[0]
        response = _Chunks(first, 206 if wanted else 200, headers, kind or "application/octet-stream")
        response.source = self, file, range(0) if request.method == "HEAD" else span[len(first) :]
        return response


class _Chunks(Response):
    """A response that begins with its `body`, and reads the rest of a file only as fast as the viewer takes it.

    No file is open between chunks, so a viewer that has stalled holds nothing but one of them.
    """

    source: tuple[_Files, SavedFile, range]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with trio.open_nursery() as nursery:

            async def watch() -> None:
                while (await receive())["type"] != "http.disconnect":
                    pass
                nursery.cancel_scope.cancel()

            nursery.start_soon(watch)
            await self._send(send)
            nursery.cancel_scope.cancel()

    async def _send(self, send: Send) -> None:
        (files, file, rest), chunk, self.body = self.source, self.body, b""
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        while rest:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
            try:
                chunk = await files.read(file, rest.start, rest.stop)
            except UnavailableFile:
                return  # The server then closes the connection, and the viewer sees that bytes are missing.
            rest = rest[len(chunk) :]
        await send({"type": "http.response.body", "body": chunk})


@asynccontextmanager
async def _patiently() -> AsyncIterator[None]:
    with trio.move_on_after(_PATIENCE_SECONDS) as scope:
        yield
    if scope.cancelled_caught:
        raise UnavailableFile("unreachable")


def _range_of(header: str, size: int) -> range | None:
    """Returns the bytes that a Range header asks for. HTTP lets a server ignore other forms, such as several ranges."""
    match = _RANGE.fullmatch(header.strip())
    if match is None or not any(match.groups()):
        return None
    first, last = match.groups()
    if not first:
        return range(max(0, size - int(last)), size)
    return range(int(first), min(size, int(last) + 1) if last else size)


def routes(run: ObservedRun, call_in_worker: _CallInWorker) -> list[Route]:
    """Returns the routes of the files. `call_in_worker` calls a function on one of the page's threads."""
    files = _Files(run, call_in_worker)
    return [Route("/events/{id}/snapshot", files.snapshot), Route("/events/{id}/clip", files.clip)]
