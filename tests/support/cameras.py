"""Cameras on loopback: a real RTSP server with a publisher, and an HTTP server."""

import http.server
import itertools
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import av
from local_rtsp import MISSING, RtspServer, find_mediamtx, publishing

from tests.support.environment import missing
from tests.support.footage import add_video, encoded

PATIENCE = 60
RATE = 25


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def command_lines(parent="self"):
    """Those of a process's children."""
    for children in Path(f"/proc/{parent}/task").glob("*/children"):
        with suppress(OSError):
            yield from (Path(f"/proc/{pid}/cmdline").read_text() for pid in children.read_text().split())


class RtspCamera:
    def __init__(self, folder):
        if not find_mediamtx():
            missing(MISSING)
        self.server, self._publisher = RtspServer(folder), None
        self.address = self.server.address("camera")

    def start(self, size=(48, 64), **video):
        self.server.start()
        self._over = threading.Event()
        self._publisher = threading.Thread(target=self._publish, args=(size, video))
        self._publisher.start()

    def _publish(self, size, video):
        while not self._over.wait(0.05):
            with suppress(av.FFmpegError), publishing(self.address) as container:
                stream = add_video(container, size, rate=RATE, **video)
                for packet in encoded(stream, itertools.cycle(range(256)), RATE):
                    container.mux(packet)
                    if self._over.wait(1 / RATE):
                        return

    def kill(self):
        if self._publisher is not None:
            self._over.set()
            self.server.kill()
            self._publisher.join()


@contextmanager
def http_server(answer, tls=None):
    """`answer` gets the request's handler, and an event that is set when the server closes.

    With `tls`, an `SSLContext`, the server speaks HTTPS.
    """
    closing = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            with suppress(OSError):
                answer(self, closing)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = False
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            closing.set()
            server.shutdown()
            thread.join()


def respond(request, body, *, sized=True, content_type="application/octet-stream"):
    request.send_response(200)
    request.send_header("Content-Type", content_type)
    if sized:
        request.send_header("Content-Length", str(len(body)))
    request.end_headers()
    request.wfile.write(body)
