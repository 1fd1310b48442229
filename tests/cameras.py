"""Cameras on loopback: a real RTSP server with a publisher, and an HTTP server."""

import http.server
import itertools
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import av
from conftest import ROOT, missing
from footage import add_video, encoded

PATIENCE = 60
PASSWORD = "hunter2"
RATE = 25
CONFIGURATION = """
logLevel: error
rtspAddress: 127.0.0.1:{port}
rtspTransports: [tcp, udp]
rtpAddress: 127.0.0.1:{rtp}
rtcpAddress: 127.0.0.1:{rtcp}
rtmp: false
hls: false
webrtc: false
srt: false
authInternalUsers:
- user: admin
  pass: {password}
  permissions: [action: publish, action: read]
paths:
  camera:
"""


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def free_port(kind=socket.SOCK_STREAM):
    with socket.socket(type=kind) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def find_mediamtx():
    folders = (Path(sys.prefix) / "mediamtx" / "bin", ROOT / ".venv" / "mediamtx" / "bin")
    found = shutil.which("mediamtx") or shutil.which("mediamtx", path=":".join(map(str, folders)))
    return found or missing("there is no mediamtx; .ci/run shows how to install it")


class RtspCamera:
    def __init__(self, folder):
        self._program, self._folder, self._port = find_mediamtx(), folder, free_port()
        self.address = f"rtsp://admin:{PASSWORD}@127.0.0.1:{self._port}/camera"
        self.server = self._publisher = None

    def start(self, size=(48, 64), **video):
        rtp = free_port(socket.SOCK_DGRAM) & ~1
        settings = self._folder / "mediamtx.yml"
        settings.write_text(CONFIGURATION.format(port=self._port, rtp=rtp, rtcp=rtp + 1, password=PASSWORD))
        self.server = subprocess.Popen([self._program, settings], cwd=self._folder, stdout=subprocess.DEVNULL)
        self._over = threading.Event()
        self._publisher = threading.Thread(target=self._publish, args=(size, video))
        self._publisher.start()

    def _publish(self, size, video):
        while not self._over.wait(0.05):
            with (
                suppress(av.FFmpegError),
                av.open(self.address, "w", "rtsp", container_options={"rtsp_transport": "tcp"}) as container,
            ):
                stream = add_video(container, size, rate=RATE, **video)
                for packet in encoded(stream, itertools.cycle(range(256)), RATE):
                    container.mux(packet)
                    if self._over.wait(1 / RATE):
                        return

    def kill(self):
        if self.server is not None:
            self._over.set()
            self.server.kill()
            self.server.wait()
            self._publisher.join()


@contextmanager
def http_server(answer):
    """`answer` gets the request's handler, and an event that is set when the server closes."""
    closing = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            with suppress(ConnectionError):
                answer(self, closing)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = False
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            closing.set()
            server.shutdown()
            thread.join()
