"""A real RTSP server on loopback, which can be killed and started again at the same address."""

import shutil
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import av

PASSWORD = "hunter2"
MISSING = "there is no mediamtx; .ci/run shows how to install it"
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
  all_others:
"""


def free_port(kind=socket.SOCK_STREAM):
    with socket.socket(type=kind) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _free_udp_pair():
    """Returns an even port that is free, as is the next one."""
    while True:
        first = free_port(socket.SOCK_DGRAM) & ~1
        with (
            suppress(OSError),
            socket.socket(type=socket.SOCK_DGRAM) as rtp,
            socket.socket(type=socket.SOCK_DGRAM) as rtcp,
        ):
            rtp.bind(("127.0.0.1", first))
            rtcp.bind(("127.0.0.1", first + 1))
            return first


def find_mediamtx():
    folders = (Path(root, "mediamtx", "bin") for root in (sys.prefix, Path(__file__).parent.parent / ".venv"))
    return shutil.which("mediamtx") or shutil.which("mediamtx", path=":".join(map(str, folders)))


def publishing(address):
    return av.open(address, "w", "rtsp", container_options={"rtsp_transport": "tcp"})


class RtspServer:
    def __init__(self, folder):
        self._folder, self._port, self.process = Path(folder), free_port(), None

    def address(self, path):
        return f"rtsp://admin:{PASSWORD}@127.0.0.1:{self._port}/{path}"

    def start(self):
        rtp = _free_udp_pair()
        settings = self._folder / "mediamtx.yml"
        settings.write_text(CONFIGURATION.format(port=self._port, rtp=rtp, rtcp=rtp + 1, password=PASSWORD))
        command = [find_mediamtx(), settings]
        self.process = subprocess.Popen(command, cwd=self._folder, stdout=subprocess.DEVNULL)

    def kill(self):
        self.process.kill()
        self.process.wait()
