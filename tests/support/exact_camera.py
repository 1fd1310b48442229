"""An RTSP camera whose stamps line its sound up with its video exactly, however late a packet is sent.

mediamtx lines the tracks up by when their packets arrive, so any delay on a busy machine shifts its sound.
"""

import base64
import io
import itertools
import re
import socketserver
import struct
import threading
import time
from contextlib import contextmanager, suppress

import av

CLOCKS = 90_000, 8000
FIRST_STAMP = 1_000_000  # FFmpeg takes a first stamp of zero to be missing.
DESCRIPTION = """v=0
o=- 0 0 IN IP4 127.0.0.1
s=camera
t=0 0
m=video 0 RTP/AVP 96
a=rtpmap:96 H264/90000
a=fmtp:96 packetization-mode=1;sprop-parameter-sets={}
a=control:0
m=audio 0 RTP/AVP 0
a=rtpmap:0 PCMU/8000
a=control:1
"""


def _payloads(packets):
    """Yields the track, the time and the data of each RTP packet, and whether it ends a frame."""
    for packet in packets:
        track, data = packet.stream.index, bytes(packet)
        parts = [data] if track else re.split(b"\0?\0\0\1", data)[1:]
        for place, part in enumerate(parts, 1):
            yield track, packet.pts * packet.time_base, part, place == len(parts)


@contextmanager
def exact_camera(packets_of, seconds):
    """Yields the camera's host, and a function that ends the present connection.

    `packets_of` takes a container, and returns so many `seconds` of small H.264 frames without B-frames, and of G.711.
    Each connection gets them again and again, in real time.
    """
    with av.open(io.BytesIO(), "w", "null") as container:
        payloads = list(_payloads(packets_of(container)))
    sets = [data for track, _, data, _ in payloads if not track and data[0] & 31 in (7, 8)][:2]
    description = DESCRIPTION.format(",".join(base64.b64encode(each).decode() for each in sets))
    endings = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            endings.append(ending := threading.Event())
            with suppress(OSError):
                while request := b"".join(itertools.takewhile(bytes.strip, self.rfile)).decode():
                    if self.answer(request) == "PLAY":
                        self.play(ending)
                        break

        def answer(self, request):
            method, address, *_ = request.split()
            headers = {"CSeq": re.search(r"CSeq: *(\d+)", request)[1], "Session": "1"}
            body = description if method == "DESCRIBE" else ""
            if method == "SETUP":
                headers["Transport"] = re.search(r"Transport: *(\S+)", request)[1]
            if method == "PLAY":
                headers["RTP-Info"] = ",".join(f"url={address}/{k};rtptime={FIRST_STAMP}" for k in (0, 1))
            lines = [f"{name}: {value}" for name, value in (headers | {"Content-Length": len(body)}).items()]
            self.wfile.write("\r\n".join(["RTSP/1.0 200 OK", *lines, "", body]).encode())
            return method

        def play(self, ending):
            began, counts = time.monotonic(), (itertools.count(), itertools.count())
            for turn in itertools.count():
                for track, own, data, is_last in payloads:
                    due = own + turn * seconds
                    if ending.wait(began + due - time.monotonic()):
                        return
                    kind, stamp = 0 if track else 96 + 128 * is_last, FIRST_STAMP + round(due * CLOCKS[track])
                    packet = struct.pack(">BBHII", 128, kind, next(counts[track]), stamp, track + 1) + data
                    self.wfile.write(struct.pack(">cBH", b"$", 2 * track, len(packet)) + packet)

    def hang_up():
        for each in endings[:]:
            each.set()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield f"127.0.0.1:{server.server_address[1]}", hang_up
        finally:
            server.shutdown()
            hang_up()
            thread.join()
